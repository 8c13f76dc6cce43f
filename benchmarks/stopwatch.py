"""Times a guard's own code within a step, and not the framework's code that it calls."""

import collections

PARTS = COLLECTIVES, INDICES, NORM, BALLOT, HEALTH, REST = (
    "collectives",
    "index checks",
    "gradient norm",
    "ballot",
    "health checks",
    "wrappers and bookkeeping",
)
# What the stopwatch shows for wrappers that only pass the call on: its own cost.
IDLE = "the stopwatch alone"
_PART_OF_MODULE = {"safestep.indices.functional": INDICES, "safestep.backends.clipping": NORM}


def _pass_on(wrapped, _, args, kwargs):
    return wrapped(*args, **kwargs)


class Stopwatch:
    def __init__(self, clock):
        self._clock = clock
        self._seconds = collections.Counter()
        self._part = None
        # While set, each of safestep's wrappers just calls what it wraps.
        self.bypasses_safestep = False
        self._since = clock()

    def timed(self, function, part=REST):
        """With `part=None`, the watch stands still within `function`."""

        def call(*args, **kwargs):
            outer = self._switch(part)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(outer)

        return call

    def take(self):
        """Seconds by part, since the last call."""
        self._switch(self._part)
        seconds, self._seconds = self._seconds, collections.Counter()
        del seconds[None]
        return seconds

    def _switch(self, part):
        self._seconds[self._part] += self._clock() - self._since
        outer, self._part, self._since = self._part, part, self._clock()
        return outer

    def watch_safestep(self):
        """Cover every patch, method wrapper and hook. Call it before anything is guarded."""
        from safestep import patches
        from safestep.backends import closures, deepspeed_engine, reductions, updates
        from safestep.backends.optimizers import OptimizerGradients
        from safestep.comm.voters import Voters
        from safestep.health.monitor import Monitor
        from safestep.indices import lookups
        from safestep.integrations.lightning.fit import GuardedFit
        from safestep.step import forward, schedulers, vote
        from safestep.step.gradients import Gradients

        def around(wrapper):
            part = _PART_OF_MODULE.get(wrapper.__module__, REST)
            return unless_bypassed(timed_around(wrapper, part), timed_around(_pass_on, IDLE))

        def timed_around(wrapper, part):
            return self.timed(lambda inner, *rest: wrapper(self.timed(inner, None), *rest), part)

        def unless_bypassed(function, instead=lambda *_: None):
            return lambda *args: (instead if self.bypasses_safestep else function)(*args)

        def wrap_for_patch(patch, *site):
            # patch_class() knows a class that is patched already by its wrapper.
            if patch.wrapper not in (updates._step, forward._call, schedulers._held_step):
                patch.wrapper = around(patch.wrapper)
            return wrap(patch, *site)

        def wrap_method(proxy, owner, name, wrapper):
            initialize(proxy, owner, name, around(wrapper))

        lookups._PLUMBING |= {__name__}  # or our frames would hide the module that looks up
        wrap, patches.Patch._wrap = patches.Patch._wrap, wrap_for_patch
        initialize, patches._MethodWrapper.__init__ = patches._MethodWrapper.__init__, wrap_method
        updates._step, forward._call = around(updates._step), around(forward._call)
        schedulers._held_step = around(schedulers._held_step)
        for owner, name in [
            (GuardedFit, "batch_starts"),
            (GuardedFit, "log_counters"),
        ]:
            setattr(owner, name, unless_bypassed(self.timed(getattr(owner, name))))
        for owner, name, part in [
            (Voters, "all_reduce", COLLECTIVES),
            (Voters, "count", COLLECTIVES),
            (Gradients, "norm", NORM),
            (OptimizerGradients, "norm", NORM),
            (Monitor, "after_vote", HEALTH),
            (vote, "ballot", BALLOT),
            (reductions, "ballot", BALLOT),
            # These votes come from within the framework's own code.
            *((each, "vote_on_step", REST) for each in (updates, closures, deepspeed_engine)),
        ]:
            setattr(owner, name, self.timed(getattr(owner, name), part))
