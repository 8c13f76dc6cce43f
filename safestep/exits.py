"""Callbacks for the end of this process, be it a script or a child of ``multiprocessing``."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
from collections.abc import Callable

from safestep.diagnostics import quietly

_pending: set[tuple[int, Callable[[], None]]] = set()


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
