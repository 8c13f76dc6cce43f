"""What the training thread waits for, as far as its frames and their objects show it."""

from __future__ import annotations

import re
import sys
from types import FrameType
from typing import NamedTuple

import torch
from torch.distributed import distributed_c10d as c10d

from safestep.comm import pairwise, process_groups
from safestep.comm.voters import Voters
from safestep.watch import frameworks
from safestep.watch.hangs import collectives
from safestep.watch.hangs.backends import Name, group_label
from safestep.watch.hangs.native_call import NativeCall, ResultOf, native_call_of
from safestep.watch.hangs.snapshot import Channel, Collective
from safestep.watch.hangs.stacks import Stack
from safestep.watch.hangs.threads import in_backward, in_standard_library

_COLLECTIVE_CALL = re.compile(r"_?(all_|reduce|broadcast|gather|scatter|barrier)")
# Under NCCL only these wait for their collective. The others return once it is queued.
_WAITS_UNDER_NCCL = re.compile(r"barrier|.*_object")
_PAIRWISE_CALL = pairwise.PairwiseChannel.all_reduce.__code__
_TENSOR_READS = ("item", "tolist", "cpu")
_TENSOR_PRINTING = ("torch/_tensor_str.py",)
_FILE_WRITES = ("write", "serialize")


class Motion(NamedTuple):
    """What two looks at the thread, a moment apart, have shown."""

    # It is at the same instruction.
    still: bool = False
    # It has used next to no processor time.
    asleep: bool = False


class Wait(NamedTuple):
    # (index into the channels, number): the thread cannot move before one of these has finished.
    blocked_on: tuple[tuple[int, int], ...] = ()
    reads_device: bool = False
    elsewhere: bool = False


def call_name(stack: Stack) -> str:
    """The function of torch.distributed that the thread is inside, if any."""
    if call := _distributed_call(stack):
        return call.f_code.co_name
    return "all_reduce" if _pairwise_call(stack) else ""


def seems_blocked(stack: Stack, motion: Motion) -> bool:
    """Goes by places alone, and so tells whether the thread's variables may be read."""
    if not stack or any(f.f_code.co_filename.endswith(_TENSOR_PRINTING) for f, _ in stack):
        return False
    frame = stack[0][0]
    return (
        motion.still or frame.f_code is _PAIRWISE_CALL or frame.f_code.co_filename == c10d.__file__
    )


def syncs_device(stack: Stack, motion: Motion) -> bool:
    """Whether it waits for the GPU, be that for a collective or for a kernel."""
    if not stack or not motion.still:
        return False
    frame = stack[0][0]
    is_explicit = frameworks.is_frame(frame, *frameworks.DEVICE_SYNC)
    return is_explicit or _reads_a_tensor(_native_call(frame), frame)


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
        and any(frameworks.is_frame(stack[0][0], *place) for place in frameworks.NATIVE_WAITS)
    )


def with_current_call(
    channels: list[Channel], stack: Stack, motion: Motion, last_used: list[Name], failed: bool
) -> list[Channel]:
    """Add what only the stack knows: a collective that has failed, or one that is not recorded."""
    call = _distributed_call(stack)
    if _pairwise_call(stack) or (call is not None and not _is_blocking_collective(call)):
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
    on_nccl = tuple(each for each in pending if channels[each[0]].backend == "nccl")
    if name := _pairwise_call(stack):
        return Wait(tuple(each for each in pending if channels[each[0]].group == name))
    if call := _distributed_call(stack):
        return Wait(_awaited_in(call, channels, pending))
    if in_native_wait(stack, motion):
        is_ddps = not any(on.recorded for on in channels if not on.ours)
        return Wait(tuple(pending) if is_ddps or not is_partial else ())
    if not motion.still:
        return Wait(elsewhere=True)
    if frameworks.is_frame(frame, *frameworks.DEVICE_SYNC):
        return Wait(on_nccl)
    native = _native_call(frame)
    if _is_work_wait(native):
        return Wait(() if is_partial else tuple(pending))
    if on_nccl and _reads_a_tensor(native, frame):
        if _reads_vote(frame):
            return Wait(on_nccl)
        return Wait(reads_device=not is_partial and _holds_up_the_stream(channels, on_nccl))
    return Wait(elsewhere=in_standard_library(frame) or _is_on_the_host(native))


def _holds_up_the_stream(channels: list[Channel], pending: tuple[tuple[int, int], ...]) -> bool:
    """Whether one was issued without ``async_op``. If not, a read may wait for a long kernel."""
    last = {group_label(group): n for group, n in process_groups.last_blocking_calls().items()}
    return any(number <= last.get(channels[index].group, 0) for index, number in pending)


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


def _pairwise_call(stack: Stack) -> str:
    """The name of our own channel that the thread is within, if any."""
    within = stack and stack[0][0].f_code is _PAIRWISE_CALL
    return getattr(stack[0][0].f_locals.get("self"), "name", "") if within else ""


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


def _native_call(frame: FrameType) -> NativeCall:
    if not frameworks.is_frame(frame, *frameworks.PASS_THROUGH):
        return native_call_of(frame)
    names = frame.f_locals
    function, arguments = (
        names.get("func"),
        len(names.get("args", ())) + len(names.get("kwargs", ())),
    )
    owner = getattr(function, "__self__", None)
    return NativeCall(getattr(function, "__name__", ""), arguments, function, owner)


def _is_work_wait(call: NativeCall) -> bool:
    """With a timeout it may return, and anything else that has a ``wait`` may wait for anything."""
    if call.name != "wait" or call.arguments:
        return False
    if type(call.owner) is ResultOf:
        return getattr(call.owner.function, "__module__", "") == c10d.__name__
    return type(call.owner) is c10d.Work


def _reads_a_tensor(call: NativeCall, frame: FrameType) -> bool:
    """Of the native calls with these names, only a tensor's last long and let other threads run."""
    return (
        (call.name in _TENSOR_READS and not call.arguments)
        or any(call.function is conversion for conversion in (bool, int, float))
        or frame.f_code.co_filename.endswith(_TENSOR_PRINTING)
    )


def _reads_vote(frame: FrameType) -> bool:
    """Under NCCL the guard blocks after its all_reduce, when it reads the result."""
    # `group` is unset if it has voted alone.
    return frame.f_code is Voters.all_reduce_sum.__code__ and "group" in frame.f_locals


def _is_on_the_host(call: NativeCall) -> bool:
    """A sleep, a lock or a write: nothing that a collective could hold up."""
    home = getattr(call.function, "__module__", None) or type(call.owner).__module__
    is_standard = home != "builtins" and str(home).partition(".")[0] in sys.stdlib_module_names
    return is_standard or call.name.startswith(_FILE_WRITES)
