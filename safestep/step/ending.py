"""Ends a guard's step on every voter: holds the vote, and then carries out its decision."""

from __future__ import annotations

import itertools
import operator
import threading
import time
from collections.abc import Iterable, Sequence

from safestep.comm.voters import ALONE, Voters, key_of
from safestep.events import Event, emit, notices
from safestep.patches import disable_dynamo
from safestep.runtime import runtime
from safestep.step import diagnosis, early_exit, phase
from safestep.step.announce import announce
from safestep.step.bad_rows import BadRows
from safestep.step.decision import APPLY, Action, Decision
from safestep.step.gradients import Gradients
from safestep.step.guard import Guard, Guards
from safestep.step.model import GuardedModel, ThisThread
from safestep.step.step import Step
from safestep.step.stop_requests import StopRequests
from safestep.step.vote import Vote


def vote_on_step(
    guard: Guard, gradients: Gradients, is_final: bool = True, may_wait: bool = False
) -> Action:
    """End the step, on every voter. After a skip or a raise, nothing of it is left.

    Unless ``is_final``, another vote follows, and a good step is not counted yet. With
    ``may_wait``, the caller shows ``guard.unobserved`` to the observer later. The caller has
    updated the plan, and keeps dynamo out.
    """
    guard.thread = threading.get_ident()
    if not guard.has_begun:  # compiled code may not have told of its forward pass
        guard.begin()
    voters, plan, step, early = guard.voters(), guard.plan, guard.step, guard.early_vote
    if voters is None:
        key = None
    elif voters is plan.voters or plan.is_alone:
        key = plan.voters_key
    else:
        key = early.point.key if early is not None and early.voters is voters else voters.key
    if key and runtime[early_exit.RunningStep].exits is not None:
        early_exit.attend(voters)
    phase.enter("vote", number := guard.step_number())
    step.seal(guard.models)
    has_rivals = len(runtime[Guards].by_optimizer.by_id) > 1
    peers = _peers(guard, key) if has_rivals and step.is_shared() else []
    others: Sequence[Gradients] = ()
    if peers and voters is not None and not (gradients.is_scaled or gradients.is_spent):
        others = list(filter(None, (peer.backend.gradients() for peer in peers)))

    quiet_vote = None
    if key and not plan.all_ranks_call_step:
        voters, quiet_vote = _read_early_vote(guard, gradients, peers, others)
        key = None if voters is None or early is None else early.point.key
    # Delay start-up until there are gradients or voters.
    is_new = quiet_vote is None and (key, guard.policy) not in guard.started
    if is_new and (voters is not None or gradients.by_parameter()):
        guard.on_start(guard, voters)
    vote = quiet_vote or _prepare(guard, gradients, voters, key, peers, others)
    vote.is_final = is_final
    vote.asks_for_checkup = guard.observer.is_checkup_due and vote.sees_final_weights
    if is_final and (requests := runtime[StopRequests]).polls:
        vote.stop_causes = requests.to_carry(None if voters is None else voters.size)
    decision = APPLY if quiet_vote or vote.hold() else _compare_reports(guard, vote)
    action = _conclude(guard, vote, decision, peers, number, may_wait)
    phase.enter("optimizer")
    return action


@disable_dynamo
def abort_step(guards: Iterable[Guard], voters: Voters) -> None:
    """End the guards' step without an update. All voters call this, and one must have a note."""
    guard, *peers = guards
    guard.update_plan()
    phase.enter("vote", number := guard.step_number())
    guard.step.seal(guard.models)
    guard.step.inherits_skip = False
    is_open = bool(guard.step.backwards)
    vote = _prepare(guard, guard.backend.gradients(), voters, voters.key, peers)
    vote.asks_for_checkup = guard.observer.is_checkup_due
    _conclude(guard, vote, _compare_reports(guard, vote), peers, number)
    # The script may go on to step(). An engine's gradients can be cleared only there.
    guard.step.inherits_skip = is_open or guard.backend.can_clear_gradients
    guard.inherited_voters = vote.step.reduced_over
    phase.enter("between steps")


def _read_early_vote(
    guard: Guard, gradients: Gradients, peers: list[Guard], others: Sequence[Gradients]
) -> tuple[Voters | None, Vote | None]:
    """Returns the ranks that can be asked now, and the vote if there is nothing to ask."""
    if (early := guard.early_vote) is None:
        return None, None
    early.steps += 1
    if guard.policy in map(operator.itemgetter(1), guard.started):
        vote = _prepare(guard, gradients, early.voters, early.point.key, peers, others)
        if vote.is_quiet(early.total):
            return early.voters, vote
    if early.have_all_called_step():
        return early.voters, None
    emit(
        Event(
            f"not every rank has called {guard.backend.name}.step() after the same backward "
            "pass. In such a step, each rank skips only if its own gradients are not finite.",
            notices.UNGUARDED,
        )
    )
    return None, None


