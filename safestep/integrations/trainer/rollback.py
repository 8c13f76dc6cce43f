"""A rollback under Trainer: its loop begins again from a checkpoint, and passes over some steps.

``train()`` is not called again. That would make the model, the optimizer or DeepSpeed's engine
anew, and tell the callbacks of a second training.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Any

import torch

from safestep.checkpoints.file_formats import TRAINER_STATE
from safestep.errors import SafeStepError
from safestep.integrations.accelerate import unwrapped
from safestep.patches import wrap_method
from safestep.recovery.healing.healing import Healing, Rewinder, RollBack
from safestep.recovery.healing.keeper import Saved, place_of
from safestep.step import phase

_DUE = ("should_evaluate", "should_save")


class TrainerRewinder(Rewinder):
    """Made when ``train()`` is called."""

    def __init__(self, trainer: Any, healing: Healing, undo: contextlib.ExitStack) -> None:
        self.trainer, self._healing = trainer, healing
        # False under a subclass whose train() has a loop of its own.
        self.reports_steps = False
        # From a rollback until the loop has loaded the checkpoint.
        self.rollback: RollBack | None = None
        self._loader: Any = None
        self._parts: tuple[Any, ...] = ()
        # Undone when the loop has loaded, when its first epoch begins, and after each step.
        self._loading, self._starting, self._step = (
            undo.enter_context(contextlib.ExitStack()) for _ in range(3)
        )
        self._owed: set[str] = set()
        if healing.acts:
            undo.callback(wrap_method(trainer, "_inner_training_loop", self._loop))
        if healing.may_roll_back:
            undo.callback(wrap_method(trainer, "get_train_dataloader", self._train_loader))

    def step(self) -> int:
        return self.trainer.state.global_step

    def last_step(self) -> float:
        return self.trainer.state.max_steps

    def folders(self) -> list[Path]:
        return [place_of(self.trainer.args.output_dir)]

    def why_no_saves(self) -> str | None:
        args, state = self.trainer.args, self.trainer.state
        if args.save_strategy == "no":
            return 'save_strategy is "no"'
        if args.save_only_model:
            return "save_only_model leaves out the optimizer's state"
        if args.save_strategy == "steps" and state.save_steps >= state.max_steps:
            return f"save_steps is {state.save_steps}, and training has {state.max_steps} steps"
        return None

    def why_no_replay(self) -> str | None:
        if not self.reports_steps:
            return f"{type(self.trainer).__name__} has a training loop of its own"
        if self.trainer.args.ignore_data_skip:
            return "ignore_data_skip is set"
        if any(isinstance(each, Iterator) for each in (self._loader, self._dataset())):
            return "it comes from an iterator, which can be read only once"
        return None

    def has_stream(self) -> bool:
        return not isinstance(self._dataset(), Sized)

    def can_load(self, checkpoint: Path) -> bool:
        """Trainer passes over a missing optimizer in silence."""
        has_optimizer = any(checkpoint.glob("optimizer*")) or any(checkpoint.glob("global_step*"))
        return has_optimizer and (checkpoint / TRAINER_STATE).exists()

    def go_back(self, good: Saved | None, gone: list[Path]) -> None:
        self._healing.keeper.held.clear()  # rotation lists the folder anew each time
        _forget_lost_best(self.trainer.state)

    def has_loaded(self) -> str:
        """Call it in place of ``on_train_begin`` after a rollback. Returns the checkpoint."""
        trainer, rollback, self.rollback = self.trainer, self.rollback, None
        assert rollback is not None
        self._loading.close()
        is_same = all(a is b for a, b in zip(self._parts, self._trained(), strict=True))
        if not is_same or self.step() != rollback.step:
            raise rollback.failure(f"the loop of {type(trainer).__name__} cannot go back")
        trainer.control = type(trainer.control)()
        _forget_lost_best(trainer.state)
        _restore_callbacks(trainer)
        return rollback.path

    def epoch_begins(self) -> None:
        self._starting.close()

    def leaves_out(self) -> bool:
        """Call it for each micro-batch. If true, the rest of this step changes no weight."""
        healing, trainer = self._healing, self.trainer
        if not healing.stretches.left_out:
            return False
        if not healing.is_leaving_out and self.step() + 1 in healing.stretches:
            healing.is_leaving_out = True
            self._step.callback(setattr, healing, "is_leaving_out", False)
            phase.enter("between steps", self.step() + 1)  # the watchdog sees it move
            zero, handler = torch.zeros(()), trainer.callback_handler
            _replace(self._step, trainer.accelerator, "clip_grad_norm_", lambda *_, **__: zero)
            _replace(self._step, trainer.optimizer, "step", self._pass_over_update)
            for event in ("on_pre_optimizer_step", "on_optimizer_step"):
                _replace(self._step, handler, event, lambda *_, **__: trainer.control)
        return healing.is_leaving_out

    def has_left_out(self) -> bool:
        """Whether the last step was left out. It still is at the end of its epoch."""
        stretches = self._healing.stretches
        return bool(stretches.left_out) and self.step() in stretches

    def around_left_out_step(self, log_save_evaluate: Callable[[], Any]) -> Any:
        """What falls due within a stretch is done once, at its end.

        Evaluations of the same weights would use up the patience of early stopping.
        """
        control = self.trainer.control
        self._owed.update(name for name in _DUE if getattr(control, name))
        is_last = control.should_training_stop or self.step() + 1 not in self._healing.stretches
        for name in _DUE:
            setattr(control, name, is_last and name in self._owed)
        if is_last:
            self._owed.clear()
        self._step.close()
        self._healing.is_leaving_out = True
        try:
            return log_save_evaluate()
        finally:
            self._healing.is_leaving_out = False

    def _pass_over_update(self, *_: Any, **__: Any) -> None:
        """The schedule goes on, which Trainer would not let it do after an overflow."""
        optimizer = self.trainer.optimizer
        optimizer._is_overflow = False
        if self.trainer.is_deepspeed_enabled:
            engine = self.trainer.model_wrapped
            engine.optimizer.overflow = False
            if engine.lr_scheduler is not None:
                engine.lr_scheduler.step()

    def _dataset(self) -> Any:
        dataset = getattr(self._loader, "dataset", self._loader)
        is_shard = type(dataset).__name__ == "IterableDatasetShard"
        return dataset.dataset if is_shard else dataset

    def _trained(self) -> tuple[Any, ...]:
        return self.trainer.model_wrapped, self.trainer.optimizer, self.trainer.lr_scheduler

    def _train_loader(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if self.rollback is not None:
            return self._loader
        loader = method(*args, **kwargs)
        # The loop asks first. A callback may ask for a loader of its own.
        self._loader = loader if self._loader is None else self._loader
        return loader

    def _loop(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self.reports_steps, self._loader = True, None
        while True:
            try:
                if self.rollback is not None:
                    kwargs["resume_from_checkpoint"] = self.rollback.path
                    self._prepare_to_load(self.rollback.path)
                return method(*args, **kwargs)
            except RollBack as rollback:
                # Its traceback holds the loop's frames, and with them the loader's workers.
                self.rollback = rollback.with_traceback(None)
            except Exception as error:
                if self.rollback is None or isinstance(error, SafeStepError):
                    raise
                raise self.rollback.failure(f"loading raised {type(error).__name__}") from error

    def _prepare_to_load(self, path: str) -> None:
        """Leave only the loading to what the loop does before its first step."""
        trainer, accelerator, undo = self.trainer, self.trainer.accelerator, self._loading
        model, optimizer, scheduler = self._parts = self._trained()
        self._owed.clear()
        accelerator.step = 0
        undo.callback(setattr, trainer, "_created_lr_scheduler", trainer._created_lr_scheduler)
        trainer._created_lr_scheduler = False
        _replace(undo, accelerator, "free_memory", _as_given)
        _replace(undo, accelerator, "prepare", _as_given)
        _replace(undo, accelerator, "prepare_model", lambda model, *_, **__: model)
        _replace(undo, trainer, "_wrap_model", lambda *_, **__: model)
        _replace(undo, trainer, "create_optimizer", lambda *_, **__: optimizer)
        _replace(undo, trainer, "create_scheduler", lambda *_, **__: scheduler)
        _replace(undo, trainer, "create_optimizer_and_scheduler", lambda *_, **__: None)
        stock = sys.modules["transformers.trainer"]
        _replace(undo, stock, "deepspeed_init", lambda *_, **__: (optimizer, scheduler))
        if trainer.args.eval_on_start:
            _replace(self._starting, trainer, "_evaluate", lambda *_, **__: None)
        if not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
            own = unwrapped(optimizer, "optimizer")
            if type(own).__module__.startswith("torch.optim."):
                own.state.clear()  # or the device would hold two states at once
            trainer._load_from_checkpoint(path)


def _as_given(*objects: Any, **_: Any) -> Any:
    return objects[0] if len(objects) == 1 else objects


def _replace(undo: contextlib.ExitStack, owner: Any, name: str, stand_in: Any) -> None:
    """Older releases lack some of these."""
    if hasattr(owner, name):
        undo.callback(wrap_method(owner, name, lambda _, *a, **k: stand_in(*a, **k)))


def _forget_lost_best(state: Any) -> None:
    """A score whose checkpoint is gone would keep later checkpoints from being the best."""
    best, has_step = state.best_model_checkpoint, getattr(state, "best_global_step", None)
    if (best or has_step) and not (best and Path(best).is_dir()):
        state.best_model_checkpoint = state.best_metric = None
        if has_step:
            state.best_global_step = None


def _restore_callbacks(trainer: Any) -> None:
    """Such as the count of early stopping, which the ruined evaluations have raised."""
    callbacks = trainer.callback_handler.callbacks
    for name, states in trainer.state.stateful_callbacks.items():
        named = [each for each in callbacks if type(each).__name__ == name]
        states = states if isinstance(states, list) else [states]
        for callback, state in zip(named, states[-len(named) :], strict=False):
            vars(callback).update(state.get("attributes", {}))
