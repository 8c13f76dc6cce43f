"""Puts back the buffers that a discarded forward pass changed, such as BatchNorm's statistics."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

_SMALL_ELEMENTS = 2**16
# A larger buffer is copied only once it has been seen to change.
_LARGE_BYTES = 16 * 2**20
# CUDA's fused copy refuses rarer types.
_FUSED_DTYPES = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64}


class _Slot(NamedTuple):
    module: weakref.ref[nn.Module]
    name: str
    buffer: Tensor


class BufferSnapshot:
    """Copies are needed: BatchNorm and ``.data`` write without bumping a tensor's version."""

    def __init__(self, model: nn.Module) -> None:
        self._owners = [weakref.ref(module) for module in model.modules() if module._buffers]
        self._slots: list[_Slot] = []
        self._layout: list[tuple[object, ...]] = []
        # For each dtype and device: the buffers and their copies, for one fused copy each.
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        self._copies: dict[int, Tensor] = {}
        # The id and version that each large buffer had, or None once those have changed.
        self._large: dict[tuple[int, str], tuple[object, ...] | None] = {}

    def save(self) -> None:
        if not self._owners:
            return
        self._slots = [
            _Slot(owner, name, buffer)
            for owner in self._owners
            if (module := owner()) is not None
            for name, buffer in module._buffers.items()
            if buffer is not None and self._may_be_state(module, name, buffer)
        ]
        layout: list[tuple[object, ...]] = [
            (id(buffer), buffer.shape, buffer.dtype, buffer.device) for *_, buffer in self._slots
        ]
        if layout != self._layout:
            self._layout = layout
            self._allocate()
        with torch.no_grad():
            for buffers, copies in self._groups:
                if buffers[0].dtype in _FUSED_DTYPES:
                    torch._foreach_copy_(copies, buffers)
                else:
                    for buffer, copy in zip(buffers, copies, strict=True):
                        copy.copy_(buffer)

    def save_loaded(self) -> None:
        """After a checkpoint was loaded, which is no sign that training changes a buffer."""
        self._large = {key: None for key, seen in self._large.items() if seen is None}
        self.save()

    def restore(self, only_non_finite: bool = False) -> None:
        for owner, name, buffer in self._slots:
            module, copy = owner(), self._copies[id(buffer)]
            current = None if module is None else module._buffers.get(name)
            if module is None or current is None:
                continue
            if (current.device, current.dtype) != (copy.device, copy.dtype):
                continue  # the model was moved or cast
            # A replaced cache, like a rotary table, has attributes beside it that describe it.
            is_new_cache = current is not buffer and name in module._non_persistent_buffers_set
            if (only_non_finite or is_new_cache) and _is_finite(current):
                continue
            # Through .data, as a backward pass that is still to come checks the version.
            if buffer.shape != copy.shape or (0 in buffer.stride() and _differ(buffer, copy)):
                buffer.data = copy.clone()
            elif _differ(buffer, copy):  # one that has not changed may be read-only
                buffer.data.copy_(copy)
            module._buffers[name] = buffer

    def copies(self) -> dict[tuple[nn.Module, str], Tensor]:
        """The saved values, by module and buffer name."""
        return {
            (module, name): self._copies[id(buffer)]
            for owner, name, buffer in self._slots
            if (module := owner()) is not None
        }

    def release(self) -> None:
        self._slots, self._layout, self._groups, self._copies = [], [], [], {}

    def _allocate(self) -> None:
        self._copies = {}
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for *_, buffer in self._slots:
            if id(buffer) not in self._copies:
                with torch.inference_mode(False):
                    self._copies[id(buffer)] = torch.empty_like(buffer)
                buffers, copies = groups.setdefault((buffer.dtype, buffer.device), ([], []))
                buffers.append(buffer)
                copies.append(self._copies[id(buffer)])
        self._groups = list(groups.values())

    def _may_be_state(self, module: nn.Module, name: str, buffer: Tensor) -> bool:
        """Leave out what is large and never learns: masks, caches, quantized weights."""
        if type(buffer) is not Tensor or buffer.layout != torch.strided or buffer.is_nested:
            return False
        if buffer.is_meta or buffer.is_inference() or buffer.is_quantized:
            return False
        if buffer.numel() <= _SMALL_ELEMENTS:
            return True
        if not _is_wide_float(buffer) or name in module._non_persistent_buffers_set:
            return False
        return buffer.nbytes <= _LARGE_BYTES or self._has_changed((id(module), name), buffer)

    def _has_changed(self, key: tuple[int, str], buffer: Tensor) -> bool:
        now = (buffer.device, buffer.dtype, buffer.data_ptr(), buffer._version)
        before = self._large.setdefault(key, now)
        was_moved = before is not None and before[:2] != now[:2]
        self._large[key] = now if was_moved or before == now else None
        return self._large[key] is None


def _is_wide_float(buffer: Tensor) -> bool:
    return buffer.is_floating_point() and buffer.element_size() > 1


def _is_finite(buffer: Tensor) -> bool:
    return not _is_wide_float(buffer) or bool(buffer.isfinite().all())


def _differ(buffer: Tensor, copy: Tensor) -> bool:
    """By their bytes, so that a NaN equals itself."""
    first, second = (_bytes_of(each) for each in (buffer, copy))
    return not torch.equal(first, second)


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.new_empty(tensor.numel())
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8)
