"""Ends a process that is stuck in C++, where no exception or signal handler runs."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from safestep.diagnostics import quietly
from safestep.runtime import runtime

EXIT_CODE = 1


class _LastWork(list[tuple[int, Callable[[], None]]]):
    """Each with the pid that asked, since a forked child has no part in it."""


def add_last_work(work: Callable[[], None]) -> Callable[[], None]:
    """Returns the undo. ``work`` limits its own time, and several threads may call it at once."""
    entries, entry = runtime[_LastWork], (os.getpid(), work)
    entries.append(entry)
    return lambda: entries.remove(entry)


def finish_last_work() -> None:
    """Call it, on any thread, before ending the process by force."""
    for pid, work in list(runtime[_LastWork]):
        if pid == os.getpid():
            with quietly():
                work()


def end_process(linger_s: float) -> NoReturn:
    finish_last_work()
    for child in multiprocessing.active_children():
        if child.daemon:  # data-loader workers, which a normal exit would end too
            child.kill()
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    # The first exit breaks the others' connections, and their tracebacks would bury the report.
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    time.sleep(linger_s)
    os._exit(EXIT_CODE)


def exit_after(seconds: float) -> None:
    timer = threading.Timer(seconds, _exit)
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # no thread starts once Python is shutting down
        timer.start()


def _exit() -> NoReturn:
    finish_last_work()
    os._exit(EXIT_CODE)
