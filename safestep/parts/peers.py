"""Tells the job's other ranks which parts this rank lacks: hosts may have different releases.

It goes through the world group's store. A rank without a guard would never come to a collective.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from safestep import job

_LACKS, _RANKS = "safestep/parts/lacks", "safestep/parts/ranks"
# A rank that runs without safestep never reports.
_LONGEST_WAIT_S = 120.0

# What this rank lacks, by part.
FindLacks = Callable[[], dict[str, str]]


class Peers:
    def __init__(self) -> None:
        # The process that has reported. One that it forks must not use its connection.
        self._pid: int | None = None
        self._told: set[str] = set()
        self._has_waited = False

    def join(self, find_lacks: FindLacks) -> None:
        """Report to a new world group. It waits for no rank."""
        self._pid, self._told, self._has_waited = os.getpid(), set(), False
        self.tell(find_lacks)
        with contextlib.suppress(RuntimeError):  # the store may have ended with its host
            if (store := self._store()) is not None:
                store.add(_RANKS, 1)

    def tell(self, find_lacks: FindLacks) -> None:
        if (store := self._store()) is None:
            return
        news = {part: lack for part, lack in find_lacks().items() if part not in self._told}
        self._told.update(news)
        rank = sys.modules[job.C10D].get_rank()
        with contextlib.suppress(RuntimeError):
            for part, lack in news.items():
                # Unlike set(), it returns only once the store has the value.
                store.compare_set(f"{_LACKS}/{part}", "", f"on rank {rank} {lack}")
                store.add(_LACKS, 1)

    def hear(self, parts: Iterable[str]) -> dict[str, str]:
        """What any rank lacks. The first call waits until all ranks have made the world group."""
        if (store := self._store()) is None:
            return {}
        deadline = time.monotonic() + (0 if self._has_waited else _LONGEST_WAIT_S)
        self._has_waited, size = True, sys.modules[job.C10D].get_world_size()
        with contextlib.suppress(RuntimeError):
            while time.monotonic() < deadline and store.add(_RANKS, 0) < size:
                time.sleep(0.1)
            keys = {part: f"{_LACKS}/{part}" for part in parts} if store.add(_LACKS, 0) else {}
            return {
                part: store.get(key).decode() for part, key in keys.items() if store.check([key])
            }
        return {}

    def _store(self) -> Any:
        c10d: Any = sys.modules.get(job.C10D)
        if self._pid != os.getpid() or not c10d.is_initialized():
            return None
        if c10d.get_world_size() == 1 or c10d.get_backend() == "fake":
            return None
        # A release may lack either way to the store.
        public = getattr(c10d.group.WORLD, "get_group_store", lambda: None)
        return getattr(c10d, "_get_default_store", public)()
