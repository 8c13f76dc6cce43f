"""Which ranks have come to the job's store, and the warning for those that have not.

It works before the world group exists, so its keys lie in the store underneath the group's. A store
that outlives a restart still lists the earlier ranks. That can hide a missing rank, but it never
makes one up. This module does not import torch.
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import socket
import sys
import threading
import time
from datetime import timedelta
from typing import Any, NamedTuple

import psutil

from safestep import job
from safestep.comm.addresses import towards_store, without_prefixes
from safestep.diagnostics import quietly
from safestep.events import Event, emit
from safestep.events.notices import MISSING_RANKS, MIXED_INSTALLS
from safestep.runtime import runtime
from safestep.text import list_some, one_line

_LIST, _COUNT, _FIRST = (f"safestep/arrivals/{name}" for name in ("list", "count", "first"))
_MOST_HOSTS = 4
_GOES_ON = "This is only a warning, and the wait goes on."


class Arrival(NamedTuple):
    rank: int
    host: str
    # The address from which it reaches the store.
    address: str
    release: str


def root_of(store: Any) -> Any:
    """The ``TCPStore`` or ``FileStore`` under any prefixes. ``None`` for any other store."""
    store = without_prefixes(store)
    dist = sys.modules["torch.distributed"]
    return store if type(store) in (dist.TCPStore, dist.FileStore) else None


def register(root: Any, rank: int) -> None:
    """Say that this rank has come, and warn if the first rank to come has another release."""
    own, first = _add_to_list(root, rank)
    root.add(_COUNT, 1)
    if first.release != own.release and _is_first_on_host():
        text = (
            f"rank {rank} on {own.host} has safestep {own.release}, and rank {first.rank} on "
            f"{first.host} has {first.release}.\n  Ranks with different releases may wait for "
            "each other for ever. Install one release on all hosts."
        )
        emit(Event(text, MIXED_INSTALLS))


def may_have_absent_ranks(root: Any, world_size: int) -> bool:
    return root.add(_COUNT, 0) < world_size


class Attendance:
    """Who had come at one moment."""

    def __init__(self, root: Any, world_size: int) -> None:
        listed = _parse(root.get(_LIST)) if root.check([_LIST]) else []
        self.present = {each.rank: each for each in listed if each.rank < world_size}
        self.absent = [rank for rank in range(world_size) if rank not in self.present]
        self._root = root

    @classmethod
    def for_reporter(cls, root: Any, rank: int, world_size: int) -> Attendance | None:
        """``None`` on all but one rank: rank 0 if it has come, else the first that has.

        Only those two read the list, so the store's load grows linearly with the job.
        """
        first = _parse(root.get(_FIRST))[0].rank if root.check([_FIRST]) else 0
        if rank not in (0, first):
            return None
        attendance = cls(root, world_size)
        return attendance if rank == 0 or 0 in attendance.absent else None

    def describe_present(self) -> str:
        hosts = list(dict.fromkeys(self.present[rank].host for rank in sorted(self.present)))
        return f"{job.describe_ranks(self.present)} on {list_some(hosts, _MOST_HOSTS)}"

    def describe_absent(self) -> str:
        hosts = self._hosts_of_absent()
        where = f" (on {list_some(hosts, _MOST_HOSTS)})" if hosts else ""
        return job.describe_ranks(self.absent) + where

    def _hosts_of_absent(self) -> list[str]:
        """Hosts that use the store and have no listed rank. Only the store's own host sees all."""
        if not hasattr(self._root, "host"):
            return []
        known = {each.address for each in self.present.values()}
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            # The store may be served by the launcher, so these are all of this host's sockets.
            sockets: list[Any] = psutil.net_connections("tcp")
            served = [each for each in sockets if each.laddr and each.laddr.port == self._root.port]
            if not any(each.status == psutil.CONN_LISTEN for each in served):
                host = _ip_of(socket.gethostbyname(self._root.host))
                is_unlisted = not host.is_loopback and str(host) not in known
                return [_name_of(str(host))] if is_unlisted and 0 in self.absent else []
            clients = (each for each in served if each.status == psutil.CONN_ESTABLISHED)
            # A client on this host has the same address at both ends, or a loopback address.
            others = {_ip_of(c.raddr.ip) for c in clients if c.raddr and c.raddr.ip != c.laddr.ip}
            found = sorted({str(each) for each in others if not each.is_loopback} - known)
            return [*map(_name_of, found[:_MOST_HOSTS]), *found[_MOST_HOSTS:]]
        return []


