"""The verdict: a pure function of the snapshots, in time linear in their number.

docs/hangs.md lists the premises of each proof. Where one may not hold, the verdict is a wait.
"""

from __future__ import annotations

import functools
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
# No rank waits in a collective, and none moves. Never a result of `judge`.
STALL = "stall"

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
    # For a stall, how long no rank has moved.
    stalled_s: float = 0.0
    # Set when the user's `stall_limit` ends the job.
    limit_s: float | None = None

    @property
    def proven(self) -> bool:
        return self.kind not in (WAIT, STALL)


@dataclass(eq=False)
class _Meeting:
    """One numbered collective of one channel, as all its members see it."""

    channel: Channel
    number: int
    calls: dict[int, Collective] = field(default_factory=dict)
    waiters: list[int] = field(default_factory=list)
    # Members who have not issued it, or did not say. Filled in only if there are waiters.
    absent: list[int] = field(default_factory=list)
    # Whether this number means the same call on all members that answered.
    numbered: bool = True

    @property
    def needs_everyone(self) -> bool:
        return all(call.operation in _NEEDS_EVERYONE for call in self.calls.values())

    def verdict(self, kind: str, culprits: Iterable[int]) -> Verdict:
        return Verdict(kind, tuple(sorted(culprits)), self.channel, self.number)


class _Job:
    """The snapshots, indexed."""

    def __init__(self, snapshots: Mapping[int, Snapshot]) -> None:
        self.snapshots = snapshots
        self.channels = {(r, on.key): on for r, each in snapshots.items() for on in each.channels}
        self.meetings = _meetings(self.channels)

    @functools.cached_property
    def is_at_a_standstill(self) -> bool:
        """Whether no rank that is waited for could call anything, whatever the numbers say."""
        awaited = {each.channel.key: each.channel for each in self.meetings}
        return all(
            (each := self.snapshots.get(rank)) is not None
            and (each.ending or (each.blocked_on and not each.free_threads))
            for channel in awaited.values()
            for rank in channel.ranks()
        )

    def numbers_hold(self, meeting: _Meeting) -> bool:
        # Without a recorder, gloo's sends and receives shift the numbers.
        return meeting.numbered and (meeting.channel.recorded or self.is_at_a_standstill)

    def blocked_on(self, rank: int) -> list[tuple[Any, int]]:
        snapshot = self.snapshots[rank]
        return [(snapshot.channels[index].key, number) for index, number in snapshot.blocked_on]


def judge(snapshots: Mapping[int, Snapshot]) -> Verdict | None:
    """Say why the job stands still; ``None`` if nobody waits. Ranks may be missing."""
    job = _Job(snapshots)
    return _mismatch(job) or _departure(job) or _cycle(job) or _wait(job.meetings, snapshots)


def _meetings(channels: Mapping[Any, Channel]) -> list[_Meeting]:
    found: dict[Any, _Meeting] = {}
    for (rank, key), channel in channels.items():
        for call in channel.recent:
            meeting = found.get((key, call.number))
            if meeting is None:
                meeting = found[key, call.number] = _Meeting(channel, call.number)
            elif not channel.recorded:
                meeting.channel = channel
            meeting.calls[rank] = call
            if call.pending:
                meeting.waiters.append(rank)
    drifted = {key for (_, key), channel in channels.items() if not channel.numbered}
    for (key, number), meeting in found.items():
        meeting.numbered = key not in drifted
        if meeting.waiters:
            meeting.absent = [
                rank
                for rank in meeting.channel.ranks()
                if (rank, key) not in channels or channels[rank, key].issued < number
            ]
    return sorted(found.values(), key=lambda meeting: (meeting.number, meeting.channel.key))


def _mismatch(job: _Job) -> Verdict | None:
    for meeting in job.meetings:
        # A mismatch that both sides got past stops nobody, unless it has just brought them down.
        is_fatal = any(job.snapshots[rank].ending in _IN_TROUBLE for rank in meeting.calls)
        if not meeting.waiters and not is_fatal:
            continue
        sides = _sides(meeting)
        if len(sides) > 1 and job.numbers_hold(meeting) and (is_fatal or _sticks(meeting, job)):
            largest, *others = sorted(sides, key=len, reverse=True)
            tie = len(largest) == len(others[0])
            return meeting.verdict(MISMATCH, () if tie else (r for side in others for r in side))
    return None


def _sides(meeting: _Meeting) -> list[list[int]]:
    """Split the callers by operation or, if they agree on that, by size."""
    by_operation, by_size = defaultdict(list), defaultdict(list)
    for rank, call in meeting.calls.items():
        if call.operation in _COMPARABLE:
            by_operation[_operation(call, meeting.channel)].append(rank)
            if call.nbytes is not None:
                by_size[call.nbytes].append(rank)
    return list(by_operation.values() if len(by_operation) > 1 else by_size.values())


