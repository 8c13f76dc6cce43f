"""Sees each backward pass, however the script or its framework starts it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safestep import job
from safestep.backends.home_made_skips import replacement_for
from safestep.patches import keep_out_of_dynamo, patch
from safestep.runtime import owners
from safestep.step.backward import Backward
from safestep.step.graphs import is_in_backward, is_recorded_for_later
from safestep.step.indices.lookups import explain


@patch("torch.autograd", "backward", "Shows which steps a loss belongs to, and who reduced them.")
@keep_out_of_dynamo
def _backward(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if (replacement := _replacement(*args, **kwargs)) is not None:
        args, kwargs = (replacement,), {}
    backward = _begin(*args, **kwargs)
    if backward is None:
        return wrapped(*args, **kwargs)
    try:
        result = wrapped(*args, **kwargs)
    except BaseException as error:
        _fail(backward, error)
        raise
    _finish(backward)
    return result


@torch._disable_dynamo
def _replacement(tensors: Any = None, grad_tensors: Any = None, *_: Any, **more: Any) -> Any:
    is_plain = isinstance(tensors, Tensor) and grad_tensors is None and not more.get("inputs")
    if job.world_size() == 1 or not is_plain or is_in_backward() or is_recorded_for_later():
        return None
    return replacement_for(tensors, [each for each in owners.guards_here() if not each.is_passive])


@torch._disable_dynamo
def _begin(tensors: Any = None, grad_tensors: Any = None, *_: Any, **__: Any) -> Backward | None:
    here = owners.here
    scaled, here.scaled_loss = here.scaled_loss, None
    guards = [guard for guard in owners.guards_here() if not guard.is_passive]
    if not guards or is_in_backward() or is_recorded_for_later():
        return None
    given = tensors if isinstance(tensors, list | tuple) else [tensors]
    roots = [each for each in given if isinstance(each, Tensor)]
    loss = None
    if len(roots) == 1 and grad_tensors is None and roots[0].numel() == 1:
        loss = scaled[1] if scaled is not None and scaled[0] == id(roots[0]) else roots[0]
    return Backward(guards, roots, loss)


@torch._disable_dynamo
def _finish(backward: Backward) -> None:
    backward.close()
    backward.finish()


@torch._disable_dynamo
def _fail(backward: Backward, error: BaseException) -> None:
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