class WaitWarning:
    """A thread that warns while this rank waits for others. It uses a connection of its own.

    It touches the store only once the wait is long, so an ordinary start costs nothing.
    """

    def __init__(self, store: tuple[str, int] | Any, rank: int, world_size: int) -> None:
        """``store`` is a ``TCPStore``'s host and port, or a ``FileStore``."""
        # Whether init_process_group() has returned. NCCL connects only in the first collective.
        self.has_group = False
        self._has_seen_all = False
        self._store, self._rank, self._world_size = store, rank, world_size
        self._started, self._ended = time.monotonic(), threading.Event()

    def start(self, serves_store: bool = False) -> None:
        threading.Thread(None, self._run, "safestep-start", (serves_store,), daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def _run(self, serves_store: bool) -> None:
        with quietly():
            # The rank that serves the store gets it only once all have come, too late to register.
            if serves_store and not self._ended.wait(runtime.timing.connect_s):
                with contextlib.suppress(OSError, RuntimeError):
                    _add_to_list(self._connect(), self._rank)
            due_s: float | None = runtime.timing.arrival_s
            while due_s and not self._ended.wait(self._started + due_s - time.monotonic()):
                text, due_s = self._look(due_s)
                if text is not None and not self._ended.is_set():
                    emit(Event(text, MISSING_RANKS))

    def _look(self, waited_s: float) -> tuple[str | None, float | None]:
        """The warning that this rank should give, and when to look again."""
        try:
            root = self._connect()
            if self.has_group and not may_have_absent_ranks(root, self._world_size):
                return None, None
            attendance = Attendance.for_reporter(root, self._rank, self._world_size)
        except (OSError, RuntimeError) as error:
            if self.has_group:  # the store has ended with its host
                return None, None
            return self._describe_no_store(error, waited_s), 2 * waited_s
        if attendance is None:
            return None, 2 * waited_s
        if attendance.absent:
            return self._describe_absent(attendance, waited_s), 2 * waited_s
        if self.has_group:
            return None, None
        if not self._has_seen_all:  # the last may only just have come
            self._has_seen_all = True
            return None, waited_s + runtime.timing.arrival_s / 4
        text = (
            f"init_process_group has taken {waited_s:.0f} s, though all {self._world_size} ranks "
            f"have reached {self._address()}.\n  If they cannot connect to each other, check "
            "firewalls, and set GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME to the cluster's "
            f"network. {_GOES_ON}"
        )
        return text, None

    def _describe_absent(self, attendance: Attendance, waited_s: float) -> str:
        when = "after init_process_group began" if self.has_group else "in init_process_group"
        return (
            f"{len(attendance.present)} of {self._world_size} ranks have come, {waited_s:.0f} s "
            f"{when}. Missing: {attendance.describe_absent()}.\n"
            f"  They must reach {self._address()}, as {attendance.describe_present()} did. A rank "
            f"on which safestep is missing or off counts as missing. {_GOES_ON}"
        )

    def _describe_no_store(self, error: Exception, waited_s: float) -> str | None:
        """Each host says so once, since ranks without a store cannot choose one to speak."""
        if not _is_first_on_host():
            return None
        reason = one_line(str(error).partition("\n")[0])
        return (
            f"rank {self._rank} of {self._world_size} on {one_line(socket.gethostname())} has not "
            f"reached {self._address()} after {waited_s:.0f} s in init_process_group ({reason}).\n"
            "  Rank 0 or its launcher serves that address. Check that it has started, that "
            f"MASTER_ADDR and MASTER_PORT are the same on all hosts, and firewalls. {_GOES_ON}"
        )

    def _address(self) -> str:
        if isinstance(self._store, tuple):
            return one_line(f"the store at {self._store[0]}:{self._store[1]}")
        return one_line(f"the file {self._store.path}")

    def _connect(self) -> Any:
        if not isinstance(self._store, tuple):
            return self._store
        patience_s = runtime.timing.connect_s
        # First with a plain socket: torch would retry, log a C++ stack, and give no reason.
        socket.create_connection(self._store, patience_s).close()
        make = sys.modules["torch.distributed"].TCPStore
        return make(*self._store, timeout=timedelta(seconds=patience_s))


def _add_to_list(root: Any, rank: int) -> tuple[Arrival, Arrival]:
    """Returns this rank's entry, and the first one."""
    release = sys.modules["safestep"].__version__
    own = Arrival(rank, one_line(socket.gethostname()), towards_store(root), release)
    line = f"{json.dumps(own)}\n"
    root.append(_LIST, line)
    if not root.check([_FIRST]):
        root.append(_FIRST, line)
    return own, _parse(root.get(_FIRST))[0]


def _is_first_on_host() -> bool:
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"


def _parse(lines: bytes) -> list[Arrival]:
    """A later release may add fields."""
    return [Arrival(*json.loads(line)[: len(Arrival._fields)]) for line in lines.splitlines()]


def _ip_of(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """A server that listens on IPv6 sees an IPv4 client as ``::ffff:a.b.c.d``."""
    ip = ipaddress.ip_address(address)
    return getattr(ip, "ipv4_mapped", None) or ip


def _name_of(address: str) -> str:
    with contextlib.suppress(OSError):
        return one_line(socket.gethostbyaddr(address)[0])
    return address
