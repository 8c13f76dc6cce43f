"""Switches a part off on all ranks if any rank lacks it, as hosts may have different releases.

It goes through the world group's store, since a rank whose guard is off would never come to a
collective. docs/running.md says what is covered.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any

from safestep.job import C10D
from safestep.parts.part import Part
from safestep.parts.table import PARTS, STEPS
from safestep.patches import Patch
from safestep.runtime import has_asked, runtime

_LACKS, _RANKS = "safestep/parts/lacks", "safestep/parts/ranks"


class _Exchange:
    """What this process has done in the current world group."""

    def __init__(self) -> None:
        # The process that has joined. One that it forks must not use its connection.
        self.pid: int | None = None
        self.told: set[str] = set()
        self.has_waited = False


def join_world() -> None:
    """Call it once the world group exists. It waits for no rank."""
    runtime[_Exchange] = exchange = _Exchange()
    exchange.pid = os.getpid()
    tell_peers()
    with contextlib.suppress(RuntimeError):  # the store may have ended with its host
        if (store := _store()) is not None:
            store.add(_RANKS, 1)
    if STEPS.is_in_use:  # the script made its optimizer first
        STEPS.check()


def tell_peers() -> None:
    """For a framework that was imported later. Call it before that framework's first collective."""
    if (store := _store()) is None:
        return
    told, rank = runtime[_Exchange].told, sys.modules[C10D].get_rank()
    with contextlib.suppress(RuntimeError):
        for part in PARTS:
            if (lack := part.find_lack()) and part.what not in told:
                told.add(part.what)
                # Unlike set(), it returns only once the store has the value.
                store.compare_set(f"{_LACKS}/{part.what}", "", f"on rank {rank} {lack}")
                store.add(_LACKS, 1)


def _adopt_lacks_of_peers() -> None:
    tell_peers()
    # In a script that has asked, a rank that lacks a needed part raises, and the job ends.
    news = {} if has_asked() else _read_lacks([part for part in PARTS if part.lack is None])
    for part, lack in news.items():
        part.lack = lack
    for part in PARTS if news else ():
        if part.is_in_use:
            part.check()


def _read_lacks(parts: list[Part]) -> dict[Part, str]:
    """What any rank lacks. The first call waits until all ranks have made the world group."""
    if (store := _store()) is None:
        return {}
    exchange, size = runtime[_Exchange], sys.modules[C10D].get_world_size()
    deadline = time.monotonic() + (0 if exchange.has_waited else runtime.timing.part_agreement_s)
    exchange.has_waited = True
    with contextlib.suppress(RuntimeError):
        while time.monotonic() < deadline and store.add(_RANKS, 0) < size:
            time.sleep(0.1)
        keys = {part: f"{_LACKS}/{part.what}" for part in parts} if store.add(_LACKS, 0) else {}
        return {part: store.get(key).decode() for part, key in keys.items() if store.check([key])}
    return {}


def _store() -> Any:
    c10d: Any = sys.modules.get(C10D)
    if runtime[_Exchange].pid != os.getpid() or not c10d.is_initialized():
        return None
    if c10d.get_world_size() == 1 or c10d.get_backend() == "fake":
        return None
    # A release may lack either way to the store.
    public = getattr(c10d.group.WORLD, "get_group_store", lambda: None)
    return getattr(c10d, "_get_default_store", public)()


# Every part with a collective requires this one.
STEPS.before_check = _adopt_lacks_of_peers


def _world_changes(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    join_world()
    return result


_REASON = "Tells the other ranks which parts this rank lacks."
WORLD_PATCH = Patch(
    C10D,
    "_update_default_pg",
    _world_changes,
    _REASON,
    # Second best, as the script may have imported this one by name already.
    fallback=Patch("torch.distributed", "init_process_group", _world_changes, _REASON, True),
)
