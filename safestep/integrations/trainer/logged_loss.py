"""Leaves skipped steps out of the losses that Trainer logs, and adds the skip counters."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safestep.integrations.handle import Handle


class LoggedLoss:
    def __init__(self, trainer: Any, handle: Handle) -> None:
        self.step_was_skipped = False
        self._trainer = trainer
        self._handle = handle
        self._skipped = 0
        self._sum_before_step: Tensor | float = 0.0

    def install(self) -> None:
        self._handle.wrap(self._trainer, "_maybe_log_save_evaluate", self._after_step)
        self._handle.wrap(self._trainer, "log", self._log)

    def corrected(self, output: Any) -> Any:
        """What ``train()`` returns."""
        if self._skipped and hasattr(output, "training_loss"):
            return output._replace(training_loss=output.metrics["train_loss"])
        return output

    def _after_step(self, method: Any, tr_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if self.step_was_skipped:
            self.step_was_skipped = False
            self._skipped += 1
            tr_loss.fill_(self._sum_before_step)
            trainer._globalstep_last_logged += 1  # the divisor is the steps since then
            nothing_to_average = trainer._globalstep_last_logged >= trainer.state.global_step
            if trainer.control.should_log and nothing_to_average:
                trainer.log(self._handle.metrics())
        result = method(tr_loss, *args, **kwargs)
        self._sum_before_step = tr_loss.clone()
        return result

    def _log(self, method: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._handle.metrics())
        if "train_loss" in logs and self._skipped:
            trainer = self._trainer
            steps = trainer.state.global_step - getattr(trainer, "_initial_global_step", 0)
            logs["train_loss"] *= steps / max(steps - self._skipped, 1)
        return method(logs, *args, **kwargs)
