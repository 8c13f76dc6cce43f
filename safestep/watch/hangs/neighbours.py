"""What can be known of ranks that do not answer."""

from __future__ import annotations

from pathlib import Path

import psutil

from safestep.watch import records
from safestep.watch.hangs.exchange import Exchange
from safestep.watch.hangs.snapshot import DIED, STOPPED, Snapshot


class Neighbours:
    """The ranks before and after this one. On one host, it can see their processes."""

    def __init__(self, identity: Snapshot, world_size: int) -> None:
        self._pid_space = identity.pid_space
        self._ranks = {(identity.rank + offset) % world_size for offset in (-1, 1)}
        self._cards: dict[int, Snapshot] = {}

    def meet(self, exchange: Exchange) -> None:
        self._cards |= exchange.read(sorted(self._ranks - self._cards.keys()))

    def forget(self) -> None:
        self._cards = {}

    def look(self) -> tuple[tuple[int, str], ...]:
        visible = [card for card in self._cards.values() if card.pid_space == self._pid_space != ""]
        return tuple((card.rank, state) for card in visible if (state := _state_of(card.pid)))


def with_the_silent(
    found: dict[int, Snapshot], world_size: int, run_dir: Path
) -> dict[int, Snapshot]:
    """Add what neighbours and failure records know of ranks that cannot speak."""
    seen = {rank: state for each in found.values() for rank, state in each.neighbours}
    for rank, state in seen.items():
        if rank not in found or not found[rank].ending:
            found.pop(rank, None)
            if state == DIED:
                found[rank] = Snapshot(rank, ending=DIED)
    if len(found) < world_size or any(each.ending for each in found.values()):
        for failure in records.read_failures(run_dir):
            rank, known = failure["rank"], found.get(failure["rank"])
            if failure.get("signal") and (known is None or known.ending in ("", DIED)):
                found[rank] = Snapshot(rank, ending=DIED, cause=str(failure["signal"]))
    return found


def _state_of(pid: int) -> str:
    try:
        status = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return DIED
    except psutil.Error:
        return ""
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return STOPPED
    return DIED if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD) else ""
