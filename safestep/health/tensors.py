"""Reads this rank's part of the weights, with no copy of them and no communication."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from safestep.backends.deepspeed_engine import engine_of, optimized_parameters
from safestep.step.guard import Guard
from safestep.step.names import plain_name
from safestep.trees import has_type, leaves_of

_K = TypeVar("_K")
_MOST_NODES = 2**16
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def named_parameters(guard: Guard) -> dict[str, Tensor]:
    """Those of all the guard's models, once each: a loss module may hold the model."""
    found: dict[int, tuple[str, Tensor]] = {}
    for place, model in enumerate(guard.models):
        prefix, module = f"{model.name}." if place else "", model.module
        for name, parameter in () if module is None else module.named_parameters():
            found.setdefault(id(parameter), (prefix + plain_name(name), parameter))
    return dict(found.values())


def trained_parameters(guard: Guard) -> list[Tensor]:
    """Those that the guard's optimizer or engine holds."""
    engine = engine_of(guard)
    return guard.backend.parameters() if engine is None else optimized_parameters(engine)


def weights_of(guard: Guard) -> dict[int, Tensor]:
    """The values that the guard's optimizer updates, by their parameter's id."""
    parameters = guard.backend.parameters() or [  # an engine lists none
        each for each in named_parameters(guard).values() if each.requires_grad
    ]
    return {id(each): values for each in parameters if (values := local_part(each)) is not None}


def local_part(parameter: Any) -> Tensor | None:
    """``None`` for what cannot be read plainly: quantized, sparse, lazy, or put away."""
    if torch.nn.parameter.is_lazy(parameter):
        return None
    shard = getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", parameter))
    values = None if shard is None else shard.detach()
    if type(values) is not Tensor or values.layout != torch.strided or values.is_meta:
        return None
    # FSDP frees a tensor's storage and leaves its shape.
    return values if values.dtype in _FLOATS and values.untyped_storage().size() else None


def addresses_in(saved: Any) -> Iterator[int]:
    """Where the floating-point tensors of a checkpoint, or of a module in it, lie in memory."""
    for leaf in leaves_of(saved, _MOST_NODES):
        for each in leaf.value.parameters() if has_type(leaf.value, nn.Module) else [leaf.value]:
            is_dense = has_type(each, Tensor) and not each.is_nested
            if is_dense and (values := local_part(each)) is not None:
                yield values.data_ptr()


def checksum(values: Tensor) -> Tensor:
    """A sum of the bits that wraps around, and so is the same in any order and on any device."""
    kind = _INTEGERS[values.element_size()]
    return values.view(kind).sum(dtype=kind)


def checksums(tensors: Mapping[_K, Tensor]) -> dict[_K, int]:
    return read({key: checksum(values) for key, values in tensors.items()})


def read(scalars: Mapping[_K, Tensor]) -> dict[_K, Any]:
    """With one wait for each device and dtype."""
    groups: dict[object, list[_K]] = {}
    for key, scalar in scalars.items():
        groups.setdefault((scalar.device, scalar.dtype), []).append(key)
    found: dict[_K, Any] = {}
    for keys in groups.values():
        found.update(zip(keys, torch.stack([scalars[key] for key in keys]).tolist(), strict=True))
    return {key: found[key] for key in scalars}
