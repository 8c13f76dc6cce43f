"""Looks at this rank from the watchdog's thread: has it moved, where is it, is it blocked?"""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from safestep import job
from safestep.step import pairwise
from safestep.watch import frameworks
from safestep.watch.hangs import collectives
from safestep.watch.hangs.snapshot import CUT_OFF, TIMED_OUT, Channel, Position, Snapshot
from safestep.watch.source import Line, in_safestep, user_line

Stack = Sequence[tuple[FrameType, int]]

_STACK_DEPTH = 16
_ASLEEP_CPU_SHARE = 0.005
_SHORTEST_CPU_SAMPLE_S = 0.05
_COLLECTIVE_CALL = re.compile(r"_?(all_|reduce|broadcast|gather|scatter|barrier)")
# Work.wait(), and DeepSpeed's decorated form of it. Stores and futures wait differently.
_WORK_WAIT = re.compile(r"(?<!super\(\))(?<!\bos)\.wait\)?\(\)")
_DEVICE_READ = re.compile(r"\.(item|tolist|cpu)\(\)|synchronize\(")


class Observer:
    def __init__(self, rank: int, since_ns: int) -> None:
        self.identity = Snapshot(rank, -1, socket.gethostname(), os.getpid(), _pid_space())
        self.sequence_numbers: dict[collectives.Name, int] = {}
        self._since_ns = since_ns
        self._marks: Any = None
        self._unfinished = self._has_recorder = False
        self._last_used: list[collectives.Name] = []
        self._moved_at = self._looked_at = time.monotonic()
        self._cpu_sample = (self._looked_at, _main_thread_cpu_s())
        self._asleep = False
        self._channels: list[Channel] | None = None

    @property
    def idle_s(self) -> float:
        return self._looked_at - self._moved_at

    def look(self) -> None:
        """Read the counters that the job keeps anyway."""
        numbers, recorded = collectives.sequence_numbers(), collectives.recorder_progress()
        ours = [each.progress for each in pairwise.open_channels()]
        marks = (numbers, recorded, ours, job.progress.step, job.progress.phase)
        self._looked_at = now = time.monotonic()
        then, cpu_then_s = self._cpu_sample
        if now - then >= _SHORTEST_CPU_SAMPLE_S:
            self._cpu_sample = (now, cpu_s := _main_thread_cpu_s())
            self._asleep = cpu_s - cpu_then_s < _ASLEEP_CPU_SHARE * (now - then)
        if marks != self._marks:
            used = [name for name, n in numbers.items() if n != self.sequence_numbers.get(name, 0)]
            self._last_used = used or self._last_used
            self._unfinished = any(issued != finished for issued, finished in recorded)
            self._has_recorder = bool(recorded)
            self._marks, self.sequence_numbers = marks, numbers
            self._moved_at, self._channels = now, None

    def may_be_waiting(self) -> bool:
        """A cheap test, which spares a rank that merely computes the cost of a snapshot."""
        stack = main_stack()
        return self._unfinished or bool(self._call_name(stack)) or self._in_wait(stack)

    def brief_snapshot(self, stack: Stack) -> Snapshot:
        """Without a dump of the recorder, which would hold up a rank that is at work."""
        return self.identity._replace(
            step=job.progress.step,
            phase=job.progress.phase,
            position=position_of(stack),
            channels=tuple(collectives.bare_channels()),
        )

    def snapshot(self, stack: Stack, ending: str = "") -> Snapshot:
        # A cached dump holds for as long as the counters stand still.
        if self._channels is None or ending or self._dump_may_be_stale(self._channels):
            self._channels = collectives.recorded_channels(self._since_ns)
        channels = list(self._channels)
        blocked_on = self._blocked_on(channels, stack, failed=ending in (CUT_OFF, TIMED_OUT))
        if not ending:
            self.look()
        return self.brief_snapshot(stack)._replace(
            idle_s=self.idle_s,
            channels=tuple(channels),
            # If it moved meanwhile, the stack and the collectives may not belong together.
            blocked_on=tuple(blocked_on) if self.idle_s or ending else (),
            call=self._call_name(stack),
            ending=ending,
        )

    def _call_name(self, stack: Stack) -> str:
        if call := _distributed_call(stack):
            return call.f_code.co_name
        if _pairwise_call(stack):
            return "all_reduce"
        # Under NCCL the host waits at its next read. With no recorder, that is the only sign.
        blind = not self._has_recorder and any(kind == "nccl" for _, kind in self.sequence_numbers)
        return "device sync" if blind and stack and _DEVICE_READ.search(_text_of(*stack[0])) else ""

    def _dump_may_be_stale(self, channels: list[Channel]) -> bool:
        # torch updates its counters and its entries one after the other.
        return not self._unfinished and any(c.pending for on in channels for c in on.recent)

    def _blocked_on(
        self, channels: list[Channel], stack: Stack, failed: bool
    ) -> list[tuple[int, int]]:
        """Also completes ``channels`` with what only the stack knows."""
        if name := _pairwise_call(stack):
            return [(i, on.issued) for i, on in enumerate(channels) if on.group == name]
        call = _distributed_call(stack)
        if call is not None and not _COLLECTIVE_CALL.match(call.f_code.co_name):
            return []
        if call is not None:
            group = collectives.group_label(call.f_locals.get("group"))
            names = [name for name in self.sequence_numbers if name[0] == group]
        else:
            names = self._last_used
        used = [
            index
            for index, on in enumerate(channels)
            if (on.group, on.backend) in names and on.issued and not on.threaded
        ]
        if len(used) == 1:
            channels[used[0]] = self._completed(channels[used[0]], call, stack, failed)

        pending = [
            (index, each.number)
            for index, on in enumerate(channels)
            for each in on.recent
            if each.pending
        ]
        if call is not None or _reads_vote(stack):
            return [
                (i, number) for i, number in pending if i in used and number == channels[i].issued
            ]
        if stack and frameworks.is_frame(stack[0][0], *frameworks.DEVICE_SYNC):
            return [(i, number) for i, number in pending if channels[i].backend == "nccl"]
        return pending if self._in_wait(stack) and self._all_known(channels) else []

    def _completed(
        self, channel: Channel, call: FrameType | None, stack: Stack, failed: bool
    ) -> Channel:
        if channel.recent:
            # A collective that failed is retired like one that finished.
            *earlier, last = channel.recent
            return channel._replace(
                recent=(*earlier, last._replace(pending=last.pending or failed))
            )
        # NCCL may block before it numbers a collective, while it connects a new group.
        if channel.recorded or channel.backend != "gloo":
            return channel
        if call is not None:
            current = _collective_in(call, channel.issued)
        elif stack and _in_backward(stack[0][0]) and (failed or self._in_wait(stack)):
            current = collectives.collective(channel.issued, "all_reduce", True)  # DDP's
        else:
            return channel
        return channel._replace(recent=(current,))

    def _in_wait(self, stack: Stack) -> bool:
        """Whether the main thread sleeps in a wait for collectives that it issued earlier."""
        frames = (at for at in stack if not frameworks.is_frame(at[0], *frameworks.PASS_THROUGH))
        frame, number = next(frames, (None, 0))
        if frame is None or not self._asleep:
            return False
        if any(frameworks.is_frame(frame, *place) for place in frameworks.NATIVE_WAITS):
            # With a GPU, the wait may as well be for a long kernel.
            return not torch.cuda.is_initialized()
        return bool(_WORK_WAIT.search(_text_of(frame, number)))

    def _all_known(self, channels: list[Channel]) -> bool:
        """False if the wait may be for a send, a receive or a collective that was left out."""
        return all(
            on.issued == self.sequence_numbers.get((on.group, on.backend))
            and (not on.recent or on.recent[-1].number - on.recent[0].number < len(on.recent))
            for on in channels
        )


