"""Host memory that grows steadily towards its limit. With ``recover``, the job stops in time."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections import deque
from typing import NamedTuple

from safestep import job
from safestep.events import Event, emit, notices, records
from safestep.events.incidents import run_dir
from safestep.health.check import Check, Moment
from safestep.health.memory_limits import Room, least_room, own_bytes
from safestep.runtime import log_dir_for, runtime
from safestep.step.gradients import local_values
from safestep.step.guard import Guard
from safestep.step.stop_requests import MEMORY, StopRequests
from safestep.text import describe_bytes, describe_seconds

# In updates. The first ones make the optimizer's state and fill the loader's queues.
_FIRST_LOOK, _LONGEST_GAP = 8, 256
# A stretch of samples is cut into windows. The lowest value of each must be above the last one's,
# by this share of the mean rise.
_WINDOWS, _LEAST_SHARE_OF_A_RISE = 5, 0.4
_MOST_RATIO_OF_SLOWING = 0.95
_STRETCHES = (40, 30, 20, 15, 10)
# Each scale has one sample for so many of the scale before it.
_SAMPLES_MERGED, _SCALES = 4, 7
# Growth is told once it is this large, and the limit is within so many times that growth.
_LEAST_GROWTH, _FURTHEST_EXTRAPOLATION = 256 * 2**20, 200
_LONGEST_WARNING_S = 48 * 3600
# A stop takes a look, a vote and a save, and memory may rise before each.
_RISES_UNTIL_SAVED, _SPARE_SHARE = 3, 0.02


class _Sample(NamedTuple):
    when: float
    used: float
    # The most that it rose from one look to the next.
    rise: float


class Growth(NamedTuple):
    bytes: float
    seconds: float
    # What it usually rises by from one look to the next, at the most.
    rise: float
    # How much more there is to come, if it keeps slowing down as it has.
    to_come: float

    @property
    def per_second(self) -> float:
        return self.bytes / self.seconds


class Readings:
    """A leak may show in seconds, or only over the saves of a day. So this keeps several scales."""

    def __init__(self) -> None:
        self._scales = [deque[_Sample](maxlen=max(_STRETCHES)) for _ in range(_SCALES)]
        self._count = 0

    @property
    def last_rise(self) -> float:
        return self._scales[0][-1].rise

    def add(self, when: float, used: float) -> None:
        finest = self._scales[0]
        finest.append(_Sample(when, used, used - finest[-1].used if finest else 0))
        self._count += 1
        for level, (finer, coarser) in enumerate(itertools.pairwise(self._scales), 1):
            if self._count % _SAMPLES_MERGED**level == 0:
                coarser.append(_merged(list(finer)[-_SAMPLES_MERGED:]))

    def growth(self) -> Growth | None:
        """The largest that has been steady up to now."""
        stretches = (list(s)[-n:] for s in self._scales for n in _STRETCHES if len(s) >= n)
        found = (_steady_growth(each, self._scales[0][-1].used) for each in stretches)
        return max(filter(None, found), default=None)


def _merged(samples: list[_Sample]) -> _Sample:
    lowest = min(each.used for each in samples)
    return _Sample(samples[0].when, lowest, max(each.rise for each in samples))


def _steady_growth(samples: list[_Sample], used_now: float) -> Growth | None:
    size = len(samples) // _WINDOWS
    windows = [_merged(samples[start : start + size]) for start in range(0, len(samples), size)]
    rises = [later.used - earlier.used for earlier, later in itertools.pairwise(windows)]
    if min(rises) <= max(0, _LEAST_SHARE_OF_A_RISE * statistics.fmean(rises)):
        return None
    usual_rise = statistics.median(each.rise for each in windows)
    ratio = max(later / earlier for earlier, later in itertools.pairwise(rises))
    to_come = rises[-1] * ratio / (1 - ratio) if ratio < _MOST_RATIO_OF_SLOWING else math.inf
    to_come -= used_now - windows[-1].used
    return Growth(sum(rises), windows[-1].when - windows[0].when, usual_rise, to_come)


class MemoryWatch:
    """One for the process, whatever the number of its optimizers."""

    def __init__(self) -> None:
        self.looked_at = -math.inf
        self._own, self._all = Readings(), Readings()
        self._limit: tuple[int, str] | None = None
        self._warnings, self._room_at_warning = 0, math.inf

    def after_fork(self) -> None:
        MemoryWatch.__init__(self)

    def add(self, when: float, own: int, room: Room) -> Growth | None:
        """Returns the growth, if it is steady and this job has a part in it."""
        if self._limit != (room.limit, room.name):
            self._all, self._limit = Readings(), (room.limit, room.name)
        self.looked_at = when
        self._own.add(when, own)
        self._all.add(when, -room.bytes_left)
        growth, of_all = self._own.growth(), self._all.growth()
        # Pages that forked workers copy show only in the cgroup's count.
        is_filling_up = not room.is_shared and room.bytes_left < room.limit / 4
        # The host's other ranks may leak as this one does. Another job's burst is over sooner.
        is_alike = growth and of_all and of_all.seconds >= growth.seconds
        if of_all and (is_filling_up or (growth and is_alike and growth.bytes >= _LEAST_GROWTH)):
            growth = max(filter(None, (growth, of_all)), key=lambda each: each.per_second)
        if growth is None or growth.bytes < min(_LEAST_GROWTH, room.bytes_left / 4):
            return None
        return growth

    def is_warning_due(self, growth: Growth, room: Room) -> int:
        """Its number, or 0. Another one is due each time the room has shrunk to a quarter."""
        is_near = room.bytes_left <= min(
            growth.to_come,
            _FURTHEST_EXTRAPOLATION * growth.bytes,
            _LONGEST_WARNING_S * growth.per_second,
        )
        if not is_near or not 0 < room.bytes_left < self._room_at_warning / 4:
            return 0
        self._warnings, self._room_at_warning = self._warnings + 1, room.bytes_left
        return self._warnings

    def must_stop(self, growth: Growth, room: Room, for_a_save: int) -> bool:
        """As late as can be, since memory that is filled at the start may yet stop growing."""
        is_still_rising = self._all.last_rise >= growth.rise / 4
        needed = _RISES_UNTIL_SAVED * growth.rise + _SPARE_SHARE * room.limit + for_a_save
        return is_still_rising and room.bytes_left <= min(needed, growth.to_come)


class HostMemory(Check):
    """Looks right after a vote, when no pass holds memory, and about once a second."""

    _last: tuple[float, int] | None = None

    def observe(self, moment: Moment) -> None:
        if moment.updates < self.due_at:
            return
        now, poll_s = time.monotonic(), runtime.timing.memory_poll_s
        last, self._last = self._last, (now, moment.updates)
        if last is None:
            self.due_at = _FIRST_LOOK
            return
        steps = poll_s * (moment.updates - last[1]) / max(now - last[0], 1e-9)
        self.due_at = moment.updates + max(1, min(math.ceil(steps), _LONGEST_GAP))
        if now - runtime[MemoryWatch].looked_at >= poll_s / 2:
            _look(moment.guard, now)


def _look(guard: Guard, now: float) -> None:
    watch, room, requests = runtime[MemoryWatch], least_room(), runtime[StopRequests]
    if (growth := watch.add(now, own_bytes(), room)) is None:
        return
    # A framework that saves by itself sets a quorum.
    can_stop = guard.policy.recover and (requests.quorum is not None or requests.is_asked_for)
    if number := watch.is_warning_due(growth, room):
        _warn(guard, growth, room, number, can_stop)
    if can_stop and watch.must_stop(growth, room, _bytes_for_a_save(guard, room)):
        requests.own.add(MEMORY)


def _bytes_for_a_save(guard: Guard, room: Room) -> int:
    """A save may copy the weights to the host all at once."""
    weights = sum(local_values(each.detach()).nbytes for each in guard.backend.parameters())
    return min(weights, room.limit // 10)


def _warn(guard: Guard, growth: Growth, room: Room, number: int, can_stop: bool) -> None:
    log_dir, seconds = log_dir_for(guard.policy), room.bytes_left / growth.per_second
    if not records.claim(run_dir(log_dir), f"{notices.HOST_MEMORY}-{number}"):
        return  # another rank has told of it
    ending = "With recover=True (SAFESTEP_RECOVER=1), the job saves and stops before that."
    if guard.policy.recover:
        ending = "The job will save and stop before that." if can_stop else ""
    text = (
        f"host memory has grown steadily on rank {job.rank()}, by {describe_bytes(growth.bytes)} "
        f"in {describe_seconds(growth.seconds)}. At this rate it reaches {room.name} "
        f"({describe_bytes(room.limit)}) in about {describe_seconds(seconds)}.\n"
        "  Look for what is kept after each step, evaluation or save, also in loader workers. "
        f"{ending}"
    )
    incident = {
        "kind": "memory",
        "cause": notices.HOST_MEMORY,
        "bytes_per_second": round(growth.per_second),
        "bytes_left": round(room.bytes_left),
        "seconds_left": round(seconds),
        "limit": room.name,
    }
    emit(Event(text.rstrip(), notices.HOST_MEMORY, incident=incident, log_dir=log_dir))
