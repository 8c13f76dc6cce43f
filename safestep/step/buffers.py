"""Puts back the buffers that a discarded forward pass changed, such as BatchNorm's statistics."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_SMALL_ELEMENTS = 2**16


class BufferSnapshot:
    """Copies are needed: BatchNorm and ``.data`` write without bumping a tensor's version."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._owners = [module for model in models for module in model.modules() if module._buffers]
        self._slots: list[tuple[nn.Module, str, Tensor]] = []
        self._layout: list[tuple[object, ...]] = []
        # For each dtype and device: the buffers and their copies, for one fused copy each.
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        self._copies: dict[int, Tensor] = {}

    def save(self) -> None:
        if not self._owners:
            return
        self._slots = [
            (module, name, buffer)
            for module in self._owners
            for name, buffer in module._buffers.items()
            if buffer is not None and _may_be_state(module, name, buffer)
        ]
        layout: list[tuple[object, ...]] = [
            (id(buffer), buffer.shape, buffer.dtype, buffer.device) for *_, buffer in self._slots
        ]
        if layout != self._layout:
            self._layout = layout
            self._allocate()
        for buffers, copies in self._groups:
            with torch.no_grad():
                torch._foreach_copy_(copies, buffers)

    def restore(self, only_non_finite: bool = False) -> None:
        for module, name, buffer in self._slots:
            current = module._buffers.get(name)
            if current is None or current.device != buffer.device:
                continue
            # A replaced cache, like a rotary table, has attributes beside it that describe it.
            is_new_cache = current is not buffer and name in module._non_persistent_buffers_set
            if (only_non_finite or is_new_cache) and _is_finite(current):
                continue
            copy = self._copies[id(buffer)]
            # Through .data, as a backward pass that is still to come checks the version.
            if buffer.shape == copy.shape:
                buffer.data.copy_(copy)
            else:
                buffer.data = copy.clone()
            module._buffers[name] = buffer

    def _allocate(self) -> None:
        self._copies = {}
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for *_, buffer in self._slots:
            if id(buffer) not in self._copies:
                self._copies[id(buffer)] = torch.empty_like(buffer)
                buffers, copies = groups.setdefault((buffer.dtype, buffer.device), ([], []))
                buffers.append(buffer)
                copies.append(self._copies[id(buffer)])
        self._groups = list(groups.values())


def _may_be_state(module: nn.Module, name: str, buffer: Tensor) -> bool:
    """Leave out what is too large to copy and never learns: masks, caches, quantized weights."""
    if nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided or buffer.is_quantized:
        return False
    if buffer.is_meta or buffer.is_inference() or type(buffer) is not Tensor:
        return False
    return buffer.numel() <= _SMALL_ELEMENTS or (
        _is_wide_float(buffer) and name not in module._non_persistent_buffers_set
    )


def _is_wide_float(buffer: Tensor) -> bool:
    return buffer.is_floating_point() and buffer.element_size() > 1


def _is_finite(buffer: Tensor) -> bool:
    return not _is_wide_float(buffer) or bool(buffer.isfinite().all())
