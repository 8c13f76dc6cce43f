"""Reads this rank's evidence for the advice, from any thread.

It runs no collective and no tensor operation, and never raises. It reads ``Status``, stacks, source
text, and what the frameworks keep anyway.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import traceback
import zlib
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from torch.distributed import distributed_c10d as c10d

from safestep.comm.pairwise import NAME_PREFIX
from safestep.diagnostics import quietly
from safestep.runtime import runtime
from safestep.text import list_some
from safestep.watch import collectives, source, stuck_workers
from safestep.watch.advice import models, rank_tests
from safestep.watch.graphs import GraphLog
from safestep.watch.snapshot import (
    BUFFERS,
    GRADIENTS,
    LIBRARY,
    SAFESTEP,
    SCRIPT,
    STEP,
    Channel,
    Collective,
    Evidence,
    Origin,
    Passes,
    Snapshot,
)
from safestep.watch.source import Line

_MOST_BUFFERS_NAMED = _MOST_WORKERS = 2


def with_evidence(
    snapshot: Snapshot, stack: Sequence[tuple[FrameType, int]], will_end: bool
) -> Snapshot:
    """Call it only for a snapshot that may end up in a report.

    ``will_end``: the job is not expected to go on, so the slow and the intrusive may be read too.
    Before Python 3.13, reading a frame's variables keeps their tensors alive.
    """
    # A traceback begins at the frame that handles the error, and not at the script's start.
    if stack and (caller := stack[-1][0].f_back):
        stack = [*stack, *traceback.walk_stack(caller)]
    frames = [frame for frame, _ in stack]
    lines = [Line(frame.f_code.co_filename, n or 0, frame.f_code.co_name) for frame, n in stack]
    status = runtime.status
    passes = Passes(status.forward_passes, status.no_grad_passes, status.backward_passes)
    found: dict[str, Any] = {"passes": passes, "out_of_memory": status.out_of_memory}
    buffers: list[tuple[str, str]] = []
    # Each part stands alone, so that a framework's change costs only the advice that needs it.
    with _attempt():
        found["framework_line"] = source.framework_line(lines)
    if (step := status.zero_loss_step) is not None:
        found["gave_zero_loss"] = snapshot.step in (step, step + 1)
    if "data loader" in snapshot.position.activities:
        with _attempt():
            found["workers"] = tuple(stuck_workers.workers_at_work()[:_MOST_WORKERS])
    if will_end or snapshot.ending:
        with _attempt():
            found["signal"] = read_signal(frames)
    if will_end:
        with _attempt():
            wrapped = models.find_wrapped_models()
            buffers = [
                (name, str(buffer.dtype).removeprefix("torch."))
                for each in wrapped
                for name, buffer in models.buffers_of(each).items()
            ]
            found["replicas"] = tuple(
                sorted(models.read_replica(each, snapshot.rank) for each in wrapped)
            )
    with _attempt():
        found["origins"] = tuple(read_origins(snapshot, lines, buffers, will_end))
    return snapshot._replace(evidence=Evidence(**found))


@contextlib.contextmanager
def _attempt() -> Iterator[None]:
    with quietly():
        try:
            yield
        except RuntimeError as error:
            # A main thread that is not blocked may change a dict that is being read.
            if "during iteration" not in str(error):
                raise


def read_origins(
    snapshot: Snapshot, stack: Sequence[Line], buffers: Sequence[tuple[str, str]], will_end: bool
) -> Iterator[tuple[int, int, Origin]]:
    """``stack`` is where the rank is now. ``buffers``: the name and dtype of each of DDP's."""
    recorded = _recorded_stacks(snapshot) if will_end else {}
    for index, channel in enumerate(snapshot.channels):
        for call in channel.recent:
            issuer = recorded.get((channel.group, channel.backend, call.number))
            is_ours = channel.group.startswith(NAME_PREFIX) and call.pending  # it always blocks
            if issuer is None and (is_ours or _still_in(call, index, snapshot)):
                issuer = stack
            if issuer is None:
                continue
            origin = origin_of(issuer, call.operation, snapshot.phase, with_source=will_end)
            # DDP's reducer issues from autograd's thread, which has no Python frames.
            origin = origin._replace(line=origin.line or source.user_line(stack))
            description = origin.description
            if origin.kind == BUFFERS:
                description += _buffer_names(call, buffers)
            elif "gather" in description and origin.wrapper and snapshot.position.gathering:
                is_same = _is_awaited(call, channel) and origin.line == source.user_line(stack)
                description += " of " if is_same else ", at or before that of "
                description += snapshot.position.gathering
            yield index, call.number, origin._replace(description=description)


