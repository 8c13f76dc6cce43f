"""The patches through which loaders are followed.

It does not import torch, since ``patch_all()`` may apply them before the script has.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING, Any

from safestep.patches import Patch, keep_out_of_dynamo
from safestep.runtime import runtime
from safestep.samples.fetching import receive_culprits, send_culprits, take_culprit, watch_fetches
from safestep.samples.ledger import Ledger
from safestep.step.weak import ByIdentity

if TYPE_CHECKING:
    from safestep.samples.loaders import Feed


class _ThisThread(threading.local):
    # In a framework's predict(), no sample may stand in for another.
    is_predicting = False


class _Loaders:
    def __init__(self) -> None:
        self.here = _ThisThread()
        # By a loader's iterator.
        self.feeds: ByIdentity[Feed] = ByIdentity()


def follow_loaders() -> None:
    for each in (*_PATCHES, watch_fetches, send_culprits, receive_culprits):
        each.apply()


@keep_out_of_dynamo
def _begin(wrapped: Any, iterator: Any, args: Any, kwargs: Any) -> None:
    from safestep.samples.loaders import feed_of

    wrapped(*args, **kwargs)
    loader, state = args[0] if args else kwargs["loader"], runtime[_Loaders]
    if (feed := feed_of(iterator, loader, state.here.is_predicting)) is not None:
        state.feeds[iterator] = feed


@keep_out_of_dynamo
def _ask(wrapped: Any, iterator: Any, args: Any, kwargs: Any) -> Any:
    index = wrapped(*args, **kwargs)
    feed = runtime[_Loaders].feeds.by_id.get(id(iterator))
    return feed.note_request(iterator, index) if feed is not None and feed.has_keys else index


@keep_out_of_dynamo
def _deliver(wrapped: Any, iterator: Any, args: Any, kwargs: Any) -> Any:
    feed = runtime[_Loaders].feeds.by_id.get(id(iterator))
    if feed is None:
        return wrapped()
    if feed.owed:
        return feed.owed.pop()
    try:
        batch = wrapped()
    except BaseException as error:
        keys = feed.take_answered(iterator)
        if culprit := take_culprit(error):
            feed.note_error(iterator, keys, culprit)
        raise
    keys, non_finite = feed.take_answered(iterator), None
    if feed.bad_samples is not None:
        batch, keys, non_finite = feed.after_repairs(wrapped, iterator, batch, keys)
    feed.note_delivery(keys, batch, non_finite)
    return batch


@keep_out_of_dynamo
def _count(wrapped: Any, loader: Any, args: Any, kwargs: Any) -> int:
    from safestep.samples.loaders import note_length

    length = wrapped()
    note_length(loader, length)
    return length


@keep_out_of_dynamo
def _predict(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    here = runtime[_Loaders].here
    outer, here.is_predicting = here.is_predicting, True
    try:
        return wrapped(*args, **kwargs)
    finally:
        here.is_predicting = outer


def _remove_columns(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    from safestep.samples.datasets import is_arrow

    dataset, narrow = args[0] if args else kwargs.get("dataset"), wrapped(*args, **kwargs)
    if narrow is not dataset and is_arrow(dataset) and is_arrow(narrow):
        runtime[Ledger].whole_datasets[narrow] = weakref.ref(dataset)
    return narrow


_LOADER, _TRAINER = "torch.utils.data.dataloader", "transformers.trainer"
_PREDICTORS = (_TRAINER, "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_PATCHES = [
    Patch(*row, optional=True)
    for row in [
        (_LOADER, "_BaseDataLoaderIter.__init__", _begin, "Sees a pass over a loader begin."),
        (_LOADER, "_BaseDataLoaderIter._next_index", _ask, "Learns which rows a batch has."),
        (_LOADER, "_BaseDataLoaderIter.__next__", _deliver, "Lets a batch be recognized later."),
        (_LOADER, "DataLoader.__len__", _count, "Learns the length without counting again."),
        *(
            (module, "Trainer.predict", _predict, "Each prediction must be its own sample's.")
            for module in _PREDICTORS
        ),
        (
            _TRAINER,
            "Trainer._remove_unused_columns",
            _remove_columns,
            "Ids and paths are among the columns that it removes.",
        ),
    ]
]
