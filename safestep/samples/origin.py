"""After an incident: names the samples of the batch that the model saw."""

from __future__ import annotations

from typing import Any

from safestep.diagnostics import quietly
from safestep.runtime import runtime
from safestep.samples import datasets
from safestep.samples.ledger import Ledger
from safestep.samples.recognition import Match, is_in_place, recognize, rows_of
from safestep.samples.sketch import Sketch
from safestep.step.bad_rows import BadRows
from safestep.step.evidence import NonFiniteRow

_MOST_SAMPLES = 16
_MOST_ROWS_LISTED = 64


def origin_of(sketch: Sketch, suspects: dict[str, list[int]]) -> dict[str, Any]:
    """As JSON, for an incident. ``suspects`` has the rows at fault, by the input's name."""
    with quietly():
        return _origin_of(sketch.on_cpu(), suspects)
    return {}


def non_finite_rows_in(sketch: Sketch, non_finite: dict[str, list[int]]) -> list[NonFiniteRow]:
    """Those that the loader has found in this batch, unless their flaws are known to be harmless.

    ``non_finite`` has the places at which the model's inputs are not finite. By them, a batch is
    known even if the script has changed every value, as by normalizing it.
    """
    deliveries, harmful = runtime[Ledger].deliveries(), runtime[BadRows].harmful
    suspects = [each for each in deliveries if each.non_finite and harmful(each.non_finite.rows)]
    if not suspects:
        return []
    sketch = sketch.on_cpu()
    # Most batches are none of the few suspects, and need not be compared with all the others.
    if not non_finite and recognize(sketch, suspects)[0] is None:
        return []
    if (match := recognize(sketch, deliveries)[0]) is not None:
        found = [match.delivery]
    else:
        seen = _patterns(sketch, non_finite)
        found = [
            each
            for each in suspects
            if seen and each.non_finite and _patterns(each.sketch, each.non_finite.in_batch) == seen
        ]
    return harmful(row for each in found if each.non_finite for row in each.non_finite.rows)


def _patterns(sketch: Sketch, non_finite: dict[str, list[int]]) -> list[object]:
    """For each tensor that is not finite: its size, and the rows that are not."""
    probes = {name: (len(each.values), each.row_size) for name, each in sketch.probes.items()}
    return [(probes.get(name, name), places) for name, places in non_finite.items()]


def _origin_of(sketch: Sketch, suspects: dict[str, list[int]]) -> dict[str, Any]:
    match, unknown = recognize(sketch, runtime[Ledger].deliveries())
    rows = None if match is None else rows_of(match.delivery)
    if match is not None and rows is None:
        is_iterable = match.delivery.source.is_iterable
        unknown = "the dataset is iterable" if is_iterable else "the loader does not show it"
    origin: dict[str, Any] = {}
    if match is not None and not suspects:
        # Such as a target, which the loss sees and the model does not.
        sketch = match.delivery.sketch
        match = Match(match.delivery, sketch.probes)
        if suspects := sketch.non_finite_rows():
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
    match: Match | None,
    rows: list[tuple[Any, Any]] | None,
) -> dict[str, Any]:
    size = len(sketch.probes[name].values) if name in sketch.probes else 0
    sample: dict[str, Any] = {"row": place, "fields": sketch.fields_of(place, size)}
    if match is None:
        return sample
    if has_stayed := is_in_place(sketch, match, name, place, places):
        sample["fields"] = sample["fields"] or match.delivery.sketch.fields_of(place, size)
    if rows is None:
        return sample
    found = match.delivery.non_finite
    if has_stayed and match.delivery.source.keeps_order and len(rows) == size:
        rows = [rows[place]]
    elif found and len(found.rows) == 1 and list(found.in_batch.values()) == [[place]]:
        # Whatever the collate function did, only one sample was not finite before it.
        rows = [each for each in rows if each[1] == found.rows[0].row]
    if len(rows) == 1:
        sample["dataset_row"] = rows[0][1]
        sample["fields"] = sample["fields"] or datasets.fields_of(*rows[0])
    return sample
