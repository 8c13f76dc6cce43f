"""Looks into a bad batch: which rows are to blame, and a copy of it on request."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from safestep.trees import has_type, leaves_of, value_in

FORMAT_VERSION = 1
MAX_SAVED_BYTES = 64 * 2**20
# How many values of a batch are read: of every batch, and of one that may be at fault.
MOST_NODES_ROUTINELY = 256
MOST_NODES = 2048
_MOST_ROWS_NAMED = 16


def tensors_in(batch: Any) -> Iterator[tuple[str, Tensor]]:
    """The plain tensors in nested containers, each with its dotted path."""
    for leaf in leaves_of(batch, MOST_NODES):
        if is_readable(leaf.value):
            yield leaf.path or "input", leaf.value.detach()


def argument_names(module: nn.Module) -> tuple[str, ...]:
    """What ``forward`` calls the arguments that it takes by position."""
    forward = inspect.getattr_static(type(module), "forward", None)
    if not inspect.isfunction(forward):
        return ()
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def named_arguments(names: tuple[str, ...], args: Any, kwargs: dict[str, Any]) -> Any:
    """A call as one batch. A lone container is the batch, and names its own parts."""
    if len(args) == 1 and not kwargs and not (names and has_type(args[0], Tensor)):
        return args[0]
    keys = itertools.chain(names, itertools.count(len(names)))
    return dict(zip(keys, args, strict=False), **kwargs)


def rows_holding(batch: Any, fault: dict[str, Any]) -> dict[str, list[int]]:
    """Where a bad index came from, if an input has it at the very place of the lookup."""
    value, position = fault["value"], fault["position"]
    if fault["kind"] == "label":  # a loss gets them shifted and flattened
        labels = labels_of(batch)
        rows = [] if labels is None else flagged(~_all_in_row(labels != value))
        return {"labels": rows} if rows else {}
    for name, ids in tensors_in(batch) if position else ():
        fits = ids.dim() == len(position) and all(map(operator.lt, position, ids.shape))
        if fits and ids.dtype in (torch.int64, torch.int32) and ids[tuple(position)] == value:
            return {name: position[:1]}
    return {}


def size_of(batch: Any) -> int:
    """The bytes of its tensors. For a batch of many parts this is an estimate."""
    leaves = leaves_of(batch, MOST_NODES_ROUTINELY)
    return round(sum(each.value.nbytes * each.weight for each in leaves if is_readable(each.value)))


def labels_of(batch: Any) -> Tensor | None:
    """The labels of a transformers-style batch, in which -100 marks an unsupervised token."""
    labels = value_in(batch, "labels")
    return labels if is_readable(labels) and labels.dtype == torch.int64 and labels.dim() else None


def is_readable(value: Any) -> bool:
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
    is_empty: bool

    @classmethod
    def of(cls, batch: Any) -> RowFlags:
        labels, tensors = labels_of(batch), list(tensors_in(batch))
        sizes = [tensor.numel() for _, tensor in tensors if tensor.dim()]
        return cls(
            non_finite={
                name: ~_all_in_row(tensor.isfinite())
                for name, tensor in tensors
                if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()
            },
            unsupervised=None if labels is None else _all_in_row(labels == -100),
            is_empty=bool(sizes) and not any(sizes),
        )

    def has_no_supervision(self) -> bool:
        return self.unsupervised is not None and bool(self.unsupervised.all())

    def read(self) -> dict[str, Any]:
        non_finite = {name: flagged(flags) for name, flags in self.non_finite.items()}
        return {
            "non_finite_rows": {name: rows for name, rows in non_finite.items() if rows},
            "unsupervised_rows": [] if self.unsupervised is None else flagged(self.unsupervised),
        }


def suspects_in(rows: dict[str, Any]) -> dict[str, list[int]]:
    """From the result of ``RowFlags.read``: the rows at fault, by the input's name."""
    unsupervised = rows["unsupervised_rows"]
    return rows["non_finite_rows"] | ({"labels": unsupervised} if unsupervised else {})


def _all_in_row(flags: Tensor) -> Tensor:
    return flags.flatten(1).all(1) if flags.dim() > 1 else flags.reshape(-1)


def flagged(flags: Tensor) -> list[int]:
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
