"""Wraps each method of Lightning's loops once, and reports their boundaries to the ``Run``."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from typing import Any

from safestep.comm.voters import Voters
from safestep.integrations.lightning.control import SharedDecisions
from safestep.integrations.lightning.loop import LightningLoop
from safestep.integrations.lightning.signals import SIGTERM, DeferredHandlers
from safestep.patches import wrap_method
from safestep.policy import Policy
from safestep.recovery.loop import Boundary
from safestep.recovery.run import Run
from safestep.recovery.stopping.evaluation_stop import EvaluationCut, EvaluationStop
from safestep.runtime import runtime
from safestep.step.guard import Adapter
from safestep.step.names import is_a
from safestep.step.stop_requests import StopRequests


class Boundaries:
    """Made on every rank when ``fit()`` sets up, with several ranks, ``recover`` or rollback."""

    def __init__(self, trainer: Any, policy: Policy, listens: bool, follows: bool) -> None:
        """Without ``listens``, signals are left to Lightning. A rollback needs ``follows``."""
        self._trainer, self._epoch_loop = trainer, trainer.fit_loop.epoch_loop
        self._undo = contextlib.ExitStack()
        self.run = run = Run(policy, Voters(alone=trainer.world_size == 1))
        # Each of these three is None unless it has work to do.
        self.loop: LightningLoop | None = None
        self._handlers: DeferredHandlers | None = None
        self._shared: SharedDecisions | None = None
        self._validation: EvaluationStop | None = None
        self._has_voted, self._has_stepped = True, False
        self._save_checkpoint = trainer.save_checkpoint
        self._wrap(trainer, "save_checkpoint", self._save)
        if listens:
            run.listen(self._undo)
            self._handlers = DeferredHandlers(trainer, self._undo)
            if policy.recover:
                self.loop = LightningLoop(trainer, run, self._undo, self._handlers.requeue_if_asked)
                self._wrap(trainer.fit_loop, "run", self._fit)
        # Keeps the position in the data in each checkpoint. With recover it is ``loop``.
        self.follower = self.loop
        if follows and self.follower is None:
            self.follower = LightningLoop(trainer, run, self._undo, lambda: None)
        if self.follower:
            self._save_checkpoint = functools.partial(
                self.follower.around_save, self._save_checkpoint
            )

    def begin(self, adapter: Adapter | None) -> None:
        """Every rank must call this when training starts. Without ``adapter``, no rank votes."""
        trainer, run, loop, epoch_loop = self._trainer, self.run, self.loop, self._epoch_loop
        if adapter is not None and run.voters.size > 1:
            voters = run.voters.connect_on_cpu(adapter.models[0].device())
            self._shared = SharedDecisions(trainer, voters, self._save_checkpoint)
        run.begin(loop, adapter, loop.late_facts() if loop else None)
        self._wrap(trainer.fit_loop, "on_advance_end", self._after_epoch)
        self._wrap(epoch_loop.val_loop, "run", self._validate)
        if self.follower or (self._shared and self._shared.has_own_hooks):
            self._wrap(epoch_loop, "advance", self._batch)
        if self._handlers:
            self._wrap(epoch_loop, "on_advance_end", self._after_batch)
            self._wrap(trainer.fit_loop, "on_run_end", self._after_training)
        if self.follower:
            self.follower.go_on()
        if loop:
            self._wrap(epoch_loop, "update_lr_schedulers", self._step_schedulers)
            for thread in threading.enumerate():
                if is_a(thread, "_ChildProcessObserver"):
                    self._wrap(thread, "_terminate_all", self._kill_ranks)

    def batch_starts(self) -> None:
        if self._shared:
            self._shared.agree_on_last_batch()

    def update_begins(self) -> None:
        self._has_stepped = True
        self.run.update_begins()

    def validation_batch_ends(self) -> None:
        if self._validation is not None:
            self._validation.batch_ends()

    def close(self) -> None:
        self._undo.close()

    def _wrap(self, owner: Any, name: str, wrapper: Any) -> None:
        self._undo.callback(wrap_method(owner, name, wrapper))

    def _fit(self, method: Any) -> Any:
        try:
            result = method()
        except Exception as error:
            self.run.fail(error)
            raise
        self.run.finish()
        return result

    def _save(self, _: Any, *args: Any, **kwargs: Any) -> Any:
        if self._shared and self._shared.collects_saves:
            return self._shared.request_save(*args, **kwargs)
        return self._save_checkpoint(*args, **kwargs)

    def _with_hooks(self, method: Any, *args: Any) -> Any:
        """For a batch or a validation, after which the script's hooks may ask to stop or save."""
        if self._shared and self._shared.has_own_hooks:
            return self._shared.share_after(method, *args)
        return method(*args)

    def _batch(self, method: Any, *args: Any) -> Any:
        requests = runtime[StopRequests]
        votes = requests.votes
        if self.follower:
            self.follower.data.batch_begins()
        result = self._with_hooks(method, *args)
        self._has_voted = requests.votes > votes
        return result

    def _step_schedulers(self, method: Any, interval: str, update_plateau_schedulers: bool) -> Any:
        result = method(interval, update_plateau_schedulers=update_plateau_schedulers)
        progress = self._epoch_loop.batch_progress.total
        is_final_call = interval == "epoch" or not self._epoch_loop._num_ready_batches_reached()
        is_in_batch = progress.completed < progress.processed
        if self.loop and is_final_call and is_in_batch and not update_plateau_schedulers:
            self.loop.batch_has_stepped, self._has_stepped = self._has_stepped, False
            self.run.boundary(Boundary.STEP)
        return result

    def _after_batch(self, method: Any, *args: Any) -> None:
        if self._handlers and not self.loop:
            self._handlers.act(self.run.causes_due())
        kind = Boundary.EVALUATION
        with contextlib.suppress(EvaluationCut):
            method(*args)
            kind = Boundary.BATCH
        if kind is Boundary.EVALUATION:
            if not self.loop:
                self._trainer._signal_connector.received_sigterm = True
                raise self._sigterm_exception()
            self._trainer.training = True
        self.run.boundary(kind)

    def _validate(self, method: Any, *args: Any) -> Any:
        trainer, loop, val_loop = self._trainer, self.loop, self._epoch_loop.val_loop
        # A resume would not get back to a validation within a step, or after the last one.
        must_finish = loop and (not self._has_voted or trainer.global_step == trainer.max_steps)
        if must_finish or not self._handlers:
            return self._with_hooks(method, *args)
        if loop:
            loop.random_state = loop.data.position.snapshot()
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_validation", None)
            undo.callback(wrap_method(val_loop, "on_run_start", self._validation_begins))
            undo.callback(wrap_method(val_loop, "on_run_end", self._validation_ends))
            result = self._with_hooks(method, *args)
        if loop:
            loop.random_state = None
        return result

    def _validation_begins(self, method: Any) -> None:
        method()
        batches = sum(self._trainer.num_val_batches)
        self._validation = self.run.evaluation(batches, None if self.loop else SIGTERM)

    def _validation_ends(self, method: Any) -> Any:
        if self.loop:
            self.loop.random_state = None
        return method()

    def _after_epoch(self, method: Any, *args: Any) -> None:
        if self._shared:
            self._shared.share_after(method, *args)
        else:
            method(*args)
        self.run.boundary(Boundary.EPOCH)

    def _after_training(self, method: Any) -> None:
        if self._handlers and not self.loop:  # a signal keeps on_train_end from being called
            self.run.boundary(Boundary.END)
            self._handlers.act(runtime[StopRequests].agreed)
            if self._trainer.received_sigterm:
                raise self._sigterm_exception()
            method()
        else:
            method()
            self.run.boundary(Boundary.END)

    def _kill_ranks(self, method: Any) -> Any:
        """Lightning's own launcher kills all ranks once one has failed, with no grace time."""
        self.run.rescue()
        return method()

    def _sigterm_exception(self) -> BaseException:
        """That of the namespace in use."""
        return sys.modules[type(self._epoch_loop.val_loop).__module__].SIGTERMException()
