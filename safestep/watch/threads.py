"""This rank's Python threads: their stacks, which one trains, and what the others could do."""

from __future__ import annotations

import gc
import operator
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, compress, repeat, takewhile
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

from torch.distributed import distributed_c10d as c10d

from safestep.watch import source

# Frames and their line numbers, innermost first. Do not follow a frame's `f_back` instead.
Stack = Sequence[tuple[FrameType, int]]

_call = operator.methodcaller("__call__")

# Parts of paths. The threads that these start never touch a process group.
BYSTANDERS = (
    "/torch/utils/data/_utils/pin_memory.py",
    "/torch/_inductor/",
    "/strategies/launchers/subprocess_script.py",
    "/multiprocessing/queues.py",
    "/multiprocessing/resource_sharer.py",
    "/tqdm/",
    "/rich/",
    "/tensorboard/",
    "/tensorboardX/",
    "/wandb/",
    "/mlflow/",
)


class TrainingThread:
    """The thread that made the world group or a guard, unless it has handed the work to another."""

    def __init__(self) -> None:
        self.starter = self._thread = threading.current_thread()
        # By thread id, from the last dump of the recorder.
        self._issued: Mapping[int, int] = {}
        self._known_to_issue: set[int] = set()

    def note_collectives(self, issued: Mapping[int, int]) -> None:
        self._issued = issued
        self._known_to_issue |= issued.keys() & {self.starter.ident}

    def stack(self, with_variables: bool) -> Stack:
        """Looks for the thread anew. In a backward pass, autograd's thread is put on top.

        Ask for variables only if the thread is blocked.
        """
        found = stacks_with_variables() if with_variables else stacks_without_variables()
        self._thread = self._choose({ident: stack[0][0] for ident, stack in found.items()})
        stack = found.get(self._thread.ident or 0, [])
        if stack and in_backward(stack[0][0]) and (native := found.keys() - _python_threads()):
            return [*found[min(native)], *stack]
        return stack

    def instruction(self) -> tuple[CodeType, int] | None:
        stack = stacks_without_variables().get(self._thread.ident or 0)
        return (stack[0][0].f_code, stack[0][0].f_lasti) if stack else None

    def is_background(self, ident: int) -> bool:
        """Autograd's threads, which Python did not start, work for the one that trains."""
        return ident != self._thread.ident and ident in _python_threads()

    def handled_error(self) -> BaseException | None:
        found = sys._current_exceptions().get(self._thread.ident or 0)
        return found[1] if isinstance(found, tuple) else found

    def cpu_s(self) -> float:
        if sys.platform != "linux":
            return time.process_time()
        # After a fork, Python keeps the parent's id for the main thread.
        is_main = self._thread is threading.main_thread()
        native_id = os.getpid() if is_main else self._thread.native_id or 0
        try:
            # Linux's id of a thread's clock. pthread_getcpuclockid crashes on one that has ended.
            return time.clock_gettime(~native_id << 3 | 6)
        except OSError:
            return 0.0

    def free_threads(self, stack: Stack) -> tuple[str, ...]:
        """Names the other threads that could issue a collective while ``stack`` is blocked."""
        threads, blocked = _python_threads(), {id(frame) for frame, _ in stack}
        names = []
        for ident, other in stacks_with_variables().items():
            frames = [frame for frame, _ in other]
            name = threads[ident].name if ident in threads else "a native thread"
            is_blocked = ident == self._thread.ident or id(frames[0]) in blocked
            if not name.startswith("safestep-") and not is_blocked and _is_free(frames):
                names.append(name[:64])
        rpc = sys.modules.get("torch.distributed.rpc")
        if getattr(rpc, "_is_current_rpc_agent_set", bool)():
            names.append("torch's RPC agent")
        return tuple(sorted(names)[:4])

    def _choose(self, frames: Mapping[int, FrameType]) -> threading.Thread:
        starter = self.starter if self.starter.is_alive() else threading.main_thread()
        frame = frames.get(starter.ident or 0)
        if frame is None or not (starter is not self.starter or _only_supervises(frame)):
            return starter
        others = [
            thread
            for ident, thread in _python_threads().items()
            if thread is not starter
            and ident in frames
            and (ident in self._issued or _in_collectives(frames[ident]))
        ]
        # One that has trained, and now waits for a queue, is not replaced by some heartbeat.
        if starter.ident in self._known_to_issue and not _is_joining(frame):
            return starter
        return max(others, key=lambda each: self._issued.get(each.ident or 0, 0), default=starter)


def stack_of(error: BaseException) -> Stack:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def in_backward(frame: FrameType) -> bool:
    return source.is_frame(frame, *source.AUTOGRAD_ENGINE)