def _peers(guard: Guard, voters_key: object) -> list[Guard]:
    """The other optimizers that have seen nothing but this step's losses."""
    evidence = {*guard.step.backwards, *guard.step.losses}
    return [
        other
        for other in runtime[Guards].here()
        if other is not guard
        and other.step.is_part_of(evidence)
        and (other.step.losses or other.step.is_pipelined or other.models[0] in guard.models)
        and _voters_key(other) == voters_key
        and (other.policy is guard.policy or other.policy == guard.policy)
    ]


def _voters_key(guard: Guard) -> object:
    return () if guard.update_plan().is_alone else key_of(guard.voters())


def _prepare(
    guard: Guard,
    gradients: Gradients | None,
    voters: Voters | None,
    key: tuple[str, ...] | None,
    peers: list[Guard],
    others: Sequence[Gradients] = (),
) -> Vote:
    step = guard.step
    for peer in peers:
        step.add_forwards(peer.step.forwards)
    if voters is None:
        step.losses = []  # no rank may act on what the others cannot know
    return Vote(
        step,
        gradients,
        voters or ALONE,
        key or (),
        guard.plan.device,
        guard.policy,
        guard.history,
        _models_of([guard, *peers]) if peers else guard.models,
        others,
        is_isolated=voters is None,
    )


def _compare_reports(guard: Guard, vote: Vote) -> Decision:
    ruined = guard.observer.ruined_weights(guard) if vote.sees_final_weights else None
    return vote.compare_reports(ruined)


def _conclude(
    guard: Guard,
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
        history.budget.count_update()
        if policy.spike_factor is not None:
            history.spikes.accept(vote.norm, policy)
    if is_counted:
        # Ranks that do not step together have no use for one history.
        steps_apart = vote.is_isolated and guard.early_vote is not None
        history.shared_with = None if steps_apart else vote.voters_key
    try:
        if discards:
            _discard(guard, vote, decision, peers)
        if decision.fault is not None:
            diagnosis.examine(decision.fault, vote, number, guard.models[0], guard.is_sharded())
    finally:
        _end(guard, vote, decision, peers)
    if not vote.is_final:
        guard.inherited_voters = vote.step.reduced_over
    guard.counts.taken += is_counted and vote.has_gradients and not discards
    guard.counts.skipped += discards
    is_clean = decision.action is Action.APPLY and not (decision.fault or decision.tolerated)
    if is_clean and runtime[BadRows].steps_to_watch:
        runtime[BadRows].step_was_applied(vote.step)
    if may_wait and decision is APPLY and guard.observer.can_wait_for_update:
        guard.unobserved = vote, number
    else:
        guard.observer.after_vote(guard, vote, decision, number)
    if decision.fault is not None and (
        error := announce(decision, number, policy, vote.voters, _label(guard, peers))
    ):
        phase.enter("between steps")
        raise error
    for on_step in guard.plan.step_listeners:
        on_step(guard.backend.optimizer, decision.action)
    return decision.action


def _discard(guard: Guard, vote: Vote, decision: Decision, peers: list[Guard]) -> None:
    if vote.gradients is not None:
        vote.gradients.discard()
    if decision.fault is None:
        return  # the optimizer that met the fault has put everything back
    for gradients in filter(None, (peer.backend.gradients() for peer in peers)):
        gradients.discard()
    for each in (guard, *peers):
        for undo in each.step.reduction_undos:
            undo()
    # A model that took no gradient, such as a frozen critic, may have met the NaN too.
    for model in _models_of([guard, *runtime[Guards].here()]):
        if model in vote.models or model.window_is_open:
            model.buffers.restore(only_non_finite=model not in vote.models)


def _end(guard: Guard, vote: Vote, decision: Decision, peers: list[Guard]) -> None:
    """The one clean-up after a vote or an abort."""
    runtime[ThisThread].votes += 1
    guard.has_voted, guard.voted_at = True, time.monotonic()
    guard.step, guard.inherited_voters, guard.left_out = Step(), None, None
    for peer in peers:
        peer.inherited_voters = peer.step.reduced_over
        peer.step, peer.left_out = Step(), None
        peer.step.inherits_skip = decision.discards
        # Its own vote still needs the norms from before clipping.
        peer.step.last_backward = vote.step.last_backward
    if decision.fault is not None and "index" in decision.fault.details:
        for each in vote.step.forwards:
            each.indices.clear()
    ended = set(vote.step.forwards)
    for model in vote.models:
        if model.current in ended:
            model.current = None
        if model.window_is_open or vote.step.backwards or vote.step.losses:
            model.close_window()


def _label(guard: Guard, peers: list[Guard]) -> str | None:
    """How messages name this optimizer, if there are several."""
    # A sweep's earlier optimizers may not have been freed yet.
    guards = [each for each in runtime[Guards].here() if not _rests_since(each, guard.made_at)]
    others = (each for each in guards if each is not guard)
    if not peers and not any(each.has_voted or each.is_in_a_step() for each in others):
        return None
    return f"number {guards.index(guard) + 1}, {guard.describe()}"


def _rests_since(guard: Guard, moment: float) -> bool:
    return guard.has_voted and guard.voted_at < moment and not guard.is_in_a_step()


def _models_of(guards: list[Guard]) -> list[GuardedModel]:
    return list(dict.fromkeys(itertools.chain.from_iterable(each.models for each in guards)))
