"""Knows whether a rank's state is that of its last completed step, and keeps it so for a save.

Between two updates, weights and optimizer stand still. What the next step does change before its
update is small, and is copied: buffers, random streams and the framework's counters.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safestep.patches import disable_dynamo
from safestep.recovery.loop import Mark
from safestep.step.buffers import BufferSnapshot

# For an update that is under way, on the host and then on the device.
_PATIENCE_S = 5.0
_SAMPLED_VALUES = 16


class CannotSave(Exception):
    """Its text completes "nothing was saved, as ..."."""


class LastStep:
    def __init__(
        self, module: nn.Module | None, device: torch.device, schedule: Callable[[], object]
    ) -> None:
        """``module`` is None if it is sharded. ``schedule`` tells where the schedulers stand."""
        self.is_updating = False
        self.device = device
        self._schedule = schedule
        self._tensors = None if module is None else _Tensors(module)
        self._changed = threading.Condition()
        self._holders = 0
        self._mark: Mark | None = None
        self._marked_schedule: object = None
        self._finished: Any = None
        self._doubt: str | None = None

    def update_begins(self, doubt: str | None) -> None:
        """Call it on the training thread. It waits for a save that another thread is making.

        ``doubt`` says why neither this step nor a later one may be saved.
        """
        with self._changed:
            self._changed.wait_for(lambda: self.is_updating or not self._holders)
            self.is_updating = True
            self._doubt = self._doubt or doubt

    @disable_dynamo
    def step_is_complete(self, mark: Mark) -> None:
        """Call it on the training thread, once the framework has counted the step."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_updating or not self._holders)
            self._mark = None
            if self._tensors is not None:
                self._tensors.note()
            if self.device.type == "cuda":
                self._finished = torch.cuda.current_stream(self.device).record_event()
            self._marked_schedule = self._schedule()
            self._mark, self.is_updating = mark, False
            self._changed.notify_all()

    @contextlib.contextmanager
    def held(self, can_go_on: bool) -> Iterator[Mark]:
        """No update begins within this block, and ``state_dict()`` has the step's own buffers.

        ``can_go_on``: whether the training thread might still finish an update.
        Raises :class:`CannotSave`, before or after the block, if the state is not the step's.
        """
        with contextlib.ExitStack() as undo:
            with self._changed:
                self._holders += 1
                undo.callback(self._release)
                if not self._changed.wait_for(
                    lambda: not self.is_updating, _PATIENCE_S * can_go_on
                ):
                    raise CannotSave("a step is half applied")
                if self._doubt or self._mark is None:
                    raise CannotSave(self._doubt or "no step has been completed since the start")
                mark = self._mark
            self._await_device()
            self.require_unchanged()
            if self._tensors is not None:
                undo.enter_context(self._tensors.noted_buffers_in_state_dict())
            yield mark

    def require_unchanged(self) -> None:
        if self._schedule() != self._marked_schedule:
            raise CannotSave("a scheduler has moved on since the last completed step")
        if self._tensors is not None and (name := self._tensors.first_changed()):
            raise CannotSave(f"{name} has been changed since the last completed step")

    def _release(self) -> None:
        with self._changed:
            self._holders -= 1
            self._changed.notify_all()

    def _await_device(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while self._finished is not None and not self._finished.query():
            if time.monotonic() > deadline:
                raise CannotSave("the GPU has not finished the last update")
            time.sleep(0.01)


class _Tensors:
    """Shows a change from outside the update, such as averaged weights that evaluation swaps in.

    A write through ``.data`` leaves a tensor's version alone, so a few values are kept as well.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._buffers = BufferSnapshot(module)
        self._parameters = list(module.parameters())
        self._versions: list[int] = []
        self._layout: list[int] = []
        # For each dtype and device: the names, and a view of a few values of each.
        self._views: dict[object, dict[str, Tensor]] = {}
        self._samples: list[Tensor] = []

    def note(self) -> None:
        self._buffers.save()
        self._versions = [each._version for each in self._parameters]
        layout = [len(self._buffers.copies()), *map(_address, self._parameters)]
        if layout != self._layout:
            self._layout, self._views = layout, self._make_views()
        self._samples = [torch.cat(list(views.values())) for views in self._views.values()]

    def first_changed(self) -> str | None:
        versions = dict(zip(map(id, self._parameters), self._versions, strict=True))
        for name, parameter in self._module.named_parameters():
            if versions.get(id(parameter)) != parameter._version:
                return name
        present = {
            name: view for each in self._make_views().values() for name, view in each.items()
        }
        for views, sample in zip(self._views.values(), self._samples, strict=True):
            noted = sample.cpu().split([len(view) for view in views.values()])
            for name, values in zip(views, noted, strict=True):
                if name not in present or _bits(present[name].cpu()) != _bits(values):
                    return name
        return None

    @contextlib.contextmanager
    def noted_buffers_in_state_dict(self) -> Iterator[None]:
        """They are not put back, since a forward pass may still be writing to them."""
        copies = self._buffers.copies()

        def replace(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
            for name in module._buffers:
                if (module, name) in copies and prefix + name in state:
                    state[prefix + name] = copies[module, name]

        with contextlib.ExitStack() as hooks:
            for module in {module for module, _ in copies}:
                hooks.enter_context(module._register_state_dict_hook(replace))
            yield

    def _make_views(self) -> dict[object, dict[str, Tensor]]:
        copied = self._buffers.copies()
        uncopied = [
            (f"{path}.{name}".lstrip("."), buffer)
            for path, module in self._module.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if (module, name) not in copied and name not in module._non_persistent_buffers_set
        ]
        groups: dict[object, dict[str, Tensor]] = {}
        for name, tensor in (*self._module.named_parameters(), *uncopied):
            if _address(tensor) and tensor.dtype in _SAMPLED_DTYPES:
                groups.setdefault((tensor.dtype, tensor.device), {})[name] = _middle(tensor)
        return groups


_SAMPLED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)


def _address(tensor: Tensor) -> int:
    """0 for what has no plain values."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.data_ptr() if is_plain else 0


def _middle(tensor: Tensor) -> Tensor:
    """A few values that lie side by side in memory. A table's first row may be padding."""
    values = tensor.detach()
    for dimension in sorted(range(values.dim()), key=values.stride, reverse=True)[:-1]:
        values = values.narrow(dimension, values.shape[dimension] // 2, 1)
    return values.view(-1)[:_SAMPLED_VALUES]


def _bits(values: Tensor) -> list[int]:
    """So that a NaN equals itself."""
    return values.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()