def in_standard_library(frame: FrameType) -> bool:
    return source.in_standard_library(frame.f_code.co_filename)


def _python_threads() -> dict[int, threading.Thread]:
    return {
        thread.ident: thread
        for thread in threading.enumerate()
        if thread.ident and not isinstance(thread, threading._DummyThread)
    }


def _in_collectives(frame: FrameType) -> bool:
    return frame.f_code.co_filename == c10d.__file__ or in_backward(frame)


def _only_supervises(frame: FrameType) -> bool:
    return frame.f_code.co_filename == threading.__file__ or "/ray/" in frame.f_code.co_filename


def _is_joining(frame: FrameType) -> bool:
    return frame.f_code.co_name != "wait"


def _is_free(frames: list[FrameType]) -> bool:
    foreign = [frame for frame in frames if not in_standard_library(frame)]
    if any(map(_is_bystanders, frames)):
        # With other code on its stack, it is a user of that library, which may wake it.
        return not all(map(_is_bystanders, foreign))
    return not _sleeps_until_woken(frames[0])


def _is_bystanders(frame: FrameType) -> bool:
    # The script's own folders may have any name.
    file = frame.f_code.co_filename
    _, installed, within = file.rpartition("-packages")
    if "/multiprocessing/queues.py" in file and frame.f_code.co_name != "_feed":
        return False
    return (bool(installed) or in_standard_library(frame)) and any(p in within for p in BYSTANDERS)


def _sleeps_until_woken(frame: FrameType) -> bool:
    """Whether only another thread of this process can end its wait."""
    if source.is_frame(frame, "concurrent/futures/thread.py", "_worker"):
        return True
    if frame.f_code.co_filename != threading.__file__:
        return False
    name = frame.f_code.co_name
    is_wait = name in ("wait", "join", "_wait_for_tstate_lock", "_shutdown")
    return is_wait and frame.f_locals.get("timeout") in (None, -1)


def stacks_with_variables() -> dict[int, Stack]:
    """By thread id. These are the frames themselves, so ask only where threads are blocked."""
    stacks = _read(iter)
    return {ident: [(each, each.f_lineno) for each in stack] for ident, stack in stacks.items()}


def stacks_without_variables() -> dict[int, Stack]:
    """By thread id. These are copies of the frames."""
    stacks = _read(partial(map, operator.attrgetter("f_code", "f_lasti", "f_lineno")))
    return {ident: [_copy(*place) for place in stack] for ident, stack in stacks.items()}


def _copy(code: Any, instruction: int, line: int) -> tuple[Any, int]:
    place = {"f_code": code, "f_lasti": instruction, "f_lineno": line, "f_back": None}
    return SimpleNamespace(**place, f_locals={}, f_globals={}, f_builtins={}), line


def _read(keep: Callable[[Any], Iterable[Any]]) -> dict[int, list[Any]]:
    """For each thread, what ``keep``, which must be written in C, makes of its frames.

    This is one call that drains lazy iterators of C, with the garbage collector off. No Python
    code runs meanwhile, so no thread moves. If one did, Python 3.11 could follow a pointer into a
    frame that has returned, and crash. We could also hold a frame past its return: its variables
    would be freed late and on our thread, and torch keeps guards of a thread's state in some.
    """
    items: Any = chain.from_iterable(map(dict.items, _lazily(sys._current_frames)))
    ids_and_frames: Any = chain.from_iterable(items)
    innermost: Any = map(repeat, ids_and_frames, repeat(1))  # zip would keep its last frame
    steps: Any = map(chain, innermost, repeat(repeat("f_back")))
    frames: Any = map(takewhile, repeat(bool), map(accumulate, steps, repeat(getattr)))
    stacks: dict[int, list[Any]] = {}
    _call_without_collections(
        partial(stacks.update, zip(ids_and_frames, map(list, map(keep, frames)), strict=False))
    )
    # With our own frame it would be a cycle, and keep the script's tensors until a collection.
    del stacks[threading.get_ident()]
    return stacks


def _call_without_collections(function: Callable[[], None]) -> None:
    """The script may turn the collector on or off itself, so it must never see our setting."""
    was_on: list[bool] = []
    begin: list[Callable[[], None]] = [partial(was_on.extend, _lazily(gc.isenabled)), gc.disable]
    end = map(_call, compress([gc.enable], was_on))
    try:
        deque(chain(_lazily(*begin, function), end), maxlen=0)
    finally:
        deque(end, maxlen=0)  # anything is left only if the function raised


def _lazily(*functions: Callable[[], Any]) -> Iterator[Any]:
    return map(_call, functions)
