"""An all_gather of JSON values of any lengths, in which equal values travel once."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A text's length and digest. Its size is a multiple of a word's.
_HEADER = struct.Struct("<q16s")
_WORD = torch.int64

AllReduce = Callable[[Tensor], Tensor]


def all_gather_json(value: Any, member: int, size: int, all_reduce: AllReduce) -> list[Any]:
    """Each member's ``value``, by two sums, or by one if all values are equal.

    An all_gather would pad every text to the longest. Here a member writes its bytes at its own
    place among zeros, so the sum is the texts end to end.
    """
    text = json.dumps(value, separators=(",", ":")).encode() + b","
    own = (len(text), hashlib.sha256(text).digest()[:16])
    table = _merged(_HEADER.pack(*own), member * _HEADER.size, size * _HEADER.size, all_reduce)
    # torch's "fake" back end moves nothing, and its one process stands for every member.
    headers = [header if header[0] else own for header in _HEADER.iter_unpack(table)]

    distinct = list(dict.fromkeys(headers))
    texts = memoryview(text)
    if len(distinct) > 1:
        lengths = [length for length, _ in distinct]
        start = sum(lengths[: distinct.index(own)])
        is_sender = headers.index(own) == member
        texts = _merged(text if is_sender else b"", start, sum(lengths), all_reduce)
    # As one array, since the parser then keeps one copy of each key.
    parsed = json.loads(f"[{str(texts[:-1], 'ascii')}]")
    values = dict(zip(distinct, parsed, strict=True))
    return [values[header] for header in headers]


def _merged(part: bytes, start: int, total: int, all_reduce: AllReduce) -> memoryview:
    """The ``total`` bytes of which each member has a part."""
    whole = bytearray(total + -total % _WORD.itemsize)
    whole[start : start + len(part)] = part
    words = torch.frombuffer(whole, dtype=_WORD)
    words.copy_(all_reduce(words))
    return memoryview(whole)[:total]
