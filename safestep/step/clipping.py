"""Takes the norm that gradient clipping computes anyway as the step's finite check."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from safestep.patches import Patch, Wrapper
from safestep.step.gradients import combined_norm, local_values


class _Measurement(NamedTuple):
    versions: dict[int, int]  # of the gradients that it covers, by id
    norm: Tensor


_measurements: deque[_Measurement] = deque(maxlen=8)
_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


def watch_clipping(optimizer: Any) -> None:
    _optimizers.add(optimizer)
    for clipping_patch in _PATCHES:
        clipping_patch.apply()


def unwatch_clipping(optimizer: Any) -> None:
    _optimizers.discard(optimizer)


def known_norm(gradients: list[Tensor]) -> Tensor | None:
    """The norm from clipping, if it covered ``gradients`` and none has changed since."""
    if not _measurements:
        return None
    versions = _versions(gradients)
    if versions == _measurements[-1].versions:
        return _measurements[-1].norm
    unmeasured, norms = set(versions.items()), []
    for measurement in reversed(_measurements):
        left = unmeasured - measurement.versions.items()
        if len(left) < len(unmeasured):
            norms.append(measurement.norm)
        unmeasured = left
    return None if unmeasured else combined_norm(norms)


def forget() -> None:
    _measurements.clear()


def _versions(gradients: list[Tensor]) -> dict[int, int]:
    return {id(gradient): gradient._version for gradient in gradients}


def _record(gradients: list[Tensor], norm: Tensor) -> None:
    _measurements.append(_Measurement(_versions(gradients), local_values(norm)))


def _guarded_gradients(parameters: list[Tensor]) -> list[Tensor]:
    """The gradients of ``parameters``, or nothing if no guarded optimizer owns them."""
    first = next((id(parameter) for parameter in parameters if parameter.grad is not None), 0)
    groups = (group for optimizer in _optimizers for group in optimizer.param_groups)
    if not any(first in map(id, group["params"]) for group in groups):
        return []
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def _as_list(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _scale_gradients(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def scale(parameters: Any, max_norm: float, total_norm: Tensor, *rest: Any, **more: Any) -> Any:
        parameters = _as_list(parameters)
        gradients = _guarded_gradients(parameters)
        # With a norm of 0 nothing is scaled, so a NaN stays in the parameter where it arose.
        harmless = total_norm.nan_to_num(0.0, 0.0, 0.0) if gradients else total_norm
        result = wrapped(parameters, max_norm, harmless, *rest, **more)
        if gradients:
            _record(gradients, total_norm)
        return result

    return scale(*args, **kwargs)


def _measure_gradients(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def measure(tensors: Any, *rest: Any, **more: Any) -> Tensor:
        tensors = _as_list(tensors)
        norm = wrapped(tensors, *rest, **more)
        _record(tensors, norm)
        return norm

    return measure(*args, **kwargs)


class _NoScalingByNan(TorchFunctionMode):
    """Before torch 2.6, the one ``clamp`` in clipping is the only way to reach its factor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.nan_to_num(1.0) if func is torch.clamp else result


def _clip_in_one_piece(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def clip(parameters: Any, *rest: Any, **more: Any) -> Tensor:
        parameters = _as_list(parameters)
        if not (gradients := _guarded_gradients(parameters)):
            return wrapped(parameters, *rest, **more)
        with _NoScalingByNan():
            norm = wrapped(parameters, *rest, **more)
        _record(gradients, norm)
        return norm

    return clip(*args, **kwargs)


def _clip_flat_parameters(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
    norm = wrapped(*args, **kwargs)
    _record(_guarded_gradients(list(model.parameters())), norm)
    return norm


def _eager_patch(module: str, name: str, wrapper: Wrapper, optional: bool = False) -> Patch:
    """Compiled clipping stays the program that it was, and the guard takes the norm itself."""

    def unless_compiling(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return wrapped(*args, **kwargs)
        return uncompiled(wrapped, instance, args, kwargs)

    uncompiled = torch._disable_dynamo(wrapper)
    reason = "Reuses clipping's norm, and keeps one NaN from spreading to every gradient."
    return Patch(module, name, unless_compiling, reason, optional)


if hasattr(torch.nn.utils, "clip_grads_with_norm_"):
    _PATCHES = [
        _eager_patch("torch.nn.utils.clip_grad", "_clip_grads_with_norm_", _scale_gradients),
        _eager_patch("torch.nn.utils", "clip_grads_with_norm_", _scale_gradients),
        _eager_patch("torch.nn.utils", "get_total_norm", _measure_gradients),
    ]
else:
    _PATCHES = [_eager_patch("torch.nn.utils", "clip_grad_norm_", _clip_in_one_piece)]
_PATCHES.append(
    _eager_patch(
        "torch.distributed.fsdp.fully_sharded_data_parallel",
        "FullyShardedDataParallel.clip_grad_norm_",
        _clip_flat_parameters,
        optional=True,
    )
)
