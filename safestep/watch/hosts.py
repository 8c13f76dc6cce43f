"""Notices a host that no longer answers, as after a loss of power, which sends no TCP reset.

Silence proves nothing, since the link may come back. So it never ends the job. It gives a warning
that names the host, and lets the ranks that are left save. This module does not import torch.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safestep.diagnostics import quietly
from safestep.events import Event, Show, emit, incidents, records
from safestep.job import describe_ranks
from safestep.runtime import runtime
from safestep.text import list_some, one_line
from safestep.timing import Timing
from safestep.watch.snapshot import SilentHost

if TYPE_CHECKING:
    from safestep.watch.rounds import Rounds

_MOST_HOSTS_NAMED = 4


class SilentHosts:
    """The hosts that do not answer now, as far as this rank knows."""

    def __init__(self) -> None:
        self.hosts: list[SilentHost] = []
        # By ``time.monotonic()``: since when none of them has answered.
        self.since = 0.0
        self.callbacks: list[Callable[[str], None]] = []
        self._has_called_back = False
        self._lock = threading.Lock()

    def describe(self) -> str:
        names = [
            f"{host.name} ({describe_ranks(host.ranks(), most_spans=3)})"
            if host.members
            else host.name
            for host in self.hosts
        ]
        listed = list_some(names, _MOST_HOSTS_NAMED)
        subject = f"host {listed} has" if len(names) == 1 else f"hosts {listed} have"
        return one_line(f"{subject} not answered for {time.monotonic() - self.since:.0f} s")

    def call_back(self) -> None:
        """Once for each loss, and not while all hosts answer. It does not wait for them."""
        with self._lock:
            if not self.hosts or self._has_called_back:
                return
            self._has_called_back, cause = True, self.describe()
        for callback in list(self.callbacks):
            arguments = (callback, cause)
            threading.Thread(None, _call, "safestep-lost-host", arguments, daemon=True).start()

    def forget(self) -> None:
        with self._lock:
            self.hosts, self._has_called_back = [], False

    def after_fork(self) -> None:
        self.hosts, self._lock = [], threading.Lock()


def on_lost_host(callback: Callable[[str], None]) -> Callable[[], None]:
    """Have ``callback(cause)`` run in a thread when a host is lost. Returns the undo.

    That is after ``Timing.silent_host_s``, or sooner if SIGTERM comes while a host is silent.
    """
    callbacks = runtime[SilentHosts].callbacks
    callbacks.append(callback)
    return lambda: callbacks.remove(callback)


class HostWatch:
    """The watchdog's part: it keeps ``SilentHosts`` up to date, and tells the user."""

    def __init__(self, rounds: Rounds, timing: Timing) -> None:
        self._rounds, self._timing = rounds, timing
        self._state = runtime[SilentHosts]
        self._has_store = True
        # Whether the present silence has lasted long enough, and whether this rank has told of it.
        self._is_lost = self._has_told = False

    def check(self, idle_s: float, log_dir: str) -> None:
        """Call it after each poll of the store."""
        state = self._state
        if state.hosts and self._rounds.answers_again(state.hosts[0]):
            if self._has_told:
                names = one_line(list_some([host.name for host in state.hosts], _MOST_HOSTS_NAMED))
                self._tell(f"{names} can be reached again.", "back", log_dir)
            self.close()
        # While this rank makes progress, the hosts that it needs are there.
        if not self._is_lost and idle_s >= self._timing.stall_s:
            hosts = self._rounds.silent_hosts()
            if hosts and not self._rounds.answers_again(hosts[0]):
                state.since = time.monotonic() - min(idle_s, *(host.silent_s for host in hosts))
                state.hosts, self._has_store = hosts, self._rounds.store_answers
            if state.hosts and time.monotonic() - state.since >= self._timing.silent_host_s:
                self._is_lost = True
                state.call_back()
                self._warn(log_dir)

    def close(self) -> None:
        self._state.forget()
        self._is_lost = self._has_told = False

    def _warn(self, log_dir: str) -> None:
        task = f"silent-host-{self._state.hosts[0].last_round}"
        if self._has_store:
            self._has_told = self._rounds.claim(task)
            why = "It is down or out of reach, or native code holds the GIL in all of its ranks."
        else:  # so ranks that share no log_dir each say it
            self._has_told = records.claim(incidents.run_dir(log_dir), task)
            why = "It serves the job's store. It is down, or this host's own link is."
        if self._has_told:
            goes_on = "It may come back, so the job goes on. stall_limit would end it."
            self._tell(f"{self._state.describe()}.\n  {why}\n  {goes_on}", "silent", log_dir)

    def _tell(self, message: str, cause: str, log_dir: str) -> None:
        state = self._state
        incident: dict[str, Any] = {
            "kind": "host",
            "cause": cause,
            "ranks": sorted(rank for host in state.hosts for rank in host.ranks()),
            "culprit_hosts": [host.name for host in state.hosts],
            "since": time.time() - (time.monotonic() - state.since),
            "has_store": self._has_store,
        }
        emit(Event(message, show=Show.STDERR, incident=incident, log_dir=log_dir))


def _call(callback: Callable[[str], None], cause: str) -> None:
    with quietly():
        callback(cause)
