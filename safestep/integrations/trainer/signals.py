"""Trainer's own save on SIGTERM, ``enable_jit_checkpoint``, made at the same step on all ranks."""

from __future__ import annotations

import contextlib
import signal
from typing import Any

from safestep.patches import wrap_method
from safestep.recovery.stopping.loader_workers import shield_workers
from safestep.recovery.stopping.runs import FrameworkRun
from safestep.step.stop_requests import requests

_SIGTERM = signal.SIGTERM.name


def jit_callback_of(trainer: Any) -> Any:
    callbacks = trainer.callback_handler.callbacks
    return next((each for each in callbacks if getattr(each, "jit_manager", None)), None)


class SharedJitCheckpoint:
    """Each rank's timer only asks. The save comes at the end of the step whose vote carried it."""

    def __init__(self, callback: Any, run: FrameworkRun, undo: contextlib.ExitStack) -> None:
        self._manager, self._run = callback.jit_manager, run
        run.polls.append(self._poll)
        undo.callback(shield_workers([signal.SIGTERM]))
        for event in ("on_step_begin", "on_pre_optimizer_step", "on_epoch_end"):
            undo.callback(wrap_method(callback, event, lambda *_, **__: None))
        undo.callback(wrap_method(callback, "on_step_end", self._step_ends))

    def _poll(self) -> None:
        if self._manager.is_checkpoint_requested:
            requests.own.add(_SIGTERM)

    def _step_ends(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._poll()
        if self._run.policy.recover or not (_SIGTERM in requests.agreed or self._run.is_unheard()):
            return None
        requests.settle(_SIGTERM)
        self._manager.is_checkpoint_requested = True
        try:
            return method(*args, **kwargs)
        except FileNotFoundError as error:
            # Every rank removes this file, after a look at whether it is still there.
            if not str(error.filename).endswith("checkpoint-is-incomplete.txt"):
                raise
            return None
