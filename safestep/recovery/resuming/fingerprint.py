"""A cheap fingerprint of the training data, read from what its datasets and loaders hold.

It loads no sample and calls no method of the script's classes. So it draws no random number, and
a stream stays where it is. Its time and memory have a bound, whatever the size of the data.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import re
import sys
import types
import zlib
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch.utils.data import DataLoader

from safestep.recovery.resuming.volatile import Volatile

# How many values are read in all, and at least from each row that is read.
_BUDGET, _LEAST_FOR_A_ROW = 2**16, 8
_MOST_DEPTH, _MOST_FIELDS, _MOST_SAMPLED, _MOST_TEXT = 12, 64, 256, 1024
_MOST_NAMES, _MOST_ARROW_ROWS = 2**21, 16
# A list of so many items is more likely to hold datasets or options than rows.
_FEW = 4
_SCALARS = (type(None), bool, int, float, str, bytes, range, PurePath)
# Attributes that describe this process or its progress, and not the data.
_OF_THIS_START = re.compile(
    r"(^|_)(rank|world|replicas|workers?|epoch|cached?|pid|host|port|time|device|trainer|hparams"
    r"|token|password|secret)(_|$)|^(prepare_data_per_node|allow_zero_length_\w+)$"
)


def attributes_of(owner: Any) -> dict[str, Any]:
    """Like ``vars``, without a call of the object's own ``__getattribute__``."""
    try:
        return dict(object.__getattribute__(owner, "__dict__"))
    except (AttributeError, TypeError):
        return {}


