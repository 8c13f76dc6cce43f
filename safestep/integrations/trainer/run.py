"""One guarded call of ``Trainer.train()``.

The wrappers sit on the instance for the length of one call, so they are outside whatever a
subclass overrides, and leave nothing behind.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from safestep import timeouts
from safestep.integrations import accelerate
from safestep.integrations.guarding import load_state, save_state, start_training
from safestep.integrations.trainer.evaluation import tokenizer_of
from safestep.integrations.trainer.together import share_decisions
from safestep.job import progress
from safestep.patches import require_attributes, wrap_method
from safestep.policy import Policy, effective_policy
from safestep.runtime import start_job
from safestep.step import out_of_memory
from safestep.step.guard import Guard, live_guards
from safestep.step.indices import lookups
from safestep.step.outcome import Outcome

_training: weakref.WeakSet[Any] = weakref.WeakSet()


def declare_ddp_timeout(arguments: Any) -> None:
    timeouts.declare_timeout(timedelta(seconds=arguments.ddp_timeout))


def guarded_train(trainer: Any, train: Callable[[], Any]) -> Any:
    if trainer in _training:
        return train()
    with contextlib.ExitStack() as undo:
        _training.add(trainer)
        undo.callback(_training.discard, trainer)
        run = _Run(trainer, undo)
        output = train()
        if run.skipped and hasattr(output, "training_loss"):
            output = output._replace(training_loss=output.metrics["train_loss"])
        return output


class _Run:
    """One call of ``train()``."""

    guard: Guard

    def __init__(self, trainer: Any, undo: contextlib.ExitStack) -> None:
        self.skipped = 0
        self._trainer = trainer
        self._undo = undo
        self._policy: Policy | None = getattr(trainer, "_safestep_policy", None)
        self._older_guards = weakref.WeakSet(live_guards)
        self._attempt = undo.enter_context(contextlib.ExitStack())
        self._checkpoint: str | None = None
        self._step_was_skipped = False
        self._loss_before_step: Tensor | float = 0.0
        start_job(effective_policy(self._policy))
        declare_ddp_timeout(trainer.args)
        undo.callback(wrap_method(trainer, "_load_optimizer_and_scheduler", self._note_checkpoint))
        undo.callback(wrap_method(trainer.callback_handler, "on_train_begin", self._begin))

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._attempt.callback(wrap_method(owner, name, wrapper))

    def _note_checkpoint(self, method: Any, checkpoint: str | None) -> Any:
        self._checkpoint = checkpoint
        return method(checkpoint)

    def _begin(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Model and optimizer are ready. With auto_find_batch_size this happens repeatedly."""
        self._attempt.close()
        trainer = self._trainer
        policy = effective_policy(self._policy)
        # Old releases prepare nothing in a second train(), so the Accelerator may not know these.
        guard = accelerate.guard_accelerator(
            trainer.accelerator, policy, [trainer.model_wrapped], [trainer.optimizer]
        )
        if guard is not None:
            self.guard = guard
            self._set_up_guard()
            self._wrap_steps()
            if guard.voters.size > 1:
                share_decisions(trainer, guard, self._wrap)
        return method(*args, **kwargs)

    def _set_up_guard(self) -> None:
        trainer, guard = self._trainer, self.guard
        require_attributes(trainer, "_globalstep_last_logged", "_prepare_inputs")
        if guard not in self._older_guards:
            self._undo.callback(guard.close)
            guard.models.stop_listening()
        guard.adopt(self._policy)
        guard.step_number = lambda: trainer.state.global_step + 1
        guard.listeners.append(self._note_outcome)
        self._attempt.callback(guard.listeners.remove, self._note_outcome)
        if hasattr(trainer.lr_scheduler, "step"):
            guard.add_scheduler(trainer.lr_scheduler)
        if self._checkpoint is not None:
            load_state(guard, self._checkpoint)
        start_training(
            guard,
            runs_forward=True,
            can_replay=True,
            tokenizer=tokenizer_of(trainer),
            loader=trainer.callback_handler.train_dataloader,
            deepspeed_config=accelerate.deepspeed_config_of(trainer.accelerator),
        )

    def _wrap_steps(self) -> None:
        trainer = self._trainer
        self._wrap(trainer, "training_step", self._training_step)
        self._wrap(trainer, "_maybe_log_save_evaluate", self._leave_skip_out_of_loss)
        self._wrap(trainer, "log", self._log)
        self._wrap(trainer, "_save_optimizer_and_scheduler", self._save)
        if self.guard.survives_out_of_memory:
            self._wrap(trainer, "compute_loss", self._compute_loss)
        if trainer.label_smoother is not None:
            self._attempt.callback(setattr, trainer, "label_smoother", trainer.label_smoother)
            trainer.label_smoother = _CheckedSmoother(trainer.label_smoother)

    def _training_step(
        self, method: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        guard, trainer = self.guard, self._trainer

        def replay() -> Tensor:
            counts = dict(zip(["num_items_in_batch"], args, strict=False)) | kwargs
            with trainer.compute_loss_context_manager():
                return trainer.compute_loss(
                    trainer.model, trainer._prepare_inputs(inputs), **counts
                )

        window, recorded = guard.window, len(guard.window.losses)
        with guard.micro_batch(inputs, replay):
            loss = method(model, inputs, *args, **kwargs)
        if window is guard.window and len(window.losses) == recorded:
            window.record(loss)  # a subclass ran the backward pass behind Accelerate's back
        return torch.zeros_like(loss) if guard.dropper.has_dropped else loss

    def _compute_loss(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.guard.in_micro_batch:
            return method(*args, **kwargs)
        return out_of_memory.loss_or_stand_in(self.guard, lambda: method(*args, **kwargs))

    def _note_outcome(self, outcome: Outcome) -> None:
        self._step_was_skipped = outcome is Outcome.SKIP

    def _leave_skip_out_of_loss(
        self, method: Any, loss_sum: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        trainer, progress.phase = self._trainer, "between steps"
        if self._step_was_skipped:
            self._step_was_skipped = False
            self.skipped += 1
            loss_sum.fill_(self._loss_before_step)
            trainer._globalstep_last_logged += 1  # the divisor is the steps since then
            nothing_to_average = trainer._globalstep_last_logged >= trainer.state.global_step
            if trainer.control.should_log and nothing_to_average:
                trainer.log(self.guard.history.budget.metrics())
        result = method(loss_sum, *args, **kwargs)
        self._loss_before_step = loss_sum.clone()
        return result

    def _log(self, method: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self.guard.history.budget.metrics())
        if "train_loss" in logs and self.skipped:
            trainer = self._trainer
            steps = trainer.state.global_step - getattr(trainer, "_initial_global_step", 0)
            logs["train_loss"] *= steps / max(steps - self.skipped, 1)
        return method(logs, *args, **kwargs)

    def _save(self, method: Any, folder: str) -> Any:
        result = method(folder)
        if self._trainer.args.should_save:
            save_state(self.guard, folder)
        return result


class _CheckedSmoother:
    """Trainer's label smoother gathers by label, without going through a loss function."""

    def __init__(self, smoother: Any) -> None:
        self._smoother = smoother

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_smoother"), name)

    def __call__(self, outputs: Any, labels: Tensor, *args: Any, **kwargs: Any) -> Any:
        logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
        labels = lookups.clamp_labels(labels, logits.shape[-1], self._smoother.ignore_index)
        return self._smoother(outputs, labels, *args, **kwargs)
