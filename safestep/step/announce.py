"""Books a fault: one log line and one incident for the job, and the error if there is one."""

from __future__ import annotations

import torch

from safestep import job
from safestep.comm.voters import Voters
from safestep.errors import BadIndexError, InvalidStepError, SafeStepError, SkipBudgetError
from safestep.events import Event, Show, emit
from safestep.policy import Policy
from safestep.runtime import job_options, log_dir_for
from safestep.step.decision import Action, Decision
from safestep.step.faults import Cause, Fault
from safestep.step.index_messages import error_message


def announce(
    decision: Decision, step: int | None, policy: Policy, voters: Voters, optimizer: str | None
) -> SafeStepError | None:
    """Call on every rank. Returns the error to raise. ``optimizer`` names one of several."""
    fault, history = decision.fault, decision.history
    if fault is None or history is None:
        return None
    which, budget = "a step" if step is None else f"step {step}", history.budget
    whose = f" Optimizer: {optimizer}." if optimizer else ""
    error: SafeStepError | None = None
    if decision.overrun and decision.action is Action.RAISE:
        error = SkipBudgetError(
            f"safestep: stopped at {which}: {decision.overrun}.{whose}\n"
            f"  The last cause: {fault.text}. No weights were changed in this step.\n"
            "  Find the cause with `safestep report "
            f"{log_dir_for(policy)}`, or raise the limit if this is expected."
            f"{_advice_on_rows(fault)}"
        )
    elif decision.action is Action.RAISE:
        error = _error_for(fault, which, whose)
    origin = f"\n  {fault.origin}" if fault.origin else ""
    if error is not None:
        error.args = (f"{error}{origin}",)
        error._voters = None if fault.cause is Cause.RUINED_WEIGHTS else voters.size
        message = str(error).removeprefix("safestep: ")
    elif decision.overrun:
        message = (
            f"did not skip {which}, as {decision.overrun}.{whose}\n"
            f"  The last cause: {fault.text}. Steps go ahead as they would without safestep, "
            "until a healthy one comes. To stop here instead, set SAFESTEP_MAX_CONSECUTIVE_SKIPS."
            f"{origin}"
        )
    elif decision.action is Action.DROP:
        message = (
            f"dropped {fault.details['dropped']} of {fault.details['micro_batches']} micro-batches "
            f"from {which}: {fault.text} ({budget.dropped} in all).{whose}{origin}"
        )
    else:
        message = (
            f"skipped {which}{_where(voters)}: {fault.text} "
            f"({budget.in_a_row} in a row, {budget.skipped} in all).{whose}{origin}"
        )
    if voters.is_first:
        incident = {
            "kind": "step",
            "step": step,
            "action": decision.action.value,
            "cause": fault.cause.value,
            "ranks": fault.ranks,
            "world_size": voters.size,
            **({"optimizer": optimizer} if optimizer else {}),
            **fault.details,
        }
        show = Show.WARNING if error is None else Show.NOWHERE
        emit(Event(message, show=show, incident=incident, log_dir=log_dir_for(policy)))
    return error


def _advice_on_rows(fault: Fault) -> str:
    batches = [*fault.details.get("losses", ()), *fault.details.get("batches", ())]
    is_in_the_data = any(
        "dataset_rows" in each and (each.get("non_finite_rows") or "non_finite_in_loader" in each)
        for each in batches
    )
    if not is_in_the_data or job_options().on_bad_sample == "skip":
        return ""
    return '\n  With on_bad_sample="skip", a sample that holds a NaN costs only one step.'


def _where(voters: Voters) -> str:
    if voters.size < job.world_size():
        return f" on {job.describe_ranks(voters.ranks)}"
    return f" on all {voters.size} ranks" if voters.size > 1 else ""


def _error_for(fault: Fault, which: str, whose: str) -> SafeStepError:
    if "index" in fault.details:
        first, *others = fault.ranks
        also = f" (also {job.describe_ranks(others)})" if others else ""
        text = error_message(fault.details["index"], f"rank {first}{also}, {which}") + whose
        if not torch.cuda.is_initialized():  # only on a CPU could the script have caught it
            text += (
                "\n  On several ranks the error is held back until the update, so an `except "
                "IndexError` around the lookup does not see it. To allow such indices, replace "
                "them before it."
            )
        return BadIndexError(text)
    if fault.cause is Cause.BAD_SAMPLES:
        return SkipBudgetError(
            f"safestep: stopped at {which}: {fault.text}.\n"
            "  No weights were changed in this step. The incident log names each sample."
        )
    if "by_update" in fault.details:  # an earlier step is to blame, and the text names it
        return InvalidStepError(f"safestep: {fault.text}{whose}")
    if fault.cause is Cause.RUINED_WEIGHTS:
        return InvalidStepError(
            f"safestep: {which} is invalid: {fault.text}.{whose}\n"
            "  That cannot be undone. Go on from the last checkpoint."
        )
    return InvalidStepError(
        f"safestep: {which} is invalid: {fault.text}.{whose}\n"
        '  No weights were changed. With on_invalid="skip", training goes on past such steps.'
    )
