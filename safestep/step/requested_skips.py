"""``should_skip``: a skip that the user's own loop asks for, decided by all ranks."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from safestep.comm.voters import Voters
from safestep.runtime import effective_policy, runtime
from safestep.step import early_exit
from safestep.step.announce import announce
from safestep.step.ending import abort_step
from safestep.step.evidence import ForwardPass
from safestep.step.faults import Cause
from safestep.step.gradients import local_values
from safestep.step.graphs import graph_nodes, leaves_of
from safestep.step.guard import Guard, Guards
from safestep.step.history import History
from safestep.step.index_records import IndexRecords
from safestep.step.model import ThisThread
from safestep.step.step import Step
from safestep.step.vote import Vote


class _UnguardedHistory(History):
    """The budget of should_skip() in a process that has no guard."""


def agree_to_skip(value: Any, voters: Voters) -> bool:
    """Every voter must call this."""
    objects, cause, what_happened = objection(value)
    guards = runtime[Guards].here()
    device = guards[-1].update_plan().device if guards else None
    early_exit.attend(voters)
    if not voters.all_reduce_sum(objects.float(), device):
        if not guards:
            runtime[_UnguardedHistory].budget.count_update()
        return False

    notes = [(cause, what_happened)] if objects else []
    model = runtime[ThisThread].model
    if model is not None and model.micro_batch is not None:
        # Within a framework's step, the framework's own way of ending it does the skipping.
        model.open_forward().notes += notes
        model.micro_batch.skip_was_agreed = True
        return True
    request = ForwardPass(IndexRecords(), votes_before=0, notes=notes)
    if guards:
        concerned = _concerned(guards, value)
        concerned[0].step.forwards.append(request)
        abort_step(concerned, voters)
    else:
        _skip_without_a_guard(request, voters, objects.device)
    return True


def objection(value: Any) -> tuple[Tensor, Cause, str]:
    """Whether this rank wants the skip, as a tensor, and what to say if it does."""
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
        return value.any(), Cause.REQUESTED, "should_skip(True) was called"
    return ~value.isfinite().all(), Cause.LOSS, "the loss was not finite"


def _concerned(guards: list[Guard], value: Any) -> list[Guard]:
    """Those that the loss would train, else those whose step is open, else the latest one."""
    for guard in guards:
        guard.abandon_if_cleared()
    roots = [value] if isinstance(value, Tensor) and len(guards) > 1 else []
    leaves = set(map(id, leaves_of(graph_nodes(roots))))
    trained = [each for each in guards if leaves.intersection(map(id, each.backend.parameters()))]
    are_open = [each for each in guards if each.is_in_a_step() or each.step.checked]
    return trained or are_open or guards[-1:]


def _skip_without_a_guard(request: ForwardPass, voters: Voters, device: torch.device) -> None:
    step, history, policy = Step(), runtime[_UnguardedHistory], effective_policy()
    step.forwards.append(request)
    vote = Vote(step, None, voters, voters.key, device, policy, history)
    decision = vote.compare_reports()
    assert decision.history is not None
    history.adopt(decision.history)
    if error := announce(decision, runtime.status.step, policy, voters, None):
        raise error
