"""What this process's loaders have handed out lately. It keeps no batch, loader or dataset."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from safestep.step.weak import ByIdentity
from safestep.trees import stored

if TYPE_CHECKING:  # this module is imported before torch
    from safestep.samples.sketch import Sketch
    from safestep.step.evidence import NonFiniteRow

# Enough for Trainer, which loads a whole accumulation window ahead.
_MOST_DELIVERIES = 256
MOST_BYTES = 16 * 2**20


class Source(NamedTuple):
    """One pass over a loader. Lists take no weak reference, so the dataset is reached by these."""

    loader: weakref.ref[Any]
    iterator: weakref.ref[Any]
    is_iterable: bool
    # Whether the n-th row of a batch is known to be the n-th sample that was asked for.
    keeps_order: bool
    workers: int

    def dataset(self) -> Any:
        iterator, loader = self.iterator(), self.loader()
        return stored(loader, "dataset") if iterator is None else iterator._dataset


class NonFinite(NamedTuple):
    """What a loader has found in one batch, under ``on_bad_sample="skip"``."""

    rows: list[NonFiniteRow]
    # After collation: the places, by the tensor's name.
    in_batch: dict[str, list[int]]


class Delivery(NamedTuple):
    source: Source
    # What the sampler asked for, if that is known.
    keys: list[Any] | None
    sketch: Sketch
    non_finite: NonFinite | None = None


class Ledger:
    def __init__(self) -> None:
        self.has_seen_a_loader = False
        # By a dataset from which Trainer has removed columns.
        self.whole_datasets: ByIdentity[weakref.ref[Any]] = ByIdentity()
        # What len() has returned for each DataLoader.
        self.lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        # Each with the bytes of all that came before it.
        self._deliveries: deque[tuple[Delivery, int]] = deque(maxlen=_MOST_DELIVERIES)
        self._total_bytes = 0

    def add(self, delivery: Delivery) -> None:
        """Forgets the oldest to stay within both limits. The latest is always kept.

        It takes no lock. If two threads race, the total is off only while their batches are kept.
        """
        self._deliveries.append((delivery, self._total_bytes))
        keys = delivery.keys or []
        self._total_bytes += delivery.sketch.kept_bytes + sum(map(sys.getsizeof, [keys, *keys]))
        while len(self._deliveries) > 1 and self._total_bytes - self._deliveries[0][1] > MOST_BYTES:
            self._deliveries.popleft()

    def deliveries(self) -> list[Delivery]:
        return [delivery for delivery, _ in list(self._deliveries)]
