"""Notes which rows each batch of a DataLoader was made from, in the process that trains."""

from __future__ import annotations

import copy
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset, dataloader

from safestep.diagnostics import quietly
from safestep.errors import SkipBudgetError
from safestep.events.notices import say_unguarded
from safestep.patches import keep_out_of_dynamo
from safestep.runtime import job_options, runtime
from safestep.samples import datasets
from safestep.samples.bad_samples import BadSamples
from safestep.samples.fetching import Repaired, TolerantCollate
from safestep.samples.ledger import Delivery, Ledger, Source
from safestep.samples.sketch import MOST_ROWS, Sketch, bytes_of, plain_value, plain_values
from safestep.step.batches import is_readable
from safestep.step.owners import ByIdentity
from safestep.trees import has_type

_T = TypeVar("_T")

# Another library's iterator may pair requests and batches in another way.
_TORCHS = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter


class Feed:
    """One iterator's requests that have not been answered yet."""

    def __init__(self, iterator: Any, loader: Any) -> None:
        is_iterable = has_type(iterator._dataset, IterableDataset)
        keeps_order = datasets.keeps_order(iterator)
        self.source = Source(weakref.ref(loader), weakref.ref(iterator), is_iterable, keeps_order)
        self.has_keys = not is_iterable and type(iterator) in _TORCHS
        self.bad_samples: BadSamples | None = None
        # Copies of a batch, in place of earlier ones of which nothing could be loaded.
        self.owed: list[Any] = []
        self._asked: dict[int, list[Any] | None] = {}

    def note_request(self, iterator: Any, index: Any) -> None:
        number = getattr(iterator, "_send_idx", 0)
        if not number:  # there are no workers, or persistent ones begin an epoch
            self._asked.clear()
            self.owed.clear()
        # A bad sample is named, and counted, in a batch of any size.
        most = MOST_ROWS if self.bad_samples is None else sys.maxsize
        self._asked[number] = _keys_in(index, iterator._auto_collation, most)

    def take_answered(self, iterator: Any) -> list[Any] | None:
        """The keys of the one request that the workers no longer have."""
        waiting = getattr(iterator, "_task_info", ())
        answered = [self._asked.pop(each) for each in list(self._asked) if each not in waiting]
        return answered[0] if len(answered) == 1 else None


class _ThisThread(threading.local):
    # In a framework's predict(), no sample may stand in for another.
    is_predicting = False


class _Loaders:
    def __init__(self) -> None:
        self.here = _ThisThread()
        self.feeds: ByIdentity[Feed] = ByIdentity()


@keep_out_of_dynamo
def begin(wrapped: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    wrapped(loader, *args, **kwargs)
    _begin(iterator, loader)


@keep_out_of_dynamo
def ask(wrapped: Any, iterator: Any, *args: Any, **kwargs: Any) -> Any:
    index = wrapped(*args, **kwargs)
    _note_request(iterator, index)
    return index


@keep_out_of_dynamo
def deliver(wrapped: Any, iterator: Any) -> Any:
    feed = runtime[_Loaders].feeds.by_id.get(id(iterator))
    if feed is None:
        return wrapped()
    if feed.owed:
        return feed.owed.pop()
    try:
        batch = wrapped()
    finally:
        keys = feed.take_answered(iterator)
    if feed.bad_samples is not None:
        batch, keys = _after_repairs(wrapped, iterator, feed, batch, keys)
    _note_delivery(feed, keys, batch)
    return batch


@keep_out_of_dynamo
def count(wrapped: Any, loader: Any) -> int:
    length = wrapped()
    _note_length(loader, length)
    return length


def predict(wrapped: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer, runtime[_Loaders].here.is_predicting = runtime[_Loaders].here.is_predicting, True
    try:
        return wrapped(*args, **kwargs)
    finally:
        runtime[_Loaders].here.is_predicting = outer


def remove_columns(wrapped: Any, _: Any, /, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    narrow = wrapped(dataset, *args, **kwargs)
    if narrow is not dataset and datasets.is_arrow(dataset) and datasets.is_arrow(narrow):
        runtime[Ledger].whole_datasets[narrow] = weakref.ref(dataset)
    return narrow


def _uncompiled(function: Callable[..., _T]) -> Callable[..., _T]:
    """torch's own decorator imports dynamo, which takes seconds, in a script that may not train."""
    disabled = torch._disable_dynamo(function)

    @keep_out_of_dynamo
    @functools.wraps(function)
    def call(*args: Any) -> _T:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args)

    return call


@_uncompiled
def _begin(iterator: Any, loader: Any) -> None:
    with quietly():
        feed = runtime[_Loaders].feeds[iterator] = Feed(iterator, loader)
        ledger = runtime[Ledger]
        ledger.has_seen_a_loader = True
        if job_options().on_bad_sample != "skip" or runtime[_Loaders].here.is_predicting:
            return
        if feed.has_keys:
            feed.bad_samples = runtime[BadSamples]
            iterator._collate_fn = TolerantCollate(iterator._collate_fn)
        else:
            kind = "an iterable dataset" if feed.source.is_iterable else type(loader).__name__
            say_unguarded(f'on_bad_sample="skip" has no effect on {kind}')


@_uncompiled
def _after_repairs(
    fetch: Any, iterator: Any, feed: Feed, answer: Any, keys: list[Any] | None
) -> tuple[Any, list[Any] | None]:
    bad_samples, missing = feed.bad_samples, 0
    assert bad_samples is not None
    while type(answer) is Repaired:
        keys = bad_samples.book(answer, iterator._dataset, keys)
        if answer.batch:
            (answer,) = answer.batch
            break
        missing += 1
        try:
            answer = fetch()
        except StopIteration:
            raise SkipBudgetError(
                "safestep: no sample could stand in for the epoch's last batch, whose loading "
                f"raised {bad_samples.last_error.in_full()}."
            ) from None
        finally:
            keys = feed.take_answered(iterator)
    else:
        bad_samples.count_whole_batch()
    feed.owed = [copy.deepcopy(answer) for _ in range(missing)]
    return answer, keys


@_uncompiled
def _note_length(loader: Any, length: int) -> None:
    if datasets.is_plain_loader(loader):
        runtime[Ledger].lengths[loader] = length


@_uncompiled
def _note_request(iterator: Any, index: Any) -> None:
    feed = runtime[_Loaders].feeds.get(iterator)
    if feed is not None and feed.has_keys:
        with quietly():
            feed.note_request(iterator, index)


@_uncompiled
def _note_delivery(feed: Feed, keys: list[Any] | None, batch: Any) -> None:
    with quietly():
        sketch = Sketch.of(batch, is_routine=True)
        nbytes = sketch.nbytes() + bytes_of(keys or [])
        runtime[Ledger].add(Delivery(feed.source, keys, sketch, nbytes))


def _keys_in(index: Any, is_batch: bool, most: int) -> list[Any] | None:
    """A copy, since a sampler may fill one list again. Other iterables run the user's code."""
    kind = type(index)
    if (is_readable(index) and index.is_cpu) or kind.__module__ == "numpy":
        index = index.tolist() if math.prod(index.shape) <= most else None
        kind = type(index)
    if kind in (list, range) or (is_batch and kind is tuple):
        return plain_values(index) if len(index) <= most else None
    return None if is_batch or (key := plain_value(index)) is None else [key]
