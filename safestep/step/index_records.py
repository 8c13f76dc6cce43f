"""Clamps indices on the device, and keeps the evidence there until somebody asks for it."""

from __future__ import annotations

import contextlib
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safestep import job
from safestep.errors import BadIndexError
from safestep.step.gradients import local_values
from safestep.step.index_messages import Table, describe, error_message

# Past this many lookups in one pass, they are read, so that the records stay small.
_MOST_ENTRIES = 2**15
# Past this many indices (16 MiB), three more kernels cut each further lookup down to one.
_MOST_KEPT_WHOLE = 2**21
# Token ids come first, and are what other kernels index with too.
_MOST_MIRRORED = 2
_MOST_LOSSES = 8
_GRAPH_ROWS = 1024
_MIRROR_ROWS = 64
_DEVICE, _EXCESS = operator.attrgetter("device"), operator.attrgetter("excess")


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
        self.entries: list[_Entry] = []
        # For each of the first few losses, which of its labels were its ignore_index.
        self._ignored: list[Tensor] = []

    def clamp(
        self, ids: Tensor, size: int, table: Table, ignored: int | None, in_graph: bool = False
    ) -> Tensor:
        """Record ``ids`` and return them within the table, with no host read."""
        if len(self.entries) >= _MOST_ENTRIES:
            bad = self._first_bad()
            self.entries = [bad] if bad else []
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
        if excess.is_cuda and self._cuda is not None and len(self.entries) < _MOST_MIRRORED:
            self._cuda.mirror(entry.excess, size, table)
        self.indices_seen += count
        self.entries.append(entry if self.indices_seen <= _MOST_KEPT_WHOLE else entry.shrunk())
        return safe

    def note_ignored(self, is_ignored: Tensor) -> None:
        if len(self._ignored) < _MOST_LOSSES:
            flags = is_ignored if type(is_ignored) is Tensor else _plain(is_ignored)
            self.indices_seen += flags.numel() // 8  # a flag has an eighth of an index's bytes
            self._ignored.append(flags if self.indices_seen <= _MOST_KEPT_WHOLE else flags.all())

    def excesses(self) -> list[Tensor]:
        """Flat tensors that are all zero, unless an index was out of range."""
        return [*map(_EXCESS, self.entries), *(self._cuda.excesses if self._cuda else ())]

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
        self.entries.clear()
        if self._cuda is not None:
            self._cuda.clear()

    def _first_bad(self) -> _Entry | None:
        if not self.entries:
            return None
        parts = list(map(_EXCESS, self.entries))
        if not any_excess(parts, parts[0].device):
            return None
        return next(entry for entry in self.entries if entry.excess.any())


class CudaRecords:
    """One model's evidence that survives a CUDA graph's replay and a lost CUDA context.

    Each row has the least and the greatest excess of a lookup.
    """

    def __init__(self) -> None:
        self._in_graphs: Tensor | None = None
        # Holds a flat view of that tensor, once a graph writes to it.
        self.excesses: list[Tensor] = []
        self._graph_rows: dict[tuple[Table, int], int] = {}
        self._mirror: Tensor | None = None
        self._mirrored: dict[int, tuple[Table, int]] = {}
        self._next_mirror_row = 0

    def allocate(self, device: torch.device) -> None:
        """Call it outside compiled code: a graph's memory pool allows no tensor to stay behind."""
        if device.type == "cuda" and self._in_graphs is None:
            with torch.inference_mode(False):
                self._in_graphs = torch.zeros(_GRAPH_ROWS, 2, dtype=torch.int64, device=device)

    def record(self, excess: Tensor, size: int, table: Table) -> bool:
        """Within a CUDA graph, whose replays run kernels and no Python. False if it cannot."""
        rows = self._graph_rows
        if self._in_graphs is None or self._in_graphs.device != excess.device:
            return False
        if len(rows) == _GRAPH_ROWS and (table, size) not in rows:
            return False
        least, greatest = self._in_graphs[rows.setdefault((table, size), len(rows))]
        self.excesses = [self._in_graphs.flatten()]
        least.clamp_(max=excess.min())
        greatest.clamp_(min=excess.max())
        return True

    def first_fault(self) -> dict[str, Any] | None:
        return _first_in(self._in_graphs, {row: key for key, row in self._graph_rows.items()})

    def mirror(self, excess: Tensor, size: int, table: Table) -> None:
        """Copy to the host without waiting, in case a kernel that we do not check meets it too."""
        if self._mirror is None:
            with torch.inference_mode(False):
                zeros = torch.zeros(_MIRROR_ROWS, 2, dtype=torch.int64, device="cpu")
                self._mirror = zeros.pin_memory()
        row = self._next_mirror_row
        self._next_mirror_row = (row + 1) % _MIRROR_ROWS
        self._mirrored[row] = table, size
        self._mirror[row].copy_(torch.stack(torch.aminmax(excess)).long(), non_blocking=True)

    def mirrored_fault(self) -> dict[str, Any] | None:
        return _first_in(self._mirror, self._mirrored)

    def clear(self) -> None:
        self._mirrored.clear()
        for excess in self.excesses:
            excess.zero_()


def _first_in(rows: Tensor | None, known: dict[int, tuple[Table, int]]) -> dict[str, Any] | None:
    values = rows.tolist() if rows is not None and known else []
    for row, (table, size) in known.items():
        if excess := values[row][1] or values[row][0]:
            return describe(table, size, excess, None)
    return None


def explain(error: Exception, records: IndexRecords) -> None:
    """An operation that we do not check may have met a bad index too. If so, raise ours."""
    if not isinstance(error, BadIndexError) and (fault := records.fault_after_error()):
        with contextlib.suppress(RuntimeError):  # the device may be lost
            records.clear()
        raise BadIndexError(error_message(fault, f"rank {job.rank()}")) from error


def any_excess(parts: list[Tensor], device: torch.device) -> Tensor:
    """A scalar on ``device`` that is true if any of these flat tensors is not all zero."""
    if set(map(_DEVICE, parts)) != {device}:
        parts = [part.to(device) for part in parts]
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).any()


def _plain(ids: Tensor) -> Tensor:
    return ids if type(ids) is Tensor else local_values(ids).as_subclass(Tensor)
