"""One guarded call of ``Trainer.train()``, or of its evaluation loop.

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

from safestep.backends.wrappers import guarded_model
from safestep.comm import timeouts
from safestep.indices import lookups
from safestep.integrations import accelerate, attach
from safestep.integrations.checkpoints import load_state, write_state
from safestep.integrations.job_start import start_job
from safestep.integrations.out_of_memory import MemoryGuard
from safestep.integrations.plain_loops import watch_optimizers
from safestep.integrations.saving.calls import argument
from safestep.integrations.trainer.control import (
    SharedJitCheckpoint,
    SharedRequests,
    jit_callback_of,
    share_decisions,
)
from safestep.integrations.trainer.first_losses import weigh_first_losses
from safestep.integrations.trainer.identity import resumed
from safestep.integrations.trainer.logits import KEEP_LESS, keeps_logits, tell_of_kept_logits
from safestep.integrations.trainer.loop import TrainerLoop
from safestep.integrations.trainer.rollback import TrainerRewinder
from safestep.integrations.unguarded import unguarded
from safestep.parts.table import INDICES, TIMEOUTS, TRAINER, TRAINER_RECOVERY, TRAINER_ROLLBACK
from safestep.patches import wrap_method
from safestep.policy import Policy, is_switched_off
from safestep.recovery.run import Run
from safestep.runtime import effective_policy, runtime
from safestep.samples.evaluation import Evaluation
from safestep.step import phase
from safestep.step.decision import Action
from safestep.step.guard import Adapter, Facts
from safestep.step.memory_errors import explain_out_of_memory


class _Busy:
    """The Trainers that are within a guarded call. A subclass's method and a patch both come by."""

    def __init__(self) -> None:
        self.training: weakref.WeakSet[Any] = weakref.WeakSet()
        self.evaluating: weakref.WeakSet[Any] = weakref.WeakSet()


def declare_ddp_timeout(arguments: Any) -> None:
    if not is_switched_off() and TIMEOUTS.check():
        timeouts.declare_timeout(timedelta(seconds=arguments.ddp_timeout))


def guarded_train(trainer: Any, train: functools.partial[Any]) -> Any:
    if trainer in runtime[_Busy].training or is_switched_off():
        return train()
    if not TRAINER.check():
        with unguarded(trainer.model_wrapped):
            return train()
    with contextlib.ExitStack() as undo:
        runtime[_Busy].training.add(trainer)
        undo.callback(runtime[_Busy].training.discard, trainer)
        return _TrainerAdapter(trainer, undo).train(train)


