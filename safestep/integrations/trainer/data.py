"""Follows Trainer through its training data, and takes it back there on a resume."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from safestep.comm.voters import Voters
from safestep.patches import patch, patch_class, wrap_method
from safestep.recovery.resuming import data_position
from safestep.recovery.resuming.data_position import DataPosition
from safestep.recovery.resuming.resume import rounding_differences, say_what_differs
from safestep.runtime import runtime
from safestep.step.random_states import State

_OTHER_PLACE = "the data order, as Trainer works out another position in the data from the step"


class _Awaited(weakref.WeakValueDictionary[int, "TrainerData"]):
    """By the id of the loader whose next iterator is the epoch's own, and no callback's."""


class TrainerData:
    def __init__(self, trainer: Any, voters: Voters, undo: contextlib.ExitStack) -> None:
        self._trainer, self._voters = trainer, voters
        self._loader = loader = trainer.callback_handler.train_dataloader
        self.position = DataPosition(trainer.args.device)
        self.position.loaders = [loader]
        self.epoch_has_ended = False
        # Set for a run that has no step left. Trainer would take one more.
        self.is_spent = False
        try:
            self._length: int | None = len(loader)
        except (TypeError, AttributeError):
            self._length = None
        self._epoch = int(trainer.state.epoch or 0) - 1
        # False in an epoch whose batches come from another loader, or from no DataLoader.
        self.is_followed = True
        # Until the first epoch of a resume has begun.
        self._resumed: State | None = None
        self._was_over: bool | None = None
        self._to_skip = self._skipped = 0
        self._differences: list[str] = []
        if isinstance(loader, DataLoader):
            patch_class(type(loader), "__iter__", _iterate, "To follow the training data.")
            _skip_first_batches.apply()
        handler = trainer.callback_handler
        undo.callback(wrap_method(handler, "on_epoch_end", self._epoch_ends))
        undo.callback(runtime[_Awaited].pop, id(loader), None)

    def is_epoch_over(self) -> bool:
        return self.epoch_has_ended or (self.is_followed and self.position.fetched == self._length)

    def load(
        self, saved: str | None, was_over: bool, differences: list[str], own_streams: Sequence[str]
    ) -> None:
        """Bring the random state back. Without ``saved``, Trainer's own must have been loaded."""
        position, self._differences = self.position, differences
        now = position.snapshot() if saved is None else position.loads(saved, own_streams)
        if saved is not None:
            self._was_over = self.epoch_has_ended = was_over
            if self._length is None:
                self._epoch = position.epoch + was_over - 1
        if self._epoch >= 0 and position.has_persistent_workers():
            next(iter(self._loader), None)  # only a loader's first iterator draws a seed for them
        position.restore(now)

    def hold_random_state(self) -> None:
        """Whatever Trainer does again before it goes on must not count."""
        self._resumed = self.position.snapshot()

    def epoch_begins(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if self._resumed is not None:
            self.position.restore(self._resumed)
        control = method(*args, **kwargs)
        control.should_training_stop |= self.is_spent
        self._epoch += 1
        self.epoch_has_ended = self.is_followed = False
        if isinstance(self._loader, DataLoader):
            runtime[_Awaited][id(self._loader)] = self
        return control

    def _epoch_ends(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        # A stream that was stopped after its last batch looks empty, and old releases give up.
        if self._skipped and self._skipped == self.position.fetched:
            self._trainer.control.should_training_stop = False
        self.epoch_has_ended, self._resumed, self._skipped = True, None, 0
        runtime[_Awaited].pop(id(self._loader), None)
        return method(*args, **kwargs)

    def _follow(self, make_iterator: Any) -> Iterator[Any]:
        epoch, self.is_followed = self._epoch, True
        if self.is_spent:
            return iter(())
        # Without a length, Trainer takes every resume to be in the first epoch.
        if self._length is None and self._was_over is not None:
            getattr(self._loader, "set_epoch", lambda _: None)(epoch)
        if self._resumed is None:
            self.position.epoch_begins(epoch)
            return self._counted(make_iterator())
        return self._counted(self._resume(make_iterator, epoch, self._resumed))

    def _resume(self, make_iterator: Any, epoch: int, now: State) -> Iterator[Any]:
        position, count, self._resumed = self.position, self._to_skip, None
        reached = 0 if self._was_over else position.fetched
        differences = self._differences + position.lasting_differences(epoch)
        if self._trainer.args.ignore_data_skip:
            differences += [data_position.DATA_ORDER] if reached or self._was_over is None else []
        elif self._was_over is not None and self._length is None:
            count = reached
        elif self._was_over is not None and reached != count:
            differences.append(_OTHER_PLACE)
        self._skipped = count
        if count:
            # A dispatcher's ranks must all ask for each batch.
            may_jump = type(self._loader).__name__ != "DataLoaderDispatcher"
            batches, _, more = position.replay(make_iterator, epoch, count, now, may_jump)
        else:
            position.epoch_begins(epoch)
            batches, more = make_iterator(), []
        differences += rounding_differences(self._trainer.model_wrapped)
        say_what_differs(self._voters, differences + more)
        return batches

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for number in itertools.count(self.position.fetched + 1):
            self.position.before_fetch(number)
            if (batch := next(batches, self)) is self:
                self.position.fetched -= 1
                return
            yield batch


def _iterate(wrapped: Any, loader: Any, args: Any, kwargs: Any) -> Any:
    data = runtime[_Awaited].pop(id(loader), None)
    return wrapped(*args, **kwargs) if data is None else data._follow(wrapped)


@patch("transformers.trainer", "skip_first_batches", "A resume skips them itself.", optional=True)
def _skip_first_batches(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    data = runtime[_Awaited].get(id(args[0])) if len(args) == 2 else None
    if data is None or data._resumed is None:
        return wrapped(*args, **kwargs)
    data._to_skip = args[1]
    return args[0]
