"""Lets all ranks leave a long evaluation after the same batch, since no vote comes until it ends.

They agree through the job's store, and no rank waits for another's batch: that one may need it
in a collective. Each notes how far it is, and the last to join picks a batch that none has passed.
"""

from __future__ import annotations

import contextlib
import json
import math
import sys
import time
from typing import Any

from safestep import job
from safestep.step.stop_requests import requests

# An evaluation that ends sooner than this is left to finish.
WORTH_CUTTING_S = 10.0
_POLL_S = 1.0


class EvaluationCut(BaseException):
    """Unwinds the evaluation on every rank. ``requests.agreed`` says why."""


class EvaluationStop:
    def __init__(self, name: str, batches: float, ranks: int, only: str | None = None) -> None:
        """``name`` is new, and the same on all ranks.

        With ``only``, every rank must have that cause, and a healthy one never asks the store.
        """
        self._name, self._batches, self._ranks, self._only = name, batches, ranks, only
        self._done = 0
        self._started_at = self._polled_at = time.monotonic()
        self._has_joined = False
        self._last_batch: float | None = None
        self._causes: list[tuple[int, list[str]]] = []
        if ranks not in (1, job.world_size()) or math.isinf(batches):
            self._last_batch = math.inf

    def batch_ends(self) -> None:
        """Raises :class:`EvaluationCut` on every rank, after the same batch, or on none."""
        self._done += 1
        if self._last_batch is None:
            for poll in requests.polls:
                poll()
            with contextlib.suppress(RuntimeError):  # the store's host has gone
                self._negotiate()
        if self._done == self._last_batch:
            requests.agree(self._causes)
            raise EvaluationCut

    def _negotiate(self) -> None:
        has_request = self._only in requests.own if self._only else requests.own or requests.agreed
        own = [job.rank(), sorted(requests.own), self._done, self._batches]
        if self._ranks == 1:
            if has_request:
                self._last_batch, self._causes = self._decide([own])
            return
        store = sys.modules[job.C10D]._get_default_store()
        if not (self._has_joined or has_request):
            if self._only or time.monotonic() - self._polled_at < _POLL_S:
                return
            self._polled_at = time.monotonic()
            if not store.check([self._key("joined")]):
                return
        is_joining, self._has_joined = not self._has_joined, True
        store.set(self._key(job.rank()), json.dumps(own))
        if store.add(self._key("joined"), int(is_joining)) < self._ranks:
            return
        if is_joining:
            places = store.multi_get([self._key(rank) for rank in range(self._ranks)])
            store.set(self._key("ruling"), json.dumps(self._decide(list(map(json.loads, places)))))
        self._last_batch, self._causes = json.loads(store.get(self._key("ruling")))

    def _decide(self, places: list[list[Any]]) -> tuple[float, list[tuple[int, list[str]]]]:
        ranks, causes, done, batches = zip(*places, strict=True)
        last_batch = max(done) + 1
        pace_s = (time.monotonic() - self._started_at) / self._done
        if (min(batches) - last_batch) * pace_s <= WORTH_CUTTING_S:
            return math.inf, []
        return last_batch, list(zip(ranks, causes, strict=True))

    def _key(self, part: int | str) -> str:
        return f"safestep/evaluation/{self._name}/{part}"
