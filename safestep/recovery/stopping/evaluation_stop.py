"""Lets all ranks leave a long evaluation after the same batch, since no vote comes until it ends.

They agree through the job's store, and no rank waits for another's batch: that one may need it
in a collective. Each notes how far it is, and the last to join picks a batch that none has passed.
"""

from __future__ import annotations

import math
import time
from typing import Any

from safestep import job
from safestep.comm.store import Agreement
from safestep.runtime import runtime
from safestep.step.stop_requests import StopRequests


class EvaluationCut(BaseException):
    """Unwinds the evaluation on every rank. ``runtime[StopRequests].agreed`` says why."""


class EvaluationStop:
    def __init__(self, name: str, batches: float, ranks: int, only: str | None = None) -> None:
        """``name`` is new, and the same on all ranks.

        With ``only``, every rank must have that cause, and a healthy one never asks the store.
        """
        self._batches, self._ranks, self._only = batches, ranks, only
        self._agreement = Agreement(f"evaluation/{name}", range(ranks), self._decide)
        self._done = 0
        self._started_at = self._polled_at = time.monotonic()
        self._last_batch: float | None = None
        self._causes: list[tuple[int, list[str]]] = []
        if ranks not in (1, job.world_size()) or math.isinf(batches):
            self._last_batch = math.inf

    def batch_ends(self) -> None:
        """Raises :class:`EvaluationCut` on every rank, after the same batch, or on none."""
        requests = runtime[StopRequests]
        self._done += 1
        if self._last_batch is None:
            for poll in requests.polls:
                poll()
            self._negotiate()
        if self._done == self._last_batch:
            requests.agree(self._causes)
            raise EvaluationCut

    def _negotiate(self) -> None:
        requests = runtime[StopRequests]
        has_request = self._only in requests.own if self._only else requests.own or requests.agreed
        own = [job.rank(), sorted(requests.own), self._done, self._batches]
        if self._ranks == 1:
            if has_request:
                self._last_batch, self._causes = self._decide([own])
            return
        if not (self._agreement.place or has_request):
            if self._only or time.monotonic() - self._polled_at < runtime.timing.evaluation_poll_s:
                return
            self._polled_at = time.monotonic()
            if not self._agreement.has_begun():
                return
        if self._agreement.join(own):  # the last to join is deciding, or has decided
            decision = self._agreement.decision(runtime.timing.other_hosts_s)
            self._last_batch, self._causes = decision or (math.inf, [])

    def _decide(self, places: list[list[Any]]) -> tuple[float, list[tuple[int, list[str]]]]:
        if not places:  # the store has gone
            return math.inf, []
        ranks, causes, done, batches = zip(*places, strict=True)
        last_batch = max(done) + 1
        pace_s = (time.monotonic() - self._started_at) / self._done
        if (min(batches) - last_batch) * pace_s <= runtime.timing.short_evaluation_s:
            return math.inf, []
        return last_batch, list(zip(ranks, causes, strict=True))
