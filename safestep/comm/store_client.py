"""One connection of our own to the job's store, whose calls never block their caller for long."""

from __future__ import annotations

import contextlib
import os
import queue
import select
import socket
import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch.distributed as dist

from safestep.comm.addresses import without_prefixes

_T = TypeVar("_T")

CONNECT_S = 20.0


class StoreUnreachable(Exception):
    """The store is gone, or gave no answer in time."""


class StoreClient:
    """Runs each call in a thread, because a store whose host is stopped blocks it for good."""

    def __init__(self, patience_s: float) -> None:
        self.lost = False
        self._patience_s = patience_s
        self._store: Any = None
        # Of torch's socket, which is open for as long as `_store` is held.
        self._descriptor: int | None = None
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._last: futures.Future[Any] | None = None
        self._thread = threading.Thread(target=self._serve, name="safestep-store", daemon=True)

    def connect(self, jobs_store: Any) -> None:
        self._thread.start()
        self.call(lambda _: self._connect(jobs_store), CONNECT_S)

    def call(self, function: Callable[[Any], _T], patience_s: float | None = None) -> _T:
        """Return ``function(store)``, or raise :class:`StoreUnreachable` within the patience."""
        if self.lost or self._is_busy() or not self._thread.is_alive():
            raise StoreUnreachable("it does not answer")
        result: futures.Future[tuple[_T, str | None]] = futures.Future()
        self._last = result
        self._calls.put((result, function))
        try:
            value, failure = result.result(patience_s or self._patience_s)
        except futures.TimeoutError:
            raise StoreUnreachable("it does not answer") from None
        if failure is not None:
            self.lost = True
            raise StoreUnreachable(failure)
        return value

    def close(self) -> None:
        if not self._thread.is_alive():
            return
        can_end = not self._is_busy() or self._interrupt()
        self._calls.put(None)
        if can_end:
            self._thread.join(self._patience_s)

    def _is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def _interrupt(self) -> bool:
        """A call into torch that returns while Python shuts down would abort the process."""
        if self._descriptor is None:
            return False
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._descriptor)) as twin:
            twin.shutdown(socket.SHUT_RDWR)
        return True

    def _connect(self, store: Any) -> None:
        store = without_prefixes(store)
        if isinstance(store, dist.TCPStore):
            earlier = _open_inodes()
            # The job's own client is locked while the script waits on it.
            store = dist.TCPStore(store.host, store.port, timeout=timedelta(seconds=CONNECT_S))
            self._descriptor = _new_connection(store.port, earlier)
        self._store = store

    def _serve(self) -> None:
        while (item := self._calls.get()) is not None:
            result, function = item
            try:
                # torch logs a C++ stack for each call to a store that is gone, as it is whenever
                # rank 0 finishes first. The socket shows that beforehand.
                if self._descriptor is not None and _has_closed(self._descriptor):
                    raise ConnectionError("its host has closed it")
                result.set_result((function(self._store), None))
            except Exception as error:
                # As text: a traceback would keep the caller's frames, and the groups in them.
                result.set_result((None, str(error).partition("\n")[0]))
            del item, result, function  # they may hold the job's store, and with it its port
        self._descriptor = self._store = None


def _has_closed(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(0))


def _open_inodes() -> set[int]:
    inodes = set()
    with contextlib.suppress(OSError):
        for name in os.listdir("/dev/fd"):
            with contextlib.suppress(OSError):
                inodes.add(os.fstat(int(name)).st_ino)
    return inodes


def _new_connection(port: int, earlier: set[int]) -> int | None:
    """torch does not show its socket. ``None`` unless exactly one to that port is new."""
    with contextlib.suppress(OSError, psutil.Error):
        process: Any = psutil.Process()
        connections = (getattr(process, "net_connections", None) or process.connections)("tcp")
        found = [each.fd for each in connections if each.raddr and each.raddr.port == port]
        new = [descriptor for descriptor in found if os.fstat(descriptor).st_ino not in earlier]
        if len(new) == 1:
            return new[0]
    return None
