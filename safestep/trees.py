"""Looks into the user's nested containers, such as batches, without running any of their code.

A ``__getitem__``, an ``__iter__`` or a property may load a file or draw random numbers. So values
are read from the storage of the built-in base class, and any other container stays closed. Classes
are tested by ``type``, because ``isinstance`` also reads the object's ``__class__``.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections import OrderedDict, UserDict, deque
from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import MemberDescriptorType
from typing import Any, NamedTuple

_SCALARS = (int, float, str, bytes, PurePath)
_SCALAR_TYPES: frozenset[type] = frozenset({int, float, bool, str, bytes, type(None)})
_VALUES_THAT_SHOW_A_COLUMN = 16
_FEWEST_NODES_PER_CONTAINER = 16
_DEPTH = 5
# For the walks that must leave nothing out.
_DEEPEST = 16


class Leaf(NamedTuple):
    """An object that is no container, such as a tensor, or a list of numbers or texts."""

    # The keys that lead to it, joined by dots, and the last of them.
    path: str
    key: str
    value: Any
    # How many leaves it stands for, where only a part of a long container was read.
    weight: float


class _Container(NamedTuple):
    items: Iterable[tuple[Any, Any]]
    length: int


def leaves_of(tree: Any, most_nodes: int, with_floats: bool = False) -> list[Leaf]:
    """Reads at most ``most_nodes`` values. A large part does not use up its siblings' share."""
    ignored = _SCALAR_TYPES - {float} if with_floats else _SCALAR_TYPES
    root, leaves = Leaf("", "", tree, 1.0), list[Leaf]()
    if (container := _open(tree)) is None:
        return [root]
    _walk(root, container, most_nodes, _DEPTH, leaves, ignored)
    return leaves


def every_value(tree: Any, parts_of: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """Each value and container once. ``parts_of`` opens what is no built-in container."""
    found, level = {id(tree): tree}, [tree]
    for _ in range(_DEEPEST):
        parts = itertools.chain.from_iterable(_all_parts(each, parts_of) for each in level)
        new = {id(part): part for part in parts if id(part) not in found}
        found |= new
        level = list(new.values())
    return list(found.values())


def map_leaves(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool], depth: int = _DEEPEST
) -> Any:
    """New containers of the same classes, with ``function`` applied to all that stays closed."""
    kind = type(tree)
    if not depth or is_leaf(tree):
        return function(tree)
    mapped = functools.partial(map_leaves, function, is_leaf=is_leaf, depth=depth - 1)
    if kind in (dict, OrderedDict):
        return kind((key, mapped(value)) for key, value in tree.items())
    if kind in (list, tuple):
        return kind(map(mapped, tree))
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, list(map(mapped, tuple.__iter__(tree))))
    is_user_dict = UserDict in kind.__mro__
    is_dataclass = dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__
    if is_user_dict or (is_dataclass and kind.__dictoffset__ and not hasattr(kind, "__slots__")):
        twin, attributes = object.__new__(kind), vars(tree)
        inner = {"data": attributes["data"]} if is_user_dict else attributes
        vars(twin).update(attributes | {name: mapped(value) for name, value in inner.items()})
        return twin
    return function(tree)


def value_in(tree: Any, key: str) -> Any:
    """``tree.get(key)`` for a dict or a ``UserDict``, such as a ``BatchEncoding``. Else None."""
    storage = tree if type(tree) is dict else _dict_of(tree)
    return None if storage is None else dict.get(storage, key)


def stored(owner: Any, name: str) -> Any:
    """An attribute, or None if there is none or only a property would give it."""
    value = inspect.getattr_static(owner, name, None)
    if type(value) is MemberDescriptorType:  # one of __slots__
        try:
            return value.__get__(owner)
        except AttributeError:
            return None
    return None if inspect.getattr_static(type(value), "__get__", None) else value


def has_type(value: Any, kinds: Any) -> bool:
    return issubclass(type(value), kinds)


def _walk(
    parent: Leaf,
    container: _Container,
    room: int,
    depth: int,
    leaves: list[Leaf],
    ignored: frozenset[type],
) -> int:
    """Adds to ``leaves``, and returns what is left of ``room``."""
    items = list(itertools.islice(container.items, room // 2))
    room -= len(items)
    weight = parent.weight * container.length / max(len(items), 1)
    prefix, inner = parent.path and f"{parent.path}.", []
    for place, (key, value) in enumerate(items):
        if (kind := type(value)) not in ignored:
            name = key if type(key) is str else _name_of(key, place)
            node = Leaf(prefix + name, name, value, weight)
            # torch's own classes, such as Tensor, are no containers.
            if kind.__module__ == "torch" or (opened := _open(value)) is None:
                leaves.append(node)
            elif depth > 1:
                inner.append((node, opened))
    count = min(len(inner), room // _FEWEST_NODES_PER_CONTAINER)
    for place, (node, opened) in enumerate(inner[:count]):
        share, node = room // (count - place), node._replace(weight=weight * len(inner) / count)
        room -= share - _walk(node, opened, share, depth - 1, leaves, ignored)
    return room


def _all_parts(value: Any, parts_of: Callable[[Any], Iterable[Any]]) -> Iterable[Any]:
    if has_type(value, dict):
        return dict.values(value)
    base: Any = next((each for each in (list, tuple, deque) if has_type(value, each)), None)
    return parts_of(value) if base is None else base.__iter__(value)


def _open(value: Any) -> _Container | None:
    kind = type(value)
    if issubclass(kind, dict):
        return _Container(dict.items(value), dict.__len__(value))
    if issubclass(kind, (list, tuple)):
        base: Any = list if issubclass(kind, list) else tuple
        length = base.__len__(value)
        if base is tuple and type(names := getattr(kind, "_fields", None)) is tuple:
            return _Container(zip(names, base.__iter__(value), strict=False), length)
        kinds = set(map(type, itertools.islice(base.__iter__(value), _VALUES_THAT_SHOW_A_COLUMN)))
        if kinds and all(map(issubclass, kinds, itertools.repeat(_SCALARS))):
            return None
        return _Container(enumerate(base.__iter__(value)), length)
    if (storage := _dict_of(value)) is not None:
        return _Container(dict.items(storage), dict.__len__(storage))
    if (fields := getattr(kind, "__dataclass_fields__", None)) is not None:
        return _Container(((name, stored(value, name)) for name in fields), len(fields))
    return None


def _dict_of(value: Any) -> dict[Any, Any] | None:
    if UserDict in type(value).__mro__:
        value = object.__getattribute__(value, "__dict__").get("data")
    return value if issubclass(type(value), dict) else None


def _name_of(key: Any, place: int) -> str:
    if has_type(key, str):  # such as a member of an enum
        return str.__str__(key)
    return int.__repr__(key if has_type(key, int) else place)
