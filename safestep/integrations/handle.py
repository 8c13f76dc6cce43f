"""All that an adapter gets of the core. See docs/architecture.md."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safestep.backends import deepspeed_engine, updates
from safestep.backends.optimizers import OptimizerBackend, parameters_of
from safestep.backends.wrappers import guarded_model, holds_any, watch_forward
from safestep.comm.roll_call import RollCall
from safestep.comm.side_channel import side_channel
from safestep.comm.voters import Voters
from safestep.errors import SetupError
from safestep.health.monitor import Monitor, check_after_failure
from safestep.integrations import start
from safestep.integrations.adapter import Adapter
from safestep.integrations.saving.patches import watch_saves
from safestep.patches import wrap_method
from safestep.policy import Policy, effective_policy, job_policy
from safestep.recovery.resuming.restart_record import note_restart
from safestep.recovery.saving.torch_save import guard_own_saves
from safestep.samples.observer import observe_batches
from safestep.step import backward, forward, history
from safestep.step.decision import Action
from safestep.step.evidence import MicroBatch
from safestep.step.faults import Cause
from safestep.step.guard import Guard
from safestep.step.history import History
from safestep.step.membership import Membership
from safestep.step.model import GuardedModel
from safestep.step.owners import WeakList, owners
from safestep.step.replay import RandomState
from safestep.step.schedulers import hold_on_skips


class Handle:
    """One entry point's share in the guards of some models' optimizers.

    A guard that another entry point has made is joined, and only the last to leave closes it.
    """

    def __init__(
        self, adapter: Adapter, policy: Policy | None = None, default_policy: Policy | None = None
    ) -> None:
        """``policy`` is given only if the user chose one for this entry point."""
        watch_saves()
        observe_batches()
        self.adapter = adapter
        self.is_implicit, self.records_losses = adapter.is_implicit, adapter.records_losses
        self.chosen_policy = policy
        # Whether several ranks have started together, and so must all call each step().
        self.all_ranks_step = False
        # What is put here is undone by close().
        self.undo = contextlib.ExitStack()
        self.models: list[GuardedModel] = []
        self._default_policy = effective_policy(policy or default_policy)
        self._guards: WeakList[Guard] = WeakList()
        # An optimizer that is rebuilt over the same parameters goes on with the same history.
        self._histories: dict[tuple[GuardedModel, str, int], History] = {}

    @property
    def policy(self) -> Policy:
        return self.chosen_policy or job_policy() or self._default_policy

    def add_model(self, module: nn.Module) -> GuardedModel:
        if not isinstance(module, nn.Module):
            kind = type(module).__name__
            raise SetupError(f"safestep: the model must be a torch.nn.Module, not {kind}.")
        model = guarded_model(module)
        if model not in self.models:
            # One Accelerator may serve a whole sweep.
            self.models = [*(each for each in self.models if each.module is not None), model]
            self._histories = {k: v for k, v in self._histories.items() if k[0] in self.models}
            model.handles.append(self)
        return model

    def add_optimizer(self, optimizer: Any, voters: Voters | None = None) -> None:
        """Guard an optimizer of the added models, or an engine. Free of collectives.

        Without ``voters``, each step is decided by the ranks that reduced its gradients together.
        """
        if deepspeed_engine.is_engine(optimizer):
            guard, ids = deepspeed_engine.guard_of(optimizer), set()
        else:
            guard, ids = updates.guard_of(optimizer), set(map(id, parameters_of(optimizer)))
        rivals = self.models if len(self.models) > 1 else []  # a search takes a whole model's walk
        holders = [m for m in rivals if m.module is not None and holds_any(m.module, ids)]
        self._join(guard, holders or self.models[-1:], voters, frozenset(ids))

    def add_scheduler(self, scheduler: Any) -> None:
        """Hold it still on a skip of its own optimizer or, if that is not known, of any."""
        own = owners.guards.get(getattr(scheduler, "optimizer", None))
        hold_on_skips(scheduler, [guard.counts for guard in ([own] if own else self._guards)])

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Send a framework's method through ``wrapper(method, *args)`` until this is closed."""
        self.undo.callback(wrap_method(owner, name, wrapper))

    def start(self, voters: Voters, optimizer: Any = None) -> None:
        """Compare policies, run the preflight checks and say what is guarded. A collective.

        The first vote does this if the adapter does not.
        """
        guard = owners.guards.get(optimizer) or next(iter(self._guards))
        self.all_ranks_step |= voters.size > 1
        self.start_voting(guard, voters)
        if self.adapter.runs_forward:  # such a framework has loaded its checkpoint by now
            self.first_step_begins(guard)

    @torch._disable_dynamo
    def check(self, loss: Tensor) -> None:
        backward.check(self._guards, loss)

    @contextlib.contextmanager
    def micro_batch(
        self, batch: Any, replay: Callable[[], Tensor] | None = None
    ) -> Iterator[MicroBatch]:
        """Around a forward pass, and its backward pass if that follows at once."""
        model = self.models[0]
        if replay is not None and model.diagnosis.wants_replay(self.policy):
            replay = functools.partial(RandomState(model.device()).rerun, replay)
        else:
            replay = None
        with forward.micro_batch(model, batch, replay) as micro_batch:
            yield micro_batch

    def note(self, cause: Cause, what_happened: str) -> None:
        """Record a fault that this rank saw on the host. The step will be skipped."""
        self.models[0].open_forward().notes.append((cause, what_happened))

    def abort(self, voters: Voters) -> None:
        """End every optimizer's step for a fault that some rank has noted. A collective."""
        first, *others = self._guards
        first.abort(voters, others)

    def roll_call(self, voters: Voters) -> RollCall:
        """A collective, the first time."""
        return RollCall(side_channel(voters, self.models[0].device()))

    def before_save(self) -> None:
        """Raise if an update has made this rank's weights non-finite. Free of collectives."""
        for guard in self._guards:
            guard.observer.before_save(guard)

    def check_for_later_saves(self) -> Callable[[], None]:
        """Like :meth:`before_save`, for a save after a failure has closed this handle."""
        return functools.partial(check_after_failure, list(self._guards))

    def training_ends(self) -> None:
        """Raise if the run must not end as a success. Free of collectives."""
        for guard in self._guards:
            guard.observer.training_ends(guard)

    def metrics(self) -> dict[str, int]:
        return history.metrics_of(self._distinct_histories())

    def state_dict(self) -> dict[str, Any]:
        return history.saved_state(self._distinct_histories())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        history.load_state(self._distinct_histories(), state)

    def close(self) -> None:
        self.undo.close()
        for guard in self._guards:
            guard.memberships.leave(self)
            if not guard.memberships:
                guard.close()
        self._guards.clear()
        for model in self.models:
            if self in model.handles:
                model.handles.remove(self)

    # The rest is what a guard asks of its entry points.

    def step_number(self) -> int | None:
        return self.adapter.step_number()

    def start_voting(self, guard: Guard, voters: Voters | None) -> None:
        start.start_training(self.adapter, guard, voters)

    def first_step_begins(self, guard: Guard) -> None:
        note_restart(guard, framework_counts=self.step_number() is not None)

    def hear(self, guard: Guard, action: Action) -> None:
        is_torchs = isinstance(guard.backend, OptimizerBackend)
        self.adapter.on_step(guard.backend.optimizer if is_torchs else None, action)  # type: ignore[attr-defined]

    def _join(
        self, guard: Guard, models: list[GuardedModel], voters: Voters | None, ids: frozenset[int]
    ) -> None:
        shared = guard.memberships.history_to_share(self)
        key = models[0], guard.backend.name, hash(ids)
        self._histories[key] = shared or self._histories.get(key) or History()
        guard.memberships.join(Membership(self, self._histories[key], voters))
        self._guards.add(guard)
        if not isinstance(guard.observer, Monitor):
            guard.observer = Monitor()
            guard_own_saves()
        # The outermost entry point's model comes first, since messages are about it.
        guard.models = list(
            dict.fromkeys(guard.models + models if self.is_implicit else models + guard.models)
        )
        for model in models:
            is_first = not model.guards
            model.guards.add(guard)
            watch_forward(model)
            if not model.window_is_open and (is_first or not self.is_implicit):
                model.save_buffers()

    def _distinct_histories(self) -> list[History]:
        return list(dict.fromkeys(self._histories.values()))
