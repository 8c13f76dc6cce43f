"""Calls one hook away from the training thread."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable

from safestep.diagnostics import quietly

# Only a hook that is stuck, or slower than the burst limit, gets this far behind.
_MOST_WAITING = 64
_ORDER_PATIENCE_S = 1.0


class _Lane:
    """A thread that makes calls in order."""

    def __init__(self) -> None:
        self.waiting: queue.SimpleQueue[tuple[Callable[[], None], threading.Event]]
        self.waiting = queue.SimpleQueue()
        self.last_done = threading.Event()
        self.last_done.set()
        self._thread = threading.Thread(target=self._serve, name="safestep-alerts", daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread starts once Python shuts down
            self._thread.start()

    def put(self, call: Callable[[], None]) -> None:
        if self._thread.is_alive():
            self.last_done = threading.Event()
            self.waiting.put((call, self.last_done))
        else:
            call()

    def _serve(self) -> None:
        while True:
            call, done = self.waiting.get()
            with quietly():
                call()
            done.set()


class Worker:
    """Has a second thread for fatal incidents, which a stuck call must not hold up."""

    def __init__(self) -> None:
        self._ordinary, self._fatal = _Lane(), _Lane()

    def submit(self, call: Callable[[], None], is_fatal: bool) -> None:
        if not is_fatal:
            if self._ordinary.waiting.qsize() < _MOST_WAITING:
                self._ordinary.put(call)
            return
        earlier, deadline = self._ordinary.last_done, time.monotonic() + _ORDER_PATIENCE_S

        def call_in_order() -> None:
            earlier.wait(deadline - time.monotonic())
            call()

        self._fatal.put(call_in_order)

    def wait(self, deadline: float) -> None:
        for lane in (self._fatal, self._ordinary):
            lane.last_done.wait(deadline - time.monotonic())
