"""The ranks' meeting place in the c10d store, apart from any group that may be stuck.

A judge opens a numbered round, each rank answers under its own key, and the judge reads them all.
Nothing here uses ``compare_set``, which crashes the interpreter on torch 2.3.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from safestep import job
from safestep.comm.store_client import CONNECT_S, StoreClient
from safestep.watch.hangs.snapshot import Snapshot, decode, encode

_KEYS_PER_READ = 512
_RUN_NAME = re.compile(r"[\w-]{1,64}")


class Exchange:
    """Every method returns or raises ``StoreUnreachable`` within its patience."""

    def __init__(self, rank: int, patience_s: float) -> None:
        self.rank = rank
        self.run = ""
        self._client = StoreClient(patience_s)

    @property
    def lost(self) -> bool:
        return self._client.lost

    def join(self, jobs_store: Any, card: Snapshot) -> None:
        """Agree on the run's name without waiting for any rank, and say who this rank is."""

        def join(store: Any) -> None:
            # Through the job's own prefix: several jobs may share a store.
            self.run = _agree_on_name(jobs_store, "safestep/run")
            self._take_seat(store, card)

        self._client.connect(jobs_store)
        self._client.call(join, CONNECT_S)

    def follow_restart(self, card: Snapshot) -> bool:
        """Move on if this rank took a free seat of an earlier attempt. True if it moved."""
        moved = self.is_claimed("next")
        if moved:
            self._client.call(lambda store: self._take_seat(store, card))
        return moved

    def read_round(self) -> tuple[int, str | None]:
        """The current round and, once the job is to end, the reason."""

        def read_round(store: Any) -> tuple[int, str | None]:
            if store.check([self._key("stop")]):
                return 0, store.get(self._key("stop")).decode(errors="replace")
            return int(store.get(self._key("round"))), None

        return self._client.call(read_round)

    def open_round(self, number: int) -> bool:
        """True for the one rank that gets to judge this round."""
        if self.read_round() != (number - 1, None):
            return False
        first = self.claim(f"judge/{number}")
        self._set("round", str(number))  # the others too, in case the judge dies right here
        return first

    def stop_job(self, reason: str) -> None:
        self._set("stop", reason)

    def publish(self, snapshot: Snapshot) -> None:
        self._set(f"rank/{snapshot.rank}", encode(snapshot))

    def read(self, ranks: Sequence[int]) -> dict[int, Snapshot]:
        """The latest snapshots of those of ``ranks`` that have ever published one."""
        values = []
        for start in range(0, len(ranks), _KEYS_PER_READ):
            keys = [self._key(f"rank/{rank}") for rank in ranks[start : start + _KEYS_PER_READ]]
            values += self._client.call(functools.partial(_get_existing, keys=keys))
        return {each.rank: each for each in map(decode, values) if each is not None}

    def claim(self, task: str) -> bool:
        """True for the first rank that asks."""
        return self._client.call(lambda store: store.add(self._key(task), 1)) == 1

    def is_claimed(self, task: str) -> bool:
        return self._client.call(lambda store: store.check([self._key(task)]))

    def close(self) -> None:
        self._client.close()

    def _set(self, name: str, value: str) -> None:
        # `set` awaits no reply, so torch stays quiet if the store's host exits at this moment.
        self._client.call(lambda store: store.set(self._key(name), value))

    def _take_seat(self, store: Any, card: Snapshot) -> None:
        """A store can outlive a restart. Who finds its seat taken starts the next run."""
        while store.check([self._key("next")]) or store.add(self._key(f"seat/{self.rank}"), 1) > 1:
            self.run = _agree_on_name(store, self._key("next"))
        store.add(self._key("round"), 0)  # makes sure that it exists
        store.set(self._key(f"rank/{self.rank}"), encode(card))

    def _key(self, name: str) -> str:
        return f"safestep/{self.run}/{name}"


def _get_existing(store: Any, keys: list[str]) -> list[bytes]:
    # Asking for a key that is not there would wait for it.
    if store.check(keys):
        return store.multi_get(keys)
    half = len(keys) // 2
    return _get_existing(store, keys[:half]) + _get_existing(store, keys[half:]) if half else []


def _agree_on_name(store: Any, key: str) -> str:
    """The first proposal to reach the store wins."""
    if not store.check([key]):
        store.append(key, f"{job.new_run_name()} ")
    name = store.get(key).decode(errors="replace").partition(" ")[0]
    if not _RUN_NAME.fullmatch(name):  # it becomes a folder's name
        raise ValueError("it holds a run name that safestep did not write")
    return name
