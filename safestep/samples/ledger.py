"""What this process's loaders have handed out lately. It keeps no batch, loader or dataset."""

from __future__ import annotations

import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from safestep.samples.bad_samples import BadSamples
    from safestep.samples.sketch import Sketch

# Enough for Trainer, which loads a whole accumulation window ahead.
_MOST_DELIVERIES = 256


class Source(NamedTuple):
    """One pass over a loader. Lists take no weak reference, so the dataset is reached by these."""

    loader: weakref.ref[Any]
    iterator: weakref.ref[Any]
    is_iterable: bool
    # Whether the n-th row of a batch is known to be the n-th sample that was asked for.
    keeps_order: bool

    def dataset(self) -> Any:
        iterator, loader = self.iterator(), self.loader()
        return getattr(loader, "dataset", None) if iterator is None else iterator._dataset


class Delivery(NamedTuple):
    source: Source
    # What the sampler asked for, if that is known.
    keys: list[Any] | None
    sketch: Sketch


class Ledger:
    def __init__(self) -> None:
        self.deliveries: deque[Delivery] = deque(maxlen=_MOST_DELIVERIES)
        self.has_seen_a_loader = False
        self.bad_samples: BadSamples | None = None
