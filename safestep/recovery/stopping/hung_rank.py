"""Ends a rank that got SIGTERM and gets nowhere, as SIGTERM would have without a handler.

Python runs a handler only in the main thread, between two bytecodes. But it writes the signal's
number to its wake-up descriptor at once, and a thread reads it there.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
import time

from safestep import job
from safestep.diagnostics import quietly
from safestep.recovery.stopping import last_resort
from safestep.recovery.stopping.stop_requests import STOP_SIGNALS, requests
from safestep.runtime import owners
from safestep.watch import records
from safestep.watch.hangs.termination import finish_last_work

# Launchers follow SIGTERM with SIGKILL after 30 s. A save shows no progress on most ranks.
PATIENCE_S, SAVE_PATIENCE_S = 20.0, 600.0
_LAST_RESORT_AFTER_S = 5.0
_TICK_MS = 250


class HungRankTimer:
    """Make it, and close it, in the main thread."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._earlier_fd = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._start_last_resort()
        self._thread = threading.Thread(target=self._run, name="safestep-signals", daemon=True)
        self._is_closed = False
        self._thread.start()

    def close(self) -> None:
        if (present := signal.set_wakeup_fd(self._earlier_fd)) != self._writer:
            signal.set_wakeup_fd(present)  # an event loop has taken it over since
        if self._pid == os.getpid():
            self._is_closed = True
            os.write(self._writer, b"\0")
            self._thread.join()
        os.close(self._writer)
        os.close(self._reader)

    def _start_last_resort(self) -> None:
        words = [self._pid, self._reader, PATIENCE_S + _LAST_RESORT_AFTER_S, job.rank()]
        with contextlib.suppress(OSError):  # the thread still covers all but a held GIL
            subprocess.run(
                [sys.executable, "-I", "-S", last_resort.__file__, *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[self._reader],
                start_new_session=True,
                check=False,
            )

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        seen: object = None
        since: float | None = None
        while not self._is_closed:
            if poller.poll(None if since is None else _TICK_MS):
                with contextlib.suppress(BlockingIOError):
                    self._note(os.read(self._reader, 256).replace(b"\0", b""))
            if signal.SIGTERM.name not in requests.own:
                since = None
            elif (progress := _progress()) != seen or since is None:
                seen, since = progress, time.monotonic()
            elif (waited_s := time.monotonic() - since) > _patience_s():
                _die(waited_s)

    def _note(self, numbers: bytes) -> None:
        requests.own.update(each.name for each in STOP_SIGNALS if each in numbers)
        if self._earlier_fd >= 0 and numbers:
            with contextlib.suppress(OSError):
                os.write(self._earlier_fd, numbers)


def _progress() -> object:
    if not requests.polls or (requests.quorum is None and not requests.is_asked_for):
        return None  # nothing is going to save, whatever else the script does
    deliveries = owners.ledger.deliveries
    batch = id(deliveries[-1]) if deliveries else None
    return requests.votes, job.progress.step, job.progress.phase, batch, requests.saves_under_way


def _patience_s() -> float:
    if requests.saves_under_way or requests.is_exiting:
        return max(SAVE_PATIENCE_S, 2 * requests.longest_save_s)
    return max(PATIENCE_S, 2 * requests.longest_gap_s if requests.polls else 0)


def _die(waited_s: float) -> None:
    finish_last_work()
    with quietly():
        when = records.describe_progress(job.progress.step, job.progress.phase)
        records.say(
            f"safestep: rank {job.rank()} got SIGTERM and has made no progress for "
            f"{waited_s:.0f} s{when}, so the signal ends it."
        )
    # signal.signal() is for the main thread only.
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # the kernel spares a container's first process
