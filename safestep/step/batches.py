"""Looks into a bad batch: which rows are to blame, and a copy of it on request."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FORMAT_VERSION = 1
MAX_SAVED_BYTES = 64 * 2**20
_MOST_ROWS_NAMED = 16
_LONGEST_MIXED_LIST = 16


def tensors_in(batch: Any, path: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    """The plain tensors in nested containers, each with its dotted path."""
    if _is_readable(batch):
        yield path or "input", batch.detach()
        return
    for key, value in _items_of(batch) if depth else ():
        yield from tensors_in(value, f"{path}.{key}" if path else key, depth - 1)


def _items_of(batch: Any) -> list[tuple[str, Any]]:
    # The user's own container may raise anything, and is then not looked into.
    with contextlib.suppress(Exception):
        if isinstance(batch, Mapping):
            return [(str(key), value) for key, value in batch.items()]
        if isinstance(batch, list | tuple) and not _is_raw_data(batch):
            return [(str(index), value) for index, value in enumerate(batch)]
        if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
            return [(f.name, getattr(batch, f.name, None)) for f in dataclasses.fields(batch)]
    return []


def _is_raw_data(values: list[Any] | tuple[Any, ...]) -> bool:
    """A long list of numbers or words, or of such lists, which would take long to walk."""
    first = values[0] if len(values) > _LONGEST_MIXED_LIST else None
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return isinstance(first, int | float | str | bytes)


def size_of(batch: Any) -> int:
    return sum(tensor.nbytes for _, tensor in tensors_in(batch))


def labels_of(batch: Any) -> Tensor | None:
    """The labels of a transformers-style batch, in which -100 marks an unsupervised token."""
    labels: Any = None
    with contextlib.suppress(Exception):
        if isinstance(batch, Mapping) and "labels" in batch:  # a defaultdict would add the key
            labels = batch["labels"]
    return labels if _is_readable(labels) and labels.dtype == torch.int64 and labels.dim() else None


def _is_readable(value: Any) -> bool:
    return (
        type(value) is Tensor
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta or value.is_quantized)
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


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
