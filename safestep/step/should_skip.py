"""A skip that the user's own loop carries out, decided by all ranks."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from safestep import job
from safestep.policy import effective_policy
from safestep.step import roll_call
from safestep.step.budget import Budget
from safestep.step.gradients import local_values
from safestep.step.guard import live_guards
from safestep.step.inquiry.announce import announce
from safestep.step.inquiry.faults import Fault
from safestep.step.voters import Voters

_budget = Budget()


def agree_to_skip(value: Any, voters: Voters) -> bool:
    objects, cause, what_happened = _objection(value)
    roll_call.attend()
    if not voters.all_reduce_sum(objects.float()):
        _budget.count_update()
        return False

    # Within a framework's step, that step's guard does the skipping and the telling.
    if guard := next((guard for guard in live_guards if guard.in_micro_batch), None):
        if objects:
            guard.note(cause, what_happened)
        guard.skip_was_agreed = True
        return True

    answers = voters.all_gather_json(
        [job.rank(), bool(objects), cause, what_happened], objects.device
    )
    ranks = [rank for rank, objected, *_ in answers if objected]
    cause, what_happened = next(answer[2:] for answer in answers if answer[1])
    for guard in live_guards:
        guard.window.withdraw(value)
        guard.heal_buffers()
    policy = effective_policy()
    action = "raise" if cause == "loss" and policy.on_invalid == "raise" else "skip"
    _budget.count_skip()
    fault = Fault(cause, f"{what_happened} on {job.describe_ranks(ranks)}", ranks)
    if error := announce(fault, action, job.progress.step, _budget, policy, voters):
        raise error
    return True


def _objection(value: Any) -> tuple[Tensor, str, str]:
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        value = torch.as_tensor(value)
    if not isinstance(value, Tensor) or not (
        value.is_floating_point() or value.dtype == torch.bool
    ):
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(
            f"safestep: should_skip() takes a floating-point loss or a bool, not {kind}."
        )
    value = local_values(value).detach()
    if value.dtype == torch.bool:
        return value.any(), "requested", "should_skip(True) was called"
    return ~value.isfinite().all(), "loss", "the loss was not finite"
