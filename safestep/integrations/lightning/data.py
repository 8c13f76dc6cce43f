"""Follows Lightning through its training data, and takes it back there on a resume.

Lightning itself goes on counting batches where it stopped, and loads from the epoch's start.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

from safestep.comm.voters import Voters
from safestep.patches import wrap_method
from safestep.recovery.resuming import data_position
from safestep.recovery.resuming.data_position import DataPosition
from safestep.recovery.resuming.resume import rounding_differences, say_what_differs
from safestep.step.random_states import State

# A stream whose earlier batches would take longer than this to read again starts over.
_MOST_READING_S = 600.0


class LightningData:
    """Make it before the loaders are set up."""

    def __init__(self, trainer: Any, voters: Voters, undo: contextlib.ExitStack) -> None:
        self._trainer, self._voters = trainer, voters
        self._loop = loop = trainer.fit_loop
        self.position = DataPosition(trainer.strategy.root_device)
        # From the load of a checkpoint until the first epoch has begun.
        self._is_resuming = False
        self._lack: str | None = None
        self._own_streams: Sequence[str] = ()
        self._saved: str | None = None
        self._resumed: State | None = None
        sites: list[tuple[Any, str, Any]] = [
            (loop, "_load_combined_loader_states", self._before_first_iterator),
            (loop, "on_advance_start", self._epoch_begins),
            (loop.epoch_loop, "reset", self._reset),
        ]
        for owner, name, wrapper in sites:
            undo.callback(wrap_method(owner, name, wrapper))

    def load(self, saved: str | None, lack: str | None, own_streams: Sequence[str]) -> None:
        """``lack``: what is known to differ from the run that saved."""
        self._is_resuming, self._saved, self._lack = True, saved, lack
        self._own_streams = own_streams

    def _before_first_iterator(self, method: Any) -> None:
        method()
        self.position.loaders = self._loop._combined_loader.flattened
        if self._resumed is None:
            self.position.epoch_begins(self._trainer.current_epoch)

    def _epoch_begins(self, method: Any) -> None:
        if self._is_resuming:
            position, saved = self.position, self._saved
            self._resumed = (
                position.loads(saved, self._own_streams) if saved else position.snapshot()
            )
            position.restore(self._resumed)
        method()

    def _reset(self, method: Any) -> None:
        with contextlib.ExitStack() as undo:
            if self._is_resuming:
                undo.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended")
            method()

    def batches_begin(self, method: Any, fetcher: Any) -> None:
        if self._resumed is not None:
            self._resume(method, fetcher, self._resumed)
            return
        if self._trainer.current_epoch:  # the first epoch's iterator exists already
            self.position.epoch_begins(self._trainer.current_epoch)
        method(fetcher)

    def _resume(self, start: Any, fetcher: Any, now: State) -> None:
        position, epoch = self.position, self._trainer.current_epoch
        self._is_resuming, self._resumed = False, None
        progress = self._loop.epoch_loop.batch_progress
        count, before = progress.current.ready, position.snapshot()
        is_exact = self._saved is not None and (not count or count == position.fetched)
        differences = [] if is_exact else [data_position.NO_RANDOM_STATE]
        if self._lack and (is_exact or self._saved is None):
            differences = [self._lack]
        if self._saved is None:
            position.epoch = -1
        start(fetcher)
        has_own_state = all(hasattr(each, "load_state_dict") for each in position.loaders)
        is_over = progress.is_last_batch or count >= self._trainer.num_training_batches

        def make_iterator() -> Any:
            if not epoch:
                self._loop._combined_loader.reset()  # or persistent workers keep this start's seed
            return iter(fetcher)

        if not count:
            position.restore(before)
            position.epoch_begins(epoch)
            make_iterator()
        elif has_own_state or is_over:
            position.restore(now)
        elif type(fetcher).__name__ == "_DataLoaderIterDataFetcher":
            position.restore(now)
            differences.append(data_position.DATA_ORDER)
        else:
            replay = position.replay(make_iterator, epoch, count, now, most_s=_MOST_READING_S)
            fetcher.fetched += replay.uncounted
            differences += replay.differences
        differences += rounding_differences(self._trainer.strategy.model)
        say_what_differs(self._voters, differences + position.lasting_differences(epoch))

    def batch_begins(self) -> None:
        self.position.before_fetch(self._loop.epoch_loop.batch_progress.current.ready + 1)
