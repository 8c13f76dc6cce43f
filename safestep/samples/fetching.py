"""Puts another sample in the place of one whose loading raises. This runs in loaders' workers.

A batch keeps its size, since ranks may gather or concatenate their batches.
"""

from __future__ import annotations

import itertools
import json
import traceback
from typing import Any, NamedTuple

from safestep.patches import patch
from safestep.text import one_line

_MOST_ATTEMPTS = 4
_LONGEST_ERROR = 500


class Failure(NamedTuple):
    kind: str
    text: str
    place: str

    def in_full(self) -> str:
        """For this rank's own output, where the error would have been printed without safestep."""
        return one_line(f"{self.kind}: {self.text} ({self.place})")

    def without_text(self) -> str:
        """For the incident log and alerts. The text may quote the sample, or a signed address."""
        return one_line(f"{self.kind} ({self.place})")


class Repaired(NamedTuple):
    """A worker's answer after a failure. Pinning memory leaves a named tuple and a text whole."""

    # Empty if no sample could stand in.
    batch: list[Any]
    # As JSON: `errors`, by place in the request, and the whole batch's last error, as `passing`.
    report: str


class TolerantCollate:
    """Marks an iterator's fetchers. It travels to spawned workers, and patches torch there."""

    def __init__(self, collate: Any) -> None:
        _fetch.apply()
        self.collate = collate
        self.was_reached = False

    def __reduce__(self) -> Any:
        return type(self), (self.collate,)

    def __call__(self, samples: Any) -> Any:
        self.was_reached = True
        return self.collate(samples)


@patch("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", "Goes on past a bad sample.")
def _fetch(wrapped: Any, fetcher: Any, args: Any, kwargs: Any) -> Any:
    collate = fetcher.collate_fn
    if not isinstance(collate, TolerantCollate):
        return wrapped(*args, **kwargs)
    index = args[0] if args else kwargs["possibly_batched_index"]
    if fetcher.auto_collation and not hasattr(index, "__len__"):
        index = list(index)
    asked = list(index) if fetcher.auto_collation else [index]
    keys, errors, passing = asked, dict[int, Failure](), None
    for attempt in range(1, _MOST_ATTEMPTS + 1):
        collate.was_reached = False
        try:
            batch = wrapped(index)
        except Exception as error:
            if collate.was_reached or attempt == _MOST_ATTEMPTS or _is_not_the_samples(error):
                raise
            passing = _describe(error)
        else:
            fetcher.safestep_good_keys = keys
            return batch if attempt == 1 else _repaired([batch], errors, passing)
        # A batch's error does not say which of its samples raised.
        for place, key in enumerate(asked):
            if place not in errors and (failure := _error_of(fetcher, key)):
                errors[place] = failure
        good = [key for place, key in enumerate(asked) if place not in errors]
        # Never a row that the sampler has not chosen: it may be held out.
        spares = itertools.cycle(good or getattr(fetcher, "safestep_good_keys", []))
        keys = [next(spares, None) if n in errors else key for n, key in enumerate(asked)]
        if any(key is None for key in keys):
            break
        index = keys if fetcher.auto_collation else keys[0]
    return _repaired([], errors, passing)


def _repaired(batch: list[Any], errors: dict[int, Failure], passing: Failure | None) -> Repaired:
    return Repaired(batch, json.dumps({"errors": sorted(errors.items()), "passing": passing}))


def _error_of(fetcher: Any, key: Any) -> Failure | None:
    dataset = fetcher.dataset
    try:
        if fetcher.auto_collation and getattr(dataset, "__getitems__", None):
            dataset.__getitems__([key])
        else:
            dataset[key]
    except Exception as error:
        if _is_not_the_samples(error):
            raise
        return _describe(error)
    return None


def _is_not_the_samples(error: Exception) -> bool:
    """Memory has run out, the dataset ends the epoch, or torch's handler tells of a dead worker."""
    return (
        isinstance(error, MemoryError | StopIteration)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker"))
    )


def _describe(error: Exception) -> Failure:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename}:{frame.lineno}"
    return Failure(type(error).__name__, str(error)[:_LONGEST_ERROR], place)