def _operation(call: Collective, channel: Channel) -> str:
    # NCCL's barrier is an all_reduce of one element, and can pair with one.
    is_reduce = call.operation == "barrier" and channel.backend == "nccl"
    return "all_reduce" if is_reduce else call.operation


def _sticks(meeting: _Meeting, job: _Job) -> bool:
    """Whether the difference is what keeps the waiters, and not a member that is late."""
    channel = meeting.channel
    if channel.backend != "nccl":
        # A rank may take less data from a root than it has room for.
        is_one_operation = len({call.operation for call in meeting.calls.values()}) == 1
        return meeting.needs_everyone or not is_one_operation or not meeting.absent
    # NCCL pairs calls by their order alone. In case that the numbers have drifted unseen, look at
    # the calls that it is pairing now: the oldest pending one of each member.
    oldest = []
    for rank in channel.ranks():
        snapshot, own = job.snapshots.get(rank), job.channels.get((rank, channel.key))
        if snapshot is not None and not snapshot.waiting and not snapshot.ending:
            return False
        if own is not None:
            oldest.append(next((call for call in own.recent if call.pending), None))
    return len({call and (_operation(call, channel), call.nbytes) for call in oldest}) > 1


def _departure(job: _Job) -> Verdict | None:
    def ended(*endings: str) -> list[int]:
        return [rank for rank, each in job.snapshots.items() if each.ending in endings]

    gone = set(ended(LEFT, FAILED, DIED, CUT_OFF, TIMED_OUT))
    first_to_fail = ended(FAILED, DIED)
    for meeting in job.meetings:
        missed = gone.intersection(meeting.absent)
        if not missed or not (meeting.needs_everyone or len(missed) == len(meeting.absent)):
            continue
        # A process that has vanished with no record of a signal may have finished its work.
        # On gloo the script gets an error for it, and may be saving its own checkpoint.
        has_crashed = meeting.channel.backend == "nccl" and any(
            job.snapshots[r].ending == DIED and job.snapshots[r].cause for r in missed
        )
        if has_crashed or (_was_never_joined(meeting) and _is_needed(meeting, job)):
            left = [rank for rank in missed if job.snapshots[rank].ending == LEFT]
            return meeting.verdict(DEPARTURE, first_to_fail or left or missed)
    # Sends and receives are not recorded, but a closed connection speaks for itself.
    if ended(CUT_OFF) and (culprits := first_to_fail or ended(LEFT)):
        return Verdict(DEPARTURE, tuple(sorted(culprits)))
    return None


def _was_never_joined(meeting: _Meeting) -> bool:
    if meeting.channel.recorded:
        return meeting.numbered
    # Had the rank finished this one, it would have finished for all.
    return meeting.needs_everyone


def _is_needed(meeting: _Meeting, job: _Job) -> bool:
    """A rank can finish its work with a heartbeat or an asynchronous call left unanswered."""

    def needs_it(rank: int) -> bool:
        snapshot = job.snapshots[rank]
        if snapshot.ending:  # it has failed over it, or its destroy_process_group() waits for it
            return True
        if job.channels[rank, meeting.channel.key].threaded:
            return False
        if snapshot.blocked_on:
            return (meeting.channel.key, meeting.number) in job.blocked_on(rank)
        # gloo raises by itself in a rank that needs a departed one, unless it is seen to block.
        return bool(snapshot.call) or (meeting.channel.backend == "nccl" and not snapshot.elsewhere)

    return any(map(needs_it, meeting.waiters))


def _awaited_by(rank: int, job: _Job, missing_from_ours: set[int]) -> list[tuple[Any, int]]:
    """The collectives of which one must finish before ``rank`` can issue another."""
    snapshot = job.snapshots[rank]
    if snapshot.free_threads:
        return []
    # The ranks reach a roll call in step, so a blocking collective that only this rank has issued
    # before it is at fault.
    if snapshot.reads_device and rank in missing_from_ours:
        return [(on.key, call.number) for on, call in snapshot.pending() if on.backend == "nccl"]
    return job.blocked_on(rank)


def _cycle(job: _Job) -> Verdict | None:
    """Take all blocked ranks for stuck, then free each one that has any way out."""
    by_key = {(each.channel.key, each.number): each for each in job.meetings if each.waiters}
    missing_from_ours = {r for each in by_key.values() if each.channel.ours for r in each.absent}
    sleepers: dict[_Meeting, list[int]] = defaultdict(list)
    stuck = set()
    for rank in job.snapshots:
        keys = _awaited_by(rank, job, missing_from_ours)
        if keys and all(key in by_key for key in keys):
            stuck.add(rank)
            for awaited in keys:
                sleepers[by_key[awaited]].append(rank)

    # A meeting can finish once `obstacles` of the ranks that hold it up are free.
    obstacles: dict[_Meeting, int] = {}
    holds_up: dict[int, list[_Meeting]] = defaultdict(list)
    for meeting in sleepers:
        key = meeting.channel.key
        kept_away = [r for r in meeting.absent if r in stuck and (r, key) in job.channels]
        if not kept_away or not job.numbers_hold(meeting):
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
