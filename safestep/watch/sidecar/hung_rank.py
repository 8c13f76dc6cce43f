"""Ends a rank that got SIGTERM and gets nowhere, as SIGTERM would have without our handler.

It never ends a script that has a handler of its own, nor a job in which some rank is saving.

Python runs a handler only in the main thread, between two bytecodes. But it writes the signal's
number to its wake-up descriptor at once, and a thread reads it there. If native code holds the GIL,
that thread cannot run, and the sidecar ends the rank.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import threading
import time
from collections.abc import Callable

from safestep import job
from safestep.comm.store import Store
from safestep.diagnostics import quietly
from safestep.events import Event, Show, emit, records
from safestep.runtime import runtime
from safestep.samples.ledger import Ledger
from safestep.step.stop_requests import STOP_SIGNALS, StopRequests
from safestep.watch.hosts import SilentHosts
from safestep.watch.sidecar.client import Sidecar
from safestep.watch.sidecar.machine import files_being_written
from safestep.watch.termination import finish_last_work

_TICK_MS = 250


class HungRankTimer:
    """Make it, and close it, in the main thread."""

    def __init__(self, would_die_of_sigterm: Callable[[], bool]) -> None:
        self._would_die_of_sigterm = would_die_of_sigterm
        self._pid = os.getpid()
        self._sidecar = runtime[Sidecar]
        # Files that were open before training began are not a save.
        self._logs = files_being_written(self._pid)
        self._lock = threading.RLock()
        self._is_saving = False
        self._reader, self._writer = os.pipe()
        for fd in (self._reader, self._writer):
            os.set_blocking(fd, False)
        self._earlier_fd = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        with contextlib.suppress(OSError):  # the thread still covers all but a held GIL
            patience_s = runtime.timing.hung_rank_s + runtime.timing.held_gil_s
            self._sidecar.watch_signals(self._reader, patience_s, self._logs)
        self._thread = threading.Thread(target=self._run, name="safestep-signals", daemon=True)
        self._is_closed = False
        self._thread.start()
        runtime[StopRequests].on_change = self._update

    def close(self) -> None:
        runtime[StopRequests].on_change = lambda: None
        if (present := signal.set_wakeup_fd(self._earlier_fd)) != self._writer:
            signal.set_wakeup_fd(present)  # an event loop has taken it over since
        if self._pid == os.getpid():
            self._is_closed = True
            self._sidecar.stop_watching_signals()
            os.write(self._writer, b"\0")
            # It may be waiting for a store whose host has gone.
            self._thread.join(runtime.timing.hung_rank_s)
        os.close(self._writer)
        os.close(self._reader)

    def _update(self) -> None:
        with self._lock:  # a script may save in a thread
            requests = runtime[StopRequests]
            is_saving = requests.saves_under_way > 0 or requests.is_exiting
            self._sidecar.allow_kill(not is_saving and self._would_die_of_sigterm())
            if is_saving != self._is_saving:
                self._is_saving = is_saving
                _announce_saving(is_saving)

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
            has_signal = signal.SIGTERM.name in runtime[StopRequests].own
            if has_signal:  # no vote can carry the request past a silent host, so save now
                runtime[SilentHosts].call_back()
            # An open file shows a save that no patch sees, such as one with pickle.
            is_writing = has_signal and bool(files_being_written(self._pid) - self._logs)
            if is_writing != was_writing:
                _announce_saving(was_writing := is_writing)
            if not has_signal:
                since = None
            elif since is None:
                seen, since, saves_ended = _progress(), time.monotonic(), saves_announced()[1]
            elif (progress := _progress()) != seen or is_writing or self._is_saving:
                seen, since = progress, time.monotonic()
            elif (waited_s := time.monotonic() - since) > _patience_s():
                # This rank may have been waiting for another one's save.
                begun, ended = saves_announced()
                if begun <= saves_ended and self._would_die_of_sigterm():
                    _die(waited_s)
                since, saves_ended = time.monotonic(), ended

    def _note(self, numbers: bytes) -> None:
        runtime[StopRequests].own.update(each.name for each in STOP_SIGNALS if each in numbers)
        if self._earlier_fd >= 0 and numbers:
            with contextlib.suppress(OSError):
                os.write(self._earlier_fd, numbers)


def saves_announced() -> tuple[int, int]:
    """How many saves the ranks have begun, and how many of those they have ended."""
    signs = _ask_store(lambda store: store.appended("signs")) or ""
    return signs.count("+"), signs.count("-")


def _announce_saving(has_begun: bool) -> None:
    """Tell the other ranks, which may be waiting for this one."""
    _ask_store(lambda store: store.append("signs", "+" if has_begun else "-"))


def _ask_store(call: Callable[[Store], str | None]) -> str | None:
    """``None`` if it does not answer in time. A store whose host is lost blocks its callers."""
    if job.world_size() == 1 or any(host.serves_store for host in runtime[SilentHosts].hosts):
        return None
    answers: list[str | None] = []
    thread = threading.Thread(target=lambda: answers.append(call(Store("saves"))), daemon=True)
    thread.name = "safestep-saves"
    with contextlib.suppress(RuntimeError):  # no thread starts once Python is shutting down
        thread.start()
        thread.join(2 * runtime.timing.answer_s)
    return answers[0] if answers else None


def _progress() -> object:
    requests = runtime[StopRequests]
    if not requests.polls or (requests.quorum is None and not requests.is_asked_for):
        return None  # nothing is going to save, whatever else the script does
    deliveries = runtime[Ledger].deliveries()
    batch = id(deliveries[-1]) if deliveries else None
    return requests.votes, runtime.status.step, runtime.status.phase, batch


def _patience_s() -> float:
    requests = runtime[StopRequests]
    return max(runtime.timing.hung_rank_s, 2 * requests.longest_gap_s if requests.polls else 0)


def _die(waited_s: float) -> None:
    finish_last_work()
    with quietly():
        when = records.describe_progress(runtime.status.step, runtime.status.phase)
        message = (
            f"rank {job.rank()} got SIGTERM and has made no progress for {waited_s:.0f} s{when}, "
            "so the signal ends it."
        )
        emit(Event(message, show=Show.STDERR))
    # signal.signal() is for the main thread only.
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # the kernel spares a container's first process
