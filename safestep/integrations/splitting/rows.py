"""Cuts a batch along the first dimension of its tensors."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from torch import Tensor

from safestep.step.batches import is_readable
from safestep.text import one_line
from safestep.trees import map_leaves

_PLAIN_TYPES = (int, float, str, bytes, PurePath, type(None))


class CannotSplit(BaseException):
    """Its text completes "it cannot be split, as ...". A step's ``except Exception`` misses it."""


class Rows:
    """A batch as it was before its forward pass, which may take items out of it."""

    def __init__(self, batch: Any) -> None:
        self._leaves: list[Any] = []
        self.value = map_batch(batch, self._note_leaf)
        self._tensors = list(filter(is_readable, self._leaves))
        self._versions = self._read_versions()

    def __len__(self) -> int:
        return next((len(each) for each in self._tensors if each.dim()), 0)

    def why_not_divisible(self) -> str | None:
        for leaf in self._leaves:
            if not (is_readable(leaf) or isinstance(leaf, _PLAIN_TYPES) or _is_column(leaf)):
                return f"the batch holds a {one_line(type(leaf).__name__)}, whose rows are unknown"
        if len({len(each) for each in self._tensors if each.dim()}) != 1:
            return "the batch's tensors do not have one first dimension"
        if any(each.requires_grad for each in self._tensors):
            return "a tensor of the batch requires a gradient"
        if self._read_versions() != self._versions:
            return "the forward pass has changed the batch in place"
        return None

    def cut(self, *places: int) -> list[Rows]:
        """The stretches between ``places``."""
        bounds = sorted({0, *places, len(self)})
        return list(map(self._stretch, bounds, bounds[1:]))

    def halves(self) -> list[Rows]:
        return self.cut(len(self) // 2)

    def copy(self) -> Any:
        """A batch that a forward pass is free to change."""
        return map_batch(self.value, lambda leaf: leaf.clone() if is_readable(leaf) else leaf)

    def _stretch(self, start: int, stop: int) -> Rows:
        count = len(self)
        return Rows(
            map_batch(self.value, lambda x: x[start:stop] if has_rows(x, count) else x),
        )

    def _note_leaf(self, leaf: Any) -> Any:
        self._leaves.append(leaf)
        return leaf

    def _read_versions(self) -> list[int]:
        return [each._version for each in self._tensors if not each.is_inference()]


def has_rows(value: Any, count: int) -> bool:
    is_sequence = value.dim() > 0 if isinstance(value, Tensor) else _is_column(value)
    return is_sequence and len(value) == count


def map_batch(tree: Any, function: Callable[[Any], Any]) -> Any:
    return map_leaves(function, tree, is_leaf=_is_column)


def _is_column(value: Any) -> bool:
    """A list of numbers or texts, as collation makes of a field that is no tensor."""
    return type(value) in (list, tuple) and all(issubclass(type(x), _PLAIN_TYPES) for x in value)
