"""Puts another sample in the place of a bad one. This runs in loaders' workers.

A batch keeps its size, since ranks may gather or concatenate their batches.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from safestep.diagnostics import quietly
from safestep.samples.fetching import (
    Failure,
    Repairer,
    error_of,
    is_not_the_samples,
    watch_fetches,
)
from safestep.samples.flaws import flaws_of
from safestep.step import random_states
from safestep.step.batches import RowFlags

_MOST_ATTEMPTS = 4


class RequestWithFlaws(NamedTuple):
    """Takes the place of the sampler's index where that has a row which has cost a step."""

    keys: Any
    # What was not finite then, by place in the request.
    flaws: dict[int, list[str]]


class Answer(NamedTuple):
    """A batch about which there is more to say. Pinning memory leaves a text as it is."""

    # Empty if no sample could stand in.
    batch: list[Any]
    # A Report, as JSON.
    report: str


class RepairReport(NamedTuple):
    # Pairs of a place in the request and the Failure, or the flaws, for which it was replaced.
    errors: list[Any]
    left_out: list[Any]
    # The whole batch's last error.
    passing: Any
    # Pairs of a place and the flaws of a sample that is still in the batch.
    non_finite: list[Any]
    # The rows that are not finite after collation, by the tensor's name.
    non_finite_in_batch: dict[str, list[int]]


class TolerantCollate(Repairer):
    """Marks an iterator's fetchers. It travels to spawned workers, and patches torch there."""

    def __init__(self, collate: Any, loads_in_order: bool) -> None:
        watch_fetches.apply()
        self.collate, self.loads_in_order = collate, loads_in_order
        self._on_samples: Callable[[Any], None] | None = None
        # Keys for a batch that has no good sample of its own, and how many flaws they had.
        self.spares: list[Any] = []
        self.flaws_of_spares = math.inf

    def __reduce__(self) -> Any:
        return type(self), (self.collate, self.loads_in_order)

    def __call__(self, samples: Any) -> Any:
        if self._on_samples is not None:
            self._on_samples(samples)
        return self.collate(samples)

    def fetch(self, fetch: Any, fetcher: Any, index: Any) -> Any:
        repair = _Repair(
            self, fetcher, index if type(index) is RequestWithFlaws else RequestWithFlaws(index, {})
        )
        self._on_samples = repair.inspect
        try:
            return repair.run(fetch)
        finally:
            self._on_samples = None


class _StillNotFinite(BaseException):
    """Ends an attempt before its samples are collated."""


class _Repair:
    """One request."""

    def __init__(self, collate: TolerantCollate, fetcher: Any, request: RequestWithFlaws) -> None:
        self._collate, self._fetcher, self._known_flaws = collate, fetcher, request.flaws
        self._index = request.keys
        if fetcher.auto_collation and not hasattr(self._index, "__len__"):
            self._index = list(self._index)
        self._asked = list(self._index) if fetcher.auto_collation else [self._index]
        self._errors: dict[int, Failure] = {}
        self._left_out: dict[int, list[str]] = {}
        self._flaws: dict[int, list[str]] = {}
        self._passing: Failure | None = None
        self._attempt, self._has_loaded = 0, False
        self._random_state: random_states.State | None = None

    def run(self, fetch: Any) -> Any:
        keys, index = self._asked, self._index
        while True:
            self._attempt, self._has_loaded = self._attempt + 1, False
            try:
                batch = fetch(index)
            except _StillNotFinite:
                pass
            except Exception as error:
                if self._has_loaded or self._attempt == _MOST_ATTEMPTS or is_not_the_samples(error):
                    raise
                self._passing = Failure.of(error)
            else:
                self._keep_spares(keys)
                return self._answer([batch]) if self._attempt > 1 or self._flaws else batch
            if not self._has_loaded:
                self._find_errors()
            if not (keys := self._with_stand_ins()):
                return self._answer([])
            index = keys if self._fetcher.auto_collation else keys[0]

    def inspect(self, loaded: Any) -> None:
        self._has_loaded = True
        samples = loaded if self._fetcher.auto_collation else [loaded]
        is_in_order = self._collate.loads_in_order and type(samples) is list
        if not is_in_order or len(samples) != len(self._asked):
            return
        self._flaws = {n: flaws for n, each in enumerate(samples) if (flaws := flaws_of(each))}
        confirmed = {
            place: flaws
            for place, known in self._known_flaws.items()
            if place not in self._left_out and place not in self._errors
            if (flaws := [each for each in self._flaws.get(place, ()) if each in known])
        }
        # Later samples get the same random transforms whether or not the row was listed yet, so
        # a resume that loads this batch again stays exact.
        if self._random_state is not None:
            random_states.restore(self._random_state)
        if confirmed and self._attempt < _MOST_ATTEMPTS:
            self._left_out |= confirmed
            self._random_state = random_states.capture()
            raise _StillNotFinite

    def _find_errors(self) -> None:
        """A batch's error does not say which of its samples raised."""
        for place, key in enumerate(self._asked):
            is_new = place not in self._errors and place not in self._left_out
            if is_new and (failure := error_of(self._fetcher, key)):
                self._errors[place] = failure

    def _with_stand_ins(self) -> list[Any]:
        """Empty if there are none. A row that the sampler has not chosen may be held out."""
        asked, lost = self._asked, {*self._errors, *self._left_out}
        spares = [key for n, key in enumerate(asked) if n not in lost] or self._collate.spares
        return with_stand_ins(asked, lost, spares) if spares else []

    def _keep_spares(self, keys: list[Any]) -> None:
        """A sample that is not finite must not stand in where a finite one can."""
        counts = [len(self._flaws.get(place, ())) for place in range(len(keys))]
        if (fewest := min(counts, default=math.inf)) <= self._collate.flaws_of_spares:
            self._collate.spares = [k for k, n in zip(keys, counts, strict=True) if n == fewest]
            self._collate.flaws_of_spares = fewest

    def _answer(self, batch: list[Any]) -> Answer:
        in_batch = {}
        with quietly():
            if batch and self._flaws:
                in_batch = RowFlags.of(batch[0]).read()["non_finite_rows"]
        # The collate function may have dropped such a sample, or mended it.
        flaws = list(self._flaws.items()) if in_batch else []
        errors, left_out = sorted(self._errors.items()), sorted(self._left_out.items())
        return Answer(
            batch, json.dumps(RepairReport(errors, left_out, self._passing, flaws, in_batch))
        )


def with_stand_ins(keys: list[Any], lost: set[int], spares: list[Any]) -> list[Any]:
    turns = itertools.cycle(spares)
    return [next(turns) if place in lost else key for place, key in enumerate(keys)]
