"""Listens to the norms that gradient clipping computes, and changes nothing about it.

Clipping hides a spike, and spreads one parameter's NaN to all. Its norms still show both. They
are never taken as proof that gradients are finite: a write through ``.data`` leaves no mark.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from safestep.patches import Patch, keep_out_of_dynamo
from safestep.step.gradients import Measured, local_values
from safestep.step.owners import owners


class _NormListener(TorchFunctionMode):
    def __init__(self, measured: Measured) -> None:
        self._measured = measured
        # FSDP measures a detached alias of each gradient.
        self._originals: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch._foreach_norm and len(args) == 2:
            self._note(args[0], result, args[1])
        elif func is torch.linalg.vector_norm and len(args) == 2:
            self._note([args[0]], [result], args[1])
        elif func is Tensor.detach:
            self._originals[id(result)] = id(args[0])
        return result

    def _note(self, tensors: list[Tensor], norms: list[Tensor], order: float) -> None:
        for tensor, norm in zip(tensors, norms, strict=True):
            # The first measurement is the one from before any clipping.
            key = self._originals.pop(id(tensor), id(tensor))
            self._measured.setdefault(key, (local_values(norm), order))


@keep_out_of_dynamo
def _measure(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return wrapped(*args, **kwargs)
    backward = owners.here.last_backward()
    if backward is None:
        return wrapped(*args, **kwargs)
    return _listen(backward.norms_before_clipping, wrapped, args, kwargs)


@torch._disable_dynamo
def _listen(measured: Measured, wrapped: Any, args: Any, kwargs: Any) -> Any:
    with _NormListener(measured):
        return wrapped(*args, **kwargs)


_REASON = "Clipping's norms show spikes, and the parameter in which a NaN arose."
if hasattr(torch.nn.utils, "get_total_norm"):
    _SITES = [("torch.nn.utils.clip_grad", "_get_total_norm"), ("torch.nn.utils", "get_total_norm")]
else:
    _SITES = [("torch.nn.utils", "clip_grad_norm_")]
_SITES.append(("torch.distributed.fsdp.fully_sharded_data_parallel", "_get_grad_norm"))
PATCHES = [Patch(module, name, _measure, _REASON, optional=True) for module, name in _SITES]
