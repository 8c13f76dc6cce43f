"""Records which sample of a batch raised. This also runs in loaders' workers.

It does not import torch, since ``patch_all()`` may apply its patches before the script has.
"""

from __future__ import annotations

import itertools
import operator
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from safestep.diagnostics import quietly
from safestep.patches import keep_out_of_dynamo, patch
from safestep.runtime import runtime
from safestep.text import one_line

_LONGEST_ERROR = 500


class Failure(NamedTuple):
    kind: str
    text: str
    place: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.filename}:{frame.lineno}"
        return cls(type(error).__name__, str(error)[:_LONGEST_ERROR], place)

    def in_full(self) -> str:
        """For this rank's own output, where the error would have been printed without safestep."""
        return one_line(f"{self.kind}: {self.text} ({self.place})")

    def without_text(self) -> str:
        """For the incident log and alerts. The text may quote the sample, or a signed address."""
        return one_line(f"{self.kind} ({self.place})")


class Culprit(NamedTuple):
    """The sample whose error is being raised."""

    # In the sampler's request. None if the worker has no safestep, as a spawned one may not.
    place: int | None
    failure: Failure


class _LastError(threading.local):
    # The error's id, so that its frames are not kept alive.
    error_id = 0
    culprit: Culprit | None = None


class Repairer:
    """A collate function that takes over its fetcher's work. See ``repairs.py``."""

    def fetch(self, fetch: Any, fetcher: Any, index: Any) -> Any:
        raise NotImplementedError


class _CountedKeys(list[Any]):
    """The sampler's keys, which know how far the fetcher has read them."""

    _unread: Iterator[Any]
    _until_the_end: list[None] | None = None

    @keep_out_of_dynamo
    def __iter__(self) -> Iterator[Any]:
        self._unread, self._until_the_end = list.__iter__(self), [None]
        # The second part yields nothing, and empties its list when the last sample has loaded.
        return itertools.chain(self._unread, iter(self._until_the_end.pop, None))

    def place_being_loaded(self) -> int | None:
        return len(self) - operator.length_hint(self._unread) - 1 if self._until_the_end else None


def take_culprit(error: BaseException | None) -> Culprit | None:
    last = runtime[_LastError]
    culprit, last.culprit = last.culprit, None
    return culprit if last.error_id == id(error) else None


def error_of(fetcher: Any, key: Any) -> Failure | None:
    """Loads one sample alone."""
    dataset = fetcher.dataset
    try:
        if fetcher.auto_collation and getattr(dataset, "__getitems__", None):
            dataset.__getitems__([key])
        else:
            dataset[key]
    except Exception as error:
        if is_not_the_samples(error):
            raise
        return Failure.of(error)
    return None


def is_not_the_samples(error: Exception) -> bool:
    """Memory has run out, the dataset ends the epoch, or torch's handler tells of a dead worker."""
    return (
        isinstance(error, MemoryError | StopIteration)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker"))
    )


@patch("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", "Sees a sample raise.", True)
@keep_out_of_dynamo
def watch_fetches(wrapped: Any, fetcher: Any, args: Any, kwargs: Any) -> Any:
    index = args[0] if args else kwargs["possibly_batched_index"]
    if issubclass(type(fetcher.collate_fn), Repairer):
        return fetcher.collate_fn.fetch(wrapped, fetcher, index)
    if (kind := type(fetcher.dataset)) is sys.modules["torch.utils.data.dataset"].Subset:
        kind = type(fetcher.dataset.dataset)
    # Only torch's own code gets these keys. It then loads the samples one by one.
    may_load_batches = hasattr(kind, "__getitems__") or hasattr(kind, "__getattr__")
    if type(index) is list and fetcher.auto_collation and not may_load_batches:
        index = _CountedKeys(index)
    try:
        return wrapped(index)
    except Exception as error:
        with quietly():
            if not is_not_the_samples(error):
                _record(error, _find_culprit(fetcher, index, error))
        raise


def _find_culprit(fetcher: Any, index: Any, error: Exception) -> Culprit | None:
    from torch.utils.data import default_convert

    from safestep.step import random_states

    if type(index) is _CountedKeys:
        place = index.place_being_loaded()
        return None if place is None else Culprit(place, Failure.of(error))
    if not fetcher.auto_collation:
        return Culprit(0, Failure.of(error)) if fetcher.collate_fn is default_convert else None
    # A dataset that loads a whole batch at once does not say which sample raised.
    before = random_states.capture()
    try:
        for place, key in enumerate(index if type(index) is list else ()):
            if (failure := error_of(fetcher, key)) and failure.kind == type(error).__name__:
                return Culprit(place, failure)
    finally:
        random_states.restore(before)
    return None


def _record(error: Exception, culprit: Culprit | None) -> None:
    last = runtime[_LastError]
    last.error_id, last.culprit = id(error), culprit


@patch("torch._utils", "ExceptionWrapper.__init__", "Sends the sample with its error.", True)
def send_culprits(wrapped: Any, wrapper: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    wrapper.safestep_culprit = take_culprit(sys.exc_info()[1])


@patch("torch._utils", "ExceptionWrapper.reraise", "Gets the sample with its error.", True)
def receive_culprits(wrapped: Any, wrapper: Any, args: Any, kwargs: Any) -> None:
    try:
        wrapped(*args, **kwargs)
    except Exception as error:
        unknown = Culprit(None, Failure(type(error).__name__, "", ""))
        if not is_not_the_samples(error):
            _record(error, getattr(wrapper, "safestep_culprit", unknown))
        raise
