"""Keeps a rank in step with the others after its forward pass ran out of memory."""

from __future__ import annotations

import gc
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safestep.job import progress
from safestep.step.guard import Guard
from safestep.step.models import is_sharded
from safestep.step.stand_in import zero_loss


def obstacle(model: nn.Module, runs_forward: bool, uses_deepspeed: bool) -> str | None:
    """Why this set-up cannot survive the error, if it cannot."""
    if not runs_forward:
        return "only Trainer and Lightning let safestep catch the error"
    if uses_deepspeed or is_sharded(model):
        return "DeepSpeed and FSDP cannot resume after an unfinished forward pass"
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        return "the other ranks would wait in SyncBatchNorm"
    return None


def survive(guard: Guard, forward: Callable[[], object]) -> tuple[bool, object]:
    """Return whether ``forward`` finished, and its result. If not, the step will be skipped."""
    try:
        return True, forward()
    except torch.cuda.OutOfMemoryError:
        if not guard.survives_out_of_memory or progress.phase != "forward":
            raise
    gc.collect()  # the traceback is gone by now, and cycles are all that holds activations
    guard.note("out_of_memory", "the forward pass ran out of memory")
    return False, None


def loss_or_stand_in(guard: Guard, compute_loss: Callable[[], object]) -> object:
    """The loss, or one whose backward pass joins DDP's all_reduce with zeros."""
    wrappers = guard.models.data_parallel_wrappers
    entered: set[nn.Module] = set()
    hooks = [ddp.register_forward_pre_hook(lambda m, _: entered.add(m)) for ddp in wrappers]
    try:
        finished, loss = survive(guard, compute_loss)
    finally:
        for hook in hooks:
            hook.remove()
    if finished:
        return loss
    stand_in = zero_loss(guard.models.first, guard.models.device())
    for ddp in wrappers:
        stand_in = _finish_forward(ddp, stand_in, ddp in entered)
    return stand_in


def _finish_forward(ddp: DistributedDataParallel, loss: Tensor, has_begun: bool) -> Tensor:
    if not has_begun:
        ddp._pre_forward(loss)  # broadcasts buffers, as the other ranks are doing
    return ddp._post_forward(loss)