def origin_of(stack: Sequence[Line], operation: str, phase: str, with_source: bool) -> Origin:
    """``stack`` is innermost first."""
    kind, wrapper, description = _identify(stack, operation, phase)
    own = [line for line in stack if source.is_script(line.file)]
    tests = filter(None, map(rank_tests.rank_test, own if with_source else ()))
    return Origin(
        kind,
        description,
        wrapper,
        source.user_line(stack),
        source.framework_line(stack, or_plumbing=kind == LIBRARY),
        zlib.crc32(repr(own).encode()),
        next(tests, ""),
    )


def _identify(stack: Sequence[Line], operation: str, phase: str) -> tuple[str, str, str]:
    if not stack or source.is_line(stack[0], *source.AUTOGRAD_ENGINE):
        if operation == "all_reduce":
            return GRADIENTS, "DDP", "DDP's gradient bucket"
        return LIBRARY, "", "a call of torch itself"
    called = source.below_script(stack)
    # Any other frame of ours is a wrapper, which only passes a call on.
    if any(map(source.is_our_collective, called)):
        ours = [line.function for line in called if source.in_safestep(line.file)]
        if "should_skip" in ours:
            return SAFESTEP, "", "safestep.should_skip"
        if phase == "vote":
            return STEP, "", "safestep's vote in the optimizer step"
        return SAFESTEP, "", "safestep's own call"
    for line in called:
        for (kind, wrapper, description), places in source.COLLECTIVES.items():
            if any(source.is_line(line, *place) for place in places):
                return kind, wrapper, description
    for line in called:
        if not source.only_carries(line):
            return LIBRARY, "", f"a call of {source.package_of(line.file)} itself"
    return SCRIPT, "", "the script's own call"


def _still_in(call: Collective, channel_index: int, snapshot: Snapshot) -> bool:
    """Whether the stack of now is the one that issued ``call``."""
    if (channel_index, call.number) in snapshot.blocked_on:
        return True
    channel = snapshot.channels[channel_index]
    is_last = call.pending and call.number == channel.issued
    return is_last and (channel.backend == "gloo" and bool(snapshot.ending))


def _is_awaited(call: Collective, channel: Channel) -> bool:
    # gloo waits for a module's gathers before the module runs, and NCCL's host goes on.
    return call.number == channel.issued or (call.pending and channel.backend == "gloo")


def _buffer_names(call: Collective, buffers: Sequence[tuple[str, str]]) -> str:
    # DDP sends one flat tensor for each dtype.
    dtype = call.tensors.partition("[")[0]
    names = [name for name, kind in buffers if dtype in ("", kind)]
    return f": {list_some(names, _MOST_BUFFERS_NAMED)}" if names else ""


def _recorded_stacks(snapshot: Snapshot) -> dict[tuple[str, str, int], Sequence[Line]]:
    """The Flight Recorder's stacks, for a host that has gone on since it issued a collective."""
    # Otherwise the dump would import it, which takes seconds. Any optimizer has imported it.
    if "torch._inductor" not in sys.modules:
        return {}
    channels = [on for on in snapshot.channels if on.recorded and on.recent]
    wanted = {(on.group, on.backend, call.number) for on in channels for call in on.recent}
    default_name = getattr(c10d._world.default_pg, "group_name", None)
    stacks: dict[tuple[str, str, int], Sequence[Line]] = {}
    histories = functools.cache(runtime[GraphLog].history)
    by_channel = collectives.read_entries(0, with_stacks=True).by_channel if wanted else {}
    for (name, backend), entries in by_channel.items():
        channel = "default" if name == default_name else name, backend
        for entry in entries:
            key = *channel, histories(channel).launch_number(entry["collective_seq_id"])
            # Only our own record has no ids, and no stacks.
            if key in wanted and entry["record_id"] is not None and not entry.get("is_p2p"):
                frames = entry.get("frames", ())
                stacks[key] = [Line(at["filename"], at["line"], at["name"]) for at in frames]
    return stacks


def read_signal(frames: Sequence[FrameType]) -> str:
    """The name of the signal whose handler these frames are in, if any."""
    handled = [number for number in signal.Signals if callable(signal.getsignal(number))]
    # By id, since code that torch.compile has made may hold constants that cannot be hashed.
    codes = {id(_code_of(signal.getsignal(number))) for number in handled}
    for frame in frames:
        if id(frame.f_code) in codes:
            # The script may call the same function itself. Python passes a number and a frame.
            values = list(frame.f_locals.values())
            values += [each for value in values if type(value) is tuple for each in value]
            if any(type(value) is FrameType for value in values):
                numbers = (value for value in values if type(value) is int and value in handled)
                return next((signal.Signals(number).name for number in numbers), "")
    return ""


def _code_of(handler: Any) -> Any:
    function = getattr(handler, "func", handler)  # functools.partial
    return getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
