"""Reads the stacks of this process's other threads, without harm to them.

Each read is one call that drains lazy iterators of C, with the garbage collector off. No Python
code runs meanwhile, so no thread moves. If one did, Python 3.11 could follow a pointer into a frame
that has returned, and crash. And we could hold a frame past its return: its variables would be
freed late and on our thread, and torch keeps guards of a thread's state in some.
"""

from __future__ import annotations

import gc
import operator
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, compress, repeat, takewhile
from types import FrameType, SimpleNamespace
from typing import Any

# Frames and their line numbers, innermost first. Do not follow a frame's `f_back` instead.
Stack = Sequence[tuple[FrameType, int]]

_call = operator.methodcaller("__call__")


def with_variables() -> dict[int, Stack]:
    """By thread id. These are the frames themselves, so ask only where threads are blocked."""
    stacks = _read(iter)
    return {ident: [(each, each.f_lineno) for each in stack] for ident, stack in stacks.items()}


def without_variables() -> dict[int, Stack]:
    """By thread id. These are copies of the frames."""
    stacks = _read(partial(map, operator.attrgetter("f_code", "f_lasti", "f_lineno")))
    return {ident: [_copy(*place) for place in stack] for ident, stack in stacks.items()}


def _copy(code: Any, instruction: int, line: int) -> tuple[Any, int]:
    place = {"f_code": code, "f_lasti": instruction, "f_lineno": line, "f_back": None}
    return SimpleNamespace(**place, f_locals={}, f_globals={}, f_builtins={}), line


def _read(keep: Callable[[Any], Iterable[Any]]) -> dict[int, list[Any]]:
    """For each thread, what ``keep``, which must be written in C, makes of its frames."""
    items: Any = chain.from_iterable(map(dict.items, _lazily(sys._current_frames)))
    ids_and_frames: Any = chain.from_iterable(items)
    innermost: Any = map(repeat, ids_and_frames, repeat(1))  # zip would keep its last frame
    steps: Any = map(chain, innermost, repeat(repeat("f_back")))
    frames: Any = map(takewhile, repeat(bool), map(accumulate, steps, repeat(getattr)))
    stacks: dict[int, list[Any]] = {}
    _call_without_collections(
        partial(stacks.update, zip(ids_and_frames, map(list, map(keep, frames)), strict=False))
    )
    # With our own frame it would be a cycle, and keep the script's tensors until a collection.
    del stacks[threading.get_ident()]
    return stacks


def _call_without_collections(function: Callable[[], None]) -> None:
    """The script may turn the collector on or off itself, so it must never see our setting."""
    was_on: list[bool] = []
    begin: list[Callable[[], None]] = [partial(was_on.extend, _lazily(gc.isenabled)), gc.disable]
    end = map(_call, compress([gc.enable], was_on))
    try:
        deque(chain(_lazily(*begin, function), end), maxlen=0)
    finally:
        deque(end, maxlen=0)  # anything is left only if the function raised


def _lazily(*functions: Callable[[], Any]) -> Iterator[Any]:
    return map(_call, functions)