def main_stack() -> Stack:
    """The main thread's frames, innermost first, with those of autograd's thread on top."""
    frames = sys._current_frames()
    main = frames.get(threading.main_thread().ident or 0)
    if main is None:
        return []
    stack = list(traceback.walk_stack(main))
    if _in_backward(main):
        ours = {t.ident for t in threading.enumerate() if not isinstance(t, threading._DummyThread)}
        for ident in frames.keys() - ours:
            return list(traceback.walk_stack(frames[ident])) + stack
    return stack


def stack_of(error: BaseException) -> Stack:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def position_of(stack: Stack) -> Position:
    frames = [frame for frame, _ in stack]
    lines = [Line(frame.f_code.co_filename, n, frame.f_code.co_name) for frame, n in stack]
    gathering = ""
    with contextlib.suppress(RuntimeError):  # the main thread may be changing the model
        gathering = frameworks.gathering(frames)
    return Position(
        line=user_line(lines),
        stack=tuple(map(str, lines[:_STACK_DEPTH])),
        activities=frameworks.activities(frames),
        gathering=gathering,
    )


def _distributed_call(stack: Stack) -> FrameType | None:
    return stack[0][0] if stack and stack[0][0].f_code.co_filename == c10d.__file__ else None


def _pairwise_call(stack: Stack) -> str:
    """The name of our own channel that the thread is within, if any."""
    within = stack and stack[0][0].f_code is pairwise.PairwiseChannel.all_reduce.__code__
    return stack[0][0].f_locals["self"].name if within else ""


def _text_of(frame: FrameType, number: int) -> str:
    return linecache.getline(frame.f_code.co_filename, number or 0)


def _in_backward(frame: FrameType) -> bool:
    return frameworks.is_frame(frame, *frameworks.NATIVE_WAITS[0])


def _reads_vote(stack: Stack) -> bool:
    """Under NCCL the guard blocks after its all_reduce, when it reads the result."""
    return (
        job.progress.phase == "vote" and bool(stack) and in_safestep(stack[0][0].f_code.co_filename)
    )


def _collective_in(call: FrameType, number: int) -> Any:
    operation, arguments = call.f_code.co_name, call.f_locals
    if operation.startswith("reduce_scatter"):  # gloo does it with all_reduce
        return collectives.collective(number, "all_reduce", True)
    tensor = arguments.get("tensor", arguments.get("input_tensor"))
    if not isinstance(tensor, torch.Tensor) or tensor.is_sparse:
        return collectives.collective(number, operation, True)
    return collectives.collective(number, operation, True, tensor.dtype, tensor.shape)


def _main_thread_cpu_s() -> float:
    if sys.platform != "linux":
        return time.process_time()
    return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))


def _pid_space() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
