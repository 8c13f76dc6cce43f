"""The verdict: a pure function of the snapshots, in time linear in their number."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safestep.watch.hangs.snapshot import (
    ABORTING,
    CUT_OFF,
    DIED,
    FAILED,
    LEFT,
    TIMED_OUT,
    Channel,
    Collective,
    Snapshot,
)

MISMATCH = "mismatch"
DEPARTURE = "departure"
CYCLE = "cycle"
WAIT = "wait"

# These finish on no rank before every member has joined. A broadcast, say, may.
_NEEDS_EVERYONE = {"all_reduce", "all_gather", "reduce_scatter", "barrier"}
_COMPARABLE = _NEEDS_EVERYONE | {"broadcast", "reduce", "gather", "scatter", "all_to_all"}
_IN_TROUBLE = (CUT_OFF, TIMED_OUT, ABORTING)


class Verdict(NamedTuple):
    kind: str
    # The odd ones out, those who are gone, or those who are awaited. Empty if it is a tie.
    culprits: tuple[int, ...]
    channel: Channel | None = None
    number: int | None = None

    @property
    def proven(self) -> bool:
        return self.kind != WAIT


@dataclass(eq=False)
class _Meeting:
    """One numbered collective of one channel, as all its members see it."""

    channel: Channel
    number: int
    calls: dict[int, Collective] = field(default_factory=dict)
    waiters: list[int] = field(default_factory=list)
    # Members who have not issued it, or did not say. Filled in only if there are waiters.
    absent: list[int] = field(default_factory=list)

    @property
    def needs_everyone(self) -> bool:
        return all(call.operation in _NEEDS_EVERYONE for call in self.calls.values())

    def verdict(self, kind: str, culprits: Iterable[int]) -> Verdict:
        return Verdict(kind, tuple(sorted(culprits)), self.channel, self.number)


def judge(snapshots: Mapping[int, Snapshot]) -> Verdict | None:
    """Say why the job stands still; ``None`` if nobody waits. Ranks may be missing."""
    channels = {(rank, on.key): on for rank, each in snapshots.items() for on in each.channels}
    meetings = _meetings(snapshots, channels)
    return (
        _mismatch(meetings, snapshots)
        or _departure(meetings, snapshots)
        or _cycle(meetings, snapshots, channels)
        or _wait(meetings, snapshots)
    )


def _meetings(snapshots: Mapping[int, Snapshot], channels: Mapping[Any, Channel]) -> list[_Meeting]:
    found: dict[Any, _Meeting] = {}
    for (rank, key), channel in channels.items():
        for call in channel.recent:
            meeting = found.get((key, call.number))
            if meeting is None:
                meeting = found[key, call.number] = _Meeting(channel, call.number)
            meeting.calls[rank] = call
            if call.pending:
                meeting.waiters.append(rank)
    for (key, number), meeting in found.items():
        if meeting.waiters:
            meeting.absent = [
                rank
                for rank in meeting.channel.ranks()
                if (rank, key) not in channels or channels[rank, key].issued < number
            ]
    return sorted(found.values(), key=lambda meeting: (meeting.number, meeting.channel.key))


def _mismatch(meetings: list[_Meeting], snapshots: Mapping[int, Snapshot]) -> Verdict | None:
    for meeting in meetings:
        # A mismatch that both sides got past stops nobody, unless it has just brought them down.
        if not meeting.waiters and all(
            snapshots[r].ending not in _IN_TROUBLE for r in meeting.calls
        ):
            continue
        sides = _sides(meeting)
        if len(sides) > 1 and _numbers_hold(meeting, snapshots):
            largest, *others = sorted(sides, key=len, reverse=True)
            tie = len(largest) == len(others[0])
            return meeting.verdict(MISMATCH, () if tie else (r for side in others for r in side))
    return None


def _sides(meeting: _Meeting) -> list[list[int]]:
    """Split the callers by operation or, if they agree on that, by size."""
    by_operation, by_size = defaultdict(list), defaultdict(list)
    for rank, call in meeting.calls.items():
        if call.operation in _COMPARABLE:
            # NCCL's barrier is an all_reduce of one element, and can pair with one.
            as_reduce = call.operation == "barrier" and meeting.channel.backend == "nccl"
            by_operation["all_reduce" if as_reduce else call.operation].append(rank)
            if call.nbytes is not None:
                by_size[call.nbytes].append(rank)
    return list(by_operation.values() if len(by_operation) > 1 else by_size.values())


def _numbers_hold(meeting: _Meeting, snapshots: Mapping[int, Snapshot]) -> bool:
    """Without a recorder, sends and receives shift the numbers: then nobody may be at work."""
    return meeting.channel.recorded or all(
        rank in snapshots and (snapshots[rank].blocked_on or snapshots[rank].ending)
        for rank in meeting.channel.ranks()
    )


def _departure(meetings: list[_Meeting], snapshots: Mapping[int, Snapshot]) -> Verdict | None:
    def ended(*endings: str) -> list[int]:
        return [rank for rank, each in snapshots.items() if each.ending in endings]

    gone = set(ended(LEFT, FAILED, DIED, CUT_OFF, TIMED_OUT))
    first_to_fail = ended(FAILED, DIED)
    for meeting in meetings:
        missed = gone.intersection(meeting.absent)
        if missed and (meeting.needs_everyone or len(missed) == len(meeting.absent)):
            left = [rank for rank in missed if snapshots[rank].ending == LEFT]
            return meeting.verdict(DEPARTURE, first_to_fail or left or missed)
    # Sends and receives are not recorded, but a closed connection speaks for itself.
    if ended(CUT_OFF) and (culprits := first_to_fail or ended(LEFT)):
        return Verdict(DEPARTURE, tuple(sorted(culprits)))
    return None


def _cycle(
    meetings: list[_Meeting], snapshots: Mapping[int, Snapshot], channels: Mapping[Any, Channel]
) -> Verdict | None:
    """Take all blocked ranks for stuck, then free each one that has any way out."""
    by_key = {(each.channel.key, each.number): each for each in meetings if each.waiters}
    sleepers: dict[_Meeting, list[int]] = defaultdict(list)
    stuck = set()
    for rank, snapshot in snapshots.items():
        keys = [(snapshot.channels[index].key, number) for index, number in snapshot.blocked_on]
        if keys and all(key in by_key for key in keys):
            stuck.add(rank)
            for awaited in keys:
                sleepers[by_key[awaited]].append(rank)

    # A meeting can finish once `obstacles` of the ranks that hold it up are free.
    obstacles: dict[_Meeting, int] = {}
    holds_up: dict[int, list[_Meeting]] = defaultdict(list)
    for meeting in sleepers:
        key = meeting.channel.key
        kept_away = [
            rank
            for rank in meeting.absent
            if rank in stuck and (rank, key) in channels and not channels[rank, key].threaded
        ]
        if not kept_away or not _numbers_hold(meeting, snapshots):
            obstacles[meeting] = 0
        elif meeting.needs_everyone:
            obstacles[meeting] = len(kept_away)
        else:
            # Any one member might be all that it needs.
            obstacles[meeting] = int(len(kept_away) == len(meeting.absent))
        for rank in kept_away:
            holds_up[rank].append(meeting)

    can_finish = [meeting for meeting, count in obstacles.items() if count == 0]
    while can_finish:
        for rank in stuck.intersection(sleepers[can_finish.pop()]):
            stuck.remove(rank)
            for meeting in holds_up[rank]:
                obstacles[meeting] -= 1
                if obstacles[meeting] == 0:
                    can_finish.append(meeting)
    if not stuck:
        return None

    sides = {meeting: stuck.intersection(ranks) for meeting, ranks in sleepers.items()}
    largest, *others = sorted(sides, key=lambda meeting: len(sides[meeting]), reverse=True)
    tie = any(len(sides[other]) == len(sides[largest]) for other in others)
    return largest.verdict(CYCLE, () if tie else stuck.intersection(largest.absent))


def _wait(meetings: list[_Meeting], snapshots: Mapping[int, Snapshot]) -> Verdict | None:
    waiting = {rank for rank, each in snapshots.items() if each.waiting}
    open_meetings = [meeting for meeting in meetings if meeting.waiters]
    if not open_meetings:
        at_work = [r for r, each in snapshots.items() if r not in waiting and each.ending != LEFT]
        return Verdict(WAIT, tuple(sorted(at_work))) if waiting else None
    # At the end of a chain of waits stands a rank that waits for nobody.
    for meeting in open_meetings:
        if awaited := [rank for rank in meeting.absent if rank not in waiting]:
            return meeting.verdict(WAIT, awaited)
    return open_meetings[0].verdict(WAIT, open_meetings[0].absent)
