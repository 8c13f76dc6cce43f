"""Which collectives the training thread is blocked on.

It counts as blocked only inside a function of torch's or of ours that is known to wait for them.
A thread that stands still anywhere else, as in ``Work.wait()`` or ``Tensor.item()``, may be waiting
for anything.
"""

from __future__ import annotations

import re
from types import FrameType
from typing import NamedTuple

import torch
from torch.distributed import distributed_c10d as c10d

from safestep.comm import pairwise
from safestep.runtime import runtime
from safestep.watch import collectives, source
from safestep.watch.recorder import Name, group_label
from safestep.watch.snapshot import Channel, Collective
from safestep.watch.threads import Stack, in_backward, in_standard_library

_COLLECTIVE_CALL = re.compile(r"_?(all_|reduce|broadcast|gather|scatter|barrier)")
# Under NCCL only these wait for their collective. The others return once it is queued.
_WAITS_UNDER_NCCL = re.compile(r"barrier|.*_object")
_TENSOR_PRINTING = ("torch/_tensor_str.py",)


class Motion(NamedTuple):
    """What two looks at the thread, a moment apart, have shown."""

    # It is at the same instruction.
    still: bool = False
    # It has used next to no processor time.
    asleep: bool = False


class Wait(NamedTuple):
    # (index into the channels, number): the thread cannot move before one of these has finished.
    blocked_on: tuple[tuple[int, int], ...] = ()
    elsewhere: bool = False


def call_name(stack: Stack) -> str:
    """The function of torch.distributed that the thread is inside, if any."""
    if call := _distributed_call(stack):
        return call.f_code.co_name
    return "all_reduce" if _in_pairwise_call(stack) else ""


def seems_blocked(stack: Stack, motion: Motion) -> bool:
    """Whether the thread's local variables may be read. This uses code locations alone."""
    if not stack or any(f.f_code.co_filename.endswith(_TENSOR_PRINTING) for f, _ in stack):
        return False
    return motion.still or _distributed_call(stack) is not None


def is_destroying_world(stack: Stack) -> bool:
    return any(
        frame.f_code.co_filename == c10d.__file__
        and frame.f_code.co_name == "destroy_process_group"
        and "group" in frame.f_locals
        and _group_of(frame) == "default"
        for frame, _ in stack
    )


def in_native_wait(stack: Stack, motion: Motion) -> bool:
    """Whether it sleeps in C++ code of torch's that waits for nothing but its collectives."""
    # With a GPU, the wait may as well be for a long kernel.
    return (
        bool(stack)
        and motion.asleep
        and not torch.cuda.is_initialized()
        and any(source.is_frame(stack[0][0], *place) for place in source.NATIVE_WAITS)
    )


def with_current_call(
    channels: list[Channel], stack: Stack, motion: Motion, last_used: list[Name], failed: bool
) -> list[Channel]:
    """Add what only the stack knows: a collective that has failed, or one that is not recorded."""
    call = _distributed_call(stack)
    if _in_pairwise_call(stack) or (call is not None and not _is_blocking_collective(call)):
        return channels
    used = [
        index
        for index, on in enumerate(channels)
        if on.issued
        and (on.group == _group_of(call) if call else (on.group, on.backend) in last_used)
    ]
    if len(used) != 1:
        return channels
    channel = channels[used[0]]
    if channel.recent:
        # A collective that failed is retired like one that finished.
        *earlier, last = channel.recent
        recent = (*earlier, last._replace(pending=last.pending or failed))
    elif channel.recorded or channel.backend != "gloo":
        return channels  # NCCL may block before it records a collective, while it connects
    elif call is not None:
        recent = (_collective_in(call, channel.issued),)
    elif stack and in_backward(stack[0][0]) and (failed or in_native_wait(stack, motion)):
        recent = (collectives.collective(channel.issued, "all_reduce", True),)  # DDP's
    else:
        return channels
    return [on._replace(recent=recent) if on is channel else on for on in channels]


def wait_of(channels: list[Channel], stack: Stack, motion: Motion, is_partial: bool) -> Wait:
    """``is_partial``: some operation that ``channels`` does not show may be unfinished."""
    pending = [
        (index, each.number)
        for index, on in enumerate(channels)
        for each in on.recent
        if each.pending
    ]
    if not stack or not pending:
        return Wait()
    frame = stack[0][0]
    if _in_pairwise_call(stack):
        return Wait(tuple(each for each in pending if channels[each[0]].ours))
    if call := _distributed_call(stack):
        return Wait(_awaited_in(call, channels, pending))
    if in_native_wait(stack, motion):
        is_ddps = not any(on.recorded for on in channels if not on.ours)
        return Wait(tuple(pending) if is_ddps or not is_partial else ())
    if not motion.still or in_standard_library(frame):
        return Wait(elsewhere=True)
    if runtime.status.reads_collective or source.is_frame(frame, *source.DEVICE_SYNC):
        return Wait(tuple(each for each in pending if channels[each[0]].backend == "nccl"))
    return Wait()


def _awaited_in(
    call: FrameType, channels: list[Channel], pending: list[tuple[int, int]]
) -> tuple[tuple[int, int], ...]:
    if not _is_blocking_collective(call):
        return ()
    own = [each for each in pending if channels[each[0]].group == _group_of(call)]
    used = [on for on in channels if on.group == _group_of(call) and on.issued]
    if any(on.backend == "nccl" for on in used):
        waits = _WAITS_UNDER_NCCL.match(call.f_code.co_name)
        if not waits and any(channels[index].backend == "nccl" for index, _ in own):
            return ()
    if any(not on.recent for on in used):  # its collective may be on that one
        return ()
    newest = [(index, number) for index, number in own if number == channels[index].issued]
    # Another thread may have issued one since.
    return tuple(own if newest and any(on.threaded for on in used) else newest)


def _distributed_call(stack: Stack) -> FrameType | None:
    return stack[0][0] if stack and stack[0][0].f_code.co_filename == c10d.__file__ else None


def _in_pairwise_call(stack: Stack) -> bool:
    """Each of our pairwise channels records whether its all_reduce is under way."""
    is_there = bool(stack) and stack[0][0].f_code.co_filename == pairwise.__file__
    return is_there and any(each.progress.pending for each in pairwise.open_channels())


def _is_blocking_collective(call: FrameType) -> bool:
    return bool(_COLLECTIVE_CALL.match(call.f_code.co_name)) and not call.f_locals.get("async_op")


def _group_of(call: FrameType) -> str:
    return group_label(call.f_locals.get("group"))


def _collective_in(call: FrameType, number: int) -> Collective:
    operation, arguments = call.f_code.co_name, call.f_locals
    if operation.startswith("reduce_scatter"):  # gloo does it with all_reduce
        return collectives.collective(number, "all_reduce", True)
    tensor = arguments.get("tensor", arguments.get("input_tensor"))
    if not isinstance(tensor, torch.Tensor) or tensor.is_sparse:
        return collectives.collective(number, operation, True)
    return collectives.collective(number, operation, True, tensor.dtype, tensor.shape)
