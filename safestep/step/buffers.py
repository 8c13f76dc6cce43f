"""Puts back the buffers that a discarded forward pass changed, such as BatchNorm's statistics."""

from __future__ import annotations

import operator
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safestep.events import Event, emit, notices
from safestep.text import one_line

_SMALL_ELEMENTS = 2**16
# A larger buffer is copied only once it has been seen to change.
_LARGE_BYTES = 16 * 2**20
# All copies of one model's buffers that are not small.
_MOST_COPIED_BYTES = 128 * 2**20
# CUDA's fused copy refuses rarer types.
_FUSED_DTYPES = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64}
_layout_of = operator.attrgetter("shape", "dtype", "device")


class _Slot(NamedTuple):
    module: weakref.ref[nn.Module]
    name: str
    buffer: Tensor


class BufferSnapshot:
    """Copies are needed: BatchNorm and ``.data`` write without bumping a tensor's version."""

    def __init__(self, model: nn.Module) -> None:
        self.owners = [weakref.ref(module) for module in model.modules() if module._buffers]
        self._slots: list[_Slot] = []
        # What the slots were chosen from: the ids of all buffers, and the chosen ones' layout.
        self._ids: list[int] = []
        self._chosen: list[Tensor] = []
        self._layout: list[tuple[Any, Any, Any]] = []
        self._left_out: list[tuple[weakref.ref[nn.Module], str]] = []
        # For each dtype and device: the buffers and their copies, for one fused copy each.
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        self._copies: dict[int, Tensor] = {}
        # The id and version that each large buffer had, or None once those have changed.
        self._large: dict[tuple[int, str], tuple[object, ...] | None] = {}

    def save(self) -> None:
        if self._is_outdated():
            self._choose()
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
        self._slots, self._chosen, self._groups, self._copies = [], [], [], {}
        self._ids, self._layout = [], []

    def _all_ids(self) -> list[int]:
        ids: list[int] = []
        for owner in self.owners:
            if (module := owner()) is not None:
                ids += map(id, module._buffers.values())
        return ids

    def _is_outdated(self) -> bool:
        if self._all_ids() != self._ids or list(map(_layout_of, self._chosen)) != self._layout:
            return True
        for owner, name in self._left_out:
            buffer = None if (module := owner()) is None else module._buffers.get(name)
            if module is None or buffer is None or self._may_be_state(module, name, buffer):
                return True
        return False

    def _choose(self) -> None:
        self._slots, self._left_out, room = [], [], _MOST_COPIED_BYTES
        counted: set[int] = set()
        for owner in self.owners:
            for name, buffer in () if (module := owner()) is None else module._buffers.items():
                if module is None or buffer is None:
                    continue
                if not self._may_be_state(module, name, buffer):
                    self._left_out.append((owner, name))
                    continue
                is_free = buffer.numel() <= _SMALL_ELEMENTS or id(buffer) in counted
                if is_free or buffer.nbytes <= room:
                    room -= 0 if is_free else buffer.nbytes
                    counted.add(id(buffer))
                    self._slots.append(_Slot(owner, name, buffer))
                else:
                    _say_it_is_not_copied(module, name)
        chosen = [slot.buffer for slot in self._slots]
        layout = list(map(_layout_of, chosen))
        is_new = layout != self._layout or not all(map(operator.is_, chosen, self._chosen))
        self._ids, self._chosen, self._layout = self._all_ids(), chosen, layout
        if is_new:
            self._allocate()

    def _allocate(self) -> None:
        self._copies, self._groups = {}, []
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


def _say_it_is_not_copied(module: nn.Module, name: str) -> None:
    text = (
        f"a skipped step does not put back the buffer {one_line(f'{type(module).__name__}.{name}')}"
        f", as at most {_MOST_COPIED_BYTES // 2**20} MiB of large buffers are copied in a step."
    )
    emit(Event(text, notices.UNGUARDED))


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
