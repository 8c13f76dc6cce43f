"""Notes which rows each batch of a DataLoader was made from, in the process that trains."""

from __future__ import annotations

import copy
import functools
import json
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset, dataloader

from safestep.diagnostics import note_swallowed_error, quietly
from safestep.errors import SkipBudgetError
from safestep.events import Event, emit
from safestep.events.notices import UNGUARDED
from safestep.patches import disable_dynamo, keep_out_of_dynamo
from safestep.runtime import job_options, runtime
from safestep.samples import datasets
from safestep.samples.bad_samples import BadSamples
from safestep.samples.fetching import Culprit
from safestep.samples.ledger import Delivery, Ledger, NonFinite, Source
from safestep.samples.repairs import Answer, RepairReport, RequestWithFlaws, TolerantCollate
from safestep.samples.sketch import MOST_ROWS, Sketch, plain_value, plain_values
from safestep.step.bad_rows import BadRows
from safestep.step.batches import is_readable
from safestep.step.evidence import NonFiniteRow
from safestep.trees import has_type

_T = TypeVar("_T")
# The sampler's keys for one batch, if they are known.
_Keys = list[Any] | None

# Another library's iterator may pair requests and batches in another way.
_TORCHS = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter


def _uncompiled(function: Callable[..., _T]) -> Callable[..., _T]:
    """On an older torch, disabling imports dynamo: seconds, in a script that may not train."""
    if (disabled := disable_dynamo(function)) is function:
        return function

    @keep_out_of_dynamo
    @functools.wraps(function)
    def call(*args: Any) -> _T:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args)

    return call


class Feed:
    """One pass over a loader, with the requests that have not been answered yet."""

    def __init__(self, iterator: Any, loader: Any, is_predicting: bool) -> None:
        is_iterable = has_type(iterator._dataset, IterableDataset)
        keeps_order = datasets.keeps_order(iterator)
        references = weakref.ref(loader), weakref.ref(iterator)
        self.source = Source(*references, is_iterable, keeps_order, iterator._num_workers)
        self.is_predicting = is_predicting
        self.has_keys = not is_iterable and type(iterator) in _TORCHS
        self.bad_samples: BadSamples | None = None
        # Copies of a batch, in place of earlier ones of which nothing could be loaded.
        self.owed: list[Any] = []
        self._asked: dict[int, _Keys] = {}

    @keep_out_of_dynamo
    def note_request(self, iterator: Any, index: Any) -> Any:
        """Returns what to send to the fetcher."""
        number = getattr(iterator, "_send_idx", 0)
        if not number:  # there are no workers, or persistent ones begin an epoch
            self._asked.clear()
            self.owed.clear()
        # A bad sample is named, and counted, in a batch of any size.
        most = MOST_ROWS if self.bad_samples is None else sys.maxsize
        if type(index) is list and len(index) <= most and set(map(type, index)) == {int}:
            self._asked[number] = index.copy()  # a sampler may fill one list again
        else:
            self._asked[number] = _keys_in(index, iterator._auto_collation, most)
        if self.bad_samples is not None and runtime[BadRows].flaws:
            return _with_known_flaws(iterator, index, self._asked[number])
        return index

    @keep_out_of_dynamo
    def take_answered(self, iterator: Any) -> _Keys:
        """The keys of the one request that the workers no longer have."""
        numbers = self._asked.keys() - getattr(iterator, "_task_info", ())
        answered = list(map(self._asked.pop, numbers))
        return answered[0] if len(answered) == 1 else None

    @_uncompiled
    def note_error(self, iterator: Any, keys: _Keys, culprit: Culprit) -> None:
        with quietly():
            if keys and _are_samples(iterator, keys):
                can_skip = self.bad_samples is None and not self.is_predicting
                runtime[BadSamples].name_culprit(culprit, iterator._dataset, keys, can_skip)

    @_uncompiled
    def note_delivery(self, keys: _Keys, batch: Any, non_finite: NonFinite | None) -> None:
        try:
            sketch = Sketch.of(batch, is_routine=True)
            runtime[Ledger].add(Delivery(self.source, keys, sketch, non_finite))
        except Exception:
            note_swallowed_error()

    @_uncompiled
    def after_repairs(
        self, fetch: Any, iterator: Any, answer: Any, keys: _Keys
    ) -> tuple[Any, _Keys, NonFinite | None]:
        """With ``on_bad_sample="skip"``: unpacks a worker's answer, and gives the batch's keys."""
        bad_samples, missing, non_finite = self.bad_samples, 0, None
        assert bad_samples is not None
        while type(answer) is Answer:
            report = RepairReport(*json.loads(answer.report))
            keys = bad_samples.record(report, bool(answer.batch), iterator._dataset, keys)
            if answer.batch:
                (answer,), non_finite = answer.batch, _non_finite_in(report, iterator, keys)
                break
            missing += 1
            try:
                answer = fetch()
            except StopIteration:
                raise SkipBudgetError(
                    "safestep: no sample could stand in for the epoch's last batch, whose last "
                    f"sample {bad_samples.why_last_was_lost(in_full=True)}."
                ) from None
            finally:
                keys = self.take_answered(iterator)
        else:
            bad_samples.count_good_batch()
        self.owed = [copy.deepcopy(answer) for _ in range(missing)]
        return answer, keys, non_finite


