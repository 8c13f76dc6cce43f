"""What each recent collective is, told from the stack that issued it."""

from __future__ import annotations

import functools
import sys
import zlib
from collections.abc import Iterator, Sequence

from torch.distributed import distributed_c10d as c10d

from safestep.comm.pairwise import NAME_PREFIX
from safestep.text import list_some
from safestep.watch import frameworks, source
from safestep.watch.hangs import collectives, graphs
from safestep.watch.hangs.evidence import control_flow
from safestep.watch.hangs.evidence.model import (
    BUFFERS,
    GRADIENTS,
    LIBRARY,
    SAFESTEP,
    SCRIPT,
    STEP,
    Origin,
)
from safestep.watch.hangs.snapshot import Channel, Collective, Snapshot
from safestep.watch.source import Line

_OUR_COLLECTIVES = ("all_reduce_sum", "all_gather_json")
_MOST_BUFFERS_NAMED = 2


def read_origins(
    snapshot: Snapshot, stack: Sequence[Line], buffers: Sequence[tuple[str, str]], doomed: bool
) -> Iterator[tuple[int, int, Origin]]:
    """``stack`` is where the rank is now. ``buffers``: the name and dtype of each of DDP's."""
    recorded = _recorded_stacks(snapshot) if doomed else {}
    for index, channel in enumerate(snapshot.channels):
        for call in channel.recent:
            issuer = recorded.get((channel.group, channel.backend, call.number))
            is_ours = channel.group.startswith(NAME_PREFIX) and call.pending  # it always blocks
            if issuer is None and (is_ours or _still_in(call, index, snapshot)):
                issuer = stack
            if issuer is None:
                continue
            origin = origin_of(issuer, call.operation, snapshot.phase, with_source=doomed)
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
    tests = filter(None, map(control_flow.rank_test, own if with_source else ()))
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
    if not stack or frameworks.is_line(stack[0], *frameworks.AUTOGRAD_ENGINE):
        if operation == "all_reduce":
            return GRADIENTS, "DDP", "DDP's gradient bucket"
        return LIBRARY, "", "a call of torch itself"
    called = source.below_script(stack)
    # Any other frame of ours is a wrapper, which only passes a call on.
    ours = [line.function for line in called if source.in_safestep(line.file)]
    if not set(ours).isdisjoint(_OUR_COLLECTIVES):
        if "should_skip" in ours:
            return SAFESTEP, "", "safestep.should_skip"
        if phase == "vote":
            return STEP, "", "safestep's vote in the optimizer step"
        return SAFESTEP, "", "safestep's own call"
    for line in called:
        for (kind, wrapper, description), places in frameworks.COLLECTIVES.items():
            if any(frameworks.is_line(line, *place) for place in places):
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
    histories = functools.cache(graphs.log.history)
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
