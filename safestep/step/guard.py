"""``Guard`` follows the steps of one optimizer. ``Adapter`` connects guards to one entry point.

``ending.py`` ends a guard's step with a vote.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from safestep import job
from safestep.comm.voters import ALONE, Voters, key_of
from safestep.events import Event, emit, notices
from safestep.patches import wrap_method
from safestep.policy import Policy
from safestep.runtime import effective_policy, runtime
from safestep.step import forward, history
from safestep.step.decision import Action, Decision
from safestep.step.diagnosis import RandomState
from safestep.step.early_vote import EarlyVote
from safestep.step.evidence import ForwardPass, MicroBatch
from safestep.step.faults import Cause
from safestep.step.history import History
from safestep.step.left_out import LeftOutSteps
from safestep.step.model import GuardedModel, Models, ThisThread
from safestep.step.plan import Backend, Plan
from safestep.step.schedulers import StepCounts
from safestep.step.step import Step
from safestep.step.vote import Vote
from safestep.step.weak import ByIdentity, WeakList

_current_of = operator.attrgetter("current")
_second = operator.itemgetter(1)


@dataclass
class Facts:
    """What the preflight checks and the messages can use, as far as the framework knows it."""

    tokenizer: Any = None
    loader: Any = None
    deepspeed_config: Mapping[str, Any] | None = None
    # The learning rate, as the run that this one resumes has last logged it.
    last_logged_rate: float | None = None


class Adapter:
    """One entry point: a ``protect``, a ``train()``, a ``fit()``, an ``Accelerator`` or an engine.

    A subclass overrides what its framework knows better than a hand-written loop, and reports the
    framework's events with the other methods. ``integrations/attach.py`` gives it its models and
    optimizers. Several adapters may share a guard, and the last one to leave closes it.
    """

    name = "PyTorch"
    # Whether the framework calls the model, within micro_batch().
    runs_forward = False
    # Whether micro_batch() is given a function that computes the loss again.
    can_replay = False
    # Whether a loss counts that reaches backward() without going through check_loss().
    records_losses = True
    # Whether only patch_all() asked for the guard, and no framework or call of the user's.
    is_implicit = False

    def __init__(self, policy: Policy | None = None, default_policy: Policy | None = None) -> None:
        """``policy`` is given only if the user chose one for this entry point."""
        self.chosen_policy = policy
        # Whether several ranks have started together, and so must all call each step().
        self.all_ranks_step = False
        # What is put here is undone by close().
        self.undo = contextlib.ExitStack()
        self.models: list[GuardedModel] = []
        self.guards: WeakList[Guard] = WeakList()
        # An optimizer that is rebuilt over the same parameters goes on with the same history.
        self.histories: dict[tuple[GuardedModel, str, int], History] = {}
        self._default_policy = effective_policy(policy or default_policy)
        runtime[Guards].adapters.add(self)

    def facts(self) -> Facts:
        """Called once, when training starts."""
        return Facts()

    def step_number(self) -> int | None:
        """The framework's number for the current step, from 1. ``None`` leaves it to the guard."""
        return None

    def on_step(self, optimizer: Any, action: Action) -> None:
        """Called on every rank after each vote that did not raise, before the update."""

    @property
    def policy(self) -> Policy:
        return self.chosen_policy or runtime.policy or self._default_policy

    def choose_policy(self, policy: Policy | None) -> None:
        """``None`` keeps the earlier choice."""
        self.chosen_policy = policy or self.chosen_policy
        for guard in self.guards:
            guard.settle_adapters()

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Send a framework's method through ``wrapper(method, *args)`` until this is closed."""
        self.undo.callback(wrap_method(owner, name, wrapper))

    def micro_batch(
        self, batch: Any, replay: Callable[[], Tensor] | None = None
    ) -> contextlib.AbstractContextManager[MicroBatch]:
        """Around a forward pass, and its backward pass if that follows at once."""
        model = self.models[0]
        if replay is not None and model.wants_replay(self.policy):
            rerun = functools.partial(RandomState(model.device()).rerun, replay)
            return forward.micro_batch(model, batch, rerun)
        return forward.micro_batch(model, batch, None)

    def note(self, cause: Cause, what_happened: str) -> None:
        """Record a fault that this rank saw on the host. The step will be skipped."""
        self.models[0].open_forward().notes.append((cause, what_happened))

    def before_save(self) -> None:
        """Raise if an update has made this rank's weights non-finite. Free of collectives."""
        for guard in self.guards:
            guard.observer.before_save(guard)

    def training_ends(self) -> None:
        """Raise if the run must not end as a success. Free of collectives."""
        for guard in self.guards:
            guard.observer.training_ends(guard)

    def metrics(self) -> dict[str, int]:
        return history.metrics_of(self._distinct_histories())

    def state_dict(self) -> dict[str, Any]:
        return history.saved_state(self._distinct_histories())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        history.load_state(self._distinct_histories(), state)

    def close(self) -> None:
        self.undo.close()
        for guard in self.guards:
            guard.leave(self)
        self.guards.clear()
        for model in self.models:
            if self in model.adapters:
                model.adapters.remove(self)
                runtime[Models].generation += 1

    def _distinct_histories(self) -> list[History]:
        return list(dict.fromkeys(self.histories.values()))


