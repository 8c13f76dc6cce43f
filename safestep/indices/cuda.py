"""Index evidence that outlasts what is special to CUDA: replayed graphs and a lost context."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safestep.indices.messages import Table, describe

_GRAPH_ROWS = 1024
_MIRROR_ROWS = 64


class CudaRecords:
    """One model's. Each row has the least and the greatest excess of a lookup."""

    def __init__(self) -> None:
        self._in_graphs: Tensor | None = None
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
        least.clamp_(max=excess.min())
        greatest.clamp_(min=excess.max())
        return True

    def excesses(self) -> list[Tensor]:
        is_used = self._in_graphs is not None and self._graph_rows
        return [self._in_graphs.flatten()] if is_used else []  # type: ignore[union-attr]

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
        for excess in self.excesses():
            excess.zero_()


def _first_in(rows: Tensor | None, known: dict[int, tuple[Table, int]]) -> dict[str, Any] | None:
    values = rows.tolist() if rows is not None and known else []
    for row, (table, size) in known.items():
        if excess := values[row][1] or values[row][0]:
            return describe(table, size, excess, None)
    return None