def _are_samples(iterator: Any, keys: list[Any]) -> bool:
    """Without a batch size, a list of keys asks for one item."""
    return iterator._auto_collation or len(keys) == 1


@_uncompiled
def _with_known_flaws(iterator: Any, index: Any, keys: _Keys) -> Any:
    # Without gradients this is no training, and a prediction must be its own sample's.
    if not (keys and _are_samples(iterator, keys) and torch.is_grad_enabled()):
        return index
    known = runtime[BadRows].flaws
    flaws = {
        place: known[name]
        for place, key in enumerate(keys)
        if key is not None and (name := datasets.lasting_name(iterator._dataset, key)) in known
    }
    return RequestWithFlaws(index, flaws) if flaws else index


def _non_finite_in(report: RepairReport, iterator: Any, keys: _Keys) -> NonFinite | None:
    if not (report.non_finite and keys and _are_samples(iterator, keys)):
        return None
    rows = [
        NonFiniteRow(*datasets.lasting_name(iterator._dataset, keys[place]), flaws)
        for place, flaws in report.non_finite
        if keys[place] is not None
    ]
    runtime[BadRows].were_loaded(rows)
    return NonFinite(rows, report.non_finite_in_batch)


@_uncompiled
def feed_of(iterator: Any, loader: Any, is_predicting: bool) -> Feed | None:
    """Call it once the iterator is set up, and before its workers start."""
    with quietly():
        feed = Feed(iterator, loader, is_predicting)
        runtime[Ledger].has_seen_a_loader = True
        if job_options().on_bad_sample != "skip" or is_predicting:
            return feed
        if feed.has_keys:
            feed.bad_samples = runtime[BadSamples]
            loads_in_order = datasets.loads_in_order(iterator._dataset)
            iterator._collate_fn = TolerantCollate(iterator._collate_fn, loads_in_order)
        else:
            kind = "an iterable dataset" if feed.source.is_iterable else type(loader).__name__
            emit(Event(f'on_bad_sample="skip" has no effect on {kind}.', UNGUARDED))
        return feed
    return None


@_uncompiled
def note_length(loader: Any, length: int) -> None:
    if datasets.is_plain_loader(loader):
        runtime[Ledger].lengths[loader] = length


@_uncompiled
def _keys_in(index: Any, is_batch: bool, most: int) -> _Keys:
    """A plain copy. Reading any other iterable would run the user's code."""
    with quietly():
        kind = type(index)
        if (is_readable(index) and index.is_cpu) or kind.__module__ == "numpy":
            index = index.tolist() if math.prod(index.shape) <= most else None
            kind = type(index)
        if kind in (list, range) or (is_batch and kind is tuple):
            return plain_values(index) if len(index) <= most else None
        return None if is_batch or (key := plain_value(index)) is None else [key]
    return None
