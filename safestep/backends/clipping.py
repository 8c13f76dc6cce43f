"""Listens to the norms that gradient clipping computes, and changes nothing about it.

Clipping hides a spike, and spreads one parameter's NaN to all. Its norms still show both. They
are never taken as proof that gradients are finite: a write through ``.data`` leaves no mark.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from safestep.patches import Patch, disable_dynamo, keep_out_of_dynamo
from safestep.runtime import runtime
from safestep.step.gradients import Measured
from safestep.step.model import ThisThread

_HAS_TOTAL_NORM = hasattr(torch.nn.utils, "get_total_norm")
_fused_norm_is_replaced = threading.Lock()


class _NormListener(TorchFunctionMode):
    def __init__(self, measured: Measured) -> None:
        self._measured = measured
        # FSDP measures a detached alias of each gradient.
        self._originals: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch._foreach_norm and len(args) == 2:
            _note(self._measured, map(id, args[0]), result, args[1])
        elif func is torch.linalg.vector_norm and len(args) == 2:
            key = self._originals.pop(id(args[0]), id(args[0]))
            _note(self._measured, [key], [result], args[1])
        elif func is Tensor.detach:
            self._originals[id(result)] = id(args[0])
        return result


def _note(measured: Measured, keys: Iterable[int], norms: Iterable[Tensor], order: float) -> None:
    for key, norm in zip(keys, norms, strict=True):
        # The first measurement is the one from before any clipping.
        measured.setdefault(key, (norm, order))


@keep_out_of_dynamo
def _measure(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return wrapped(*args, **kwargs)
    backward = runtime[ThisThread].last_backward()
    if backward is None:
        return wrapped(*args, **kwargs)
    total = _listen(backward.norms_before_clipping, wrapped, args, kwargs)
    if backward.norm_before_clipping is None:
        backward.norm_before_clipping = total
    return total


@disable_dynamo
def _listen(measured: Measured, wrapped: Any, args: Any, kwargs: Any) -> Any:
    # get_total_norm calls _foreach_norm if it is given plain tensors, and foreach is not off.
    gradients = args[0] if args and type(args[0]) is list else []
    is_fused = (
        _HAS_TOTAL_NORM
        and (args[3] if len(args) > 3 else kwargs.get("foreach")) is not False
        and set(map(type, gradients)) == {Tensor}
        and (gradients[0].is_cpu or gradients[0].is_cuda)
        # Another mode may compare functions by identity.
        and not torch.overrides.has_torch_function(gradients[:1])
    )
    if not (is_fused and _fused_norm_is_replaced.acquire(blocking=False)):
        with _NormListener(measured):
            return wrapped(*args, **kwargs)

    # A mode would make a Python call for each parameter, which takes longer than the norms do.
    def listen_to_fused_norm(*args: Any, **kwargs: Any) -> Any:
        norms = fused_norm(*args, **kwargs)
        if len(args) == 2 and threading.get_ident() == thread:
            _note(measured, map(id, args[0]), norms, args[1])
        return norms

    thread = threading.get_ident()
    fused_norm, torch._foreach_norm = torch._foreach_norm, listen_to_fused_norm
    try:
        return wrapped(*args, **kwargs)
    finally:
        torch._foreach_norm = fused_norm
        _fused_norm_is_replaced.release()


_REASON = "Clipping's norms show spikes, and the parameter in which a NaN arose."
if _HAS_TOTAL_NORM:
    _SITES = [("torch.nn.utils.clip_grad", "_get_total_norm"), ("torch.nn.utils", "get_total_norm")]
else:
    _SITES = [("torch.nn.utils", "clip_grad_norm_")]
_SITES.append(("torch.distributed.fsdp.fully_sharded_data_parallel", "_get_grad_norm"))
PATCHES = [Patch(module, name, _measure, _REASON, optional=True) for module, name in _SITES]
