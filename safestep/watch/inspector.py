"""Looks at this rank from the watchdog's thread: has it moved, where is it, is it blocked?"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

from safestep.comm import pairwise
from safestep.runtime import runtime
from safestep.watch import collectives, recorder, source, waits
from safestep.watch.advice import models
from safestep.watch.graphs import GraphLog
from safestep.watch.rounds import identity_of
from safestep.watch.snapshot import CUT_OFF, TIMED_OUT, Channel, Position, Snapshot
from safestep.watch.source import Line, user_line
from safestep.watch.threads import Stack, TrainingThread

_STACK_DEPTH = 16
_SHORTEST_SAMPLE_S = 0.05
_FIRST_RECORD_S = 0.1
_ASLEEP_CPU_SHARE = 0.005
# A loop that polls for a batch or a file stays below this.
_RESTING_CPU_SHARE = 0.05


class Inspector:
    """Make it on the thread that trains."""

    def __init__(self, rank: int, since_ns: int) -> None:
        self.identity = identity_of(rank, os.getpid())
        self.thread = TrainingThread()
        self.sequence_numbers: dict[recorder.Name, int] = {}
        self.unknown_backends: dict[recorder.Name, int | None] = {}
        self.recorded_backends: set[str] = set()
        self._since_ns = since_ns
        self._counters: Any = None
        self._unfinished = False
        self._last_used: list[recorder.Name] = []
        self._moved_at = self._looked_at = self._busy_at = time.monotonic()
        # When, the thread's processor time, and its instruction.
        self._sample: tuple[float, float, Any] = (self._looked_at, self.thread.cpu_s(), None)
        self._motion = waits.Motion()
        self._recording: collectives.Recording | None = None

    @property
    def idle_s(self) -> float:
        return self._looked_at - self._moved_at

    def look(self) -> None:
        """Read the counters that the job keeps anyway."""
        self.unknown_backends = recorder.unknown_backends()
        numbers = self._numbers_once_safe_to_dump()
        recorded = {backend: recorder.progress(backend) for backend in recorder.DUMPS}
        ours = [each.progress for each in pairwise.open_channels()]
        step = (runtime.status.step, runtime.status.phase, runtime[GraphLog].replays)
        counters = (numbers, self.unknown_backends, recorded, ours, step)
        self._looked_at = now = time.monotonic()
        if counters != self._counters:
            used = [name for name, n in numbers.items() if n != self.sequence_numbers.get(name, 0)]
            self._last_used = used or self._last_used
            self._unfinished = any(a != b for groups in recorded.values() for a, b in groups)
            self.recorded_backends = {backend for backend, groups in recorded.items() if groups}
            self._counters, self.sequence_numbers = counters, numbers
            self._moved_at, self._recording = now, None
        if now - self._sample[0] >= _SHORTEST_SAMPLE_S:
            self._sample_motion(now)

    def stack(self, will_end: bool = False) -> Stack:
        """``will_end``: the job cannot go on, so even a thread that runs may be read."""
        places = self.thread.stack(with_variables=will_end)
        if not will_end and self.idle_s and waits.seems_blocked(places, self._motion):
            return self.thread.stack(with_variables=True)
        return places

    def may_be_waiting(self) -> bool:
        """A cheap test, which spares a rank that merely computes the cost of a snapshot."""
        stack = self.stack()
        in_call = bool(waits.call_name(stack)) or waits.in_native_wait(stack, self._motion)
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
        channels = waits.with_current_call(channels, stack, self._motion, self._last_used, failed)
        is_partial = recording.is_partial or bool(self.unknown_backends)
        wait = waits.wait_of(channels, stack, self._motion, is_partial)
        if not ending:
            self.look()
            if not self.idle_s:  # then the stack and the collectives may not belong together
                wait = waits.Wait(elsewhere=True)
            if wait.elsewhere:
                channels = [
                    _doubted(on) if on.key[:2] in recording.hooked else on for on in channels
                ]
        return self.brief_snapshot(stack)._replace(
            idle_s=self.idle_s,
            resting=self._looked_at - self._busy_at >= self.idle_s / 2,
            channels=tuple(channels),
            call=waits.call_name(stack),
            ending=ending,
            free_threads=self.thread.free_threads(stack) if wait.blocked_on else (),
            **wait._asdict(),
        )

    def _numbers_once_safe_to_dump(self) -> dict[recorder.Name, int]:
        """A group's first collective adds to a table that a dump reads without torch's lock.

        It is numbered first, so a new number is the sign to let it finish.
        """
        known = self.sequence_numbers
        while True:
            numbers = recorder.sequence_numbers()
            if all(known.get(name) for name, number in numbers.items() if number):
                return numbers
            known = numbers
            time.sleep(_FIRST_RECORD_S)

    def _sample_motion(self, now: float) -> None:
        place = self.thread.instruction() if self.idle_s else None
        then, cpu_then_s, place_then = self._sample
        self._sample = (now, cpu_s := self.thread.cpu_s(), place)
        share = abs(cpu_s - cpu_then_s) / (now - then)
        still = place is not None and place == place_then
        self._motion = waits.Motion(still, asleep=share < _ASLEEP_CPU_SHARE)
        # A thread that waits for a GPU spins, but at one instruction.
        if share >= _RESTING_CPU_SHARE and not still:
            self._busy_at = now

    def _may_be_stale(self, recording: collectives.Recording) -> bool:
        # torch updates its counters and its entries one after the other.
        calls = (call for channel in recording.channels for call in channel.recent)
        return not self._unfinished and any(call.pending for call in calls)


def _doubted(channel: Channel) -> Channel:
    """For a rank that is not blocked, whose pending call may be one that has raised."""
    is_in_doubt = channel.backend == "nccl" and any(call.pending for call in channel.recent)
    return channel._replace(numbered=False) if is_in_doubt else channel


def position_of(stack: Stack) -> Position:
    frames = [frame for frame, _ in stack]
    lines = [Line(frame.f_code.co_filename, n, frame.f_code.co_name) for frame, n in stack]
    gathering = ""
    with contextlib.suppress(RuntimeError):  # the training thread may be changing the model
        gathering = models.gathering(frames)
    return Position(
        line=user_line(lines),
        stack=tuple(map(str, lines[:_STACK_DEPTH])),
        activities=source.activities(frames),
        gathering=gathering,
    )
