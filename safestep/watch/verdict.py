"""The verdict: a pure function of the snapshots, in time linear in their number.

docs/contributing/watchdog.md lists the premises of each proof. Where one may not hold, the verdict
is a wait.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safestep.watch.snapshot import (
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
_WITHIN_A_STEP = ("forward", "backward", "vote")
# Ranks that compute may be tokenizing or compiling, so they get this many warnings fewer.
_WARNINGS_SPARED_AT_WORK = 3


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
class _JointCall:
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
        self.joint_calls = _joint_calls(self.channels)

    @functools.cached_property
    def is_at_a_standstill(self) -> bool:
        """Whether no rank that is waited for could call anything, whatever the numbers say."""
        awaited = {each.channel.key: each.channel for each in self.joint_calls}
        return all(
            (each := self.snapshots.get(rank)) is not None
            and (each.ending or (each.blocked_on and not each.free_threads))
            for channel in awaited.values()
            for rank in channel.ranks()
        )

    def numbers_hold(self, joint: _JointCall) -> bool:
        # Without a recorder, gloo's sends and receives shift the numbers.
        return joint.numbered and (joint.channel.recorded or self.is_at_a_standstill)

    def blocked_on(self, rank: int) -> list[tuple[Any, int]]:
        snapshot = self.snapshots[rank]
        return [(snapshot.channels[index].key, number) for index, number in snapshot.blocked_on]


def judge(snapshots: Mapping[int, Snapshot]) -> Verdict | None:
    """Say why the job stands still; ``None`` if nobody waits. Ranks may be missing."""
    job = _Job(snapshots)
    return _mismatch(job) or _departure(job) or _cycle(job) or _wait(job.joint_calls, snapshots)


def _joint_calls(channels: Mapping[Any, Channel]) -> list[_JointCall]:
    found: dict[Any, _JointCall] = {}
    for (rank, key), channel in channels.items():
        for call in channel.recent:
            joint = found.get((key, call.number))
            if joint is None:
                joint = found[key, call.number] = _JointCall(channel, call.number)
            elif not channel.recorded:
                joint.channel = channel
            joint.calls[rank] = call
            if call.pending:
                joint.waiters.append(rank)
    drifted = {key for (_, key), channel in channels.items() if not channel.numbered}
    for (key, number), joint in found.items():
        joint.numbered = key not in drifted
        if joint.waiters:
            joint.absent = [
                rank
                for rank in joint.channel.ranks()
                if (rank, key) not in channels or channels[rank, key].issued < number
            ]
    return sorted(found.values(), key=lambda joint: (joint.number, joint.channel.key))


def _mismatch(job: _Job) -> Verdict | None:
    for joint in job.joint_calls:
        # A mismatch that both sides got past stops nobody, unless it has just brought them down.
        is_fatal = any(job.snapshots[rank].ending in _IN_TROUBLE for rank in joint.calls)
        if not joint.waiters and not is_fatal:
            continue
        sides = _sides(joint)
        if (
            len(sides) > 1
            and job.numbers_hold(joint)
            and (is_fatal or _mismatch_blocks(joint, job))
        ):
            largest, *others = sorted(sides, key=len, reverse=True)
            tie = len(largest) == len(others[0])
            return joint.verdict(MISMATCH, () if tie else (r for side in others for r in side))
    return None


def _sides(joint: _JointCall) -> list[list[int]]:
    """Split the callers by operation or, if they agree on that, by size."""
    by_operation, by_size = defaultdict(list), defaultdict(list)
    for rank, call in joint.calls.items():
        if call.operation in _COMPARABLE:
            by_operation[_operation(call, joint.channel)].append(rank)
            if call.nbytes is not None:
                by_size[call.nbytes].append(rank)
    return list(by_operation.values() if len(by_operation) > 1 else by_size.values())


def _operation(call: Collective, channel: Channel) -> str:
    # NCCL's barrier is an all_reduce of one element, and can pair with one.
    is_reduce = call.operation == "barrier" and channel.backend == "nccl"
    return "all_reduce" if is_reduce else call.operation


def _mismatch_blocks(joint: _JointCall, job: _Job) -> bool:
    """Whether the difference is what keeps the waiters, and not a member that is late."""
    channel = joint.channel
    if channel.backend != "nccl":
        # A rank may take less data from a root than it has room for.
        is_one_operation = len({call.operation for call in joint.calls.values()}) == 1
        return joint.needs_everyone or not is_one_operation or not joint.absent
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
    for joint in job.joint_calls:
        missed = gone.intersection(joint.absent)
        if not missed or not (joint.needs_everyone or len(missed) == len(joint.absent)):
            continue
        # A process that has vanished with no record of a signal may have finished its work.
        # On gloo the script gets an error for it, and may be saving its own checkpoint.
        has_crashed = joint.channel.backend == "nccl" and any(
            job.snapshots[r].ending == DIED and job.snapshots[r].cause for r in missed
        )
        if has_crashed or (_was_never_joined(joint) and _is_needed(joint, job)):
            left = [rank for rank in missed if job.snapshots[rank].ending == LEFT]
            return joint.verdict(DEPARTURE, first_to_fail or left or missed)
    # Sends and receives are not recorded, but a closed connection shows that a peer was needed.
    if ended(CUT_OFF) and (culprits := first_to_fail or ended(LEFT)):
        return Verdict(DEPARTURE, tuple(sorted(culprits)))
    return None


def _was_never_joined(joint: _JointCall) -> bool:
    if joint.channel.recorded:
        return joint.numbered
    # Had the rank finished this one, it would have finished for all.
    return joint.needs_everyone


def _is_needed(joint: _JointCall, job: _Job) -> bool:
    """A rank can finish its work with a heartbeat or an asynchronous call left unanswered."""
    has_failed = any(each.ending == FAILED for each in job.snapshots.values())

    def needs_it(rank: int) -> bool:
        snapshot = job.snapshots[rank]
        if snapshot.ending:  # it has failed over it, or its destroy_process_group() waits for it
            return True
        if job.channels[rank, joint.channel.key].threaded:
            return False
        if snapshot.blocked_on:
            return (joint.channel.key, joint.number) in job.blocked_on(rank)
        # gloo raises an error by itself in a rank that needs a departed one.
        if snapshot.call or joint.channel.backend != "nccl":
            return bool(snapshot.call)
        # Under NCCL the host can block in any operator, and nothing records which one. So the
        # job must have failed already, or this rank must be in a step that cannot finish.
        return not snapshot.elsewhere and (has_failed or snapshot.phase in _WITHIN_A_STEP)

    return any(map(needs_it, joint.waiters))


def _cycle(job: _Job) -> Verdict | None:
    """Assume that all blocked ranks are stuck, then free each one whose collective can finish."""
    by_key = {(each.channel.key, each.number): each for each in job.joint_calls if each.waiters}
    blocked_in: dict[_JointCall, list[int]] = defaultdict(list)
    stuck = set()
    for rank, snapshot in job.snapshots.items():
        keys = [] if snapshot.free_threads else job.blocked_on(rank)
        if keys and all(key in by_key for key in keys):
            stuck.add(rank)
            for awaited in keys:
                blocked_in[by_key[awaited]].append(rank)

    # A collective can finish once `obstacles` of the ranks that hold it up are free.
    obstacles: dict[_JointCall, int] = {}
    holds_up: dict[int, list[_JointCall]] = defaultdict(list)
    for joint in blocked_in:
        key = joint.channel.key
        kept_away = [r for r in joint.absent if r in stuck and (r, key) in job.channels]
        if not kept_away or not job.numbers_hold(joint):
            obstacles[joint] = 0
        elif joint.needs_everyone:
            obstacles[joint] = len(kept_away)
        else:
            # Any one member might be all that it needs.
            obstacles[joint] = int(len(kept_away) == len(joint.absent))
        for rank in kept_away:
            holds_up[rank].append(joint)

    can_finish = [joint for joint, count in obstacles.items() if count == 0]
    while can_finish:
        for rank in stuck.intersection(blocked_in[can_finish.pop()]):
            stuck.remove(rank)
            for joint in holds_up[rank]:
                obstacles[joint] -= 1
                if obstacles[joint] == 0:
                    can_finish.append(joint)
    if not stuck:
        return None

    sides = {joint: stuck.intersection(ranks) for joint, ranks in blocked_in.items()}
    largest, *others = sorted(sides, key=lambda joint: len(sides[joint]), reverse=True)
    tie = any(len(sides[other]) == len(sides[largest]) for other in others)
    return largest.verdict(CYCLE, () if tie else stuck.intersection(largest.absent))


def _wait(joint_calls: list[_JointCall], snapshots: Mapping[int, Snapshot]) -> Verdict | None:
    waiting = {rank for rank, each in snapshots.items() if each.waiting}
    open_joint_calls = [joint for joint in joint_calls if joint.waiters]
    if not open_joint_calls:
        at_work = [r for r, each in snapshots.items() if r not in waiting and each.ending != LEFT]
        return Verdict(WAIT, tuple(sorted(at_work))) if waiting else None
    # At the end of a chain of waits stands a rank that waits for nobody.
    for joint in open_joint_calls:
        if awaited := [rank for rank in joint.absent if rank not in waiting]:
            return joint.verdict(WAIT, awaited)
    return open_joint_calls[0].verdict(WAIT, open_joint_calls[0].absent)


def stalled_s(snapshots: Mapping[int, Snapshot]) -> float:
    """For how long no rank has moved. One that gives no answer shows no progress."""
    remaining = [each.idle_s for each in snapshots.values() if not each.ending]
    return min(remaining) if remaining else max(each.idle_s for each in snapshots.values())


def warnings_due(waited_s: float, warn_s: float) -> int:
    """The first is due after ``warn_s``, and another each time that the wait has doubled."""
    return int(math.log2(waited_s / warn_s)) + 1 if waited_s >= warn_s else 0


def quiet_stall(snapshots: Mapping[int, Snapshot], warn_s: float) -> Verdict | None:
    """A stall that is worth a warning, in a job where no rank is known to wait for another."""
    if any(each.ending for each in snapshots.values()):
        return None  # the job is winding down, and the last rank may upload for as long as it likes
    seconds = stalled_s(snapshots)
    due, behind = warnings_due(seconds, warn_s), _behind_on_nccl(snapshots)
    if not behind and not all(each.resting for each in snapshots.values()):
        has_trained = any(each.step is not None for each in snapshots.values())
        due = due - _WARNINGS_SPARED_AT_WORK if has_trained else 0
    return Verdict(STALL, behind, stalled_s=seconds) if due > 0 else None


def _behind_on_nccl(snapshots: Mapping[int, Snapshot]) -> tuple[int, ...]:
    """Without a Flight Recorder, only torch's counters show which ranks the others wait for."""
    issued: dict[Any, dict[int, int]] = defaultdict(dict)
    for rank, snapshot in snapshots.items():
        for on in snapshot.channels:
            if on.backend == "nccl" and on.numbered:
                issued[on.key][rank] = on.issued
    behind = set()
    for counts in issued.values():
        most = max(counts.values())
        behind |= {rank for rank, count in counts.items() if count < most}
    return tuple(sorted(behind))


def past_the_limit(
    verdict: Verdict | None, snapshots: Mapping[int, Snapshot], limit_s: float | None
) -> Verdict | None:
    """``verdict``, or a stall, marked as the reason to end the job."""
    seconds = stalled_s(snapshots)
    if limit_s is None or seconds < limit_s:
        return None
    return (verdict or Verdict(STALL, ()))._replace(stalled_s=seconds, limit_s=limit_s)
