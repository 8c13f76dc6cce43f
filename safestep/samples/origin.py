"""After an incident: finds the loader's batch that the model saw, and names its samples.

A batch is recognized by its values, so neither look-ahead nor a copy to the device can mislead.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from safestep.diagnostics import quietly
from safestep.runtime import runtime
from safestep.samples import datasets
from safestep.samples.ledger import Delivery, Ledger
from safestep.samples.sketch import Probe, Sketch

_MOST_SAMPLES = 16
_MOST_ROWS_LISTED = 64


class _Match(NamedTuple):
    delivery: Delivery
    # The model's inputs that are in it, with their names there.
    names: dict[str, str]


def origin_of(sketch: Sketch, suspects: dict[str, list[int]]) -> dict[str, Any]:
    """As JSON, for docs/formats.md. ``suspects`` has the rows at fault, by the input's name."""
    with quietly():
        probes = {name: p._replace(values=p.values.cpu()) for name, p in sketch.probes.items()}
        fields = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in sketch.fields.items()}
        return _origin_of(Sketch(probes, fields), suspects)
    return {}


def _origin_of(sketch: Sketch, suspects: dict[str, list[int]]) -> dict[str, Any]:
    match, unknown = _recognize(sketch)
    rows = None if match is None else _rows_of(match.delivery)
    if match is not None and rows is None:
        is_iterable = match.delivery.source.is_iterable
        unknown = "the dataset is iterable" if is_iterable else "the loader does not show it"
    origin: dict[str, Any] = {}
    if match is not None and not suspects:
        # Such as a target, which the loss sees and the model does not.
        sketch = match.delivery.sketch
        match = _Match(match.delivery, {name: name for name in sketch.probes})
        if suspects := _non_finite_rows(sketch):
            origin["non_finite_in_loader"] = list(suspects)

    samples: dict[int, dict[str, Any]] = {}
    for name, places in suspects.items():
        for place in places:
            sample = _sample(sketch, name, place, places, match, rows)
            if "dataset_row" not in samples.get(place, ()):
                samples[place] = sample
    if samples:
        origin["samples"] = [samples[place] for place in sorted(samples)[:_MOST_SAMPLES]]
    if rows is not None:
        origin["dataset_rows"] = [row for _, row in rows[:_MOST_ROWS_LISTED]]
        origin["batch_size"] = len(rows)
        if len(rows) == 1 and not samples:
            fields = sketch.fields_of(0, 1) or datasets.fields_of(*rows[0])
            origin["samples"] = [{"row": 0, "dataset_row": rows[0][1], "fields": fields}]
    elif runtime[Ledger].has_seen_a_loader:
        origin["dataset_rows_unknown"] = unknown
    elif not any(sample["fields"] for sample in samples.values()):
        return {}  # there is no dataset to speak of
    return origin


def _sample(
    sketch: Sketch,
    name: str,
    place: int,
    places: list[int],
    match: _Match | None,
    rows: list[tuple[Any, Any]] | None,
) -> dict[str, Any]:
    size = len(sketch.probes[name].values) if name in sketch.probes else 0
    sample: dict[str, Any] = {"row": place, "fields": sketch.fields_of(place, size)}
    if match is None:
        return sample
    is_in_place = name in match.names and _has_not_moved(sketch, match, name, place, places)
    if is_in_place:
        sample["fields"] = sample["fields"] or match.delivery.sketch.fields_of(place, size)
    if rows is not None and (
        len(rows) == 1 or (is_in_place and match.delivery.source.keeps_order and len(rows) == size)
    ):
        dataset, row = rows[place if len(rows) > 1 else 0]
        sample["dataset_row"] = row
        sample["fields"] = sample["fields"] or datasets.fields_of(dataset, row)
    return sample


def _recognize(sketch: Sketch) -> tuple[_Match | None, str]:
    """The delivery that has the most of these inputs, or else why there is none."""
    matches = []
    telling = {name for name, probe in sketch.probes.items() if _is_telling(probe)}
    for delivery in runtime[Ledger].deliveries():
        names = {
            name: loaded_name
            for name, probe in sketch.probes.items()
            for loaded_name, loaded in delivery.sketch.probes.items()
            if _is_copy(probe, loaded)
        }
        if telling.intersection(names):
            matches.append(_Match(delivery, names))
    if not matches:
        return None, "the model's input is not a batch as this rank's DataLoader gave it"
    most = max(len(each.names) for each in matches)
    *others, latest = (each for each in matches if len(each.names) == most)
    if any(_identity(each.delivery) != _identity(latest.delivery) for each in others):
        return None, "several recent batches look alike"
    return latest, ""


def _identity(delivery: Delivery) -> object:
    """Equal for one batch in two epochs."""
    fields = delivery.sketch.fields.values()
    names = [each.tolist() if isinstance(each, Tensor) else each for each in fields]
    rows = _rows_of(delivery)
    return rows and [(id(dataset), row) for dataset, row in rows], names


def _rows_of(delivery: Delivery) -> list[tuple[Any, Any]] | None:
    dataset = delivery.source.dataset()
    if dataset is None or not delivery.keys:
        return None
    rows = [datasets.own_row(dataset, key) for key in delivery.keys]
    return None if any(row is None for _, row in rows) else rows


def _is_telling(probe: Probe) -> bool:
    """A mask of ones is in every batch."""
    return bool((probe.values != probe.values[0, 0]).any() or not probe.values.isfinite().all())


def _is_copy(seen: Probe, loaded: Probe) -> bool:
    if seen.row_size != loaded.row_size or seen.values.shape != loaded.values.shape:
        return False
    ours, theirs = seen.values, loaded.values
    if ours.dtype != theirs.dtype and (not ours.is_floating_point() or theirs.is_complex()):
        return False
    return bool(_equal(ours, theirs.to(ours.dtype)).all())


def _has_not_moved(sketch: Sketch, match: _Match, name: str, place: int, places: list[int]) -> bool:
    """The script may have swapped rows that look alike in the few values that were kept."""
    probe = sketch.probes[name]
    if probe.is_whole:
        return True
    twins = _equal(probe.values, probe.values[place]).all(1)
    for values in (sketch.probes[each].values for each in match.names):
        if len(values) == len(twins):
            twins &= _equal(values, values[place]).all(1)
    return set(twins.nonzero().flatten().tolist()) <= set(places)


def _non_finite_rows(sketch: Sketch) -> dict[str, list[int]]:
    flags = {name: ~probe.values.isfinite().all(1) for name, probe in sketch.probes.items()}
    rows = {name: each.nonzero().flatten()[:_MOST_SAMPLES].tolist() for name, each in flags.items()}
    return {name: each for name, each in rows.items() if each}


def _equal(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())
