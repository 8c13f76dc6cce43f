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


def files_being_written(pid: int) -> set[str]:
    """The files that a process has open to write, but not to append as to a log. Linux only."""
    found = set()
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/fdinfo/{fd}") as info:
                flags = int(info.read().partition("flags:")[2].split()[0], 8)
                path = os.readlink(f"/proc/{pid}/fd/{fd}")
                is_file = path.startswith("/") and not path.endswith(" (deleted)")
                is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
                writes = flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND
                if is_file and writes and not is_device:
                    found.add(path)
    return found


def is_writing(pid: int, logs: set[str]) -> bool:
    """``logs`` were open before training began."""
    return bool(files_being_written(pid) - logs)


def watch(pid: int, pipe: int, flag: int, patience_s: float, rank: int, logs: set[str]) -> None:
    """The pipe ``flag`` is empty while the rank must not be ended."""
    unread, closed, may_end = select.poll(), select.poll(), select.poll()
    may_end.register(flag, select.POLLIN)
    unread.register(pipe, select.POLLIN)
    closed.register(pipe, 0)
    while not closed.poll(0):
        unread.poll()
        deadline = time.monotonic() + patience_s
        while not closed.poll(100) and unread.poll(0):
            if not may_end.poll(0) or is_writing(pid, logs):
                deadline = time.monotonic() + patience_s
            elif time.monotonic() >= deadline:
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
    pid, pipe, flag = map(int, sys.argv[1:4])
    logs = files_being_written(pid)
    # Out of the rank's tree of processes: DeepSpeed's launcher waits for all of that to be reaped.
    if os.fork() == 0:
        watch(pid, pipe, flag, float(sys.argv[4]), int(sys.argv[5]), logs)
