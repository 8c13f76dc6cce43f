"""One optimizer's guard: its history, its current step, and the three ways in which a step ends."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterable

import torch
from torch import Tensor

from safestep import job
from safestep.comm.voters import ALONE, Voters, key_of
from safestep.events.notices import say_unguarded
from safestep.policy import Policy
from safestep.step import early_exit, phase
from safestep.step.announce import announce
from safestep.step.backend import Backend
from safestep.step.decision import APPLY, Action, Decision
from safestep.step.early_vote import EarlyVote
from safestep.step.evidence import ForwardPass
from safestep.step.gradients import Gradients
from safestep.step.history import History
from safestep.step.membership import Memberships
from safestep.step.model import GuardedModel
from safestep.step.owners import owners
from safestep.step.schedulers import StepCounts
from safestep.step.step import Step
from safestep.step.stop_requests import requests
from safestep.step.vote import Vote

# So many steps may be given up before the first vote, and not show that none is coming.
_MOST_ABANDONED_AT_THE_START = 100


class Observer:
    """What a guard tells its health checks, which do not hold it. See ``health/``."""

    def wants_checkup(self) -> bool:
        """Whether the next update is due for a health checkup."""
        return False

    def before_vote(self, guard: Guard, vote: Vote, is_final: bool) -> None:
        """May set the vote's ``asks_for_checkup`` and ``find_ruined_weights``."""

    def after_vote(self, guard: Guard, vote: Vote, decision: Decision, step: int) -> None:
        """Called on every voter, before the update. Collectives need ``vote.is_checkup``."""

    def before_save(self, guard: Guard) -> None:
        """Raises if the weights must not be saved. Free of collectives."""

    def training_ends(self, guard: Guard) -> None:
        """Raises if the run must not count as a success. Free of collectives."""


