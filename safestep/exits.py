"""Callbacks for the end of this process, be it a script or a child of ``multiprocessing``."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from safestep.diagnostics import quietly
from safestep.runtime import runtime

_RUNNERS = ("unittest.", "doctest", "IPython.", "marimo.")


class _Pending(dict[tuple[int, Callable[[], None]], None]):
    """The callbacks, in the order of asking, each with its process's id."""

    outlasts_reset = True


def at_exit(callback: Callable[[], None]) -> None:
    """Call it once, and not in a forked child. Asking again changes nothing.

    It runs before other libraries' exit handlers, which may close what an alert needs.
    """
    entry = (os.getpid(), callback)
    if entry in runtime[_Pending]:
        return
    runtime[_Pending][entry] = None
    atexit.register(_call_pending)
    # The last handler to be registered runs first. Python calls this hook just before them all,
    # unless it is shutting down already.
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(atexit.register, _call_pending)  # type: ignore[attr-defined]
    if multiprocessing.parent_process() is not None:  # such a process may skip atexit
        multiprocessing.util.Finalize(None, _call_pending, exitpriority=0)


def cancel(callback: Callable[[], None]) -> None:
    runtime[_Pending].pop((os.getpid(), callback), None)


def _call_pending() -> None:
    """The latest first, as atexit does. A callback may add others."""
    while runtime[_Pending]:
        (pid, callback), _ = runtime[_Pending].popitem()
        if pid == os.getpid():
            with quietly():
                callback()


def fatal_error(handled: BaseException | None) -> BaseException | None:
    """The error that ends this process: ``handled`` or, at exit, the one that Python printed.

    ``sys.exit(1)`` in an ``except`` block counts as the error that it handles.
    """
    last = handled or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    if isinstance(last, SystemExit) and not last.code:
        return None
    return next((error for error in chain_of(last) if not isinstance(error, SystemExit)), None)


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """An error, then its cause or context, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_in_a_script() -> bool:
    """Whether the exit status speaks of the caller's work, and not of tests or a notebook."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return not (
        threading.current_thread() is not threading.main_thread()
        or sys.flags.inspect
        or hasattr(sys, "ps1")
        or "pytest" in sys.modules  # also in the processes that tests start with multiprocessing
        or any(str(name).startswith(_RUNNERS) for name in callers)
    )


def fail() -> None:
    """From a callback of :func:`at_exit`: end with status 1, once all else has been cleaned up."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        multiprocessing.util.Finalize(None, _end_forked_child, exitpriority=-sys.maxsize)
        return
    # Python ignores what an exit handler raises, and os._exit() now would lose what open files
    # still hold. C's handlers run after the interpreter has shut down, the last one first.
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)
    libc.__cxa_atexit(libc.fflush, None, None)


def _end_forked_child() -> None:
    """What multiprocessing is about to do, but for the status."""
    threading._shutdown()  # type: ignore[attr-defined]
    multiprocessing.util._flush_std_streams()  # type: ignore[attr-defined]
    os._exit(1)