class Fingerprint:
    """Of a dataset, a loader, a data module or a collection of them.

    Attributes:
        content: Does not depend on the order of a list's rows, unless the list is very long.
        details: Also covers that order, and the sizes of the files that attributes name.
        has_rows: Whether a tensor, a table, a list or a file was found at all.
    """

    def __init__(self, data: Any, sizes_only: bool = False) -> None:
        """``sizes_only``: leave out what its lists, tensors and tables hold."""
        self._sizes_only = sizes_only
        self.details, self.has_rows = 0, False
        self._volatile = Volatile()
        self.content = self._read(data, _BUDGET, 0)

    def _read(self, value: Any, budget: int, depth: int) -> int:
        kind = type(value)
        if issubclass(kind, _SCALARS):
            return self._scalar(value)
        if budget < 1 or depth > _MOST_DEPTH:
            return 0
        if issubclass(kind, list | tuple):
            return self._rows(value, budget, depth)
        if issubclass(kind, dict):
            fields = itertools.islice(dict.items(value), _MOST_FIELDS)
            return self._fields(fields, budget, depth) + dict.__len__(value)
        if (sample := _sample_of_array(value, min(budget, _MOST_SAMPLED))) is not None:
            self.has_rows = True
            shape, elements = sample
            return self._note(shape) + self._read(elements, budget, depth + 1) * (
                not self._sizes_only
            )
        return self._note(kind.__name__) + self._fields(self._held_by(value), budget, depth)

    def _scalar(self, value: Any) -> int:
        if issubclass(type(value), PurePath):
            value = PurePath.__str__(value)
        if type(value) is str:
            value = self._volatile.in_row(value[:_MOST_TEXT])
        elif type(value) is bytes:
            value = value[:_MOST_TEXT]
        return self._note(value if type(value) in _SCALARS else type(value).__name__)

    def _note(self, value: Any) -> int:
        text = ascii(value).encode()
        self.details = zlib.crc32(text, self.details)
        # A sum of plain CRCs would often be the same for two sets of consecutive numbers.
        return zlib.crc32(text) ** 3 % (2**61 - 1)

    def _rows(self, rows: Any, budget: int, depth: int) -> int:
        plain: Any = list if issubclass(type(rows), list) else tuple
        count = plain.__len__(rows)
        if not count or (self._sizes_only and count > _FEW):
            return self._note(count)
        self.has_rows |= count > _FEW
        # Paths or indices, which a listing or a shuffle may give in any order.
        are_names = type(plain.__getitem__(rows, 0)) in (str, int) and budget >= _BUDGET // 64
        is_read_whole = count <= (
            _MOST_NAMES if are_names else max(_FEW, budget // _LEAST_FOR_A_ROW)
        )
        places = range(count) if is_read_whole else _spread(count, min(budget, _MOST_SAMPLED))
        each = budget // len(places)
        digests = (self._read(plain.__getitem__(rows, place), each, depth + 1) for place in places)
        # Within a row, such as a list of token ids, the order is part of the content.
        is_ordered = budget < _BUDGET // 64
        return self._note((count, tuple(digests) if is_ordered else sum(digests)))

    def _fields(self, fields: Iterable[tuple[Any, Any]], budget: int, depth: int) -> int:
        pairs = list(fields)
        each = budget // max(1, sum(not issubclass(type(v), _SCALARS) for _, v in pairs))
        return sum(
            self._note((self._scalar(name), self._read(value, each, depth + 1)))
            for name, value in pairs
        )

    def _held_by(self, value: Any) -> list[tuple[str, Any]]:
        kind, held = type(value), attributes_of(value)
        if issubclass(kind, DataLoader):
            # Of the samplers, only one that selects rows says something about the data.
            indices = attributes_of(held.get("sampler")).get("indices")
            return [("dataset", held.get("dataset")), ("indices", indices)]
        if not _holds_data(kind):
            return []
        fields = []
        for name, each in itertools.islice(held.items(), _MOST_FIELDS):
            if not _OF_THIS_START.search(name):
                fields.append((name, self._path_or_value(each)))
        return fields

    def _path_or_value(self, value: Any) -> Any:
        if issubclass(type(value), PurePath):
            value = PurePath.__str__(value)
        if type(value) is not str:
            return value
        if "://" not in value:
            with contextlib.suppress(OSError, ValueError):
                self._note((value, os.path.isfile(value) and os.path.getsize(value)))
                self.has_rows |= os.path.exists(value)
        return self._volatile.in_setting(value[:_MOST_TEXT])


def _holds_data(kind: type) -> bool:
    """Transforms, tokenizers, generators and open files count by their type alone."""
    if issubclass(kind, torch.nn.Module | type | types.ModuleType):
        return False
    signs = ("__getitem__", "__iter__", "__dataclass_fields__", "train_dataloader")
    return any(sign in vars(base) for base in inspect.getmro(kind) for sign in signs)


def _spread(count: int, most: int) -> list[int]:
    """The first place, the last, and others in between."""
    most = max(most, 2)
    return sorted({(count - 1) * n // (most - 1) for n in range(most)}) if count else []


def _is_a(value: Any, module: str, name: str) -> bool:
    kind = attributes_of(sys.modules.get(module)).get(name)
    return kind is not None and issubclass(type(value), kind)


def _sample_of_array(value: Any, most: int) -> tuple[Any, Any] | None:
    """The shape and some elements of a tensor, an array or a table."""
    if issubclass(type(value), torch.Tensor):
        return _sample_of_tensor(value, most)
    if _is_a(value, "numpy", "generic"):
        return (), value.item()
    if _is_a(value, "numpy", "ndarray"):
        array = sys.modules["numpy"].asarray(value)
        return array.shape, array.flat[_spread(array.size, most)].tolist()
    if _is_a(value, "pandas", "DataFrame") or _is_a(value, "pandas", "Series"):
        return value.shape, value.iloc[_spread(len(value), most)].to_numpy().tolist()
    if _is_a(value, "datasets.arrow_dataset", "Dataset"):
        return _sample_of_arrow(attributes_of(value))
    return None


def _sample_of_tensor(tensor: torch.Tensor, most: int) -> tuple[Any, Any]:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested:
        return type(tensor).__name__, None
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        return tuple(tensor.shape), None
    if tensor.numel() <= most:
        return tuple(tensor.shape), ascii(tensor.tolist())
    places = torch.tensor(_spread(tensor.numel(), most), device=tensor.device)
    return tuple(tensor.shape), tensor.detach().take(places).tolist()


def _sample_of_arrow(held: Mapping[str, Any]) -> tuple[Any, Any]:
    """Its own fingerprint is random after a ``map`` that it cannot hash, or without a cache."""
    table, indices = held["_data"], held["_indices"]
    count = table.num_rows if indices is None else indices.num_rows
    rows = _spread(count, _MOST_ARROW_ROWS)
    if indices is not None:
        rows = [indices.fast_slice(row, 1).column(0)[0].as_py() for row in rows]
    return count, [table.fast_slice(row, 1).to_pylist() for row in rows]
