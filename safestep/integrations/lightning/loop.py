"""``recover`` under Lightning: its saves, what it adds to a checkpoint, and how it goes on.

A rollback needs the same record of the data loader's position.
"""

from __future__ import annotations

import contextlib
import copy
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from safestep import job
from safestep.integrations.lightning import identity
from safestep.integrations.lightning.data import LightningData
from safestep.integrations.lightning.identity import RESUME_KEY
from safestep.patches import wrap_method
from safestep.recovery.loop import Boundary, Loop, Mark, Trained
from safestep.recovery.resuming import data_position
from safestep.recovery.resuming.choice import Request
from safestep.recovery.resuming.data_position import Place
from safestep.recovery.resuming.identity import JobFacts
from safestep.recovery.resuming.resume import say_resuming
from safestep.recovery.run import Run
from safestep.runtime import runtime
from safestep.step.history import STATE_KEY
from safestep.step.names import is_a
from safestep.step.random_states import State
from safestep.step.stop_requests import StopRequests

# Version 1 had no job.
_FORMAT_VERSION, _READABLE_VERSIONS = 2, (1, 2)
# For the record of a run without ``recover``, which must not be taken for one of release 0.2.0.
_POSITION_KEY = "safestep_position"
# Where a run was stopped. A checkpoint that has none of these resumes by Lightning's own rules.
AFTER_BATCH, IN_VALIDATION, AFTER_EPOCH = "after a batch", "in validation", "after an epoch"
_STOPPED_AT = {
    Boundary.STEP: IN_VALIDATION,
    Boundary.EVALUATION: IN_VALIDATION,
    Boundary.BATCH: AFTER_BATCH,
    Boundary.EPOCH: AFTER_EPOCH,
    Boundary.END: AFTER_EPOCH,
}

_MEANS_THE_LATEST = re.compile(r"(last(-v\d+)?|hpc_ckpt_\d+)\.ckpt")


class _Counters(NamedTuple):
    epoch: int
    # The fit loop's state, which also has the position of a stateful loader.
    loop: dict[str, Any]
    place: Place
    stopped: str


class _Saving(threading.local):
    """A survivor saves in a thread of its own, while the training thread may go on."""

    # During a save of all ranks: each one's position.
    positions: list[list[Any]] | None = None
    # During the save of a step that the loop has left behind.
    mark: Mark | None = None


