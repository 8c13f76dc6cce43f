"""From all ranks' reports to one decision. Pure, so that every rank reaches the same one."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass

from safestep.policy import Policy
from safestep.step.faults import Cause, Fault, Report, find_fault, total
from safestep.step.history import History


class Action(enum.Enum):
    APPLY = "apply"
    # Apply what is left after the bad micro-batches were dropped.
    DROP = "drop"
    # A loss scaler's ordinary overflow: the back end goes on exactly as it would without us.
    OVERFLOW = "overflow"
    SKIP = "skip"
    RAISE = "raise"


@dataclass(frozen=True)
class Decision:
    action: Action
    # None if all is well, or if an optimizer on the same loss has dealt with the fault.
    fault: Fault | None = None
    # Which limit of the budget this step has passed.
    overrun: str | None = None
    # The history after this step, where the ranks had to compare notes.
    history: History | None = None
    # A fault that is left as stock would leave it, without a skip or a message of its own.
    tolerated: Fault | None = None

    @functools.cached_property
    def discards(self) -> bool:
        return self.action in (Action.SKIP, Action.RAISE)


APPLY = Decision(Action.APPLY)


# Stock would go on with these, so a script that never asked does once the budget is spent.
_SURVIVED_BY_STOCK = (Cause.LOSS, Cause.GRADIENT, Cause.NO_SUPERVISED_TOKEN, Cause.SPIKE)


def decide(reports: list[Report], policy: Policy, may_raise: bool = True) -> Decision:
    """Unless ``may_raise``, a spent budget lets steps go ahead as in stock."""
    # With the first rank's counters, no rank can reach the end of the budget alone.
    history = History.from_state(reports[0]["history"])
    budget = history.budget
    if total(reports, "inherits_skip"):
        budget.count_step()
        return Decision(Action.SKIP, history=history)

    norm = math.hypot(*(report["norm"] for report in reports)) / math.sqrt(len(reports))
    fault = find_fault(reports, norm)
    may_raise |= fault is not None and fault.cause not in _SURVIVED_BY_STOCK
    if fault is not None and budget.is_spent and not may_raise:
        budget.count_step()
        return Decision(Action.APPLY, history=history, tolerated=fault)
    if fault is not None and fault.cause is Cause.GRADIENT and total(reports, "overflow"):
        return overflow(fault, history, policy, may_raise)

    action, tolerated = _action_for(fault, reports, math.isfinite(norm), policy), None
    is_sound = fault is not None and fault.has_sound_gradients and action is Action.SKIP
    if is_sound and not budget.note_non_finite_loss():
        action, fault, tolerated = Action.APPLY, None, fault
    if action in (Action.APPLY, Action.DROP) and (excess := history.spikes.excess(norm, policy)):
        history.spikes.count_spike()
        fault = Fault(Cause.SPIKE, f"the gradient norm was {excess:.3g} times its recent median")
        action, tolerated = Action.SKIP, None
    if fault is None:
        history.count_update(norm, policy)
        return Decision(action, history=history, tolerated=tolerated)

    if action is Action.DROP:
        counts = {key: total(reports, key) for key in ("dropped", "micro_batches")}
        fault.details.update(counts)
        history.count_update(norm, policy, **counts)
    else:
        is_free = fault.has_sound_gradients or fault.is_skipped_by_stock
        budget.count_skip(not is_free, counts_towards_rate=not fault.is_empty_step)
    if action is Action.RAISE or not (overrun := budget.overrun(policy)):
        return Decision(action, fault, None, history)
    if not may_raise and action is Action.SKIP:
        budget.skipped -= 1  # this one is applied after all
    return _past_the_budget(fault, overrun, history, may_raise)


def overflow(fault: Fault, history: History, policy: Policy, may_raise: bool) -> Decision:
    """For a step that a loss scaler, or the optimizer itself, leaves out."""
    history.budget.count_overflow()
    if overrun := history.budget.overrun(policy):
        return _past_the_budget(fault, overrun, history, may_raise)
    return Decision(Action.OVERFLOW, history=history)


def _past_the_budget(fault: Fault, overrun: str, history: History, may_raise: bool) -> Decision:
    history.budget.is_spent = not may_raise
    return Decision(Action.RAISE if may_raise else Action.APPLY, fault, overrun, history)


def _action_for(
    fault: Fault | None, reports: list[Report], norm_is_finite: bool, policy: Policy
) -> Action:
    if fault is None:
        return Action.APPLY
    if fault.cause in (Cause.INDEX, Cause.LABEL):
        # A rank that cannot tell the others must not skip alone.
        return Action.RAISE if total(reports, "is_isolated") else Action(policy.on_bad_index)
    if fault.cause in (Cause.RUINED_WEIGHTS, Cause.BAD_SAMPLES):
        return Action.RAISE
    if fault.cause not in (Cause.LOSS, Cause.GRADIENT, Cause.NO_SUPERVISED_TOKEN):
        return Action.SKIP
    if policy.on_invalid != "drop":
        return Action(policy.on_invalid)
    dropped = total(reports, "dropped")
    can_drop = (
        fault.cause is Cause.LOSS
        and norm_is_finite
        and 0 < dropped < total(reports, "micro_batches")
        and dropped == total(reports, "bad_losses")
    )
    return Action.DROP if can_drop else Action.SKIP
