"""Ends a rank that got SIGTERM and gets nowhere, as SIGTERM would have without our handler.

It never ends a script that has a handler of its own, nor a job in which some rank is saving.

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
from collections.abc import Callable

from safestep import job
from safestep.diagnostics import quietly
from safestep.events import records
from safestep.recovery.saving import peers
from safestep.recovery.stopping import last_resort
from safestep.runtime import runtime
from safestep.samples.ledger import Ledger
from safestep.step.stop_requests import STOP_SIGNALS, requests
from safestep.watch.hangs.termination import finish_last_work

# Launchers follow SIGTERM with SIGKILL after 30 s.
PATIENCE_S = 20.0
_LAST_RESORT_AFTER_S = 5.0
_TICK_MS = 250


class HungRankTimer:
    """Make it, and close it, in the main thread."""

    def __init__(self, holds_back_a_kill: Callable[[], bool]) -> None:
        self._holds_back_a_kill = holds_back_a_kill
        self._pid = os.getpid()
        self._logs = last_resort.files_being_written(self._pid)
        # It holds a byte while the last resort may act: no thread can say so with the GIL held.
        self._flag_reader, self._flag_writer = os.pipe()
        self._flag_lock = threading.RLock()
        self._may_end = self._is_saving = False
        self._reader, self._writer = os.pipe()
        for fd in (self._reader, self._writer, self._flag_reader):
            os.set_blocking(fd, False)
        self._earlier_fd = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._start_last_resort()
        self._thread = threading.Thread(target=self._run, name="safestep-signals", daemon=True)
        self._is_closed = False
        self._thread.start()
        requests.on_change = self._update

    def close(self) -> None:
        requests.on_change = lambda: None
        if (present := signal.set_wakeup_fd(self._earlier_fd)) != self._writer:
            signal.set_wakeup_fd(present)  # an event loop has taken it over since
        if self._pid == os.getpid():
            self._is_closed = True
            os.write(self._writer, b"\0")
            self._thread.join(PATIENCE_S)  # it may be waiting for a store whose host has gone
        for fd in (self._writer, self._reader, self._flag_writer, self._flag_reader):
            os.close(fd)

    def _update(self) -> None:
        with self._flag_lock:  # a script may save in a thread
            is_saving = requests.saves_under_way > 0 or requests.is_exiting
            if is_saving != self._is_saving:
                self._is_saving = is_saving
                peers.announce_saving(is_saving)
            if (may_end := not is_saving and self._holds_back_a_kill()) != self._may_end:
                self._may_end = may_end
                with contextlib.suppress(OSError):
                    os.write(self._flag_writer, b"1") if may_end else os.read(self._flag_reader, 1)

    def _start_last_resort(self) -> None:
        fds = [self._reader, self._flag_reader]
        words = [self._pid, *fds, PATIENCE_S + _LAST_RESORT_AFTER_S, job.rank()]
        with contextlib.suppress(OSError):  # the thread still covers all but a held GIL
            subprocess.run(
                [sys.executable, "-I", "-S", last_resort.__file__, *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
                check=False,
            )

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        seen: object = None
        since: float | None = None
        was_writing, saves_ended = False, 0
        while not self._is_closed:
            if poller.poll(None if since is None else _TICK_MS):
                with contextlib.suppress(BlockingIOError):
                    self._note(os.read(self._reader, 256).replace(b"\0", b""))
            has_signal = signal.SIGTERM.name in requests.own
            # An open file shows a save that no patch sees, such as one with pickle.
            is_writing = has_signal and last_resort.is_writing(self._pid, self._logs)
            if is_writing != was_writing:
                peers.announce_saving(was_writing := is_writing)
            if not has_signal:
                since = None
            elif since is None:
                seen, since, saves_ended = _progress(), time.monotonic(), peers.saves_announced()[1]
            elif (progress := _progress()) != seen or is_writing or self._is_saving:
                seen, since = progress, time.monotonic()
            elif (waited_s := time.monotonic() - since) > _patience_s():
                # This rank may have been waiting for another one's save.
                begun, ended = peers.saves_announced()
                if begun <= saves_ended and self._holds_back_a_kill():
                    _die(waited_s)
                since, saves_ended = time.monotonic(), ended

    def _note(self, numbers: bytes) -> None:
        requests.own.update(each.name for each in STOP_SIGNALS if each in numbers)
        if self._earlier_fd >= 0 and numbers:
            with contextlib.suppress(OSError):
                os.write(self._earlier_fd, numbers)


def _progress() -> object:
    if not requests.polls or (requests.quorum is None and not requests.is_asked_for):
        return None  # nothing is going to save, whatever else the script does
    deliveries = runtime[Ledger].deliveries()
    batch = id(deliveries[-1]) if deliveries else None
    return requests.votes, runtime.status.step, runtime.status.phase, batch


def _patience_s() -> float:
    return max(PATIENCE_S, 2 * requests.longest_gap_s if requests.polls else 0)


def _die(waited_s: float) -> None:
    finish_last_work()
    with quietly():
        when = records.describe_progress(runtime.status.step, runtime.status.phase)
        records.say(
            f"safestep: rank {job.rank()} got SIGTERM and has made no progress for "
            f"{waited_s:.0f} s{when}, so the signal ends it."
        )
    # signal.signal() is for the main thread only.
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # the kernel spares a container's first process
