"""One guarded call of ``Trainer.train()``.

The wrappers sit on the instance for the length of one call, so they are outside whatever a
subclass overrides, and leave nothing behind.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from safestep.comm import timeouts
from safestep.comm.voters import Voters
from safestep.indices import lookups
from safestep.integrations import accelerate, out_of_memory
from safestep.integrations.adapter import Facts
from safestep.integrations.checkpoints import load_state, save_state
from safestep.integrations.handle import Handle
from safestep.integrations.job_start import start_job
from safestep.integrations.plain_loops import watch_optimizers
from safestep.integrations.trainer import recovery
from safestep.integrations.trainer.control import share_decisions
from safestep.integrations.trainer.evaluation import tokenizer_of
from safestep.integrations.trainer.logged_loss import LoggedLoss
from safestep.integrations.trainer.rescue import TrainerSaver
from safestep.integrations.trainer.signals import SharedJitCheckpoint, jit_callback_of
from safestep.integrations.unguarded import unguarded
from safestep.parts.table import INDICES, TIMEOUTS, TRAINER, TRAINER_RECOVERY
from safestep.patches import wrap_method
from safestep.policy import Policy, effective_policy, is_switched_off
from safestep.recovery.rescue.rescue import Rescue
from safestep.recovery.resuming.resume import Resume
from safestep.recovery.stopping.runs import FrameworkRun
from safestep.step.decision import Action

_training: weakref.WeakSet[Any] = weakref.WeakSet()


def declare_ddp_timeout(arguments: Any) -> None:
    if not is_switched_off() and TIMEOUTS.check():
        timeouts.declare_timeout(timedelta(seconds=arguments.ddp_timeout))


def guarded_train(trainer: Any, train: functools.partial[Any]) -> Any:
    if trainer in _training or is_switched_off():
        return train()
    if not TRAINER.check():
        with unguarded(trainer.model_wrapped):
            return train()
    with contextlib.ExitStack() as undo:
        _training.add(trainer)
        undo.callback(_training.discard, trainer)
        run = _Run(trainer, undo)
        try:
            return run.logged_loss.corrected(run.resumed(train)())
        except Exception as error:
            if run.rescue is not None:
                run.rescue.meet(error)
            raise


class _Run(accelerate.AcceleratorAdapter):
    name = "Trainer"
    runs_forward = can_replay = True

    def __init__(self, trainer: Any, undo: contextlib.ExitStack) -> None:
        super().__init__(trainer.accelerator)
        policy: Policy | None = getattr(trainer, "_safestep_policy", None)
        start_job(effective_policy(policy))
        declare_ddp_timeout(trainer.args)
        watch_optimizers()
        self._trainer, self._undo = trainer, undo
        self._handle = Handle(self, policy)
        self._checkpoint: str | None = None
        self.rescue: Rescue | None = None
        self._resume: Resume | None = None
        self.logged_loss = LoggedLoss(trainer, self._handle)
        undo.callback(self._handle.close)
        undo.callback(wrap_method(trainer, "_load_optimizer_and_scheduler", self._note_checkpoint))
        undo.callback(wrap_method(trainer.callback_handler, "on_train_begin", self._begin))

    def resumed(self, train: functools.partial[Any]) -> Callable[[], Any]:
        if not self._handle.policy.recover:
            return train
        TRAINER_RECOVERY.check()
        self._resume, again = recovery.resumed(self._trainer, train, self._handle.policy)
        return again

    def save_checkpoint(self) -> str:
        return recovery.save_checkpoint(self._trainer)

    def facts(self) -> Facts:
        trainer = self._trainer
        loader = trainer.callback_handler.train_dataloader
        return Facts(tokenizer_of(trainer), loader, super().facts().deepspeed_config)

    def step_number(self) -> int:
        return self._trainer.state.global_step + 1

    def on_step(self, optimizer: Any, action: Action) -> None:
        super().on_step(optimizer, action)
        if self.rescue is not None:
            self.rescue.last_step.update_begins()
        if optimizer in (None, accelerate.unwrapped(self._trainer.optimizer, "optimizer")):
            self.logged_loss.step_was_skipped = action is Action.SKIP

    def _note_checkpoint(
        self, method: Any, checkpoint: str | None, *args: Any, **kwargs: Any
    ) -> Any:
        self._checkpoint = checkpoint
        return method(checkpoint, *args, **kwargs)

    def _begin(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Model and optimizer are ready. With auto_find_batch_size this happens repeatedly."""
        trainer, handle = self._trainer, self._handle
        handle.undo.close()
        if not TRAINER.check():  # wrapping the model has given the other ranks time to tell
            self._undo.enter_context(unguarded(trainer.model_wrapped))
            return method(*args, **kwargs)
        self._accelerator = weakref.ref(trainer.accelerator)
        voters = accelerate.voters_of(trainer.accelerator)
        # Old releases prepare nothing in a second train(), so the Accelerator may not know these.
        given = [trainer.model_wrapped], [trainer.optimizer]
        if accelerate.add_prepared(handle, trainer.accelerator, *given, voters):
            if hasattr(trainer.lr_scheduler, "step"):
                handle.add_scheduler(trainer.lr_scheduler)
            if self._checkpoint is not None:
                load_state(handle, self._checkpoint)
            stops = self._listen(voters)
            handle.start(voters)
            self._wrap_steps()
            if voters.size > 1:
                share_decisions(trainer, handle, voters)
            if stops is not None and self._resume is not None:
                self._resume.begin(trainer.state.global_step)
                saver = recovery.Recovery(trainer, stops, voters, handle.undo, self._resume)
                self.rescue = TrainerSaver(trainer, handle, voters, saver).rescue
                trainer.control = method(*args, **kwargs)
                saver.go_on_from(self._checkpoint)
                return trainer.control
        return method(*args, **kwargs)

    def _listen(self, voters: Voters) -> FrameworkRun | None:
        policy, jit_callback = self._handle.policy, jit_callback_of(self._trainer)
        if not policy.recover and jit_callback is None:
            return None
        run = FrameworkRun(policy, voters.size)
        self._handle.undo.callback(run.close)
        if jit_callback is not None:
            SharedJitCheckpoint(jit_callback, run, self._handle.undo)
        return run

    def _wrap_steps(self) -> None:
        trainer, handle = self._trainer, self._handle
        handle.wrap(trainer, "training_step", self._training_step)
        handle.wrap(trainer, "_save_optimizer_and_scheduler", self._save)
        handle.wrap(trainer, "save_model", self._save_model)  # every checkpoint begins with it
        handle.wrap(trainer.callback_handler, "on_train_end", self._end)
        self.logged_loss.install()
        if handle.policy.on_out_of_memory == "skip":
            handle.wrap(trainer, "compute_loss", self._compute_loss)
        if trainer.label_smoother is not None and INDICES.is_on:
            handle.undo.callback(setattr, trainer, "label_smoother", trainer.label_smoother)
            trainer.label_smoother = _CheckedSmoother(trainer.label_smoother)

    def _training_step(
        self, method: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer

        def replay() -> Tensor:
            counts = dict(zip(["num_items_in_batch"], args, strict=False)) | kwargs
            with trainer.compute_loss_context_manager():
                return trainer.compute_loss(
                    trainer.model, trainer._prepare_inputs(inputs), **counts
                )

        with self._handle.micro_batch(inputs, replay) as micro_batch:
            loss = method(model, inputs, *args, **kwargs)
        return torch.zeros_like(loss) if micro_batch.was_dropped else loss

    def _compute_loss(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        model = self._handle.models[0]
        if model.micro_batch is None:
            return method(*args, **kwargs)
        return out_of_memory.loss_or_stand_in(self, model, lambda: method(*args, **kwargs))

    def _save_model(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._handle.before_save()
        return method(*args, **kwargs)

    def _end(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._handle.training_ends()
        if self.rescue is not None:
            self.rescue.training_has_ended()
        return method(*args, **kwargs)

    def _save(self, method: Any, output_dir: str, *args: Any, **kwargs: Any) -> Any:
        result = method(output_dir, *args, **kwargs)
        if self._trainer.args.should_save:
            save_state(self._handle, output_dir)
        return result


class _CheckedSmoother:
    """Trainer's label smoother gathers by label, without going through a loss function."""

    def __init__(self, smoother: Any) -> None:
        self._smoother = smoother

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_smoother"), name)

    def __reduce_ex__(self, _: Any) -> Any:
        """A copy of the Trainer gets the plain smoother, and does not need safestep."""
        return next, (iter([self._smoother]),)

    def __call__(self, outputs: Any, labels: Tensor, *args: Any, **kwargs: Any) -> Any:
        logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
        labels = lookups.clamp_labels(labels, logits.shape[-1], self._smoother.ignore_index, False)
        return self._smoother(outputs, labels, *args, **kwargs)
