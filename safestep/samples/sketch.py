"""What is kept of a batch to recognize it later: a few values of each row, and the rows' names.

Identity would not do, since a batch is copied on its way to the device. Nor would keeping the
batch, which holds shared or pinned memory.
"""

from __future__ import annotations

import fnmatch
import functools
import itertools
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from torch import Tensor

from safestep.runtime import job_options
from safestep.step import batches
from safestep.trees import Leaf, has_type, leaves_of

_MOST_TENSORS = 8
_VALUES_PER_TENSOR = 1024
_FEWEST_VALUES_PER_ROW = 8
# A batch with more rows than this is not followed.
MOST_ROWS = 4096
# Flattening a tensor that is not contiguous copies it.
_LARGEST_COPY = 2**16
_MOST_FIELDS = 3
_LONGEST_TEXT = 300


class Probe(NamedTuple):
    """Evenly spaced values from each row of one tensor."""

    row_size: int
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> Probe:
        rows = tensor if tensor.dim() == 2 else tensor.reshape(tensor.shape[0], -1)
        count, size = rows.shape
        wanted = max(_VALUES_PER_TENSOR // count, _FEWEST_VALUES_PER_ROW)
        # An odd stride does not keep to one column of an image.
        stride = -(-size // wanted) | 1
        return cls(size, (rows if stride == 1 else rows[:, ::stride]).clone())

    @property
    def is_whole(self) -> bool:
        return self.values.shape[1] == self.row_size


@dataclass
class Sketch:
    probes: dict[str, Probe]
    # Those that `sample_fields` allows, with one value for each row.
    fields: dict[str, Any]

    @classmethod
    def of(cls, batch: Any, is_routine: bool = False) -> Sketch:
        """``is_routine`` leaves out what would cost a kernel or a large copy."""
        sketch = cls({}, {})
        most_nodes = batches.MOST_NODES_ROUTINELY if is_routine else batches.MOST_NODES
        for leaf in leaves_of(batch, most_nodes):
            name, value = leaf.path or "input", leaf.value
            if type(value) in (list, tuple):
                if len(value) <= MOST_ROWS and sketch._wants_field(leaf):
                    sketch.fields[name] = plain_values(value)
            elif len(sketch.probes) < _MOST_TENSORS and _can_probe(value, is_routine):
                probe = sketch.probes[name] = Probe.of(value.detach())
                is_id = probe.row_size == 1 and not value.is_floating_point()
                if is_id and sketch._wants_field(leaf):
                    sketch.fields[name] = probe.values
        return sketch

    def fields_of(self, row: int, rows: int) -> dict[str, int | str]:
        fields = {name: each[row] for name, each in self.fields.items() if len(each) == rows}
        return plain_fields(fields)

    def nbytes(self) -> int:
        lists = (each for each in self.fields.values() if type(each) is list)
        return sum(each.values.nbytes for each in self.probes.values()) + sum(map(bytes_of, lists))

    def _wants_field(self, leaf: Leaf) -> bool:
        return len(self.fields) < _MOST_FIELDS and (is_shown(leaf.key) or is_shown(leaf.path))


def is_shown(name: Any) -> bool:
    """Whether ``sample_fields`` allows the values of this field into logs and alerts."""
    return type(name) is str and bool(_pattern_of(job_options().sample_fields).match(name))


@functools.lru_cache(maxsize=1)
def _pattern_of(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")


def plain_fields(fields: dict[str, Any]) -> dict[str, int | str]:
    """The first few that are a whole number or a text, as JSON."""
    plain: dict[str, int | str] = {}
    for name, each in fields.items():
        if (value := plain_value(each)) is not None:
            plain[name] = value[-_LONGEST_TEXT:] if isinstance(value, str) else value
    return dict(itertools.islice(plain.items(), _MOST_FIELDS))


def plain_values(values: Sequence[Any]) -> list[int | str | None]:
    """A copy of a built-in sequence, which keeps none of the user's objects alive."""
    is_plain = set(map(type, values)) <= {int, str}
    return list(values if is_plain else map(plain_value, values))


def plain_value(value: Any) -> int | str | None:
    """Neither runs the user's code nor waits for a device."""
    is_tensor = batches.is_readable(value) and value.is_cpu and value.numel() == 1
    if is_tensor or (type(value).__module__ == "numpy" and getattr(value, "size", 0) == 1):
        value = value.item()
    if has_type(value, int):
        return int.__int__(value)
    if has_type(value, PurePath):
        return PurePath.__str__(value)
    return str.__str__(value) if has_type(value, str) else None


def bytes_of(values: list[int | str | None]) -> int:
    return sys.getsizeof(values) + sum(map(sys.getsizeof, values))


def _can_probe(tensor: Any, is_routine: bool) -> bool:
    if not batches.is_readable(tensor):
        return False
    if not (tensor.dim() and tensor.numel() and tensor.shape[0] <= MOST_ROWS):
        return False
    if tensor.is_floating_point() and tensor.element_size() == 1:  # float8 cannot be compared
        return False
    is_cheap = tensor.is_cpu and (tensor.is_contiguous() or tensor.numel() <= _LARGEST_COPY)
    return is_cheap or not is_routine
