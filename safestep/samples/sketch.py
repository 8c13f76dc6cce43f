"""What is kept of a batch to recognize it later: a few values of each row, and the rows' names.

Identity would not do, since a batch is copied on its way to the device. Nor would keeping the
batch, which holds shared or pinned memory.
"""

from __future__ import annotations

import itertools
import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from safestep.step.batches import leaves_in

_MOST_TENSORS = 8
_VALUES_PER_TENSOR = 1024
_FEWEST_VALUES_PER_ROW = 8
_MOST_ROWS = 4096
# Flattening a tensor that is not contiguous copies it.
_LARGEST_COPY = 2**16
_MOST_FIELDS = 3
_LONGEST_TEXT = 300
_NAMING_KEY = re.compile(
    r"(^|[._])(id|idx|index|indice|uu?id|guid|key|(file)?(path|name)|file)s?_*$", re.IGNORECASE
)
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]\w{1,6}")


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
    # Ids, paths and the like, with one value for each row.
    fields: dict[str, Any]

    @classmethod
    def of(cls, batch: Any, is_routine: bool = False) -> Sketch:
        """``is_routine`` leaves out what would cost a kernel or a large copy."""
        sketch = cls({}, {})
        for name, value in itertools.islice(leaves_in(batch), 8 * _MOST_TENSORS):
            if not isinstance(value, Tensor):
                if _holds_names(name, value):
                    sketch.fields[name] = list(value)
            elif len(sketch.probes) < _MOST_TENSORS and _can_probe(value, is_routine):
                probe = sketch.probes[name] = Probe.of(value)
                if probe.row_size == 1 and not value.is_floating_point() and is_naming_key(name):
                    sketch.fields[name] = probe.values
        return sketch

    def fields_of(self, row: int, rows: int) -> dict[str, int | str]:
        fields = {name: each[row] for name, each in self.fields.items() if len(each) == rows}
        return plain_fields(fields)


def is_naming_key(key: Any) -> bool:
    return isinstance(key, str) and _NAMING_KEY.search(key) is not None


def plain_fields(fields: dict[str, Any]) -> dict[str, int | str]:
    """Those that are a number or a text, as JSON."""
    plain: dict[str, int | str] = {}
    for name, value in fields.items():
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, int):
            plain[name] = value
        elif isinstance(value, str | os.PathLike):
            plain[name] = str(value)[-_LONGEST_TEXT:]
    return dict(itertools.islice(plain.items(), _MOST_FIELDS))


def _holds_names(name: str, values: Any) -> bool:
    if not 0 < len(values) <= _MOST_ROWS:
        return False
    first = values[0]
    is_file = isinstance(first, str) and len(first) <= _LONGEST_TEXT and _FILE_NAME.fullmatch(first)
    return isinstance(first, int | str | os.PathLike) and bool(is_file or is_naming_key(name))


def _can_probe(tensor: Tensor, is_routine: bool) -> bool:
    if not (tensor.dim() and tensor.numel() and tensor.shape[0] <= _MOST_ROWS):
        return False
    if tensor.is_floating_point() and tensor.element_size() == 1:  # float8 cannot be compared
        return False
    is_cheap = tensor.is_cpu and (tensor.is_contiguous() or tensor.numel() <= _LARGEST_COPY)
    return is_cheap or not is_routine