class Observer:
    """What a guard tells its health checks, which do not hold it. See ``health/``."""

    # Whether after_vote() may come after the update has been launched, if the vote was quiet.
    can_wait_for_update = False
    # Whether the next update is due for a health checkup.
    is_checkup_due = False

    def ruined_weights(self, guard: Guard) -> str | None:
        """After an alarm: which weights an earlier update has made non-finite, if that matters."""

    def after_vote(self, guard: Guard, vote: Vote, decision: Decision, step: int) -> None:
        """Called on every voter. Collectives need ``vote.is_checkup``."""

    def after_error(self, guard: Guard, error: Exception, roots: Sequence[Tensor] = ()) -> None:
        """A forward pass, or a backward pass from ``roots``, has failed. Free of collectives."""

    def before_save(self, guard: Guard) -> None:
        """Raises if the weights must not be saved. Free of collectives."""

    def training_ends(self, guard: Guard) -> None:
        """Raises if the run must not count as a success. Free of collectives."""


class Guard:
    """It lives as long as its optimizer or engine, or until its last adapter leaves."""

    # Set by settle_adapters().
    adapter: Adapter
    history: History
    policy: Policy

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.models: list[GuardedModel] = []
        # In the order of joining, with an implicit one first. Each has its history, and the
        # voters that it has named.
        self.adapters: dict[Adapter, tuple[History, Voters | None]] = {}
        self.named_voters: Voters | None = None
        self.plan = Plan()
        self.step = Step()
        self.counts = StepCounts()
        self.observer = Observer()
        # From a higher layer: called before the first vote of some voters, and the first step.
        self.on_start: Callable[[Guard, Voters | None], None] = lambda *_: None
        self.on_first_step: Callable[[Guard], None] = lambda _: None
        self.has_begun = self.has_voted = self.has_freed_model = False
        # The voters and policies that training has started with.
        self.started: list[tuple[object, Policy]] = []
        # The thread that trains. None in a forked process, until it trains too.
        self.thread: int | None = threading.get_ident()
        self.undo = contextlib.ExitStack()
        # Set where votes proved impossible. Steps are then as they are without safestep.
        self.is_passive = False
        # The vote that the last backward pass began, where step() is no place for a collective.
        self.early_vote: EarlyVote | None = None
        # The voters of a step that another optimizer on the same loss has ended.
        self.inherited_voters: Voters | None = None
        # A quiet vote and its step's number, until the update has been launched.
        self.unobserved: tuple[Vote, int] | None = None
        self.left_out: LeftOutSteps | None = None
        self.made_at = self.voted_at = time.monotonic()

    def join(self, adapter: Adapter, history: History, voters: Voters | None) -> None:
        """Without ``voters``, each step is decided by the ranks that reduced its gradients."""
        self.adapters.pop(adapter, None)
        new = {adapter: (history, voters)}
        self.adapters = new | self.adapters if adapter.is_implicit else self.adapters | new
        adapter.guards.add(self)
        self.settle_adapters()

    def leave(self, adapter: Adapter) -> None:
        self.adapters.pop(adapter, None)
        if self.adapters:
            self.settle_adapters()
        else:
            self.close()

    def settle_adapters(self) -> None:
        """The latest adapter wins, among those that have chosen a policy or named voters."""
        self.adapter = next(reversed(self.adapters))
        self.history = self.adapters[self.adapter][0]
        self.named_voters = next(filter(None, map(_second, reversed(self.adapters.values()))), None)
        self._adapter_numbers_steps = _overrides(self.adapter, "step_number")
        self._settle_policy()
        self.plan.setup = ()  # so update_plan() makes a new one
        runtime[Guards].generation += 1

    def update_plan(self, parameters: list[Tensor] | None = None) -> Plan:
        """Call it as a forward pass, a backward pass or an update begins.

        Models are often wrapped, moved and given new parameters after the optimizer is made.
        A caller that has just read the back end's ``parameters`` may pass them.
        """
        models = runtime[Models]
        parameters = self.backend.parameters() if parameters is None else parameters
        world = job.world_group()
        setup = (
            models.generation,
            len(models.wrappers.references),
            runtime.policy,
            None if world is None else weakref.ref(world),
            parameters[0].device if parameters else None,
            list(map(id, parameters)),
        )
        if setup != self.plan.setup:
            self.plan = self._make_plan(setup)
        return self.plan

    def describe(self) -> str:
        return f"{self.backend.name} over {self.models[0].part_with(self.backend.parameters())}"

    def step_number(self) -> int:
        number = self.adapter.step_number() if self._adapter_numbers_steps else None
        return number or self.history.budget.steps + 1

    def is_sharded(self) -> bool:
        return self.update_plan().layout.is_sharded

    def forwards(self) -> list[ForwardPass]:
        return list(filter(None, map(_current_of, self.models)))

    def is_in_a_step(self) -> bool:
        return bool(self.step.backwards or self.forwards())

    def voters(self) -> Voters | None:
        """Who would vote now. None if there are other ranks, and they may not be in step."""
        plan = self.plan
        if not plan.can_vote:
            return None
        voters = plan.voters or self.step.reduced_over or self.inherited_voters
        return voters or (ALONE if plan.is_alone else None)

    def will_vote(self, on_indices: bool = False) -> bool:
        """Whether what this rank alone has seen is likely to reach every rank that it concerns."""
        plan = self.update_plan()
        if on_indices and plan.is_alone and self.policy.on_bad_index == "raise":
            # A script that has only made an optimizer need not be about to train.
            may_not_train = not self.has_voted and self.adapter.is_implicit
            # A CPU's kernel raises an error that the script can catch.
            if may_not_train or plan.device_type == "cpu":
                return False
        return plan.has_voters and plan.can_vote and self.thread is not None and not self.is_passive

    def begin(self) -> None:
        """Call it when the first step begins."""
        self.has_begun = True
        self.on_first_step(self)

    def forward_begins(self) -> None:
        if self.thread is None:
            return
        self.thread = threading.get_ident()
        if not self.has_begun:
            self.begin()
        if self.step.backwards:
            self.abandon_if_cleared()
        if self.step.inherits_skip:
            self.new_work_begins()
        if self.step.forwards:
            self.step.limit_kept_batches(saves_them=self.models[0].wants_batches(self.policy))

    def new_work_begins(self) -> None:
        """An inherited skip has cleared the gradients, so nothing of its fault is left."""
        if self.backend.can_clear_gradients:
            self.step.inherits_skip = False

    def forget_freed_models(self) -> bool:
        """Returns whether there were any. The last model stays, for its name."""
        alive = [model for model in self.models if not model.is_freed]
        had_any, self.has_freed_model = len(alive) < len(self.models), not alive
        self.models = alive or self.models
        return had_any

    def close(self) -> None:
        self.undo.close()
        self.is_passive, self.step = True, Step()
        for model in self.models:
            model.guards.discard(self)
            if not model.guards:
                model.warn_of_unvoted()
                model.window_is_open = False

    def sleep(self) -> None:
        self.thread, self.step = None, Step()
        for model in self.models:
            model.current = None

    def abandon_if_cleared(self) -> None:
        if not (step := self.step).gradients_were_cleared(self.backend.parameters):
            return
        try:
            # Another optimizer may have taken over, as LBFGS often does from Adam.
            if not (step.is_shared() and runtime[ThisThread].votes):
                if self.left_out is None:
                    self.left_out = LeftOutSteps(self.models[0].name, self.backend.name)
                self.left_out.count(step, self.has_voted, self.policy, self.plan.device)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """End the step on this rank alone, since the script has. Buffers stay as it left them."""
        step = self.step
        self.step = Step(loss for loss in step.checked if not loss.passed_over)
        for model in self.models:
            if model.current is None or model.current.has_backward:
                model.current = None
                model.close_window()
        for each in step.forwards:
            if fault := each.indices.first_fault():
                self.models[0].report_unvoted(fault, each)
                each.indices.clear()

    def give_up(self, why: str) -> None:
        """Leave this optimizer's steps as they are without safestep."""
        if not self.is_passive:
            self.is_passive = True
            text = f"steps of {self.backend.name} are not guarded, as {why}."
            emit(Event(text, notices.UNGUARDED))
        self.step.seal(self.models)
        self.abandon()
        for model in self.models:
            model.current = None

    def _settle_policy(self) -> None:
        chosen = (each.chosen_policy for each in reversed(self.adapters))
        self.policy = next(filter(None, chosen), None) or self.adapter.policy
        for model in self.models:
            model.drops_micro_batches |= self.policy.on_invalid == "drop"

    def _make_plan(self, setup: tuple[object, ...]) -> Plan:
        self._settle_policy()
        runtime[Guards].generation += 1
        layout, named, is_alone = self.backend.layout(), self.named_voters, job.world_size() == 1
        voters, device = named or layout.voters, self.backend.device()
        return Plan(
            setup,
            layout,
            device,
            device.type,
            is_meta=any(each.is_meta for each in self.backend.parameters()[:1]),
            is_alone=is_alone,
            can_vote=layout.can_vote(),
            voters=voters,
            voters_key=() if is_alone else key_of(voters),
            has_voters=bool(named or layout.name or is_alone),
            all_ranks_call_step=named is not None or any(m.all_ranks_step() for m in self.models),
            records_losses=any(each.records_losses for each in self.adapters),
            step_listeners=[each.on_step for each in self.adapters if _overrides(each, "on_step")],
        )


