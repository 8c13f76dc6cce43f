"""Containers that hold the user's objects weakly, and never call their methods."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

_V = TypeVar("_V")
_dereference = weakref.ref.__call__
_is_alive = functools.partial(operator.is_not, None)


class ByIdentity(Generic[_V]):
    """A weak-key dictionary for keys that may be unhashable, such as dataclasses."""

    def __init__(self) -> None:
        self.by_id: dict[int, _V] = {}
        self._keys: dict[int, weakref.ref[Any]] = {}

    def __setitem__(self, key: object, value: _V) -> None:
        number = id(key)
        self._keys[number] = weakref.ref(key, lambda _: self._forget(number))
        self.by_id[number] = value

    def get(self, key: object) -> _V | None:
        return self.by_id.get(id(key))

    def discard(self, key: object) -> None:
        self._forget(id(key))

    def keys(self) -> list[Any]:
        return list(filter(_is_alive, map(_dereference, list(self._keys.values()))))

    def values(self) -> list[_V]:
        return list(self.by_id.values())

    def clear(self) -> None:
        self._keys.clear()
        self.by_id.clear()

    def _forget(self, number: int) -> None:
        self._keys.pop(number, None)
        self.by_id.pop(number, None)


class WeakList(Generic[_V]):
    """Keeps its order, which a ``WeakSet`` does not. All ranks must pick the same first item."""

    def __init__(self) -> None:
        self.references: dict[int, weakref.ref[_V]] = {}

    def __iter__(self) -> Iterator[_V]:
        items: Any = map(_dereference, list(self.references.values()))
        return filter(_is_alive, items)

    def __contains__(self, item: object) -> bool:
        return id(item) in self.references

    def __bool__(self) -> bool:
        return bool(self.references)

    def add(self, item: _V) -> None:
        references, number = self.references, id(item)
        if number not in references:
            references[number] = weakref.ref(item, lambda _: references.pop(number, None))

    def discard(self, item: object) -> None:
        self.references.pop(id(item), None)

    def clear(self) -> None:
        self.references.clear()
