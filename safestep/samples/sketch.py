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
from pathlib import PurePath
from typing import Any, NamedTuple

from torch import Tensor

from safestep.runtime import job_options
from safestep.step import batches
from safestep.trees import has_type, leaves_of

_MOST_TENSORS = 8
_VALUES_PER_TENSOR = 1024
_FEWEST_VALUES_PER_ROW = 8
# A batch with more rows than this is not followed.
MOST_ROWS = 4096
# Flattening a tensor that is not contiguous copies it.
_LARGEST_COPY = 2**16
_MOST_FIELDS = 3
LONGEST_TEXT = 300


class Probe(NamedTuple):
    """Evenly spaced values from each row of one tensor."""

    row_size: int
    values: Tensor
    # The tensor's shape, and the distance between the values in a flattened row.
    shape: tuple[int, ...]
    stride: int

    @classmethod
    def of(cls, tensor: Any, is_routine: bool) -> Probe | None:
        """``None`` if it cannot be compared later, or if ``is_routine`` and it would be slow."""
        if not (batches.is_readable(tensor) and tensor.dim() and (total := tensor.numel())):
            return None
        is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
        is_cheap = tensor.is_cpu and (total <= _LARGEST_COPY or tensor.is_contiguous())
        if (count := tensor.shape[0]) > MOST_ROWS or is_float8 or (is_routine and not is_cheap):
            return None
        rows, size = tensor.detach() if tensor.requires_grad else tensor, total // count
        rows = rows if rows.dim() == 2 else rows.reshape(count, -1)
        wanted = max(_VALUES_PER_TENSOR // count, _FEWEST_VALUES_PER_ROW)
        # An odd stride does not keep to one column of an image.
        stride = -(-size // wanted) | 1
        return cls(size, (rows if stride == 1 else rows[:, ::stride]).clone(), tensor.shape, stride)

    @property
    def is_whole(self) -> bool:
        return self.values.shape[1] == self.row_size


class Sketch(NamedTuple):
    probes: dict[str, Probe]
    # Those that `sample_fields` allows, with one value for each row.
    fields: dict[str, Any]
    # The probed tensors themselves, unless this is to outlive the batch.
    tensors: dict[str, Tensor]
    kept_bytes: int = 0

    @classmethod
    def of(cls, batch: Any, is_routine: bool = False) -> Sketch:
        """``is_routine`` leaves out what would cost a kernel or a large copy."""
        probes, fields, nbytes = dict[str, Probe](), dict[str, Any](), 0
        tensors: dict[str, Tensor] = {}
        matches = _pattern_of(job_options().sample_fields).match
        most_nodes = batches.MOST_NODES_ROUTINELY if is_routine else batches.MOST_NODES
        for path, key, value, _ in leaves_of(batch, most_nodes):
            name = path or "input"
            is_wanted = len(fields) < _MOST_FIELDS and (matches(key) or matches(path))
            if type(value) in (list, tuple):
                if is_wanted and len(value) <= MOST_ROWS:
                    fields[name] = plain_values(value)
                    nbytes += sum(map(sys.getsizeof, [fields[name], *fields[name]]))
            elif len(probes) < _MOST_TENSORS and (probe := Probe.of(value, is_routine)):
                probes[name], tensors[name] = probe, value
                nbytes += probe.values.nbytes
                if is_wanted and probe.row_size == 1 and not value.is_floating_point():
                    fields[name] = probe.values
        return cls(probes, fields, {} if is_routine else tensors, nbytes)

    def on_cpu(self) -> Sketch:
        probes = {name: p._replace(values=p.values.cpu()) for name, p in self.probes.items()}
        fields = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in self.fields.items()}
        return self._replace(probes=probes, fields=fields)

    def non_finite_rows(self) -> dict[str, list[int]]:
        """As far as the kept values show."""
        flags = {name: ~probe.values.isfinite().all(1) for name, probe in self.probes.items()}
        return {name: rows for name, each in flags.items() if (rows := batches.flagged(each))}

    def nbytes(self) -> int:
        return self.kept_bytes

    def fields_of(self, row: int, rows: int) -> dict[str, int | str]:
        fields = {name: each[row] for name, each in self.fields.items() if len(each) == rows}
        return plain_fields(fields)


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
            plain[name] = value[-LONGEST_TEXT:] if isinstance(value, str) else value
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
