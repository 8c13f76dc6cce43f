"""Keeps a rank in step with the others after its forward pass ran out of memory."""

from __future__ import annotations

import gc
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safestep.backends.ddp import loss_after_unfinished_forward
from safestep.backends.fsdp import is_sharded
from safestep.backends.wrappers import wrappers_of
from safestep.events import Event, emit, notices
from safestep.policy import Policy
from safestep.runtime import runtime
from safestep.step.faults import Cause
from safestep.step.guard import Adapter
from safestep.step.memory_errors import Obstacles
from safestep.step.model import GuardedModel


def obstacle(adapter: Adapter, module: nn.Module) -> str | None:
    """Why this set-up cannot survive the error, if it cannot."""
    if not adapter.runs_forward:
        return "only Trainer and Lightning let safestep catch the error"
    if adapter.facts().deepspeed_config is not None or is_sharded(module):
        return "DeepSpeed and FSDP cannot resume after an unfinished forward pass"
    if any(isinstance(each, nn.SyncBatchNorm) for each in module.modules()):
        return "the other ranks would wait in SyncBatchNorm"
    return None


def note_obstacle(adapter: Adapter, model: GuardedModel, policy: Policy) -> None:
    """When training starts: say so if the option cannot keep its promise."""
    why = "" if model.module is None else obstacle(adapter, model.module) or ""
    runtime[Obstacles][model] = why
    if why and policy.on_out_of_memory != "raise":
        text = f'on_out_of_memory="{policy.on_out_of_memory}" has no effect here, as {why}.'
        emit(Event(text, notices.UNGUARDED))


def survive(
    adapter: Adapter, model: GuardedModel, forward: Callable[[], object]
) -> tuple[bool, object]:
    """Return whether ``forward`` finished, and its result. If not, the step will be skipped."""
    try:
        return True, forward()
    except torch.cuda.OutOfMemoryError:
        is_wanted = any(guard.policy.on_out_of_memory == "skip" for guard in model.guards)
        is_in_forward = model.current is not None and not model.current.backward_has_begun
        module = model.module
        if not is_wanted or not is_in_forward or module is None or obstacle(adapter, module):
            raise
    gc.collect()  # the traceback is gone by now, and cycles are all that holds activations
    model.open_forward().notes.append((Cause.OUT_OF_MEMORY, "the forward pass ran out of memory"))
    return False, None


def loss_or_stand_in(
    adapter: Adapter, model: GuardedModel, compute_loss: Callable[[], object]
) -> object:
    """The loss, or one whose backward pass joins DDP's all_reduce with zeros."""
    wrappers = [each for each in wrappers_of(model) if isinstance(each, DistributedDataParallel)][
        -1:
    ]
    entered: set[nn.Module] = set()
    hooks = [ddp.register_forward_pre_hook(lambda m, _: entered.add(m)) for ddp in wrappers]
    try:
        finished, loss = survive(adapter, model, compute_loss)
    finally:
        for hook in hooks:
            hook.remove()
    if finished or model.module is None:
        return loss
    return loss_after_unfinished_forward(model.module, wrappers, entered)
