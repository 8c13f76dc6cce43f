"""What can be known of ranks that do not answer."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil

from safestep.watch.hangs.snapshot import DIED, STOPPED, Snapshot


def identity_of(rank: int, pid: int) -> Snapshot:
    """The card by which a rank's neighbours find its process."""
    return Snapshot(rank, -1, socket.gethostname(), pid, _fingerprint(pid))


class Neighbours:
    """The ranks before and after this one. On one host, it can see their processes."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._ranks = {(rank + offset) % world_size for offset in (-1, 1)} - {rank}
        # None for one whose process is out of sight.
        self._pids: dict[int, int | None] = {}

    @property
    def strangers(self) -> list[int]:
        return sorted(self._ranks - self._pids.keys())

    def meet(self, cards: Mapping[int, Snapshot]) -> None:
        """Only a process that was once seen from here can be missed later."""
        for rank, card in cards.items():
            is_in_sight = card.fingerprint == _fingerprint(card.pid) != ""
            self._pids[rank] = card.pid if is_in_sight else None

    def forget(self) -> None:
        self._pids = {}

    def look(self) -> tuple[tuple[int, str], ...]:
        pids = list(self._pids.items())
        return tuple((rank, state) for rank, pid in pids if pid and (state := _state_of(pid)))


def with_the_silent(
    answers: Mapping[int, Snapshot],
    outdated: Mapping[int, Snapshot],
    failures: Iterable[Mapping[str, Any]],
) -> dict[int, Snapshot]:
    """Add what earlier rounds, neighbours and failure records know of the other ranks."""
    seen = {rank: state for each in answers.values() for rank, state in each.neighbours}
    found = {rank: each for rank, each in outdated.items() if rank not in seen}
    found |= {rank: Snapshot(rank, ending=DIED) for rank, state in seen.items() if state == DIED}
    found |= answers  # a rank's own word wins over what others believe of it
    for failure in failures:
        rank, known = failure["rank"], found.get(failure["rank"])
        if failure.get("signal") and (known is None or known.ending in ("", DIED)):
            found[rank] = Snapshot(rank, ending=DIED, cause=str(failure["signal"]))
    return found


def _fingerprint(pid: int) -> str:
    """Hosts that are cloned from one image share a boot id, so the start time is part of it."""
    with contextlib.suppress(OSError, IndexError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        started = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')} {started}"
    return ""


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
