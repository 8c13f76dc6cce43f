"""Callbacks for the end of this process, be it a script or a child of ``multiprocessing``."""

from __future__ import annotations

import atexit
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable

from safestep.diagnostics import quietly

_pending: set[tuple[int, Callable[[], None]]] = set()
_RUNNERS = ("unittest.", "doctest", "IPython.", "marimo.")


def at_exit(callback: Callable[[], None]) -> None:
    """Call it once, and not in a forked child. Asking again changes nothing."""
    entry = (os.getpid(), callback)

    def call() -> None:
        if entry in _pending and entry[0] == os.getpid():
            _pending.remove(entry)
            with quietly():
                callback()

    if entry not in _pending:
        _pending.add(entry)
        atexit.register(call)
        if multiprocessing.parent_process() is not None:  # such a process may skip atexit
            multiprocessing.util.Finalize(None, call, exitpriority=0)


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