def _overrides(adapter: Adapter, method: str) -> bool:
    return getattr(type(adapter), method) is not getattr(Adapter, method)


class Guards:
    """The process's guards and adapters. All are held weakly."""

    def __init__(self) -> None:
        # By optimizer or DeepSpeed engine, which thereby keeps its guard alive.
        self.by_optimizer: ByIdentity[Guard] = ByIdentity()
        # Rises with each new plan.
        self.generation = 0
        self.adapters: WeakList[Adapter] = WeakList()
        self.by_accelerator: ByIdentity[Adapter] = ByIdentity()
        # Asked about an optimizer that steps without a guard, and those that it has turned down.
        self.adopt_optimizer: Callable[[Any], Guard | None] | None = None
        self.unguarded_optimizers: WeakList[Any] = WeakList()
        # Every optimizer, guarded or not, and whether those from before safestep are among them.
        self.optimizers: WeakList[Any] = WeakList()
        self.knows_older_optimizers = False

    def here(self) -> list[Guard]:
        """Those that this thread trains with."""
        thread = threading.get_ident()
        return [guard for guard in list(self.by_optimizer.by_id.values()) if guard.thread == thread]

    def close(self) -> None:
        for adapter in self.adapters:
            adapter.close()
        self.by_optimizer.clear()
        self.by_accelerator.clear()
        self.unguarded_optimizers.clear()

    def after_fork(self) -> None:
        """A loader's worker inherits an open step, and will never vote on it."""
        for guard in self.by_optimizer.values():
            guard.sleep()


def close_all() -> None:
    """Stop guarding. Steps are then as they are without safestep."""
    runtime[Guards].close()
    runtime[Models].close()
