"""This rank's part in the rounds in which one rank asks, and all say where they are."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from pathlib import Path
from typing import Any

from safestep import job
from safestep.comm.store_client import StoreUnreachable
from safestep.events import records
from safestep.watch.hangs.exchange import Exchange
from safestep.watch.hangs.neighbours import Neighbours, with_the_silent
from safestep.watch.hangs.pace import Pace
from safestep.watch.hangs.snapshot import Snapshot

_ROUNDS_A_POSITION_HOLDS = 3
# Claimed by a judge that expects to report, so that the next snapshots carry their evidence.
_EVIDENCE_WANTED = "evidence wanted"


class Rounds:
    """Without the store, as in a job of one rank, each rank judges what it can see by itself."""

    def __init__(self, identity: Snapshot, world_size: int, pace: Pace) -> None:
        self.exchange = Exchange(identity.rank, pace.answer_s)
        self.number = 0
        self.last_at = -math.inf
        self._identity = identity
        self._world_size = world_size
        self._pace = pace
        self._neighbours = Neighbours(identity.rank, world_size)
        self._claimed: set[str] = set()

    @property
    def has_strangers(self) -> bool:
        return bool(self._neighbours.strangers)

    def join(self, store: Any) -> None:
        with contextlib.suppress(StoreUnreachable):
            self.exchange.join(store, self._identity)
            job.set_run_name(self.exchange.run)

    def poll(self) -> tuple[bool, str | None]:
        """Whether a new round is open and, once the job is to end, why. May raise."""
        number, stop_reason = self.exchange.read_round()
        if stop_reason is not None:
            return False, stop_reason
        self._neighbours.meet(self.exchange.read(self._neighbours.strangers))
        is_new = number != self.number
        if is_new:
            self.number, self.last_at = number, time.monotonic()
        return is_new, None

    def follow_restart(self) -> bool:
        """True if this rank has moved on to a later run in the same store."""
        with contextlib.suppress(StoreUnreachable):
            if self.exchange.follow_restart(self._identity):
                job.set_run_name(self.exchange.run)
                self.number = 0
                self._neighbours.forget()
                return True
        return False

    def open(self) -> bool:
        """True if this rank is to judge."""
        with contextlib.suppress(StoreUnreachable):
            if not self.exchange.open_round(self.number + 1):
                return False
            self.number += 1
        return True

    def answer(self, own: Snapshot) -> Snapshot:
        own = own._replace(round=self.number, neighbours=self._neighbours.look())
        with contextlib.suppress(StoreUnreachable):
            self.exchange.publish(own)
        return own

    def collect(
        self, own: Snapshot, run_dir: Path, cancel: threading.Event | None = None
    ) -> dict[int, Snapshot]:
        answers, late = {own.rank: self.answer(own)}, {}
        deadline = time.monotonic() + self._pace.answer_s
        with contextlib.suppress(StoreUnreachable):
            while missing := [rank for rank in range(self._world_size) if rank not in answers]:
                if (cancel or threading.Event()).wait(self._pace.tick_s / 2):
                    break
                overdue = time.monotonic() > deadline
                late = self.exchange.read(missing)
                answers |= {r: s for r, s in late.items() if s.round >= self.number or s.ending}
                if overdue:
                    break
        # A rank at work answers late. Where it was lately is worth telling, but proves nothing.
        outdated = {
            rank: Snapshot(rank, step=old.step, phase=old.phase, position=old.position)
            for rank, old in late.items()
            if old.round > 0 and self.number - old.round <= _ROUNDS_A_POSITION_HOLDS
        }
        is_whole = len(answers) == self._world_size and not any(s.ending for s in answers.values())
        return with_the_silent(
            answers, outdated, [] if is_whole else records.read_failures(run_dir)
        )

    def claim(self, task: str) -> bool:
        """True once at most, and on one rank as long as the store lives."""
        if task in self._claimed:
            return False
        self._claimed.add(task)
        with contextlib.suppress(StoreUnreachable):
            return self.exchange.claim(task)
        return True

    def has_claimed(self, task: str) -> bool:
        return task in self._claimed

    def ask_for_evidence(self) -> None:
        self.claim(_EVIDENCE_WANTED)

    def is_evidence_wanted(self) -> bool:
        with contextlib.suppress(StoreUnreachable):
            return self.exchange.is_claimed(_EVIDENCE_WANTED)
        return self.has_claimed(_EVIDENCE_WANTED)
