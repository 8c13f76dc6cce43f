"""Lightning's handlers of SIGTERM and of Slurm's requeue signal, run at one step on all ranks.

Its own handlers make collectives wherever the signal finds a rank. Here they only ask.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Collection
from typing import Any

from safestep.patches import wrap_method
from safestep.recovery.stopping.loader_workers import shield_workers
from safestep.recovery.stopping.signals import Listener
from safestep.runtime import runtime
from safestep.step.stop_requests import StopRequests

SIGTERM = signal.SIGTERM.name
# A rank's own copy of the requeue signal may come after the job has acted on another's.
_SAME_SIGNAL_S = 60.0


class DeferredHandlers:
    """Make it before Lightning registers its handlers."""

    def __init__(self, trainer: Any, undo: contextlib.ExitStack) -> None:
        self._trainer, self._pid = trainer, os.getpid()
        connector = trainer._signal_connector
        self._stock_requeue = connector._slurm_sigusr_handler_fn
        self._has_forwarded = False
        self._acted_at = -math.inf
        environment = trainer._accelerator_connector.cluster_environment
        requeues = getattr(environment, "auto_requeue", False) and environment.requeue_signal
        self._requeue_signal = signal.Signals(requeues) if requeues else None
        undo.callback(wrap_method(connector, "register_signal_handlers", self._register))
        undo.callback(shield_workers(filter(None, [signal.SIGTERM, self._requeue_signal])))

    def act(self, causes: Collection[str]) -> None:
        """Without ``recover``: do what the handlers would have. Call it after each batch."""
        requests = runtime[StopRequests]
        if (number := self._requeue_signal) and number.name in causes:
            self._acted_at = -math.inf if number.name in requests.own else time.monotonic()
            requests.settle(number.name)
            self._stock_requeue(number, None)
        if SIGTERM in causes:
            self._trainer._signal_connector.received_sigterm = True

    def requeue_if_asked(self) -> None:
        """With ``recover``, once all ranks have saved. A handler of the script's comes instead."""
        number = self._requeue_signal
        if (
            number
            and number.name in runtime[StopRequests].agreed
            and not runtime[Listener].had_handler(number)
        ):
            with contextlib.ExitStack() as undo:
                undo.callback(wrap_method(self._trainer, "save_checkpoint", lambda *_: None))
                self._stock_requeue(number, None)

    def _register(self, method: Any) -> None:
        """Lightning keeps ours until it tears down, so they also cover its save on an exception."""
        connector = self._trainer._signal_connector
        connector._sigterm_notifier_fn = self._on_sigterm
        connector._slurm_sigusr_handler_fn = self._on_requeue
        try:
            method()
        finally:
            del connector._sigterm_notifier_fn, connector._slurm_sigusr_handler_fn

    def _on_sigterm(self, number: int, frame: Any) -> None:
        runtime[StopRequests].own.add(SIGTERM)
        launcher = self._trainer.strategy.launcher
        if launcher is not None and not self._has_forwarded and self._pid == os.getpid():
            self._has_forwarded = True
            launcher.kill(number)

    def _on_requeue(self, number: int, frame: Any) -> None:
        is_late_copy = time.monotonic() - self._acted_at < _SAME_SIGNAL_S
        self._acted_at = -math.inf
        if not is_late_copy:
            runtime[StopRequests].own.add(signal.Signals(number).name)
