"""Clamps indices on the device, and keeps the evidence there until somebody asks for it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from safestep.indices.cuda import CudaRecords
from safestep.indices.messages import Table, describe
from safestep.step.gradients import local_values

# Past this many lookups in one pass, they are read, so that the records stay small.
_MOST_ENTRIES = 2**15
# Past this many indices (16 MiB), three more kernels cut each further lookup down to one.
_MOST_KEPT_WHOLE = 2**21
# Token ids come first, and are what other kernels index with too.
_MOST_MIRRORED = 2
_MOST_LOSSES = 8


class _Entry(NamedTuple):
    table: Table
    size: int
    shape: torch.Size
    # Flat, on the device: by how much each index lay outside the table.
    excess: Tensor
    # Set where only one index is kept, the first bad one: its flat position.
    offset: Tensor | None = None

    def shrunk(self) -> _Entry:
        if self.offset is not None:
            return self
        offset = self.excess.bool().max(0, keepdim=True).indices
        return self._replace(excess=self.excess[offset], offset=offset)


class IndexRecords:
    """What was clamped in each lookup."""

    def __init__(self, cuda: CudaRecords | None = None, indices_before: int = 0) -> None:
        self.indices_seen = indices_before
        # False where no vote will follow, or where the kernel's own error does no harm.
        self.clamps = True
        self._cuda = cuda
        self._entries: list[_Entry] = []
        # For each of the first few losses, which of its labels were its ignore_index.
        self._ignored: list[Tensor] = []

    def clamp(
        self, ids: Tensor, size: int, table: Table, ignored: int | None, in_graph: bool = False
    ) -> Tensor:
        """Record ``ids`` and return them within the table, with no host read."""
        if len(self._entries) >= _MOST_ENTRIES:
            bad = self._first_bad()
            self._entries = [bad] if bad else []
        safe = ids.clamp(0, size - 1)
        if ignored is not None:
            is_ignored = ids == ignored
            safe = torch.where(is_ignored, ids, safe)
            if not in_graph:
                self.note_ignored(is_ignored)
        excess = ids.sub(safe) if type(ids) is Tensor else _plain(ids) - _plain(safe)
        shape, count = excess.shape, excess.numel()
        if not count:
            return safe
        entry = _Entry(table, size, shape, excess if len(shape) == 1 else excess.flatten())
        if in_graph:
            is_recorded = self._cuda is not None and self._cuda.record(entry.excess, size, table)
            return safe if is_recorded else ids
        if excess.is_cuda and self._cuda is not None and len(self._entries) < _MOST_MIRRORED:
            self._cuda.mirror(entry.excess, size, table)
        self.indices_seen += count
        self._entries.append(entry if self.indices_seen <= _MOST_KEPT_WHOLE else entry.shrunk())
        return safe

    def note_ignored(self, is_ignored: Tensor) -> None:
        if len(self._ignored) < _MOST_LOSSES:
            self._ignored.append(_plain(is_ignored))

    def excesses(self) -> list[Tensor]:
        """Flat tensors that are all zero, unless an index was out of range."""
        in_graphs = [] if self._cuda is None else self._cuda.excesses()
        return [entry.excess for entry in self._entries] + in_graphs

    def first_fault(self) -> dict[str, Any] | None:
        """Read the first bad index back from the device, as JSON."""
        entry = self._first_bad()
        if entry is None:
            return None if self._cuda is None else self._cuda.first_fault()
        table, size, shape, excess, offset = entry.shrunk()
        assert offset is not None
        position = torch.unravel_index(offset.cpu(), shape) if shape else ()
        return describe(table, size, int(excess), [int(coordinate) for coordinate in position])

    def had_loss_without_labels(self) -> bool:
        """Whether a loss ignored all of its labels. Reads from the device."""
        return any(each.all() for each in self._ignored)

    def fault_after_error(self) -> dict[str, Any] | None:
        """Like :meth:`first_fault`, where the device may be lost."""
        try:
            return self.first_fault()
        except RuntimeError:
            return None if self._cuda is None else self._cuda.mirrored_fault()

    def clear(self) -> None:
        """Call it once a fault has been reported."""
        self._entries.clear()
        if self._cuda is not None:
            self._cuda.clear()

    def _first_bad(self) -> _Entry | None:
        if not self._entries:
            return None
        parts = [entry.excess for entry in self._entries]
        if not any_excess(parts, parts[0].device):
            return None
        return next(entry for entry in self._entries if entry.excess.any())


def any_excess(parts: list[Tensor], device: torch.device) -> Tensor:
    """A scalar on ``device`` that is true if any of these flat tensors is not all zero."""
    parts = [part if part.device == device else part.to(device) for part in parts]
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).any()


def _plain(ids: Tensor) -> Tensor:
    return ids if type(ids) is Tensor else local_values(ids).as_subclass(Tensor)
