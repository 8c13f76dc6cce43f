"""The points in Lightning's loop at which all ranks act on a request to stop."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, NoReturn

from safestep.comm.voters import Voters
from safestep.integrations.lightning import recovery
from safestep.integrations.lightning.recovery import Recovery
from safestep.integrations.lightning.signals import SIGTERM, DeferredHandlers
from safestep.patches import wrap_method
from safestep.policy import Policy
from safestep.recovery.stopping.evaluation_stop import EvaluationCut, EvaluationStop
from safestep.recovery.stopping.runs import FrameworkRun
from safestep.step.stop_requests import EXIT_CODE, requests


class Stops:
    """Made on every rank when ``fit()`` sets up, if it has several ranks or ``recover``."""

    def __init__(self, trainer: Any, policy: Policy) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._voters = Voters(alone=trainer.world_size == 1)
        self._undo = contextlib.ExitStack()
        self._run = FrameworkRun(policy, self._voters.size)
        self._handlers = DeferredHandlers(trainer, self._undo)
        self.recovery = (
            Recovery(trainer, self._voters, self._undo, policy) if policy.recover else None
        )
        self._word = ""
        self._validations = 0
        self._has_voted = True
        self._validation: EvaluationStop | None = None

    def begin(self) -> None:
        """Every rank must call this, once the guard has put its own wrappers in place."""
        self._word = self._voters.all_gather_json(os.urandom(6).hex())[0]
        if self.recovery:
            self.recovery.begin()
        loop = self._trainer.fit_loop
        for owner, name, wrapper in [
            (self._loop, "advance", self._batch),
            (self._loop, "on_advance_end", self._after_batch),
            (self._loop.val_loop, "run", self._validate),
            (loop, "on_advance_end", self._after_epoch),
            (loop, "on_run_end", self._after_training),
        ]:
            self._undo.callback(wrap_method(owner, name, wrapper))

    def validation_batch_ends(self) -> None:
        if self._validation is not None:
            self._validation.batch_ends()

    def close(self) -> None:
        self._undo.close()
        self._run.close()

    def _batch(self, method: Any, *args: Any) -> Any:
        votes = requests.votes
        result = method(*args)
        self._has_voted = requests.votes > votes
        return result

    def _after_batch(self, method: Any, *args: Any) -> None:
        is_unheard = self._run.is_unheard()
        if self.recovery is None:
            self._handlers.act(is_unheard)
        try:
            method(*args)
        except EvaluationCut:
            pass
        else:
            if self.recovery and requests.agreed and not self._is_epoch_over():
                self._stop(self.recovery, recovery.AFTER_BATCH)
            return
        if self.recovery is None:
            self._trainer._signal_connector.received_sigterm = True
            raise self._sigterm_exception()
        self._trainer.training = True
        self._stop(self.recovery, recovery.IN_VALIDATION)

    def _is_epoch_over(self) -> bool:
        """Every rank must call this. What belongs to the epoch's end must come before a stop."""
        return any(self._voters.all_gather_json(bool(self._loop.done)))

    def _validate(self, method: Any) -> Any:
        trainer = self._trainer
        self._validations += 1
        # A resume would not get back to a validation within a step, or after the last one.
        if self.recovery and (not self._has_voted or trainer.global_step == trainer.max_steps):
            return method()
        if self.recovery:
            self.recovery.random_state = self.recovery.data.position.snapshot()
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_validation", None)
            undo.callback(wrap_method(self._loop.val_loop, "on_run_start", self._validation_begins))
            undo.callback(wrap_method(self._loop.val_loop, "on_run_end", self._validation_ends))
            result = method()
        if self.recovery:
            self.recovery.random_state = None
        return result

    def _validation_begins(self, method: Any) -> None:
        method()
        name, batches = f"{self._word}/{self._validations}", sum(self._trainer.num_val_batches)
        only = None if self.recovery else SIGTERM
        self._validation = EvaluationStop(name, batches, self._voters.size, only)

    def _validation_ends(self, method: Any) -> Any:
        if self.recovery:
            self.recovery.random_state = None
        return method()

    def _after_epoch(self, method: Any) -> None:
        method()
        if self.recovery and requests.agreed and not self._is_training_over():
            self._stop(self.recovery, recovery.AFTER_EPOCH)

    def _is_training_over(self) -> bool:
        trainer = self._trainer
        is_at_limit = trainer.global_step == trainer.max_steps
        return is_at_limit or trainer.current_epoch == trainer.max_epochs or trainer.should_stop

    def _after_training(self, method: Any) -> None:
        if self.recovery is None:
            self._run.ask_once_more(self._voters)
            self._handlers.act(is_unheard=False)
            if self._trainer.received_sigterm:
                raise self._sigterm_exception()
        method()
        if self.recovery:
            self._run.ask_once_more(self._voters)
            if requests.agreed:
                self._stop(self.recovery, recovery.AFTER_EPOCH)

    def _sigterm_exception(self) -> BaseException:
        """That of the namespace in use."""
        return sys.modules[type(self._loop.val_loop).__module__].SIGTERMException()

    def _stop(self, saver: Recovery, where: str) -> NoReturn:
        trainer, saver.stopped = self._trainer, where
        self._loop.val_loop.batch_progress.reset_on_run()
        # Lightning's launcher kills every rank once one has an exit code other than 0.
        getattr(trainer.strategy.launcher, "procs", []).clear()
        self._run.save_and_exit(
            functools.partial(recovery.save_checkpoint, trainer),
            self._voters,
            trainer.global_step,
            self._handlers.requeue_if_asked,
        )


def pass_on_exit_code(error: BaseException) -> None:
    """In the process that has spawned the ranks, their exit is an error of torch's."""
    if getattr(error, "exit_code", None) == EXIT_CODE:
        raise SystemExit(EXIT_CODE) from None
