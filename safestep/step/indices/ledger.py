"""Clamps indices on the device, and keeps the evidence there until somebody asks for it."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Past this many lookups with no vote, the ledger reads them, so that it stays small.
_MOST_ENTRIES = 4096
# Past this many indices (16 MiB), three more kernels cut each further lookup down to one.
_MOST_KEPT_WHOLE = 2**21


class Table(NamedTuple):
    """What is indexed: an embedding table, or the classes of a loss."""

    name: str
    is_labels: bool = False
    tokenizer_length: int | None = None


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


class Ledger:
    """What was clamped in each lookup since the last vote."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._indices_seen = 0

    def clamp(self, indices: Tensor, size: int, table: Table, ignored: int | None = None) -> Tensor:
        """Record ``indices`` and return them within ``[0, size)``, with no host read."""
        if len(self._entries) >= _MOST_ENTRIES:
            bad = self._first_bad()
            self._entries = [bad] if bad else []
        safe = indices.clamp(0, size - 1)
        if ignored is not None:
            safe = torch.where(indices == ignored, indices, safe)
        entry = _Entry(table, size, indices.shape, (indices - safe).flatten())
        self._indices_seen += indices.numel()
        self._entries.append(entry if self._indices_seen <= _MOST_KEPT_WHOLE else entry.shrunk())
        return safe

    def alarm(self, device: torch.device) -> Tensor | None:
        """A scalar that is true if an index was out of range; ``None`` if there was no lookup."""
        if not self._entries:
            return None
        return torch.cat([entry.excess.to(device) for entry in self._entries]).any()

    def first_fault(self) -> dict[str, Any] | None:
        """Read the first bad index back from the device, as JSON."""
        entry = self._first_bad()
        if entry is None:
            return None
        table, size, shape, excess, offset = entry.shrunk()
        assert offset is not None
        value = int(excess) + (size - 1 if excess > 0 else 0)
        position = torch.unravel_index(offset.cpu(), shape) if shape else ()
        return {
            "kind": "label" if table.is_labels else "index",
            "table": table.name,
            "value": value,
            "size": size,
            "position": [int(coordinate) for coordinate in position],
            "fix": _likely_fix(table, value, size),
        }

    def clear(self) -> None:
        self._entries.clear()
        self._indices_seen = 0

    def _first_bad(self) -> _Entry | None:
        return next((entry for entry in self._entries if entry.excess.any()), None)


def headline(fault: dict[str, Any]) -> str:
    unit = "classes" if fault["kind"] == "label" else "rows"
    return (
        f"{fault['kind']} {fault['value']} is out of range for {fault['table']}, "
        f"which has {fault['size']} {unit}"
    )


def error_message(fault: dict[str, Any], where: str) -> str:
    tensor = "the loss's target" if fault["kind"] == "label" else "the input"
    return (
        f"safestep: {headline(fault)}\n"
        f"  {where}, at {fault['position']} of {tensor}. No weights were changed.\n"
        f"  {fault['fix']}"
    )


def _likely_fix(table: Table, value: int, size: int) -> str:
    if value < 0 and table.is_labels:
        return "To leave a label out of the loss, set it to the loss's ignore_index (usually -100)."
    if value == -100:
        return "-100 marks ignored labels: give the model inputs with the pad token in its place."
    if value < 0:
        return "Indices cannot be negative: check how this input is padded."
    if re.search(r"position|pos_emb|\bwpe\b", table.name):
        return "The sequence is longer than this position table allows: truncate it."
    if re.search(r"type|segment", table.name):
        return "Check token_type_ids: this model knows fewer segment types than the input uses."
    # A classifier's few classes have nothing to do with the tokenizer.
    is_vocabulary = not table.is_labels or 2 * size > (table.tokenizer_length or 0)
    if is_vocabulary and value < (table.tokenizer_length or 0):
        return (
            f"The tokenizer has {table.tokenizer_length} tokens: "
            "call model.resize_token_embeddings(len(tokenizer))."
        )
    if table.is_labels:
        return f"Labels must lie from 0 to {size - 1}: check the data, and the model's num_labels."
    return (
        "Check that the data was encoded for this model. If tokens were added, "
        "call model.resize_token_embeddings(len(tokenizer))."
    )
