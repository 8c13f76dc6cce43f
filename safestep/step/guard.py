"""``Guard`` decides the steps of one optimizer. ``Adapter`` connects guards to one entry point."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safestep import job
from safestep.comm.voters import ALONE, Voters, key_of
from safestep.events import Event, emit, notices
from safestep.patches import wrap_method
from safestep.policy import Policy
from safestep.runtime import effective_policy, runtime
from safestep.step import diagnosis, early_exit, forward, history, phase
from safestep.step.announce import announce
from safestep.step.decision import APPLY, Action, Decision
from safestep.step.diagnosis import RandomState
from safestep.step.early_vote import EarlyVote
from safestep.step.evidence import ForwardPass, MicroBatch
from safestep.step.faults import Cause
from safestep.step.gradients import Gradients
from safestep.step.history import History
from safestep.step.left_out import LeftOutSteps
from safestep.step.model import GuardedModel, Models, ThisThread
from safestep.step.plan import Backend, Plan
from safestep.step.schedulers import StepCounts
from safestep.step.step import Step
from safestep.step.stop_requests import StopRequests
from safestep.step.vote import Vote
from safestep.step.weak import ByIdentity, WeakList

_is_freed = operator.attrgetter("is_freed")
_current_of = operator.attrgetter("current")
_second = operator.itemgetter(1)


@dataclass
class Facts:
    """What the preflight checks and the messages can use, as far as the framework knows it."""

    tokenizer: Any = None
    loader: Any = None
    deepspeed_config: Mapping[str, Any] | None = None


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

    def abort(self, voters: Voters) -> None:
        """End every optimizer's step for a fault that some rank has noted. A collective."""
        first, *others = self.guards
        first.abort(voters, others)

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

    def before_vote(self, guard: Guard, vote: Vote, is_final: bool) -> None:
        """May set the vote's ``asks_for_checkup`` and ``find_ruined_weights``."""

    def after_vote(self, guard: Guard, vote: Vote, decision: Decision, step: int) -> None:
        """Called on every voter. Collectives need ``vote.is_checkup``."""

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
        # From a higher floor: called before the first vote of some voters, and the first step.
        self.on_start: Callable[[Guard, Voters | None], None] = lambda *_: None
        self.on_first_step: Callable[[Guard], None] = lambda _: None
        self.has_begun = self.has_voted = False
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
        self._left_out: LeftOutSteps | None = None
        self._made_at = self._voted_at = time.monotonic()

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
        setup = (
            models.generation,
            len(models.wrappers.references),
            runtime.policy,
            job.world_size(),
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

    def has_news(self, voters_key: object) -> bool:
        """Whether the next vote must exchange reports, whatever the step's evidence shows."""
        is_shared = self.history.shared_with in (None, voters_key)
        return self.step.inherits_skip or self.observer.is_checkup_due or not is_shared

    def will_vote(self) -> bool:
        """Whether what this rank alone has seen is likely to reach every rank that it concerns."""
        plan = self.update_plan()
        return plan.has_voters and plan.can_vote and self.thread is not None and not self.is_passive

    def will_vote_on_indices(self) -> bool:
        if not self.will_vote():
            return False
        if self.plan.is_alone and self.policy.on_bad_index == "raise":
            # A script that has only made an optimizer need not be about to train.
            may_not_train = not self.has_voted and self.adapter.is_implicit
            # A CPU's kernel raises an error that the script can catch.
            return not may_not_train and self.plan.device.type != "cpu"
        return True

    def forward_begins(self) -> None:
        if self.thread is None:
            return
        self.thread = threading.get_ident()
        if not self.has_begun:
            self._begin()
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
        if not any(map(_is_freed, self.models)):
            return False
        self.models = [model for model in self.models if not model.is_freed] or self.models
        return True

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

    def vote(self, gradients: Gradients, is_final: bool = True, may_wait: bool = False) -> Action:
        """End the step, on every voter. After a skip or a raise, nothing of it is left.

        Unless ``is_final``, another vote follows, and a good step is not counted yet. With
        ``may_wait``, the caller calls :meth:`update_was_launched` afterwards. The caller has
        updated the plan, and keeps dynamo out.
        """
        self.thread = threading.get_ident()
        if not self.has_begun:  # compiled code may not have told of its forward pass
            self._begin()
        voters, policy, step, early = self.voters(), self.policy, self.step, self.early_vote
        if early is not None and early.voters is voters and step.is_in_early_vote:
            key: tuple[str, ...] | None = early.key
        else:
            key = None if voters is None else () if self.plan.is_alone else voters.key
        if key and runtime[early_exit.RunningStep].exits is not None:
            early_exit.attend(voters)
        phase.enter("vote", number := self.step_number())
        step.seal(self.forwards())
        peers = self._peers(key) if step.is_shared() else []
        others: Sequence[Gradients] = ()
        if peers and voters is not None and not (gradients.is_scaled or gradients.is_spent):
            others = list(filter(None, (peer.backend.gradients() for peer in peers)))

        quiet_vote = None
        if key and not self.plan.all_ranks_call_step:
            voters, quiet_vote = self._read_early_vote(gradients, peers, others)
            key = None if voters is None or early is None else early.key
        # Delay start-up until there are gradients or voters.
        is_new = quiet_vote is None and (key, policy) not in self.started
        if is_new and (voters is not None or gradients.by_parameter()):
            self.on_start(self, voters)
        vote = quiet_vote or self._prepare(gradients, voters, key, peers, others)
        vote.is_final = is_final
        self.observer.before_vote(self, vote, is_final)
        if is_final and (requests := runtime[StopRequests]).polls:
            vote.stop_causes = requests.to_carry(None if voters is None else voters.size)
        decision = vote.hold() if quiet_vote is None else APPLY
        action = self._conclude(vote, decision, peers, number, may_wait)
        phase.enter("optimizer")
        return action

    def update_was_launched(self) -> None:
        """The health checks run now, while the device is busy."""
        if self.unobserved is not None:
            (vote, number), self.unobserved = self.unobserved, None
            self.observer.after_vote(self, vote, APPLY, number)

    @torch._disable_dynamo
    def abort(self, voters: Voters, peers: Iterable[Guard] = ()) -> None:
        """End the step without an update. All voters must call this, and one must have a note."""
        self.update_plan()
        phase.enter("vote", number := self.step_number())
        self.step.seal(self.forwards())
        self.step.inherits_skip = False
        is_open = bool(self.step.backwards)
        vote = self._prepare(self.backend.gradients(), voters, voters.key, peers := list(peers))
        self.observer.before_vote(self, vote, is_final=True)
        self._conclude(vote, vote.compare_reports(), peers, number)
        # The script may go on to step(). An engine's gradients can be cleared only there.
        self.step.inherits_skip = is_open or self.backend.can_clear_gradients
        self.inherited_voters = vote.step.reduced_over
        phase.enter("between steps")

    def abandon_if_cleared(self) -> None:
        if not (step := self.step).gradients_were_cleared(self.backend.parameters):
            return
        try:
            # Another optimizer may have taken over, as LBFGS often does from Adam.
            if not (step.is_shared() and runtime[ThisThread].votes):
                if self._left_out is None:
                    self._left_out = LeftOutSteps(self.models[0].name, self.backend.name)
                self._left_out.count(step, self.has_voted, self.policy, self.plan.device)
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
        self.step.seal(self.forwards())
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
        return Plan(
            setup,
            layout,
            self.backend.device(),
            is_meta=any(each.is_meta for each in self.backend.parameters()[:1]),
            is_alone=is_alone,
            can_vote=layout.can_vote(),
            voters=named or layout.voters,
            has_voters=bool(named or layout.name or is_alone),
            all_ranks_call_step=named is not None or any(m.all_ranks_step() for m in self.models),
            records_losses=any(each.records_losses for each in self.adapters),
            step_listeners=[each.on_step for each in self.adapters if _overrides(each, "on_step")],
        )

    def _read_early_vote(
        self, gradients: Gradients, peers: list[Guard], others: Sequence[Gradients]
    ) -> tuple[Voters | None, Vote | None]:
        """Returns the ranks that can be asked now, and the vote if there is nothing to ask."""
        if (early := self.early_vote) is None:
            return None, None
        early.steps += 1
        if self.policy in map(_second, self.started):
            vote = self._prepare(gradients, early.voters, early.key, peers, others)
            if vote.is_quiet(early.total):
                return early.voters, vote
        if early.have_all_called_step():
            return early.voters, None
        emit(
            Event(
                f"not every rank has called {self.backend.name}.step() after the same backward "
                "pass. In such a step, each rank skips only if its own gradients are not finite.",
                notices.UNGUARDED,
            )
        )
        return None, None

    def _begin(self) -> None:
        self.has_begun = True
        self.on_first_step(self)

    def _peers(self, voters_key: object) -> list[Guard]:
        """The other optimizers that have seen nothing but this step's losses."""
        evidence = {*self.step.backwards, *self.step.losses}
        return [
            guard
            for guard in runtime[Guards].here()
            if guard is not self
            and guard.step.is_part_of(evidence)
            and (guard.step.losses or guard.step.is_pipelined or guard.models[0] in self.models)
            and guard._voters_key() == voters_key
            and (guard.policy is self.policy or guard.policy == self.policy)
        ]

    def _voters_key(self) -> object:
        return () if self.update_plan().is_alone else key_of(self.voters())

    def _prepare(
        self,
        gradients: Gradients | None,
        voters: Voters | None,
        key: tuple[str, ...] | None,
        peers: list[Guard],
        others: Sequence[Gradients] = (),
    ) -> Vote:
        step = self.step
        for peer in peers:
            step.add_forwards(peer.step.forwards)
        if voters is None:
            step.losses = []  # no rank may act on what the others cannot know
        name_first_of = functools.partial(_name_first_of, [self, *peers])
        return Vote(
            step,
            gradients,
            voters or ALONE,
            key or (),
            self.plan.device,
            self.policy,
            self.history,
            name_first_of,
            others,
            is_isolated=voters is None,
        )

    def _conclude(
        self,
        vote: Vote,
        decision: Decision,
        peers: list[Guard],
        number: int,
        may_wait: bool = False,
    ) -> Action:
        vote.ended_at = time.perf_counter()
        policy, history, discards = vote.policy, vote.history, decision.discards
        is_counted = vote.is_final or decision.action is not Action.APPLY
        if decision.history is not None and is_counted:
            history.adopt(decision.history)
        elif is_counted:
            history.count_update(vote.norm, policy)
        if is_counted:
            # Ranks that do not step together have no use for one history.
            steps_apart = vote.is_isolated and self.early_vote is not None
            history.shared_with = None if steps_apart else vote.voters_key
        try:
            if discards:
                self._discard(vote, decision, peers)
            if decision.fault is not None:
                diagnosis.examine(decision.fault, vote, number, self.models[0], self.is_sharded())
        finally:
            self._end(vote, decision, peers)
        if not vote.is_final:
            self.inherited_voters = vote.step.reduced_over
        self.counts.taken += is_counted and vote.has_gradients and not discards
        self.counts.skipped += discards
        if may_wait and decision is APPLY and self.observer.can_wait_for_update:
            self.unobserved = vote, number
        else:
            self.observer.after_vote(self, vote, decision, number)
        if decision.fault is not None and (
            error := announce(decision, number, policy, vote.voters, self._label(peers))
        ):
            phase.enter("between steps")
            raise error
        for on_step in self.plan.step_listeners:
            on_step(self.backend.optimizer, decision.action)
        return decision.action

    def _discard(self, vote: Vote, decision: Decision, peers: list[Guard]) -> None:
        if vote.gradients is not None:
            vote.gradients.discard()
        if decision.fault is None:
            return  # the optimizer that met the fault has put everything back
        for gradients in filter(None, (peer.backend.gradients() for peer in peers)):
            gradients.discard()
        for guard in (self, *peers):
            if guard.step.restore_reduction_state is not None:
                guard.step.restore_reduction_state()
        own = _models_of([self, *peers])
        # A model that took no gradient, such as a frozen critic, may have met the NaN too.
        for model in _models_of([self, *runtime[Guards].here()]):
            if model in own or model.window_is_open:
                model.buffers.restore(only_non_finite=model not in own)

    def _end(self, vote: Vote, decision: Decision, peers: list[Guard]) -> None:
        """The one clean-up after a vote or an abort."""
        runtime[ThisThread].votes += 1
        self.has_voted, self._voted_at = True, time.monotonic()
        self.step, self.inherited_voters, self._left_out = Step(), None, None
        for peer in peers:
            peer.inherited_voters = peer.step.reduced_over
            peer.step, peer._left_out = Step(), None
            peer.step.inherits_skip = decision.discards
            # Its own vote still needs the norms from before clipping.
            peer.step.last_backward = vote.step.last_backward
        if decision.fault is not None and "index" in decision.fault.details:
            for each in vote.step.forwards:
                each.indices.clear()
        ended = set(vote.step.forwards)
        for model in _models_of([self, *peers]) if peers else self.models:
            if model.current in ended:
                model.current = None
            if model.window_is_open or vote.step.backwards or vote.step.losses:
                model.close_window()

    def _label(self, peers: list[Guard]) -> str | None:
        """How messages name this optimizer, if there are several."""
        # A sweep's earlier optimizers may not have been freed yet.
        guards = [each for each in runtime[Guards].here() if not each._rests_since(self._made_at)]
        others = (each for each in guards if each is not self)
        if not peers and not any(each.has_voted or each.is_in_a_step() for each in others):
            return None
        return f"number {guards.index(self) + 1}, {self.describe()}"

    def _rests_since(self, moment: float) -> bool:
        return self.has_voted and self._voted_at < moment and not self.is_in_a_step()


def _models_of(guards: list[Guard]) -> list[GuardedModel]:
    return list(dict.fromkeys(itertools.chain.from_iterable(each.models for each in guards)))


def _overrides(adapter: Adapter, method: str) -> bool:
    return getattr(type(adapter), method) is not getattr(Adapter, method)


def _name_first_of(guards: list[Guard], parameters: list[Tensor]) -> tuple[int, str] | None:
    return next(filter(None, (model.first_of(parameters) for model in _models_of(guards))), None)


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