class LightningLoop(Loop):
    """Make it before Lightning loads a checkpoint, and before ``ModelCheckpoint`` is set up."""

    def __init__(
        self, trainer: Any, run: Run, undo: contextlib.ExitStack, requeue: Callable[[], None]
    ) -> None:
        self._trainer, self._run, self._voters, self._requeue = trainer, run, run.voters, requeue
        self._given_folder = identity.given_folder(trainer)
        self.data = LightningData(trainer, run.voters, undo)
        # The random state to save, if it is not the present one.
        self.random_state: State | None = None
        # Whether the last batch has ended a step. No checkpoint has gradients that accumulate.
        self.batch_has_stepped = False
        # Set by the rewinder, while a rollback can leave the loop.
        self.is_training = False
        # A load after this is a rollback's.
        self._has_begun = False
        self._stopped: str | None = None
        self._facts: JobFacts | None = None
        self._loaded: dict[str, Any] = {}
        self._saving = _Saving()
        connector = trainer._checkpoint_connector
        if run.policy.recover:
            load = wrap_method(connector, "_restore_modules_and_callbacks", self._load_newest)
            undo.callback(load)
            undo.callback(wrap_method(trainer.strategy, "setup", self._set_up_strategy))
        undo.callback(wrap_method(trainer.fit_loop.epoch_loop, "on_run_start", self._batches_begin))

    def step(self) -> int:
        return self._trainer.global_step

    def trained(self) -> Trained:
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        return Trained(trainer.strategy.model, trainer.optimizers, schedulers)

    def folder(self) -> str:
        return identity.home_of(self._trainer)

    def name_for(self, step: str) -> str:
        return os.path.basename(identity.checkpoint_path(self._trainer, step))

    def is_resumable(self, checkpoint: Path) -> bool:
        return identity.read_job(checkpoint) is not None

    def defers_stop(self, kind: Boundary) -> bool:
        trainer = self._trainer
        if kind is Boundary.BATCH:
            return trainer.fit_loop.epoch_loop.done
        is_at_limit = (
            trainer.global_step == trainer.max_steps or trainer.current_epoch == trainer.max_epochs
        )
        return kind is Boundary.EPOCH and (is_at_limit or trainer.should_stop)

    def save_at(self, kind: Boundary) -> str:
        trainer, self._stopped = self._trainer, _STOPPED_AT[kind]
        trainer.fit_loop.epoch_loop.val_loop.batch_progress.reset_on_run()
        # Lightning's launcher kills every rank once one has an exit code other than 0.
        getattr(trainer.strategy.launcher, "procs", []).clear()
        return self._save()

    def after_stop(self) -> None:
        self._requeue()

    def counters(self, kind: Boundary) -> _Counters | None:
        if not self.batch_has_stepped or kind is Boundary.END:
            return None
        loop = self._trainer.fit_loop.state_dict()
        loop["state_dict"] = copy.deepcopy(loop["state_dict"])
        if kind is Boundary.STEP:  # Lightning counts the batch once its hooks have run
            for tracker in ("total", "current"):
                loop["epoch_loop.batch_progress"][tracker]["completed"] += 1
        place = self.data.position.place()
        return _Counters(self._trainer.current_epoch, loop, place, _STOPPED_AT[kind])

    def save_together(self, mark: Mark) -> str:
        with self._as_of(mark):
            return self._save()

    def save_alone(self, mark: Mark, draft: Path) -> Path:
        trainer, path = self._trainer, draft / self.name_for(str(mark.step))
        with self._as_of(mark):
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        writer = trainer.strategy.checkpoint_io
        if is_a(writer, "AsyncCheckpointIO"):  # the process is about to end
            writer = writer.checkpoint_io
        writer.save_checkpoint(checkpoint, str(path))
        return path

    def on_load(self, checkpoint: dict[str, Any]) -> None:
        record = checkpoint.get(RESUME_KEY) or checkpoint.get(_POSITION_KEY) or {}
        self._loaded = record = record if record.get("version") in _READABLE_VERSIONS else {}
        ranks = record.get("ranks")
        if not self._has_begun:
            step = checkpoint.get("global_step")
            say_resuming(self._voters, step, self._trainer.ckpt_path, ranks)
        if self._run.resumes_own_job:
            self._keep_best_checkpoints(checkpoint)
        positions = dict(record["positions"]) if ranks == self._voters.size else {}
        lent = next(iter(positions.values()), None) if record.get("is_lent") else None
        saved, lack, own_streams = positions.get(job.rank(), lent), None, ()
        if ranks not in (None, self._voters.size):
            lack = data_position.OTHER_RANKS
        elif saved is not None and job.rank() not in positions:
            own_streams = record.get("own_streams", ())
            lack = data_position.lack_of_a_copy(own_streams)
        self.data.load(saved, lack, own_streams)
        self._trainer.should_stop |= bool(record.get("has_stopped_early"))

    def on_save(self, checkpoint: dict[str, Any]) -> None:
        """Free of collectives."""
        trainer, mark = self._trainer, self._saving.mark
        stopped = mark.counters.stopped if mark else self._stopped
        record = self._run.job_record(trainer.global_step, self._is_in_last_step() and not stopped)
        may_roll_back = self._run.healing.may_roll_back
        if "optimizer_states" not in checkpoint or (record is None and not may_roll_back):
            return
        metrics = trainer._logger_connector._callback_metrics if stopped or may_roll_back else {}
        checkpoint[_POSITION_KEY if record is None else RESUME_KEY] = {
            "version": _FORMAT_VERSION,
            "job": record,
            "ranks": self._voters.size,
            "positions": self._saving.positions or [self._own_position()],
            "is_lent": mark is not None and mark.own_streams is not None,
            "own_streams": (mark and mark.own_streams) or [],
            "stopped": stopped,
            "has_stopped_early": bool(stopped and trainer.should_stop),
            "loaders_made_in_epoch": float(trainer.fit_loop._last_train_dl_reload_epoch),
            "metrics": {k: v.cpu() for k, v in metrics.items() if isinstance(v, torch.Tensor)},
        }

    def around_save(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Every rank must call this, with ``trainer.save_checkpoint``."""
        if self.is_training and self._stopped is None and self._saving.mark is None:
            self._run.healing.before_periodic_save()
        with runtime[StopRequests].saving():
            self._saving.positions = self._voters.all_gather_json(self._own_position())
            try:
                return method(*args, **kwargs)
            finally:
                self._saving.positions = None

    def late_facts(self) -> JobFacts | None:
        return identity.facts_after_loading(self._trainer) if self._voters.is_first else None

    def go_on(self) -> None:
        """Call it when training starts, and after a rollback."""
        trainer, self._has_begun = self._trainer, True
        if self._loaded and self._run.healing.may_roll_back:
            self._count_saved_batch()
        if stopped := self._loaded.get("stopped"):
            trainer.fit_loop._last_train_dl_reload_epoch = self._loaded["loaders_made_in_epoch"]
            self.restore_metrics()
            if stopped == AFTER_EPOCH:
                del self._loaded["stopped"]
                self.forget_restart()

    def restore_metrics(self) -> None:
        """Those that callbacks and schedulers monitor."""
        device, metrics = self._trainer.strategy.root_device, self._loaded.get("metrics", {})
        self._trainer.callback_metrics.update({k: v.to(device) for k, v in metrics.items()})

    def _count_saved_batch(self) -> None:
        """Older releases repeat the batch whose hook has saved, which shifts all later steps."""
        loop = self._trainer.fit_loop.epoch_loop
        batches = loop.batch_progress.current
        if not hasattr(loop, "update_restart_stage") and batches.processed > batches.completed:
            loop.batch_progress.increment_completed()
            self._loaded["stopped"] = IN_VALIDATION  # what follows the batch is still to come

    def _gather_facts(self) -> JobFacts:
        """When the checkpoint is chosen or the strategy is set up, whichever comes first."""
        if self._facts is None and self._voters.is_first:
            self._facts = identity.facts_before_loading(self._trainer)
        return self._facts or JobFacts()

    def _set_up_strategy(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._gather_facts()
        return method(*args, **kwargs)

    def _load_newest(self, method: Any, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        trainer, facts = self._trainer, self._gather_facts()
        named = os.fspath(path) if path else None
        if self._voters.is_first:
            facts.add_process(named)
        request: Request | None = Request.NOTHING if named is None else Request.NAMED
        if named and _MEANS_THE_LATEST.fullmatch(os.path.basename(named)):
            request = Request.LATEST
        # The Tuner's fit() is over before training starts.
        if trainer.fast_dev_run or any(vars(each).get("_early_exit") for each in trainer.callbacks):
            request = None
        search = identity.search_for(trainer, self._given_folder)
        return method(self._run.choose_checkpoint(search, facts, request, named), *args, **kwargs)

    def _keep_best_checkpoints(self, checkpoint: dict[str, Any]) -> None:
        """``ModelCheckpoint`` forgets its scores in another folder, such as a new version's."""
        states = checkpoint.get("callbacks", {})
        for callback in self._trainer.checkpoint_callbacks:
            if "dirpath" in (state := states.get(callback.state_key, {})):
                state["dirpath"] = callback.dirpath

    def _is_in_last_step(self) -> bool:
        trainer = self._trainer
        is_last_epoch = 0 < (trainer.max_epochs or 0) <= trainer.current_epoch + 1
        is_epoch_over = trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        return 0 < trainer.max_steps <= trainer.global_step or (is_last_epoch and is_epoch_over)

    def _batches_begin(self, method: Any, fetcher: Any) -> None:
        self.data.batches_begin(method, fetcher)
        if stopped := self._loaded.pop("stopped", None):
            self.forget_restart()
            if stopped == IN_VALIDATION:
                self._trainer.fit_loop.epoch_loop.on_advance_end(fetcher)

    def forget_restart(self) -> None:
        """On a restart Lightning repeats or leaves out validation and a plateau scheduler's step.

        That is for checkpoints from within its hooks. Ours is from between two rounds of its loop.
        """
        loop = self._trainer.fit_loop
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each._restarting = False
            getattr(each, "reset_restart_stage", lambda: None)()

    def _save(self) -> str:
        trainer, voters = self._trainer, self._voters
        path = voters.all_gather_json(voters.is_first and identity.free_checkpoint_path(trainer))[0]
        trainer.save_checkpoint(path, weights_only=False)
        trainer.strategy.checkpoint_io.teardown()  # AsyncCheckpointIO would still be writing
        return path

    @contextlib.contextmanager
    def _as_of(self, mark: Mark) -> Iterator[None]:
        def dump(method: Any, *args: Any, **kwargs: Any) -> Any:
            state = self._run.healing.added_to(mark.guard_state)
            earlier = {"epoch": mark.counters.epoch, STATE_KEY: state}
            return method(*args, **kwargs) | (earlier if self._saving.mark else {})

        def loop_state(method: Any, *args: Any, **kwargs: Any) -> Any:
            return mark.counters.loop if self._saving.mark else method(*args, **kwargs)

        loop, connector = self._trainer.fit_loop, self._trainer._checkpoint_connector
        with contextlib.ExitStack() as undo:
            self._saving.mark = mark
            undo.callback(setattr, self._saving, "mark", None)
            undo.callback(wrap_method(loop, "state_dict", loop_state))
            undo.callback(wrap_method(connector, "dump_checkpoint", dump))
            yield

    def _own_position(self) -> list[Any]:
        position, random_state = self.data.position, self.random_state
        if self._saving.mark is not None:
            position, random_state, _ = self._saving.mark.counters.place
        return [job.rank(), position.dumps(random_state)]
