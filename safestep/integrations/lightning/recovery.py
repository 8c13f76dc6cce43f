"""``recover`` under Lightning: what it adds to a checkpoint, and how it goes on from one."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from safestep import job
from safestep.comm.voters import Voters
from safestep.integrations.lightning import folders, identity
from safestep.integrations.lightning.data import TrainingData
from safestep.integrations.lightning.folders import RESUME_KEY
from safestep.patches import require_attributes, wrap_method
from safestep.policy import Policy
from safestep.recovery.resuming.choice import Request
from safestep.recovery.resuming.data_position import Place
from safestep.recovery.resuming.identity import Facts
from safestep.recovery.resuming.resume import Resume, say_resuming
from safestep.step.random_states import State
from safestep.step.stop_requests import requests

# Version 1 had no job.
_FORMAT_VERSION, _READABLE_VERSIONS = 2, (1, 2)
# Where a run was stopped. A checkpoint that has none of these resumes by Lightning's own rules.
AFTER_BATCH, IN_VALIDATION, AFTER_EPOCH = "after a batch", "in validation", "after an epoch"

_MEANS_THE_LATEST = re.compile(r"(last(-v\d+)?|hpc_ckpt_\d+)\.ckpt")


def save_checkpoint(trainer: Any) -> str:
    """Every rank must call this."""
    voters = Voters(alone=trainer.world_size == 1)
    path = voters.all_gather_json(voters.is_first and folders.free_checkpoint_path(trainer))[0]
    trainer.save_checkpoint(path, weights_only=False)
    trainer.strategy.checkpoint_io.teardown()  # AsyncCheckpointIO would still be writing
    return path


class Recovery:
    """Make it before Lightning loads a checkpoint, and before ``ModelCheckpoint`` is set up."""

    # From when Lightning looks for a checkpoint to load.
    resume: Resume

    def __init__(
        self, trainer: Any, voters: Voters, undo: contextlib.ExitStack, policy: Policy
    ) -> None:
        require_attributes(trainer.fit_loop, "_restarting", "_last_train_dl_reload_epoch")
        self._trainer, self._voters, self._undo = trainer, voters, undo
        self._policy, self._given_folder = policy, folders.given_folder(trainer)
        self.data = TrainingData(trainer, voters, undo)
        self.stopped: str | None = None
        # The random state to save, if it is not the present one.
        self.random_state: State | None = None
        self._facts: Facts | None = None
        self._loaded: dict[str, Any] = {}
        self._positions: list[list[Any]] | None = None
        self._earlier_place: Place | None = None
        self._is_lent = False
        connector = trainer._checkpoint_connector
        undo.callback(wrap_method(connector, "_restore_modules_and_callbacks", self._load_newest))
        undo.callback(wrap_method(trainer, "save_checkpoint", self._save))
        undo.callback(wrap_method(trainer.strategy, "setup", self._set_up_strategy))
        undo.callback(wrap_method(trainer.fit_loop, "run", self._run_to_the_end))

    def on_load(self, checkpoint: dict[str, Any]) -> None:
        say_resuming(self._voters, checkpoint.get("global_step"), self._trainer.ckpt_path)
        record = checkpoint.get(RESUME_KEY) or {}
        self._loaded = record = record if record.get("version") in _READABLE_VERSIONS else {}
        if self.resume.resumed is not None:
            self._keep_best_checkpoints(checkpoint)
        positions = dict(record["positions"]) if record.get("ranks") == self._voters.size else {}
        lent = next(iter(positions.values()), None) if record.get("is_lent") else None
        self.data.load(positions.get(job.rank(), lent), is_lent=job.rank() not in positions)
        self._trainer.should_stop |= bool(record.get("has_stopped_early"))

    def on_save(self, checkpoint: dict[str, Any]) -> None:
        """Free of collectives."""
        if "optimizer_states" not in checkpoint or not hasattr(self, "resume"):
            return
        trainer = self._trainer
        metrics = trainer._logger_connector._callback_metrics if self.stopped else {}
        is_final = self._is_in_last_step() and not self.stopped and not requests.agreed
        checkpoint[RESUME_KEY] = {
            "version": _FORMAT_VERSION,
            "job": self.resume.record_of(trainer.global_step, is_final),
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
        late = identity.facts_after_loading(trainer) if self._voters.is_first else None
        self.resume.begin(trainer.global_step, late)
        if stopped := self._loaded.get("stopped"):
            loop._last_train_dl_reload_epoch = self._loaded["loaders_made_in_epoch"]
            device = trainer.strategy.root_device
            metrics = {name: value.to(device) for name, value in self._loaded["metrics"].items()}
            trainer.callback_metrics.update(metrics)
            if stopped == AFTER_EPOCH:
                self._forget_restart()
            else:
                self._undo.callback(wrap_method(loop.epoch_loop, "on_run_start", self._go_on))

    def _gather_facts(self) -> Facts:
        """When the checkpoint is chosen or the strategy is set up, whichever comes first."""
        if self._facts is None and self._voters.is_first:
            self._facts = identity.facts_before_loading(self._trainer)
        return self._facts or Facts()

    def _set_up_strategy(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._gather_facts()
        return method(*args, **kwargs)

    def _load_newest(self, method: Any, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        trainer, facts = self._trainer, self._gather_facts()
        named = os.fspath(path) if path else None
        if self._voters.is_first:
            facts.add_process(named)
        search = folders.search_for(trainer, self._given_folder)
        self.resume = Resume(search, facts, self._policy, self._voters, "ckpt_path")
        # The Tuner's fit() is over before training starts.
        is_tuning = any(vars(each).get("_early_exit") for each in trainer.callbacks)
        if not trainer.fast_dev_run and not is_tuning:
            request = Request.NOTHING if named is None else Request.NAMED
            if named and _MEANS_THE_LATEST.fullmatch(os.path.basename(named)):
                request = Request.LATEST
            path = self.resume.choose(request, named)
        return method(path, *args, **kwargs)

    def _run_to_the_end(self, method: Any) -> Any:
        result = method()
        self.resume.training_has_ended()
        return result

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
