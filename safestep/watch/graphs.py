"""Counts the NCCL collectives in CUDA graphs, so that numbers mean the same on all ranks.

torch numbers a collective when it is captured, though it does not run then, and not when it is
replayed. So ranks that capture different graphs drift apart, while NCCL pairs their calls well.
"""

from __future__ import annotations

import bisect
import weakref
from collections import deque
from typing import Any, NamedTuple

from safestep.diagnostics import quietly
from safestep.patches import patch
from safestep.runtime import runtime
from safestep.watch.recorder import Name, sequence_numbers

_MODULE = "torch.cuda.graphs"
_REASON = "Keeps count of the collectives in a CUDA graph."
_CHANGES_KEPT = 4096  # more than the recorder has entries


class Change(NamedTuple):
    """torch's numbers in ``(start, end]`` were captured. The totals hold for those past ``end``."""

    start: int = 0
    end: int = 0
    captured: int = 0
    replayed: int = 0


class CaptureHistory:
    """The captures and replays of one channel, as they were at one moment."""

    def __init__(self, changes: list[Change]) -> None:
        self._changes = changes or [Change()]
        self._ends = [change.end for change in self._changes]

    @property
    def captured(self) -> int:
        return self._changes[-1].captured

    def before(self, number: int) -> Change | None:
        """The totals when torch gave out ``number``. ``None`` if that is too long ago."""
        index = bisect.bisect_left(self._ends, number)
        return self._changes[index - 1] if index else None

    def launch_number(self, number: int) -> int:
        """The place in the order of launches of the call that torch has given ``number``."""
        totals = self.before(number) or Change()
        return number - totals.captured + totals.replayed

    def is_captured(self, number: int) -> bool:
        index = bisect.bisect_left(self._ends, number)
        return index < len(self._changes) and self._changes[index].start < number


class GraphLog:
    """Written by the thread that trains, and read by the watchdog's."""

    def __init__(self) -> None:
        self.replays = 0
        # Channels on which a graph that was captured before we watched may hold collectives.
        self.uncounted: frozenset[Name] = frozenset()
        self._used_before: frozenset[Name] = frozenset()
        self._changes: dict[Name, deque[Change]] = {}
        self._at_capture: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._contents: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @property
    def has_collectives(self) -> bool:
        return bool(self._changes or self.uncounted)

    def start(self) -> None:
        self._used_before = frozenset(name for name, count in _nccl_numbers().items() if count)
        self.uncounted, self._changes = frozenset(), {}
        self._contents.clear()

    def history(self, name: Name) -> CaptureHistory:
        return CaptureHistory(list(self._changes.get(name, ())))

    def launched(self, name: Name, counter: int) -> int:
        """How many collectives have really been launched, given torch's count."""
        last = self._changes[name][-1] if name in self._changes else Change()
        return counter - last.captured + last.replayed

    def begin_capture(self, graph: Any) -> None:
        self._at_capture[graph] = _nccl_numbers()

    def end_capture(self, graph: Any) -> None:
        if (earlier := self._at_capture.pop(graph, None)) is None:
            return
        contents = self._contents[graph] = {}
        for name, end in _nccl_numbers().items():
            if count := end - earlier.get(name, 0):
                contents[name] = count
                changes = self._changes.setdefault(name, deque([Change()], _CHANGES_KEPT))
                last = changes[-1]
                changes.append(Change(end - count, end, last.captured + count, last.replayed))

    def replay(self, graph: Any) -> None:
        self.replays += 1
        contents = self._contents.get(graph)
        if contents is None:
            self.uncounted = self._used_before
        elif contents:
            counters = _nccl_numbers()
            for name in contents.keys() & counters.keys():
                changes, end = self._changes[name], counters[name]
                last = changes[-1]
                if last.end == end:
                    changes[-1] = last._replace(replayed=last.replayed + contents[name])
                else:
                    changes.append(Change(end, end, last.captured, last.replayed + contents[name]))


@patch(_MODULE, "CUDAGraph.capture_begin", _REASON, optional=True)
def _capture_begin(wrapped: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    with quietly():
        runtime[GraphLog].begin_capture(graph)
    return wrapped(*args, **kwargs)


@patch(_MODULE, "CUDAGraph.capture_end", _REASON, optional=True)
def _capture_end(wrapped: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    with quietly():
        runtime[GraphLog].end_capture(graph)
    return wrapped(*args, **kwargs)


@patch(_MODULE, "CUDAGraph.replay", _REASON, optional=True)
def _replay(wrapped: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    with quietly():
        runtime[GraphLog].replay(graph)
    return wrapped(*args, **kwargs)


def start_counting() -> None:
    """Call it for each new world group, whose numbers start anew."""
    runtime[GraphLog].start()
    for each in (_capture_begin, _capture_end, _replay):
        each.apply()


def _nccl_numbers() -> dict[Name, int]:
    return {name: number for name, number in sequence_numbers().items() if name[1] == "nccl"}
