"""Looks at this rank from the watchdog's thread: has it moved, where is it, is it blocked?"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

from safestep.comm import pairwise
from safestep.runtime import runtime
from safestep.watch import frameworks
from safestep.watch.hangs import backends, blocking, collectives, graphs, recorder
from safestep.watch.hangs.neighbours import identity_of
from safestep.watch.hangs.snapshot import CUT_OFF, TIMED_OUT, Channel, Position, Snapshot
from safestep.watch.hangs.stacks import Stack
from safestep.watch.hangs.threads import TrainingThread
from safestep.watch.source import Line, user_line

_STACK_DEPTH = 16
_SHORTEST_SAMPLE_S = 0.05
_FIRST_RECORD_S = 0.1
_ASLEEP_CPU_SHARE = 0.005
# A loop that polls for a batch or a file stays below this.
_RESTING_CPU_SHARE = 0.05


class Observer:
    """Make it on the thread that trains."""

    def __init__(self, rank: int, since_ns: int) -> None:
        self.identity = identity_of(rank, os.getpid())
        self.thread = TrainingThread()
        self.sequence_numbers: dict[backends.Name, int] = {}
        self.unknown_backends: dict[backends.Name, int | None] = {}
        self.recorded_backends: set[str] = set()
        self._since_ns = since_ns
        self._marks: Any = None
        self._unfinished = False
        self._last_used: list[backends.Name] = []
        self._moved_at = self._looked_at = self._busy_at = time.monotonic()
        # When, the thread's processor time, and its instruction.
        self._sample: tuple[float, float, Any] = (self._looked_at, self.thread.cpu_s(), None)
        self._motion = blocking.Motion()
        self._recording: collectives.Recording | None = None

    @property
    def idle_s(self) -> float:
        return self._looked_at - self._moved_at

    def look(self) -> None:
        """Read the counters that the job keeps anyway."""
        self.unknown_backends = backends.unknown_backends()
        numbers = self._numbers_once_safe_to_dump()
        recorded = {backend: recorder.progress(backend) for backend in recorder.DUMPS}
        ours = [each.progress for each in pairwise.open_channels()]
        step = (runtime.status.step, runtime.status.phase, graphs.log.replays)
        marks = (numbers, self.unknown_backends, recorded, ours, step)
        self._looked_at = now = time.monotonic()
        if marks != self._marks:
            used = [name for name, n in numbers.items() if n != self.sequence_numbers.get(name, 0)]
            self._last_used = used or self._last_used
            self._unfinished = any(a != b for groups in recorded.values() for a, b in groups)
            self.recorded_backends = {backend for backend, groups in recorded.items() if groups}
            self._marks, self.sequence_numbers = marks, numbers
            self._moved_at, self._recording = now, None
        if now - self._sample[0] >= _SHORTEST_SAMPLE_S:
            self._sample_motion(now)

    def stack(self, doomed: bool = False) -> Stack:
        """``doomed``: the job is not expected to go on, so even a thread that runs may be read."""
        places = self.thread.stack(with_variables=doomed)
        if not doomed and self.idle_s and blocking.seems_blocked(places, self._motion):
            return self.thread.stack(with_variables=True)
        return places

    def may_be_waiting(self) -> bool:
        """A cheap test, which spares a rank that merely computes the cost of a snapshot."""
        stack = self.stack()
        in_call = bool(self._call_name(stack)) or blocking.in_native_wait(stack, self._motion)
        return self._unfinished or in_call

    def brief_snapshot(self, stack: Stack) -> Snapshot:
        """Without a dump of the recorder, which would hold up a rank that is at work."""
        return self.identity._replace(
            step=runtime.status.step,
            phase=runtime.status.phase,
            position=position_of(stack),
            channels=tuple(collectives.bare_channels()),
        )

    def read_recorder(self, anew: bool = False) -> collectives.Recording:
        """A dump holds while the counters stand still. It may show that another thread trains."""
        if self._recording is None or anew or self._may_be_stale(self._recording):
            self._recording = collectives.read_recording(self._since_ns)
            self.thread.note_collectives(self._recording.issued_by_thread)
        return self._recording

    def snapshot(self, stack: Stack, ending: str = "") -> Snapshot:
        recording = self.read_recorder(anew=bool(ending))
        channels = [
            channel._replace(threaded=any(map(self.thread.is_background, threads)))
            for channel, threads in zip(recording.channels, recording.pending_threads, strict=True)
        ]
        failed = ending in (CUT_OFF, TIMED_OUT)
        channels = blocking.with_current_call(
            channels, stack, self._motion, self._last_used, failed
        )
        is_partial = recording.is_partial or bool(self.unknown_backends)
        wait = blocking.wait_of(channels, stack, self._motion, is_partial)
        if not ending:
            self.look()
            if not self.idle_s:  # then the stack and the collectives may not belong together
                wait = blocking.Wait(elsewhere=True)
            if wait.elsewhere:
                channels = [
                    _doubted(on) if on.key[:2] in recording.hooked else on for on in channels
                ]
        may_be_stuck = wait.blocked_on or wait.reads_device
        return self.brief_snapshot(stack)._replace(
            idle_s=self.idle_s,
            resting=self._looked_at - self._busy_at >= self.idle_s / 2,
            channels=tuple(channels),
            call=self._call_name(stack),
            ending=ending,
            free_threads=self.thread.free_threads(stack) if may_be_stuck else (),
            **wait._asdict(),
        )

    def _numbers_once_safe_to_dump(self) -> dict[backends.Name, int]:
        """A group's first collective adds to a table that a dump reads without torch's lock.

        It is numbered first, so a new number is the sign to let it finish.
        """
        known = self.sequence_numbers
        while True:
            numbers = backends.sequence_numbers()
            if all(known.get(name) for name, number in numbers.items() if number):
                return numbers
            known = numbers
            time.sleep(_FIRST_RECORD_S)

    def _call_name(self, stack: Stack) -> str:
        if name := blocking.call_name(stack):
            return name
        # Under NCCL the host waits at its next read. With no record, that is the only sign.
        uses_nccl = any(
            n and backend == "nccl" for (_, backend), n in self.sequence_numbers.items()
        )
        is_blind = "nccl" not in self.recorded_backends or graphs.log.has_collectives
        syncs = uses_nccl and is_blind and blocking.syncs_device(stack, self._motion)
        return "device sync" if syncs else ""

    def _sample_motion(self, now: float) -> None:
        place = self.thread.instruction() if self.idle_s else None
        then, cpu_then_s, place_then = self._sample
        self._sample = (now, cpu_s := self.thread.cpu_s(), place)
        share = abs(cpu_s - cpu_then_s) / (now - then)
        still = place is not None and place == place_then
        self._motion = blocking.Motion(still, asleep=share < _ASLEEP_CPU_SHARE)
        # A thread that waits for a GPU spins, but at one instruction.
        if share >= _RESTING_CPU_SHARE and not still:
            self._busy_at = now

    def _may_be_stale(self, recording: collectives.Recording) -> bool:
        # torch updates its counters and its entries one after the other.
        calls = (call for channel in recording.channels for call in channel.recent)
        return not self._unfinished and any(call.pending for call in calls)


def _doubted(channel: Channel) -> Channel:
    """For a rank that is not blocked: a call whose error the script has caught looks pending."""
    is_in_doubt = channel.backend == "nccl" and any(call.pending for call in channel.recent)
    return channel._replace(numbered=False) if is_in_doubt else channel


def position_of(stack: Stack) -> Position:
    frames = [frame for frame, _ in stack]
    lines = [Line(frame.f_code.co_filename, n, frame.f_code.co_name) for frame, n in stack]
    gathering = ""
    with contextlib.suppress(RuntimeError):  # the training thread may be changing the model
        gathering = frameworks.gathering(frames)
    return Position(
        line=user_line(lines),
        stack=tuple(map(str, lines[:_STACK_DEPTH])),
        activities=frameworks.activities(frames),
        gathering=gathering,
    )
