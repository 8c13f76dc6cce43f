"""Keeps a burst of incidents from becoming a burst of alerts."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

Incident = dict[str, Any]

BURST = 5
PERIOD_S = 60.0


class BurstLimit:
    """A token bucket: ``BURST`` incidents at once, and then one for each ``PERIOD_S``.

    Of those that are held back, the last is sent when its time comes, and counts the others.
    """

    def __init__(self, send: Callable[[Incident], None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._tokens = float(BURST)
        self._counted_at = time.monotonic()
        self._held: Incident = {}
        self._held_count = 0

    def offer(self, incident: Incident) -> None:
        with self._lock:
            now = time.monotonic()
            self._tokens = min(BURST, self._tokens + (now - self._counted_at) / PERIOD_S)
            self._counted_at = now
            if self._held_count:
                self._held, self._held_count = incident, self._held_count + 1
                return
            self._tokens -= 1
            if self._tokens >= 0:
                self._send(incident)
                return
            self._held, self._held_count = incident, 1
            timer = threading.Timer(-self._tokens * PERIOD_S, self.release)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # no thread starts once Python shuts down
                timer.start()

    def release(self) -> None:
        with self._lock:
            if self._held_count:
                self._send(with_suppressed(self._held, self._held_count - 1))
            self._held_count = 0

    def discard(self) -> int:
        """Forget what is held back, and return how many that was."""
        with self._lock:
            count, self._held_count = self._held_count, 0
        return count


def with_suppressed(incident: Incident, count: int) -> Incident:
    return {**incident, "suppressed": count} if count else incident
