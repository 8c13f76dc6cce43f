"""A tiny process that kills a rank which got SIGTERM while native code holds Python's GIL.

No thread of that rank runs, so the signal's number stays unread in the rank's wake-up pipe.
This file is run as a script, and imports nothing but the standard library.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import time


def watch(pid: int, pipe: int, patience_s: float, rank: int) -> None:
    unread, closed = select.poll(), select.poll()
    unread.register(pipe, select.POLLIN)
    closed.register(pipe, 0)
    while not closed.poll(0):
        unread.poll()
        deadline = time.monotonic() + patience_s
        while not closed.poll(100) and unread.poll(0):
            if time.monotonic() < deadline:
                continue
            with contextlib.suppress(BlockingIOError):
                if signal.SIGTERM in os.read(pipe, 2**16):
                    _kill(pid, rank, patience_s)


def _kill(pid: int, rank: int, waited_s: float) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.write(
            f"safestep: rank {rank} got SIGTERM, and native code has held Python's GIL for "
            f"{waited_s:.0f} s since. safestep ends it with SIGKILL.\n"
        )
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    # Out of the rank's tree of processes: DeepSpeed's launcher waits for all of that to be reaped.
    if os.fork() == 0:
        watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
