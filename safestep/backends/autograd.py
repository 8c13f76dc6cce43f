"""Sees each backward pass, however the script or its framework starts it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safestep import job
from safestep.backends.home_made_skips import with_stand_in
from safestep.backends.reductions import Reductions
from safestep.patches import keep_out_of_dynamo, patch
from safestep.step.backward import Backward
from safestep.step.graphs import is_in_backward, is_recorded_for_later
from safestep.step.index_records import explain
from safestep.step.owners import owners


@patch("torch.autograd", "backward", "Shows which steps a loss belongs to, and who reduced them.")
@keep_out_of_dynamo
def _backward(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if job.world_size() > 1:
        args = _with_stand_in(args, kwargs)
    backward, reductions = _begin(*args, **kwargs)
    try:
        result = wrapped(*args, **kwargs)
    except BaseException as error:
        _fail(backward, error)
        raise
    if backward is not None or reductions is not None:
        _finish(backward, reductions)
    return result


@torch._disable_dynamo
def _with_stand_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    loss, gradient = (*args, None, None)[:2]
    is_plain = gradient is None and kwargs.get("grad_tensors") is None and not kwargs.get("inputs")
    if not (is_plain and isinstance(loss, Tensor)) or is_in_backward() or is_recorded_for_later():
        return args
    guards = [each for each in owners.guards_here() if not each.is_passive]
    return with_stand_in(loss, guards), *args[1:]


@torch._disable_dynamo
def _begin(
    tensors: Any = None, grad_tensors: Any = None, *_: Any, **__: Any
) -> tuple[Backward | None, Reductions | None]:
    here = owners.here
    scaled, here.scaled_loss = here.scaled_loss, None
    if is_in_backward() or is_recorded_for_later():
        return None, None
    reductions = Reductions() if job.world_size() > 1 and not here.is_in_pipeline else None
    guards = [guard for guard in owners.guards_here() if not guard.is_passive]
    if not guards:
        return None, reductions
    given = tensors if isinstance(tensors, list | tuple) else [tensors]
    roots = [each for each in given if isinstance(each, Tensor)]
    loss = None
    if len(roots) == 1 and grad_tensors is None and roots[0].numel() == 1:
        loss = scaled[1] if scaled is not None and scaled[0] == id(roots[0]) else roots[0]
    return Backward(guards, roots, loss), reductions


@torch._disable_dynamo
def _finish(backward: Backward | None, reductions: Reductions | None) -> None:
    reached = []
    if backward is not None:
        backward.close()
        reached = backward.finish()
    if reductions is not None:
        reductions.begin_votes(reached)


@torch._disable_dynamo
def _fail(backward: Backward | None, error: BaseException) -> None:
    if backward is None:
        return
    backward.close()
    if isinstance(error, Exception):
        for forward in {each for guard in owners.guards_here() for each in guard.forwards()}:
            explain(error, forward.indices)


@patch("torch.amp.grad_scaler", "GradScaler.scale", "A scaled loss may overflow and be healthy.")
@keep_out_of_dynamo
def _scale(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    scaled = wrapped(*args, **kwargs)
    if not torch.compiler.is_compiling() and args and isinstance(args[0], Tensor):
        owners.here.scaled_loss = id(scaled), args[0].detach()
    return scaled


PATCHES = [_backward, _scale]
