"""The ranks' meeting place in the c10d store, apart from any group that may be stuck.

A judge opens a numbered round, each rank answers under its own key, and the judge reads them all.
Nothing here uses ``compare_set``, which crashes the interpreter on torch 2.3.
"""

from __future__ import annotations

import functools
import queue
import re
import select
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from safestep import job
from safestep.watch.hangs.snapshot import Snapshot, decode, encode

_T = TypeVar("_T")

_KEYS_PER_READ = 512
_CONNECT_S = 20.0
_RUN_NAME = re.compile(r"[\w-]{1,64}")


class StoreUnreachable(Exception):
    """The store is gone, or gave no answer in time."""


class Exchange:
    """Every method returns or raises :class:`StoreUnreachable` within its patience."""

    def __init__(self, rank: int, patience_s: float) -> None:
        self.rank = rank
        self.run = ""
        self.lost = False
        self._patience_s = patience_s
        self._store: Any = None
        self._canary: socket.socket | None = None
        self._errands: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._last: futures.Future[Any] | None = None
        # A store whose host is stopped blocks its callers for good.
        self._thread = threading.Thread(target=self._serve, name="safestep-store", daemon=True)
        self._thread.start()

    def join(self, store: Any, card: Snapshot) -> None:
        """Agree on the run's name without waiting for any rank, and say who this rank is."""

        def join() -> None:
            self._connect(store)
            # Through the job's own prefix: several jobs may share a store.
            self.run = _agree_on_name(store, "safestep/run")
            self._take_seat(card)

        self._do(join, _CONNECT_S)

    def follow_restart(self, card: Snapshot) -> bool:
        """Move on if this rank took a free seat of an earlier attempt. True if it moved."""
        moved = self._do(lambda: self._store.check([self._key("next")]))
        if moved:
            self._do(lambda: self._take_seat(card))
        return moved

    def read_round(self) -> tuple[int, str | None]:
        """The current round and, once the job is to end, the reason."""

        def read_round() -> tuple[int, str | None]:
            if self._store.check([self._key("stop")]):
                return 0, self._store.get(self._key("stop")).decode(errors="replace")
            return int(self._store.get(self._key("round"))), None

        return self._do(read_round)

    def open_round(self, number: int) -> bool:
        """True for the one rank that gets to judge this round."""
        if self.read_round() != (number - 1, None):
            return False
        first = self.claim(f"judge/{number}")
        # The others set it too, in case the judge dies right here.
        self._do(lambda: self._store.set(self._key("round"), str(number)))
        return first

    def stop_job(self, reason: str) -> None:
        self._do(lambda: self._store.set(self._key("stop"), reason))

    def publish(self, snapshot: Snapshot) -> None:
        # `set` awaits no reply, so torch stays quiet if the store's host exits at this moment.
        self._do(lambda: self._store.set(self._key(f"rank/{snapshot.rank}"), encode(snapshot)))

    def read(self, ranks: Sequence[int]) -> dict[int, Snapshot]:
        """The latest snapshots of those of ``ranks`` that have ever published one."""
        values = []
        for start in range(0, len(ranks), _KEYS_PER_READ):
            keys = [self._key(f"rank/{rank}") for rank in ranks[start : start + _KEYS_PER_READ]]
            values += self._do(functools.partial(self._get_existing, keys))
        return {each.rank: each for each in map(decode, values) if each is not None}

    def claim(self, task: str) -> bool:
        """True for the first rank that asks."""
        return self._do(lambda: self._store.add(self._key(task), 1)) == 1

    def is_claimed(self, task: str) -> bool:
        return self._do(lambda: self._store.check([self._key(task)]))

    def close(self) -> None:
        self._errands.put(None)
        if self._last is None or self._last.done():
            self._thread.join(self._patience_s)

    def _connect(self, store: Any) -> None:
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.TCPStore):
            # torch logs a C++ stack for each call to a store that is gone, as it is whenever
            # rank 0 finishes first. An idle connection shows that beforehand.
            self._canary = socket.create_connection((store.host, store.port), _CONNECT_S)
            # A client of our own, because the job's is locked while the main thread waits on it.
            store = dist.TCPStore(store.host, store.port, timeout=timedelta(seconds=_CONNECT_S))
        self._store = store

    def _take_seat(self, card: Snapshot) -> None:
        """A store can outlive a restart. Who finds its seat taken starts the next run."""
        while (
            self._store.check([self._key("next")])
            or self._store.add(self._key(f"seat/{self.rank}"), 1) > 1
        ):
            self.run = _agree_on_name(self._store, self._key("next"))
        self._store.add(self._key("round"), 0)  # makes sure that it exists
        self._store.set(self._key(f"rank/{self.rank}"), encode(card))

    def _get_existing(self, keys: list[str]) -> list[bytes]:
        # Asking for a key that is not there would wait for it.
        if self._store.check(keys):
            return self._store.multi_get(keys)
        half = len(keys) // 2
        return self._get_existing(keys[:half]) + self._get_existing(keys[half:]) if half else []

    def _key(self, name: str) -> str:
        return f"safestep/{self.run}/{name}"

    def _do(self, errand: Callable[[], _T], patience_s: float | None = None) -> _T:
        if self.lost or (self._last is not None and not self._last.done()):
            raise StoreUnreachable("it does not answer")
        result: futures.Future[_T] = futures.Future()
        self._last = result
        self._errands.put((result, errand))
        try:
            return result.result(patience_s or self._patience_s)
        except futures.TimeoutError:
            raise StoreUnreachable("it does not answer") from None
        except Exception as error:
            self.lost = True
            raise StoreUnreachable(str(error).partition("\n")[0]) from None

    def _serve(self) -> None:
        while (item := self._errands.get()) is not None:
            result, errand = item
            try:
                if self._canary is not None and _has_closed(self._canary):
                    raise ConnectionError("its host has closed it")
                result.set_result(errand())
            except Exception as error:
                result.set_exception(error.with_traceback(None))
            del item, result, errand  # they may hold the job's store, and with it its port
        self._store = None
        if self._canary is not None:
            self._canary.close()


def _has_closed(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


def _agree_on_name(store: Any, key: str) -> str:
    """The first proposal to reach the store wins."""
    if not store.check([key]):
        store.append(key, f"{job.new_run_name()} ")
    name = store.get(key).decode(errors="replace").partition(" ")[0]
    if not _RUN_NAME.fullmatch(name):  # it becomes a folder's name
        raise ValueError("it holds a run name that safestep did not write")
    return name
