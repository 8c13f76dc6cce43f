"""Books a fault: one log line and one incident for the job, and the error if there is one."""

from __future__ import annotations

from safestep import incidents
from safestep.errors import BadIndexError, InvalidStepError, SafeStepError, SkipBudgetError
from safestep.job import describe_ranks
from safestep.policy import Policy
from safestep.step.budget import Budget
from safestep.step.indices.ledger import error_message
from safestep.step.inquiry.faults import Fault
from safestep.step.voters import Voters


def announce(
    fault: Fault, action: str, step: int | None, budget: Budget, policy: Policy, voters: Voters
) -> SafeStepError | None:
    """Call on every rank, after ``budget`` has counted the fault. Returns the error to raise."""
    which = "a step" if step is None else f"step {step}"
    error: SafeStepError | None = None
    if action == "raise":
        error = _error_for(fault, which)
    elif overrun := budget.overrun(policy):
        error = SkipBudgetError(
            f"safestep: stopped at {which}: {overrun}.\n"
            f"  The last cause: {fault.text}. No weights were changed in this step.\n"
            "  Find the cause with `safestep report "
            f"{policy.log_dir}`, or raise the limit if this is expected."
        )
    if error is not None:
        action, message = "raise", str(error).removeprefix("safestep: ")
    elif action == "drop":
        message = (
            f"dropped {fault.details['dropped']} of {fault.details['micro_batches']} micro-batches "
            f"from {which}: {fault.text} ({budget.dropped} in all)."
        )
    else:
        everywhere = f" on all {voters.size} ranks" if voters.size > 1 else ""
        message = (
            f"skipped {which}{everywhere}: {fault.text} "
            f"({budget.in_a_row} in a row, {budget.skipped} in all)."
        )
    if voters.is_first:
        if error is None:
            incidents.warn(message)
        facts = {"step": step, "action": action, "cause": fault.cause, "ranks": fault.ranks}
        incidents.record(
            policy.log_dir,
            {
                "kind": "step",
                **facts,
                "world_size": voters.size,
                "message": message,
                **fault.details,
            },
        )
    return error


def _error_for(fault: Fault, which: str) -> SafeStepError:
    if "index" in fault.details:
        first, *others = fault.ranks
        also = f" (also {describe_ranks(others)})" if others else ""
        where = f"rank {first}{also}, {which}"
        return BadIndexError(error_message(fault.details["index"], where))
    return InvalidStepError(
        f"safestep: {which} is invalid: {fault.text}.\n"
        '  No weights were changed. With on_invalid="skip", training goes on past such steps.'
    )
