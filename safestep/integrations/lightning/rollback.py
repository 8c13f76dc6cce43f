"""A rollback under Lightning: its fit loop begins again from a checkpoint, and passes over steps.

``fit()`` is not called again. That would tear down the strategy, and end the loggers' run.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from safestep.events import Event, emit
from safestep.integrations.lightning.boundaries import Boundaries
from safestep.patches import wrap_method
from safestep.recovery.healing.healing import Rewinder, RollBack
from safestep.recovery.healing.keeper import Saved, copy, place_of
from safestep.recovery.run import Run
from safestep.recovery.saving.latest import is_local, is_remote
from safestep.step import phase
from safestep.step.guard import Adapter
from safestep.step.history import STATE_KEY
from safestep.step.names import is_a


class LightningRewinder(Rewinder):
    """Made when ``fit()`` sets up. Close it before ``boundaries``."""

    def __init__(self, trainer: Any, run: Run, boundaries: Boundaries | None) -> None:
        self.trainer, self.healing, self._voters = trainer, run.healing, run.voters
        self._boundaries, self._epoch_loop = boundaries, trainer.fit_loop.epoch_loop
        self._undo = contextlib.ExitStack()
        # Undone when a stretch ends, and once a batch has been trained on after it.
        self._stretch, self._until_trained = contextlib.ExitStack(), contextlib.ExitStack()
        self._adapter: Adapter | None = None
        self.has_begun = False
        self._is_following_steps = self._is_loading = self._epoch_has_trained = False
        # Of the checkpoint that a rollback has loaded.
        self._is_between_epochs = False
        self._steps_per_batch = 1.0
        if self.healing.may_roll_back:
            self._undo.callback(wrap_method(trainer.fit_loop, "run", self._fit))

    def begin(self, adapter: Adapter, state: Any) -> None:
        """Every rank must call this when training starts. ``state`` is the checkpoint's."""
        path, self._adapter = self.trainer.ckpt_path, adapter
        self.healing.begin(self, adapter, os.fspath(path) if is_local(path) else None, state)
        self.has_begun = True
        self._set_training(True)
        if self.healing.stretches.left_out:
            self._follow_steps()

    def on_load(self, checkpoint: dict[str, Any]) -> None:
        if self._is_loading and self._adapter is not None and STATE_KEY in checkpoint:
            self._adapter.load_state_dict(checkpoint[STATE_KEY])

    def training_ends(self) -> None:
        self._set_training(False)
        self.healing.training_ends()

    def close(self) -> None:
        self._set_training(False)
        self._stretch.close()
        self._until_trained.close()
        self._undo.close()

    def step(self) -> int:
        return self.trainer.global_step

    def last_step(self) -> float:
        trainer = self.trainer
        if trainer.lightning_module.automatic_optimization:
            steps = trainer.estimated_stepping_batches
        else:
            steps = trainer.max_steps
        return steps if steps >= 0 else math.inf

    def folders(self) -> list[Path]:
        given = (each.dirpath for each in self._model_checkpoints() if is_local(each.dirpath))
        return list(map(place_of, [*given, self.trainer.default_root_dir]))

    def why_no_saves(self) -> str | None:
        savers = [each for each in self._model_checkpoints() if each.save_top_k or each.save_last]
        if not savers:
            return "no ModelCheckpoint saves one"
        if all(each.save_weights_only for each in savers):
            return "save_weights_only leaves out the optimizer's state"
        if all(is_remote(each.dirpath or "") for each in savers):
            return "ModelCheckpoint's folder is not a mounted one"
        is_by_epoch = not any(e._every_n_train_steps or e._train_time_interval for e in savers)
        if is_by_epoch and self.trainer.max_epochs == 1 and self.trainer.val_check_interval == 1:
            return "ModelCheckpoint saves only after the one epoch"
        return None

    def why_no_replay(self) -> str | None:
        loop = self.trainer.fit_loop
        if self._boundaries is None or self._boundaries.follower is None:
            return "this release of Lightning cannot be followed through it"
        if type(loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
            return "training_step takes dataloader_iter"
        is_made_anew = loop._data_source.is_module()
        if not is_made_anew and any(isinstance(each, Iterator) for each in self._sources()):
            return "it comes from an iterator, which can be read only once"
        return None

    def has_stream(self) -> bool:
        return any(isinstance(each, IterableDataset | Iterator) for each in self._sources())

    def finish_saves(self) -> None:
        executor = getattr(self.trainer.strategy.checkpoint_io, "_executor", None)
        if executor is not None:  # AsyncCheckpointIO's, which has one thread
            executor.submit(int).result()

    def go_back(self, good: Saved | None, gone: list[Path]) -> None:
        """``gone`` may have the name under which ``good`` is back."""
        for callback in self._model_checkpoints():
            scores = callback.best_k_models.items()
            callback.best_k_models = {k: v for k, v in scores if place_of(k) not in gone}
            self._settle_best(callback)
            if good is not None and callback.last_model_path and self._voters.is_first:
                self._point_last_at(callback, good)
        self._voters.all_gather_json(None)

    def _set_training(self, is_training: bool) -> None:
        if self._boundaries and self._boundaries.follower:
            self._boundaries.follower.is_training = is_training

    def _model_checkpoints(self) -> list[Any]:
        return [each for each in self.trainer.checkpoint_callbacks if is_a(each, "ModelCheckpoint")]

    def _sources(self) -> list[Any]:
        """The loaders that cannot save their own position, or their datasets."""
        loaders = self.trainer.fit_loop._combined_loader.flattened
        stateless = (each for each in loaders if not hasattr(each, "load_state_dict"))
        return [getattr(each, "dataset", each) for each in stateless]

    def _settle_best(self, callback: Any, *earlier_paths: str) -> None:
        """Keep only the checkpoints that are still there. A collective."""
        paths = [*callback.best_k_models, *earlier_paths, callback.best_model_path]
        there = [each for each in paths if each and (is_remote(each) or os.path.exists(each))]
        there = self._voters.all_gather_json(there)[0]
        if callback.monitor is None:
            callback.best_model_path = next(iter(there), "")
            return
        scores = {path: score for path, score in callback.best_k_models.items() if path in there}
        ranked = sorted(
            scores, key=lambda path: float(scores[path]), reverse=callback.mode == "max"
        )
        ranked = ranked[: callback.save_top_k] if callback.save_top_k > 0 else ranked
        callback.best_k_models = {path: scores[path] for path in ranked}
        callback.best_model_path = ranked[0] if ranked else ""
        callback.best_model_score = scores[ranked[0]] if ranked else None
        if ranked:  # these two count only once there are save_top_k
            callback.kth_best_model_path, callback.kth_value = ranked[-1], scores[ranked[-1]]

    def _point_last_at(self, callback: Any, good: Saved) -> None:
        """Without ``last.ckpt``, a restart that asks for it would begin from nothing."""
        last = place_of(callback.last_model_path)
        if os.path.exists(last) or is_remote(callback.last_model_path):
            return
        try:
            if last.is_symlink():
                last.unlink()
                last.symlink_to(os.path.relpath(good.path, last.parent))
            else:
                copy(good.path, last)
                self.healing.keeper.add(last, good.step, good.is_full)
        except OSError as error:
            emit(Event(f"cannot write {last} ({error}). A restart must name {good.path}."))

    def _fit(self, method: Any) -> Any:
        with contextlib.ExitStack() as undo:
            while True:
                try:
                    return method()
                except RollBack as raised:
                    rollback = raised.with_traceback(None)  # which holds a step's tensors
                try:
                    self._load(rollback.path)
                except Exception as error:
                    raise rollback.failure(f"loading raised {type(error).__name__}") from error
                undo.close()
                undo.callback(wrap_method(self.trainer.fit_loop, "on_run_start", self._begin_again))

    def _load(self, path: str) -> None:
        trainer, loop = self.trainer, self.trainer.fit_loop
        connector, savers = trainer._checkpoint_connector, self._model_checkpoints()
        live = [(e.best_k_models, e.best_model_path, e.last_model_path) for e in savers]
        self._stretch.close()
        trainer.should_stop = False
        trainer._logger_connector.reset_results()
        trainer.lightning_module.zero_grad()
        # This process has written the file, or has loaded it before.
        is_asked = "weights_only" in inspect.signature(connector.restore).parameters
        with contextlib.ExitStack() as undo:
            # ModelCheckpoint never deletes the checkpoint that this names.
            undo.callback(setattr, connector, "_ckpt_path", connector._ckpt_path)
            undo.callback(setattr, self, "_is_loading", False)
            self._is_loading = True
            for callback in trainer.callbacks:
                if is_a(callback, "Timer"):  # its clock has not stopped, and would count twice
                    undo.callback(wrap_method(callback, "load_state_dict", _mute))
            connector.restore(path, **{"weights_only": False} if is_asked else {})
        epochs = loop.epoch_progress.current
        self._is_between_epochs = epochs.processed == epochs.ready
        loop._data_fetcher.teardown()
        loop._combined_loader = None  # it is then set up as for a restart
        for callback, (scores, best, last) in zip(savers, live, strict=True):
            # The checkpoint knows of files that rotation has deleted, and not of later ones.
            callback.best_k_models = {**callback.best_k_models, **scores}
            callback.last_model_path, callback._last_global_step_saved = last, trainer.global_step
            self._settle_best(callback, best)
            for kept in (callback.best_model_path, *callback.best_k_models):
                self.healing.keeper.held.pop(place_of(kept), None)
        self._follow_steps()
        for logger in trainer.loggers:
            logger.log_metrics(self.healing.metrics(), step=self._epoch_loop._batches_that_stepped)

    def _begin_again(self, _: Any) -> None:
        """The fit loop's ``on_run_start``, without a second ``on_train_start``."""
        epochs = self.trainer.fit_loop.epoch_progress
        assert self._boundaries and self._boundaries.follower
        self._boundaries.follower.go_on()
        # From the end of an epoch, with max_steps, Lightning would count one more that is empty.
        if self._is_between_epochs:
            epochs.total.completed = epochs.total.processed
            epochs.current.completed = epochs.current.processed
            self._boundaries.follower.forget_restart()

    def _follow_steps(self) -> None:
        self._epoch_has_trained = False
        self._hold_back_empty_epochs()
        if self._boundaries and self._boundaries.follower:
            self._boundaries.follower.restore_metrics()  # a stretch logs none for the monitors
        if not self._is_following_steps:
            self._is_following_steps = True
            self._undo.callback(wrap_method(self._epoch_loop, "advance", self._batch))

    def _batch(self, method: Any, *args: Any) -> Any:
        healing = self.healing
        batches = self._epoch_loop.batch_progress.current.ready
        self._epoch_has_trained &= batches > 0
        if self.step() + 1 in healing.stretches:
            if not healing.is_leaving_out:
                self._begin_stretch()
            return method(*args)
        self._stretch.close()
        result = method(*args)
        if self._epoch_loop.batch_progress.current.ready > batches:
            self._epoch_has_trained = True
            self._until_trained.close()
        return result

    def _hold_back_empty_epochs(self) -> None:
        """A script's ``on_train_epoch_end`` may average what its batches have collected."""
        self._until_trained.close()
        for each in self._listeners():
            undo = wrap_method(each, "on_train_epoch_end", self._if_epoch_has_trained)
            self._until_trained.callback(undo)

    def _listeners(self) -> list[Any]:
        """The module, and the callbacks that may expect a trained batch."""
        kinds = "Checkpoint", "ProgressBar", "EarlyStopping"
        others = (e for e in self.trainer.callbacks if not any(is_a(e, kind) for kind in kinds))
        return [self.trainer.lightning_module, *others]

    def _begin_stretch(self) -> None:
        """Hooks that expect a trained batch do not hear of these. Checkpoints are still saved."""
        trainer, epoch_loop = self.trainer, self._epoch_loop
        self._hold_back_empty_epochs()
        self.healing.is_leaving_out = True
        self._stretch.callback(setattr, self.healing, "is_leaving_out", False)
        self._steps_per_batch = self.step() / max(1, epoch_loop.batch_progress.total.completed)
        sites: list[tuple[Any, str, Any]] = [
            (epoch_loop.automatic_optimization, "run", self._pass_over_batch),
            (epoch_loop.manual_optimization, "run", self._pass_over_batch),
            (epoch_loop, "update_lr_schedulers", _without_plateaus),
            (trainer._logger_connector, "update_train_step_metrics", _mute),
        ]
        for each in self._listeners():
            sites += [(each, "on_train_batch_start", _mute), (each, "on_train_batch_end", _mute)]
        for each in trainer.early_stopping_callbacks:  # the same weights would use up its patience
            sites += [(each, "on_validation_end", _mute), (each, "on_train_epoch_end", _mute)]
        for owner, name, wrapper in sites:
            self._stretch.callback(wrap_method(owner, name, wrapper))

    def _if_epoch_has_trained(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs) if self._epoch_has_trained else None

    def _pass_over_batch(self, *_: Any, **__: Any) -> None:
        epoch_loop = self._epoch_loop
        phase.enter("between steps", self.step() + 1)  # the watchdog sees it move
        if self._boundaries:
            self._boundaries.batch_starts()
        if self.trainer.lightning_module.automatic_optimization:
            counter = epoch_loop.automatic_optimization.optim_progress.optimizer.step
            steps = int(not epoch_loop._should_accumulate())
        else:  # as many as the script's own step has taken, on average
            counter = epoch_loop.manual_optimization.optim_step_progress
            batches = epoch_loop.batch_progress.total.ready
            steps = int(batches * self._steps_per_batch + 1e-6) - self.step()
        for _step in range(steps):
            counter.increment_ready()
            counter.increment_completed()


def _mute(*_: Any, **__: Any) -> None:
    return None


def _without_plateaus(method: Any, interval: str, update_plateau_schedulers: bool) -> None:
    if not update_plateau_schedulers:
        method(interval, update_plateau_schedulers=False)
