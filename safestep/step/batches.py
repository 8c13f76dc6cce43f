"""Looks into a bad batch: which rows are to blame, and a copy of it on request."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FORMAT_VERSION = 1
MAX_SAVED_BYTES = 64 * 2**20
_MOST_ROWS_NAMED = 16


def tensors_in(batch: Any, path: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    """The plain tensors in nested containers, each with its dotted path."""
    if type(batch) is Tensor and batch.layout == torch.strided and not batch.is_nested:
        yield path or "input", batch.detach()
        return
    if dataclasses.is_dataclass(batch) and not isinstance(batch, Mapping | type):
        batch = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    if depth and isinstance(batch, Mapping | list | tuple):
        for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from tensors_in(value, f"{path}.{key}" if path else str(key), depth - 1)


def labels_of(batch: Any) -> Tensor | None:
    """The labels of a transformers-style batch, in which -100 marks an unsupervised token."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    is_token_labels = type(labels) is Tensor and labels.dtype == torch.int64 and labels.dim() > 0
    return labels if is_token_labels else None


@dataclasses.dataclass
class RowFlags:
    """One flag for each row of a batch. Small enough to keep when the batch is not."""

    non_finite: dict[str, Tensor]
    unsupervised: Tensor | None

    @classmethod
    def of(cls, batch: Any) -> RowFlags:
        labels = labels_of(batch)
        return cls(
            non_finite={
                name: ~_all_in_row(tensor.isfinite())
                for name, tensor in tensors_in(batch)
                if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()
            },
            unsupervised=None if labels is None else _all_in_row(labels == -100),
        )

    def has_no_supervision(self) -> bool:
        return self.unsupervised is not None and bool(self.unsupervised.all())

    def read(self) -> dict[str, Any]:
        non_finite = {name: _flagged(flags) for name, flags in self.non_finite.items()}
        return {
            "non_finite_rows": {name: rows for name, rows in non_finite.items() if rows},
            "unsupervised_rows": [] if self.unsupervised is None else _flagged(self.unsupervised),
        }


def _all_in_row(flags: Tensor) -> Tensor:
    return flags.flatten(1).all(1) if flags.dim() > 1 else flags.reshape(-1)


def _flagged(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten()[:_MOST_ROWS_NAMED].tolist()


def save(batch: Any, path: Path) -> None:
    """Write the batch's tensors as safetensors, smallest first, as far as the size limit allows."""
    from safetensors.torch import save as serialize

    kept: dict[str, Tensor] = {}
    left_out = []
    room = MAX_SAVED_BYTES
    for name, tensor in sorted(tensors_in(batch), key=lambda item: item[1].nbytes):
        room -= tensor.nbytes
        if room >= 0:
            kept[name] = tensor.to("cpu", copy=True).contiguous()
        else:
            left_out.append(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        serialize(kept, {"version": str(FORMAT_VERSION), "left_out": ",".join(left_out)})
    )
