"""One rank's position in its training data, and the way back to it.

A loader cannot be saved, but its epoch can be played again: the order and the workers' seeds
follow from the random state at the epoch's start. A framework may fetch one batch ahead, which
follows from the random state before the last fetch.
"""

from __future__ import annotations

import base64
import collections
import copy
import io
import itertools
import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import dataloader

from safestep.runtime import runtime
from safestep.samples.ledger import Ledger
from safestep.step import random_states
from safestep.step.random_states import State

_TRIAL_S = 2.0
_TORCHS = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter

NO_RANDOM_STATE = "random numbers, as the checkpoint has no RNG state for this rank and step"
LENT_RANDOM_STATE = "it got the RNG state of the rank that saved, so dropout may differ"
OTHER_RANKS = "the data order and random numbers, as the number of ranks has changed"
WORKER_STREAMS = "random transforms in loader workers, for the rest of this epoch"
PERSISTENT_STREAMS = "random transforms in loader workers, as these are persistent"
DATA_ORDER = "the data order, as this epoch's first batches come again"


class Replay(NamedTuple):
    batches: Iterator[Any]
    # How many of the earlier batches the iterator has not counted.
    uncounted: int
    differences: list[str]


class Place(NamedTuple):
    """Where a rank was at the end of a step, for a save that comes later."""

    position: DataPosition
    random_state: State
    epoch_is_over: bool


def checksums_of_streams(device: torch.device) -> dict[str, int]:
    """Each is equal on ranks that draw the same numbers. A GPU's offset depends on the batch."""
    state = random_states.without_arrays(random_states.capture())
    seed = torch.cuda.initial_seed() if device.type == "cuda" else None
    state["torch"] = state["torch"].tolist(), seed
    names = "python", "numpy", "torch"
    return {name: zlib.crc32(repr(state.get(name)).encode()) for name in names}


def lack_of_a_copy(own_streams: Sequence[str]) -> str:
    """What differs on a rank that has loaded a survivor's position."""
    return NO_RANDOM_STATE if "torch" in own_streams else LENT_RANDOM_STATE


class DataPosition:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.loaders: Sequence[Any] = ()
        self.epoch = self.fetched = 0
        # The random states before the epoch's iterator was made, and its first and last fetch.
        self._marks: dict[str, State] = {}

    def snapshot(self) -> State:
        return random_states.capture(self.loaders, self._device)

    def restore(self, state: State) -> None:
        random_states.restore(state, self.loaders, self._device)

    def epoch_begins(self, epoch: int) -> None:
        """Call right before the epoch's iterator is made."""
        self.epoch, self.fetched = epoch, 0
        self._marks = {"start": random_states.capture(self.loaders)}

    def before_fetch(self, number: int) -> None:
        self.fetched, self._marks["last"] = number, random_states.capture()
        if number == 1:
            self._marks["first"] = self._marks["last"]

    def place(self, epoch_is_over: bool = False) -> Place:
        position = copy.copy(self)
        position._marks = dict(self._marks)
        return Place(position, self.snapshot(), epoch_is_over)

    def dumps(self, now: State | None = None) -> str:
        state = {"epoch": self.epoch, "fetched": self.fetched, "now": now or self.snapshot()}
        buffer = io.BytesIO()
        torch.save(random_states.without_arrays({**state, "marks": self._marks}), buffer)
        return base64.b64encode(zlib.compress(buffer.getvalue())).decode()

    def loads(self, text: str, own_streams: Sequence[str] = ()) -> State:
        """Returns the random state at the time of the save.

        ``own_streams``, if the text is another rank's, are those that must stay as they are.
        """
        buffer = io.BytesIO(zlib.decompress(base64.b64decode(text)))
        state = torch.load(buffer, weights_only=True)
        self.epoch, self.fetched, self._marks = state["epoch"], state["fetched"], state["marks"]
        if own_streams:
            present = self.snapshot()
            # The device's stream and the loaders' generators go with torch's.
            groups = {name: name if name in ("python", "numpy") else "torch" for name in present}
            own = {name: present[name] for name in present if groups[name] in own_streams}
            for each in (state["now"], *self._marks.values()):
                each.update({name: value for name, value in own.items() if name in each})
        return state["now"]

    def replay(
        self,
        make_iterator: Callable[[], Iterator[Any]],
        epoch: int,
        count: int,
        now: State,
        may_jump: bool = True,
        most_s: float = math.inf,
    ) -> Replay:
        """Go past the epoch's first ``count`` batches, and leave the random state at ``now``.

        With ``may_jump``, each batch is one batch of the only loader. A loader that cannot jump
        is given up on, if it would take more than ``most_s``.
        """
        is_known = self.epoch == epoch and "start" in self._marks
        if not is_known:
            self.epoch_begins(epoch)
        marks = self._marks if self.fetched == count else {**self._marks, "last": None}
        random_states.restore(self._marks["start"], self.loaders)
        batches, started_at = make_iterator(), math.inf
        number = jumped = 0
        differences, reload_s = [], runtime.timing.reload_batches_s
        while (number := number + 1) <= count:
            if mark := marks.get("last" if number == count else "first" if number == 1 else ""):
                random_states.restore(mark)
            if next(batches, self) is self:
                break
            started_at = min(started_at, time.monotonic())  # the first includes the workers' start
            spent_s = time.monotonic() - started_at
            if jumped or (spent_s < min(_TRIAL_S, reload_s) and is_known):
                continue
            expected_s = spent_s * count / number
            if may_jump and (expected_s >= reload_s or not is_known):
                jumped = self._jump(number, count)
                number += jumped
                differences += [WORKER_STREAMS] if jumped and self._has("num_workers") else []
            if not jumped and spent_s >= _TRIAL_S and expected_s > most_s:
                batches, number, differences = make_iterator(), 1, [DATA_ORDER]
                jumped = count
                break
        self.fetched = count
        self.restore(now)
        return Replay(batches, jumped, differences)

    def lasting_differences(self, epoch: int) -> list[str]:
        return [PERSISTENT_STREAMS] if epoch and self.has_persistent_workers() else []

    def has_persistent_workers(self) -> bool:
        return self._has("persistent_workers")

    def _has(self, option: str) -> bool:
        return any(getattr(loader, option, None) for loader in self.loaders)

    def _jump(self, done: int, count: int) -> int:
        """Take rows from the sampler and load none of them. Returns for how many batches."""
        deliveries = runtime[Ledger].deliveries()
        source = deliveries[-1].source if deliveries else None
        iterator: Any = source and source.iterator()
        if source is None or source.is_iterable or type(iterator) not in _TORCHS:
            return 0
        loader = self.loaders[0]
        is_own = source.loader() in (loader, vars(loader).get("base_dataloader"))
        if len(self.loaders) > 1 or not is_own or iterator._num_yielded - done not in (0, 1):
            return 0
        # What has been asked for already must still come out, and the last fetch must be real.
        under_way = iterator._num_workers * (getattr(iterator, "_prefetch_factor", 0) or 0)
        jump = max(0, count - done - under_way - 2)
        collections.deque(itertools.islice(iterator._sampler_iter, jump), maxlen=0)
        return jump
