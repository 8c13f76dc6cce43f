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
    # Which limit of the budget is passed, if that is why the action is RAISE.
    overrun: str | None = None
    # The history after this step, where the ranks had to compare notes.
    history: History | None = None

    @functools.cached_property
    def discards(self) -> bool:
        return self.action in (Action.SKIP, Action.RAISE)


APPLY = Decision(Action.APPLY)


def decide(reports: list[Report], policy: Policy) -> Decision:
    # With the first rank's counters, no rank can reach the end of the budget alone.
    history = History.from_state(reports[0]["history"])
    if total(reports, "inherits_skip"):
        history.budget.count_free_skip()
        return Decision(Action.SKIP, history=history)

    norm = math.hypot(*(report["norm"] for report in reports)) / math.sqrt(len(reports))
    fault = find_fault(reports, math.isfinite(norm))
    if fault is not None and fault.cause is Cause.GRADIENT and total(reports, "overflow"):
        history.budget.count_free_skip()
        return Decision(Action.OVERFLOW, history=history)

    action = _action_for(fault, reports, math.isfinite(norm), policy)
    if action in (Action.APPLY, Action.DROP) and (excess := history.spikes.excess(norm, policy)):
        history.spikes.count_spike()
        fault = Fault(Cause.SPIKE, f"the gradient norm was {excess:.3g} times its recent median")
        action = Action.SKIP
    if fault is None:
        history.count_update(norm, policy)
        return Decision(action, history=history)

    if action is Action.DROP:
        counts = {key: total(reports, key) for key in ("dropped", "micro_batches")}
        fault.details.update(counts)
        history.count_update(norm, policy, **counts)
    else:
        history.budget.count_skip(counts_towards_rate=not fault.is_empty_step)
    overrun = None if action is Action.RAISE else history.budget.overrun(policy)
    return Decision(Action.RAISE if overrun else action, fault, overrun, history)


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
