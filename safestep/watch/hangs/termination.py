"""Ends a process that is stuck in C++, where no exception or signal handler runs."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from typing import NoReturn

EXIT_CODE = 1


def end_process(linger_s: float) -> NoReturn:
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
    timer = threading.Timer(seconds, os._exit, [EXIT_CODE])
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # no thread starts once Python is shutting down
        timer.start()
