"""Lightning's last save: where its steps end, and how one rank alone writes a checkpoint."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safestep.comm.voters import Voters
from safestep.diagnostics import quietly
from safestep.integrations.handle import Handle
from safestep.integrations.lightning.folders import checkpoint_path, home_of
from safestep.integrations.lightning.recovery import (
    AFTER_BATCH,
    AFTER_EPOCH,
    IN_VALIDATION,
    Recovery,
)
from safestep.integrations.rescue import start_rescue
from safestep.patches import wrap_method
from safestep.recovery.rescue.last_step import Mark
from safestep.recovery.rescue.survivor import Saver
from safestep.recovery.resuming.data_position import Place
from safestep.step.names import is_a


class _Counters(NamedTuple):
    """What a step changes before its update. A stateful loader's place is in ``loop``."""

    guard: dict[str, Any]
    epoch: int
    loop: dict[str, Any]
    place: Place
    # Where in its loop Lightning goes on.
    stopped: str


class LightningSaver(Saver):
    def __init__(self, trainer: Any, handle: Handle, voters: Voters, recovery: Recovery) -> None:
        """A collective."""
        self._trainer = trainer
        self._handle = handle
        self._recovery = recovery
        self._batch_has_stepped = False
        self.folder = home_of(trainer)
        self.attempts = recovery.resume.attempts()
        self.rescue = start_rescue(
            self,
            handle,
            voters,
            trainer.strategy.model,
            trainer.optimizers,
            lambda: [config.scheduler for config in trainer.lr_scheduler_configs],
        )
        loop = trainer.fit_loop
        handle.wrap(loop.epoch_loop, "update_lr_schedulers", self._mark_after_schedulers)
        # Hooks and validation may change weights, schedule and random streams.
        handle.wrap(loop.epoch_loop, "on_advance_end", self._mark_after_batch)
        handle.wrap(loop, "on_advance_end", self._mark_after_epoch)
        for name in ("on_advance_start", "advance", "on_advance_end"):
            handle.wrap(loop, name, self._rescue_on_error)
        handle.wrap(loop, "on_run_end", self._end)
        for thread in threading.enumerate():
            if is_a(thread, "_ChildProcessObserver"):
                handle.wrap(thread, "_terminate_all", self._rescue_first)

    def name_for(self, step: str) -> str:
        return os.path.basename(checkpoint_path(self._trainer, step))

    def save_together(self, mark: Mark) -> str | None:
        with self._as_of(mark):
            return self._handle.adapter.save_checkpoint()

    def save_alone(self, mark: Mark, draft: Path) -> Path:
        trainer, path = self._trainer, draft / self.name_for(str(mark.step))
        with self._as_of(mark):
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        writer = trainer.strategy.checkpoint_io
        if is_a(writer, "AsyncCheckpointIO"):  # the process is about to end
            writer = writer.checkpoint_io
        writer.save_checkpoint(checkpoint, str(path))
        return path

    def _rescue_on_error(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except StopIteration:  # how a hook ends the loop
            raise
        except Exception as error:
            self.rescue.meet(error)
            raise

    def _end(self, method: Any) -> Any:
        result = method()
        self.rescue.training_has_ended()
        return result

    def _rescue_first(self, method: Any) -> Any:
        """Lightning's own launcher kills all ranks once one has failed, with no grace time."""
        self.rescue.save_alone()
        return method()

    def _mark_after_schedulers(
        self, method: Any, interval: str, update_plateau_schedulers: bool
    ) -> Any:
        result = method(interval, update_plateau_schedulers=update_plateau_schedulers)
        loop = self._trainer.fit_loop.epoch_loop
        is_final_call = interval == "epoch" or not loop._num_ready_batches_reached()
        is_in_batch = loop.batch_progress.total.completed < loop.batch_progress.total.processed
        if is_final_call and is_in_batch and not update_plateau_schedulers:
            # Gradients that are still accumulating are in no checkpoint.
            self._batch_has_stepped = self.rescue.last_step.is_updating
            self._mark(IN_VALIDATION)
        return result

    def _mark_after_batch(self, method: Any, *args: Any) -> Any:
        result = method(*args)
        self._mark(AFTER_BATCH)
        self.rescue.compare_random_states()
        return result

    def _mark_after_epoch(self, method: Any) -> Any:
        result = method()
        self._mark(AFTER_EPOCH)
        return result

    def _mark(self, stopped: str) -> None:
        trainer = self._trainer
        if not self._batch_has_stepped:
            return
        with quietly():
            loop = trainer.fit_loop.state_dict()
            loop["state_dict"] = copy.deepcopy(loop["state_dict"])
            if stopped == IN_VALIDATION:  # Lightning counts the batch once its hooks have run
                for tracker in ("total", "current"):
                    loop["epoch_loop.batch_progress"][tracker]["completed"] += 1
            guard, place = self._handle.state_dict(), self._recovery.data.position.place()
            counters = _Counters(guard, trainer.current_epoch, loop, place, stopped)
            self.rescue.last_step.step_is_complete(trainer.global_step, counters)

    @contextlib.contextmanager
    def _as_of(self, mark: Mark) -> Iterator[None]:
        def dump(method: Any, *args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs) | {"epoch": mark.counters.epoch}

        self._handle.load_state_dict(mark.counters.guard)
        place, stopped = mark.counters.place, mark.counters.stopped
        loop, connector = self._trainer.fit_loop, self._trainer._checkpoint_connector
        with contextlib.ExitStack() as undo:
            lends = self.rescue.lends_random_state()
            undo.enter_context(self._recovery.back_at(place, stopped, lends))
            undo.callback(wrap_method(loop, "state_dict", lambda *_: mark.counters.loop))
            undo.callback(wrap_method(connector, "dump_checkpoint", dump))
            yield