class _TrainerAdapter(accelerate.AcceleratorAdapter):
    name = "Trainer"
    runs_forward = can_replay = True

    def __init__(self, trainer: Any, undo: contextlib.ExitStack) -> None:
        policy: Policy | None = getattr(trainer, "_safestep_policy", None)
        super().__init__(trainer.accelerator, policy)
        start_job(effective_policy(policy))
        declare_ddp_timeout(trainer.args)
        watch_optimizers()
        self._trainer, self._until_the_end = trainer, undo
        self._checkpoint: str | None = None
        self._may_tell_of_logits = False
        self._run = Run(self.policy, accelerate.voters_of(trainer.accelerator))
        self._logged_loss = _LoggedLoss(trainer, self)
        # Each is None unless it has work to do.
        self._loop: TrainerLoop | None = None
        self._shared: SharedRequests | None = None
        undo.callback(self.close)
        self._healing = self._run.healing
        if self._healing.acts:
            TRAINER_ROLLBACK.check()
        self._rewinder = TrainerRewinder(trainer, self._healing, undo)
        undo.callback(wrap_method(trainer, "_load_optimizer_and_scheduler", self._note_checkpoint))
        undo.callback(wrap_method(trainer.callback_handler, "on_train_begin", self._begin))

    def train(self, train: functools.partial[Any]) -> Any:
        call: Callable[[], Any] = train
        if self._run.policy.recover:
            TRAINER_RECOVERY.check()
            call = resumed(self._trainer, train, self._run)
        try:
            output = call()
        except Exception as error:
            explain_out_of_memory(error, next(iter(self.models), None))
            self._run.fail(error)
            raise
        self._run.finish()
        return self._logged_loss.corrected(output)

    def facts(self) -> Facts:
        trainer = self._trainer
        loader = trainer.callback_handler.train_dataloader
        rates = (entry.get("learning_rate") for entry in reversed(trainer.state.log_history))
        rate = next((each for each in rates if isinstance(each, float)), None)
        return Facts(_tokenizer_of(trainer), loader, super().facts().deepspeed_config, rate)

    def step_number(self) -> int:
        return self._trainer.state.global_step + 1

    def on_step(self, optimizer: Any, action: Action) -> None:
        super().on_step(optimizer, action)
        self._run.update_begins()
        if optimizer in (None, accelerate.unwrapped(self._trainer.optimizer, "optimizer")):
            self._logged_loss.step_was_skipped = action is Action.SKIP

    def _note_checkpoint(
        self, method: Any, checkpoint: str | None, *args: Any, **kwargs: Any
    ) -> Any:
        self._checkpoint = checkpoint
        return method(checkpoint, *args, **kwargs)

    def _begin(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Model and optimizer are ready. With auto_find_batch_size this happens repeatedly."""
        trainer = self._trainer
        if self._rewinder.rollback is not None:
            return self._begin_again()
        self.undo.close()
        if not TRAINER.check():  # wrapping the model has given the other ranks time to tell
            self._until_the_end.enter_context(unguarded(trainer.model_wrapped))
            return method(*args, **kwargs)
        self._accelerator = weakref.ref(trainer.accelerator)
        voters = accelerate.voters_of(trainer.accelerator)
        # Old releases prepare nothing in a second train(), so the Accelerator may not know these.
        given = [trainer.model_wrapped], [trainer.optimizer]
        if not accelerate.add_prepared(self, trainer.accelerator, *given, voters):
            return method(*args, **kwargs)
        if hasattr(trainer.lr_scheduler, "step"):
            attach.add_scheduler(self, trainer.lr_scheduler)
        state = {} if self._checkpoint is None else load_state(self, self._checkpoint)
        run, jit_callback = self._run, jit_callback_of(trainer)
        if run.policy.recover or jit_callback is not None:
            run.listen(self.undo)
        if jit_callback is not None:
            SharedJitCheckpoint(jit_callback, run, self.undo)
        attach.start(self, voters)
        self._shared = share_decisions(trainer, self, voters) if voters.size > 1 else None
        self._healing.begin(self._rewinder, self, self._checkpoint, state)
        follows_data = run.policy.recover or self._healing.may_roll_back
        self._loop = loop = TrainerLoop(trainer, run, self) if follows_data else None
        self._wrap_steps()
        self._may_tell_of_logits = keeps_logits(trainer)
        weigh_first_losses(trainer, self)
        if loop is None:
            return method(*args, **kwargs)
        run.begin(loop if run.policy.recover else None, self)
        trainer.control = method(*args, **kwargs)
        loop.go_on_from(self._checkpoint)
        return trainer.control

    def _begin_again(self) -> Any:
        """After a rollback. To the callbacks it is still the same training."""
        trainer, checkpoint = self._trainer, self._rewinder.has_loaded()
        assert self._loop is not None
        load_state(self, checkpoint)
        if hasattr(trainer.lr_scheduler, "step"):
            attach.add_scheduler(self, trainer.lr_scheduler)
        self._logged_loss.begin()
        self._loop.go_back_to(checkpoint)
        return trainer.control

    def metrics(self) -> dict[str, int]:
        return super().metrics() | self._healing.metrics()

    def _wrap_steps(self) -> None:
        trainer = self._trainer
        self.wrap(trainer, "training_step", self._training_step)
        self.wrap(trainer, "_save_optimizer_and_scheduler", self._save)
        self.wrap(trainer, "save_model", self._save_model)  # every checkpoint begins with it
        self.wrap(trainer.callback_handler, "on_train_end", self._end)
        self.wrap(trainer, "_maybe_log_save_evaluate", self._log_save_evaluate)
        self.wrap(trainer, "log", self._logged_loss.log)
        if self._shared or self._loop:
            self.wrap(trainer.callback_handler, "on_epoch_begin", self._epoch_begins)
            self.wrap(trainer, "_evaluate", self._evaluate)
        if memory := MemoryGuard.if_wanted(self):
            self.wrap(trainer, "compute_loss", functools.partial(self._compute_loss, memory))
            self.wrap(trainer.accelerator, "backward", functools.partial(_backward, memory))
        if trainer.label_smoother is not None and INDICES.is_on:
            self.undo.callback(setattr, trainer, "label_smoother", trainer.label_smoother)
            trainer.label_smoother = _CheckedSmoother(trainer.label_smoother)

    def _epoch_begins(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if self._shared:
            self._shared.expects_request = True
        if self._loop:
            self._rewinder.epoch_begins()
            return self._loop.data.epoch_begins(method, *args, **kwargs)
        return method(*args, **kwargs)

    def _log_save_evaluate(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self._logged_loss.after_step, method, *args, **kwargs)
        if self._shared:
            call = functools.partial(self._shared.around_step_end, call)
        if self._loop:
            call = functools.partial(self._loop.around_step_end, call)
        self._healing.step_ends()
        if self._rewinder.has_left_out():
            self._logged_loss.step_was_skipped = self._healing.is_leaving_out
            return self._rewinder.around_left_out_step(call)
        return call()

    def _evaluate(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, *args, **kwargs)
        if self._loop:
            ignored_keys = argument(args, kwargs, 1, "ignore_keys_for_eval")
            call = functools.partial(self._loop.around_evaluation, call, ignored_keys)
        try:
            return self._shared.share_after(call) if self._shared else call()
        except Exception:
            phase.enter("evaluation")  # also for a callback's error, so that the step is saved
            raise

    def _training_step(
        self, method: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        if self._rewinder.leaves_out():
            return torch.zeros((), device=trainer.args.device)

        if self._may_tell_of_logits:
            self._may_tell_of_logits = False
            tell_of_kept_logits(trainer, inputs)

        def replay() -> Tensor:
            counts = dict(zip(["num_items_in_batch"], args, strict=False)) | kwargs
            with trainer.compute_loss_context_manager():
                return trainer.compute_loss(
                    trainer.model, trainer._prepare_inputs(inputs), **counts
                )

        with self.micro_batch(inputs, replay) as micro_batch:
            loss = method(model, inputs, *args, **kwargs)
        return torch.zeros_like(loss) if micro_batch.was_dropped else loss

    def _compute_loss(self, memory: MemoryGuard, method: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(method, *args, **kwargs)
        if self.models[0].micro_batch is None or argument(args, kwargs, 2, "return_outputs"):
            return run()

        def compute(inputs: Any) -> tuple[Any, dict[Any, Any]]:
            with self._trainer.compute_loss_context_manager():
                if len(args) < 2:
                    return method(*args, **kwargs | {"inputs": inputs}), {}
                return method(args[0], inputs, *args[2:], **kwargs), {}

        count = argument(args, kwargs, 3, "num_items_in_batch")
        return memory.loss_from(run, argument(args, kwargs, 1, "inputs"), compute, count)

    def _save_model(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self.before_save()
        return method(*args, **kwargs)

    def _end(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self.training_ends()
        self._healing.training_ends()
        return method(*args, **kwargs)

    def _save(self, method: Any, output_dir: str, *args: Any, **kwargs: Any) -> Any:
        result = method(output_dir, *args, **kwargs)
        if self._trainer.args.should_save:
            write_state(self._healing.added_to(self.state_dict(), reads_losses=True), output_dir)
        return result


def _backward(memory: MemoryGuard, method: Any, loss: Tensor, **kwargs: Any) -> Any:
    return memory.backward(functools.partial(method, **kwargs), loss)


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


class _LoggedLoss:
    """Leaves skipped steps out of the losses that Trainer logs, and adds the skip counters."""

    def __init__(self, trainer: Any, adapter: Adapter) -> None:
        self._trainer = trainer
        self._adapter = adapter
        self.begin()

    def begin(self) -> None:
        self.step_was_skipped = False
        self._skipped = 0
        self._sum_before_step: Tensor | float = 0.0

    def corrected(self, output: Any) -> Any:
        """What ``train()`` returns."""
        if self._skipped and hasattr(output, "training_loss"):
            return output._replace(training_loss=output.metrics["train_loss"])
        return output

    def after_step(self, method: Any, tr_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if self.step_was_skipped:
            self.step_was_skipped = False
            self._skipped += 1
            tr_loss.fill_(self._sum_before_step)
            trainer._globalstep_last_logged += 1  # the divisor is the steps since then
            nothing_to_average = trainer._globalstep_last_logged >= trainer.state.global_step
            if trainer.control.should_log and nothing_to_average:
                trainer.log(self._adapter.metrics())
        result = method(tr_loss, *args, **kwargs)
        self._sum_before_step = tr_loss.clone()
        return result

    def log(self, method: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._adapter.metrics())
        if "train_loss" in logs and self._skipped:
            trainer = self._trainer
            steps = trainer.state.global_step - getattr(trainer, "_initial_global_step", 0)
            logs["train_loss"] *= steps / max(steps - self._skipped, 1)
        return method(logs, *args, **kwargs)


def guarded_evaluation(trainer: Any, evaluate: Callable[[], Any]) -> Any:
    """A bad index in one rank's batch raises on all ranks, and bad rows are named."""
    if trainer in runtime[_Busy].evaluating or is_switched_off() or not TRAINER.is_on:
        return evaluate()
    model = guarded_model(trainer.model)
    model.note_tokenizer(_tokenizer_of(trainer))
    voters = accelerate.voters_of(trainer.accelerator)

    evaluation = Evaluation()
    advice = f"Trainer keeps all logits for compute_metrics. {KEEP_LESS}" * keeps_logits(trainer)

    def prediction_step(method: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = args[1] if len(args) > 1 else kwargs.get("inputs")
        # Trainer gathers after each batch, so the ranks are in step here.
        try:
            with lookups.checked_together(model, voters, trainer.args.device):
                output = method(*args, **kwargs)
        except Exception as error:
            explain_out_of_memory(error, model, ((inputs,), {}), advice)
            raise
        evaluation.add(inputs, output[0])
        return output

    with contextlib.ExitStack() as undo:
        runtime[_Busy].evaluating.add(trainer)
        undo.callback(runtime[_Busy].evaluating.discard, trainer)
        undo.callback(wrap_method(trainer, "prediction_step", prediction_step))
        phase.enter("evaluation")
        try:
            output = evaluate()
        except Exception as error:
            explain_out_of_memory(error, model, advice=advice)
            raise
        evaluation.announce(metrics=getattr(output, "metrics", None))
        phase.enter("between steps")
        return output


def _tokenizer_of(trainer: Any) -> Any:
    return getattr(
        trainer, "processing_class" if hasattr(trainer, "processing_class") else "tokenizer"
    )