class Guard:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.models: list[GuardedModel] = []
        self.memberships = Memberships()
        self.step = Step()
        self.counts = StepCounts()
        self.observer = Observer()
        self.has_begun = self.has_voted = False
        # The voters and policies that training has started with.
        self.started: list[tuple[object, Policy]] = []
        # The thread that trains. None in a forked process, until it trains too.
        self.thread: int | None = threading.get_ident()
        self.undo = contextlib.ExitStack()
        # Set where votes proved impossible. Steps are then as they are without safestep.
        self.is_passive = False
        # The voters of a step that another optimizer on the same loss has ended.
        self._inherited_voters: Voters | None = None
        # The vote that the last backward pass began, where step() is no place for a collective.
        self.early_vote: EarlyVote | None = None
        self._abandoned = self._unvoted_updates = 0
        self._made_at = self._voted_at = time.monotonic()

    @property
    def policy(self) -> Policy:
        return self.memberships.policy()

    @property
    def history(self) -> History:
        return self.memberships[-1].history

    def describe(self) -> str:
        return f"{self.backend.name} over {self.models[0].part_with(self.backend.parameters())}"

    def step_number(self) -> int:
        return self.memberships[-1].entry_point.step_number() or self.history.budget.steps + 1

    def is_sharded(self) -> bool:
        return self.backend.layout().is_sharded

    def forwards(self) -> list[ForwardPass]:
        return [model.current for model in self.models if model.current is not None]

    def is_in_a_step(self) -> bool:
        return bool(self.step.backwards or self.forwards())

    def voters(self) -> Voters | None:
        """Who would vote now. None if there are other ranks, and they may not be in step."""
        layout = self.backend.layout()
        if not layout.can_vote():
            return None
        shown = layout.voters or self.step.reduced_over or self._inherited_voters
        voters = self.memberships.named_voters() or shown
        return voters or (ALONE if job.world_size() == 1 else None)

    def all_ranks_call_step(self) -> bool:
        """Whether a framework, or the contract of ``protect``, brings every voter to the update."""
        named = self.memberships.named_voters()
        return named is not None or any(model.all_ranks_step() for model in self.models)

    def has_news(self, voters: Voters) -> bool:
        """Whether the next vote must exchange reports, whatever the step's evidence shows."""
        is_shared = self.history.shared_with in (None, voters.key)
        return self.step.inherits_skip or self.observer.wants_checkup() or not is_shared

    def will_be_heard(self) -> bool:
        """Whether what this rank alone has seen is likely to reach every rank that it concerns."""
        layout = self.backend.layout()
        has_voters = self.memberships.named_voters() or layout.name or job.world_size() == 1
        return (
            self.thread is not None
            and not self.is_passive
            and layout.can_vote()
            and bool(has_voters)
        )

    def will_vote_on_indices(self) -> bool:
        if job.world_size() == 1 and self.policy.on_bad_index == "raise":
            # A script that has only made an optimizer need not be about to train.
            may_not_train = not self.has_voted and self.memberships[-1].entry_point.is_implicit
            # A CPU's kernel raises an error that the script can catch.
            if may_not_train or self.backend.device().type == "cpu":
                return False
        return self.will_be_heard()

    def forward_begins(self) -> None:
        if self.thread is None:
            return
        self.thread = threading.get_ident()
        if not self.has_begun:
            self._begin()
        self.abandon_if_cleared()
        self.new_work_begins()
        if self.step.forwards and not self.models[0].diagnosis.wants_batches(self.policy):
            self.step.limit_kept_batches()

    def new_work_begins(self) -> None:
        """An inherited skip has cleared the gradients, so nothing of its fault is left."""
        if self.backend.can_clear_gradients:
            self.step.inherits_skip = False

    def backward_was_seen(self) -> None:
        self.new_work_begins()
        self._inherited_voters = None

    def start(self, voters: Voters | None) -> None:
        self.memberships[-1].entry_point.start_voting(self, voters)

    def forget_freed_models(self) -> bool:
        """Returns whether there were any. The last model stays, for its name."""
        if len(self.models) == 1:
            return self.models[0].module is None
        alive = [model for model in self.models if model.module is not None]
        has_lost = len(alive) < len(self.models)
        self.models = alive or self.models
        return has_lost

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

    def vote(self, gradients: Gradients, is_final: bool = True) -> Action:
        """End the step, on every voter. After a skip or a raise, nothing of it is left.

        Unless ``is_final``, another vote follows, and a good step is not counted yet. The caller
        keeps dynamo out.
        """
        self.thread = threading.get_ident()
        if not self.has_begun:  # compiled code may not have told of its forward pass
            self._begin()
        voters, policy = self.voters(), self.policy
        has_others = voters is not None and voters.size > 1
        if has_others and owners.here.early_exits is not None:
            early_exit.attend(voters)
        phase.enter("vote", number := self.step_number())
        self.step.seal(self.forwards())
        peers = self._peers(key_of(voters), policy)
        others: list[Gradients] = []
        if peers and voters is not None and not (gradients.is_scaled or gradients.is_spent):
            others = list(filter(None, (peer.backend.gradients() for peer in peers)))

        quiet_vote = None
        if has_others and not self.all_ranks_call_step():
            voters, quiet_vote = self._read_early_vote(gradients, others, policy, peers)
        # Delay start-up until there are gradients or voters.
        is_new = quiet_vote is None and (key_of(voters), policy) not in self.started
        if is_new and (voters is not None or gradients.by_parameter()):
            self.start(voters)
        vote = quiet_vote or self._prepare(gradients, voters, policy, peers, others)
        self.observer.before_vote(self, vote, is_final)
        if is_final and requests.polls:
            vote.stop_causes = requests.to_carry(None if voters is None else voters.size)
        decision = vote.hold() if quiet_vote is None else APPLY
        action = self._conclude(vote, decision, peers, number, is_final)
        phase.enter("optimizer")
        return action

    @torch._disable_dynamo
    def abort(self, voters: Voters, peers: Iterable[Guard] = ()) -> None:
        """End the step without an update. All voters must call this, and one must have a note."""
        phase.enter("vote", number := self.step_number())
        self.step.seal(self.forwards())
        self.step.inherits_skip = False
        is_open = bool(self.step.backwards)
        vote = self._prepare(self.backend.gradients(), voters, self.policy, peers := list(peers))
        self.observer.before_vote(self, vote, is_final=True)
        self._conclude(vote, vote.compare_reports(), peers, number, is_final=True)
        # The script may go on to step(). An engine's gradients can be cleared only there.
        self.step.inherits_skip = is_open or self.backend.can_clear_gradients
        self._inherited_voters = vote.step.reduced_over
        phase.enter("between steps")

    def abandon_if_cleared(self) -> None:
        if self.step.gradients_were_cleared(self.backend.parameters):
            self._count_abandoned()
            self.abandon()

    def abandon(self) -> None:
        """End the step on this rank alone, since the script has. Buffers stay as it left them."""
        step = self.step
        self.step = Step(loss for loss in step.checked if not loss.passed_over)
        for model in self.models:
            if model.current is None or model.current.has_backward:
                model.current = None
                model.close_window()
        for forward in step.forwards:
            if fault := forward.indices.first_fault():
                self.models[0].report_unvoted(fault, forward)
                forward.indices.clear()

    def give_up(self, why: str) -> None:
        """Leave this optimizer's steps as they are without safestep."""
        if not self.is_passive:
            self.is_passive = True
            say_unguarded(f"steps of {self.backend.name} are not guarded, as {why}")
        self.step.seal(self.forwards())
        self.abandon()
        for model in self.models:
            model.current = None

    def _read_early_vote(
        self, gradients: Gradients, others: list[Gradients], policy: Policy, peers: list[Guard]
    ) -> tuple[Voters | None, Vote | None]:
        """Returns the ranks that can be asked now, and the vote if there is nothing to ask."""
        if (early := self.early_vote) is None:
            return None, None
        early.steps += 1
        if any(started == policy for _, started in self.started):
            vote = self._prepare(gradients, early.voters, policy, peers, others)
            if vote.is_quiet(early.total):
                return early.voters, vote
        if early.have_all_called_step():
            return early.voters, None
        say_unguarded(
            f"not every rank has called {self.backend.name}.step() after the same backward pass. "
            "In such a step, each rank skips only if its own gradients are not finite"
        )
        return None, None

    def _begin(self) -> None:
        self.has_begun = True
        self.memberships[-1].entry_point.first_step_begins(self)

    def _peers(self, voters_key: object, policy: Policy) -> list[Guard]:
        """The other optimizers that have seen nothing but this step's losses."""
        if not (self.step.backwards or self.step.losses) or not self.step.is_shared():
            return []
        return [
            guard
            for guard in owners.guards_here()
            if guard is not self
            and guard.step.is_part_of(self.step)
            and (guard.step.losses or guard.step.is_pipelined or guard.models[0] in self.models)
            and key_of(guard.voters()) == voters_key
            and (guard.policy is policy or guard.policy == policy)
        ]

    def _prepare(
        self,
        gradients: Gradients | None,
        voters: Voters | None,
        policy: Policy,
        peers: list[Guard],
        others: Iterable[Gradients] = (),
    ) -> Vote:
        step = self.step
        if peers:
            theirs = (each for peer in peers for each in peer.step.forwards)
            step.forwards = list(dict.fromkeys([*step.forwards, *theirs]))
        if voters is None:
            step.losses = []  # no rank may act on what the others cannot know

        def name_first_of(parameters: list[Tensor]) -> tuple[int, str] | None:
            found = (model.first_of(parameters) for model in _models_of([self, *peers]))
            return next(filter(None, found), None)

        return Vote(
            step,
            gradients,
            voters or ALONE,
            self.backend.device(),
            policy,
            self.history,
            name_first_of,
            list(others),
            is_isolated=voters is None,
        )

    def _conclude(
        self, vote: Vote, decision: Decision, peers: list[Guard], number: int, is_final: bool
    ) -> Action:
        policy, history, discards = vote.policy, vote.history, decision.discards
        is_counted = is_final or decision.action is not Action.APPLY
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
                model = self.models[0]
                model.diagnosis.examine(
                    decision.fault, vote, number, model.module, self.is_sharded()
                )
        finally:
            self._end(vote, decision, peers)
        if not is_final:
            self._inherited_voters = vote.step.reduced_over
        self.counts.taken += is_counted and vote.has_gradients and not discards
        self.counts.skipped += discards
        self.observer.after_vote(self, vote, decision, number)
        if decision.fault is not None and (
            error := announce(decision, number, policy, vote.voters, self._label(peers))
        ):
            phase.enter("between steps")
            raise error
        for each in self.memberships:
            each.entry_point.hear(self, decision.action)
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
        for model in _models_of([self, *owners.guards_here()]):
            if model in own or model.window_is_open:
                model.buffers.restore(only_non_finite=model not in own)

    def _end(self, vote: Vote, decision: Decision, peers: list[Guard]) -> None:
        """The one clean-up after a vote or an abort."""
        owners.here.votes += 1
        self.has_voted, self._voted_at = True, time.monotonic()
        self._abandoned = self._unvoted_updates = 0
        self.step, self._inherited_voters = Step(), None
        for peer in peers:
            peer._inherited_voters = peer.step.reduced_over
            peer.step, peer._abandoned, peer._unvoted_updates = Step(), 0, 0
            peer.step.inherits_skip = decision.discards
            # Its own vote still needs the norms from before clipping.
            peer.step.last_backward = vote.step.last_backward
        if decision.fault is not None and "index" in decision.fault.details:
            for forward in vote.step.forwards:
                forward.indices.clear()
        ended = set(vote.step.forwards)
        for model in _models_of([self, *peers]) if peers else self.models:
            if model.current in ended:
                model.current = None
            if model.window_is_open or vote.step.backwards or vote.step.losses:
                model.close_window()

    def _count_abandoned(self) -> None:
        if self.step.is_shared() and owners.here.votes:
            return  # another optimizer has taken over, as LBFGS often does from Adam
        self._abandoned += 1
        self._unvoted_updates += self.step.weights_have_changed()
        never_votes = not self.has_voted and self._abandoned == _MOST_ABANDONED_AT_THE_START
        if self._unvoted_updates == 2 or never_votes:
            say_unguarded(
                f"{self.models[0].name} gets gradients, and {self.backend.name}.step() is not "
                "called. Updates that are made in another way are not guarded"
            )

    def _label(self, peers: list[Guard]) -> str | None:
        """How messages name this optimizer, if there are several."""
        # A sweep's earlier optimizers may not have been freed yet.
        guards = [each for each in owners.guards_here() if not each._rests_since(self._made_at)]
        others = (each for each in guards if each is not self)
        if not peers and not any(each.has_voted or each.is_in_a_step() for each in others):
            return None
        return f"number {guards.index(self) + 1}, {self.describe()}"

    def _rests_since(self, moment: float) -> bool:
        return self.has_voted and self._voted_at < moment and not self.is_in_a_step()


def _models_of(guards: list[Guard]) -> list[GuardedModel]:
    return list(dict.fromkeys(itertools.chain.from_iterable(each.models for each in guards)))
