"""Sees each backward pass, however the script or its framework starts it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safestep import job
from safestep.backends.reductions import Reductions
from safestep.backends.zero_loss import with_stand_in
from safestep.patches import disable_dynamo, keep_out_of_dynamo, patch
from safestep.runtime import runtime
from safestep.step.backward import Backward, guards_for
from safestep.step.graphs import EAGER, current_mode
from safestep.step.guard import Guards
from safestep.step.index_records import explain
from safestep.step.memory_errors import explain_out_of_memory
from safestep.step.model import ThisThread


@patch("torch.autograd", "backward", "Shows which steps a loss belongs to, and who reduced them.")
@keep_out_of_dynamo
def _backward(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    args, backward, reductions = _begin(args, kwargs)
    try:
        result = wrapped(*args, **kwargs)
    except BaseException as error:
        _fail(backward, error)
        raise
    if backward is not None or reductions is not None:
        _finish(backward, reductions)
    return result


@disable_dynamo
def _begin(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], Backward | None, Reductions | None]:
    """Returns the arguments too, since a zero loss may have got a stand-in."""
    here = runtime[ThisThread]
    scaled, here.scaled_loss = here.scaled_loss, None
    if current_mode() is not EAGER:
        return args, None, None
    runtime.status.backward_passes += 1
    tensors = args[0] if args else kwargs.get("tensors")
    if isinstance(tensors, list | tuple):
        roots = [each for each in tensors if isinstance(each, Tensor)]
    else:
        roots = [tensors] if isinstance(tensors, Tensor) else []
    is_plain = (args[1] if len(args) > 1 else kwargs.get("grad_tensors")) is None
    guards, world = guards_for(roots), job.world_group()
    has_peers = world is not None and world.size() > 1
    if has_peers and args and is_plain and isinstance(tensors, Tensor) and not kwargs.get("inputs"):
        roots = [with_stand_in(tensors, guards)]
        args = roots[0], *args[1:]
    loss = None
    if len(roots) == 1 and is_plain and roots[0].numel() == 1:
        loss = scaled[1] if scaled is not None and scaled[0] == id(roots[0]) else roots[0]
    backward = Backward(guards, roots, loss) if guards else None
    return args, backward, Reductions(guards) if has_peers and not here.is_in_pipeline else None


@disable_dynamo
def _finish(backward: Backward | None, reductions: Reductions | None) -> None:
    reached = []
    if backward is not None:
        if backward.hooks:
            backward.remove_hooks()
        reached = backward.finish()
    if reductions is not None:
        reductions.begin_votes(reached)


@disable_dynamo
def _fail(backward: Backward | None, error: BaseException) -> None:
    if backward is None:
        return
    backward.remove_hooks()
    if isinstance(error, Exception):
        for guard in runtime[Guards].here():
            guard.observer.after_error(guard, error, backward.roots)
            if guard.forwards():
                explain_out_of_memory(error, guard.models[0])
        for forward in {each for guard in runtime[Guards].here() for each in guard.forwards()}:
            explain(error, forward.indices)


@patch("torch.amp.grad_scaler", "GradScaler.scale", "A scaled loss may overflow and be healthy.")
@keep_out_of_dynamo
def _scale(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    scaled = wrapped(*args, **kwargs)
    if not torch.compiler.is_compiling() and args and isinstance(args[0], Tensor):
        runtime[ThisThread].scaled_loss = id(scaled), args[0].detach()
    return scaled


PATCHES = [_backward, _scale]
