"""``recover`` under Lightning: what it adds to a checkpoint, and how it goes on from one."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from safestep import job
from safestep.integrations.lightning import folders
from safestep.integrations.lightning.data import TrainingData
from safestep.patches import require_attributes, wrap_method
from safestep.recovery.checkpoints.latest import is_remote
from safestep.recovery.resuming.data_position import Place
from safestep.recovery.resuming.random_states import State
from safestep.recovery.resuming.resume import FORMAT_VERSION, Resume, say_resuming
from safestep.recovery.stopping.stop_requests import requests
from safestep.step.voters import Voters

RESUME_KEY = "safestep_resume"
# Where a run was stopped. A checkpoint that has none of these resumes by Lightning's own rules.
AFTER_BATCH, IN_VALIDATION, AFTER_EPOCH = "after a batch", "in validation", "after an epoch"

_MEANS_THE_LATEST = re.compile(r"(last(-v\d+)?|hpc_ckpt_\d+)\.ckpt")


def save_checkpoint(trainer: Any) -> str:
    """Every rank must call this."""
    path = folders.checkpoint_path(trainer, trainer.global_step)
    trainer.save_checkpoint(path, weights_only=False)
    trainer.strategy.checkpoint_io.teardown()  # AsyncCheckpointIO would still be writing
    return path


class Recovery:
    """Make it before Lightning loads a checkpoint, and before ``ModelCheckpoint`` is set up."""

    def __init__(self, trainer: Any, voters: Voters, undo: contextlib.ExitStack) -> None:
        require_attributes(trainer.fit_loop, "_restarting", "_last_train_dl_reload_epoch")
        self._trainer, self._voters, self._undo = trainer, voters, undo
        self._home = folders.home_of(trainer)
        self.data = TrainingData(trainer, voters, undo)
        self.stopped: str | None = None
        # The random state to save, if it is not the present one.
        self.random_state: State | None = None
        self._resume: Resume | None = None
        self._loaded: dict[str, Any] = {}
        self._positions: list[list[Any]] | None = None
        self._earlier_place: Place | None = None
        self._is_lent = False
        connector = trainer._checkpoint_connector
        undo.callback(wrap_method(connector, "_restore_modules_and_callbacks", self._load_newest))
        undo.callback(wrap_method(trainer, "save_checkpoint", self._save))

    def on_load(self, checkpoint: dict[str, Any]) -> None:
        say_resuming(self._voters, checkpoint.get("global_step"), self._trainer.ckpt_path)
        record = checkpoint.get(RESUME_KEY) or {}
        self._loaded = record = record if record.get("version") == FORMAT_VERSION else {}
        positions = dict(record["positions"]) if record.get("ranks") == self._voters.size else {}
        lent = next(iter(positions.values()), None) if record.get("is_lent") else None
        self.data.load(positions.get(job.rank(), lent), is_lent=job.rank() not in positions)
        self._trainer.should_stop |= bool(record.get("has_stopped_early"))

    def on_save(self, checkpoint: dict[str, Any]) -> None:
        """Free of collectives."""
        if "optimizer_states" not in checkpoint:
            return
        trainer = self._trainer
        metrics = trainer._logger_connector._callback_metrics if self.stopped else {}
        checkpoint[RESUME_KEY] = {
            "version": FORMAT_VERSION,
            "ranks": self._voters.size,
            "positions": self._positions or [self._own_position()],
            "is_lent": self._is_lent,
            "stopped": self.stopped,
            "has_stopped_early": bool(self.stopped and trainer.should_stop),
            "loaders_made_in_epoch": float(trainer.fit_loop._last_train_dl_reload_epoch),
            "metrics": {k: v.cpu() for k, v in metrics.items() if isinstance(v, torch.Tensor)},
        }

    @contextlib.contextmanager
    def back_at(self, place: Place, stopped: str, is_lent: bool) -> Iterator[None]:
        """For the save of an earlier step. If ``is_lent``, ranks that save no place take this."""
        before = self._earlier_place, self.stopped, self._is_lent
        self._earlier_place, self.stopped, self._is_lent = place, stopped, is_lent
        try:
            yield
        finally:
            self._earlier_place, self.stopped, self._is_lent = before

    def begin(self) -> None:
        """Every rank must call this when training starts."""
        trainer, loop = self._trainer, self._trainer.fit_loop
        resume = self._resume or Resume(self._home, None)
        places = (getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks)
        others = [os.path.abspath(each) for each in places if each and not is_remote(each)]
        resume.begin(self._voters, trainer.global_step, others)
        if stopped := self._loaded.get("stopped"):
            loop._last_train_dl_reload_epoch = self._loaded["loaders_made_in_epoch"]
            device = trainer.strategy.root_device
            metrics = {name: value.to(device) for name, value in self._loaded["metrics"].items()}
            trainer.callback_metrics.update(metrics)
            if stopped == AFTER_EPOCH:
                self._forget_restart()
            else:
                self._undo.callback(wrap_method(loop.epoch_loop, "on_run_start", self._go_on))

    def _load_newest(self, method: Any, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        is_named = path and not _MEANS_THE_LATEST.fullmatch(os.path.basename(path))
        self._resume = Resume(self._home, os.fspath(path) if is_named else None)
        lacks_state = any(getattr(c, "save_weights_only", 0) for c in trainer.checkpoint_callbacks)

        def is_usable(found: Path) -> bool:
            return found.suffix == ".ckpt" and (folders.is_ours(found) or not lacks_state)

        if not trainer.fast_dev_run:
            path = self._resume.choose(is_usable) or path
        return method(path, *args, **kwargs)

    def _go_on(self, method: Any, fetcher: Any) -> None:
        method(fetcher)
        if stopped := self._loaded.pop("stopped", None):
            self._forget_restart()
            if stopped == IN_VALIDATION:
                self._trainer.fit_loop.epoch_loop.on_advance_end(fetcher)

    def _forget_restart(self) -> None:
        """On a restart Lightning repeats or leaves out validation and a plateau scheduler's step.

        That is for checkpoints from within its hooks. Ours is from between two rounds of its loop.
        """
        loop = self._trainer.fit_loop
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each._restarting = False
            getattr(each, "reset_restart_stage", lambda: None)()

    def _save(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        with requests.saving():
            self._positions = self._voters.all_gather_json(self._own_position())
            try:
                return method(*args, **kwargs)
            finally:
                self._positions = None

    def _own_position(self) -> list[Any]:
        position, random_state, _ = self._earlier_place or (
            self.data.position,
            self.random_state,
            0,
        )
        return [job.rank(), position.dumps(random_state)]
