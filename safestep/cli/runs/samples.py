"""The distinct samples that incidents have named."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from safestep.cli.runs.record import items_of
from safestep.cli.runs.view import RunView


def bad_samples(runs: Iterable[RunView]) -> list[dict[str, Any]]:
    """In the order in which they were first met."""
    found: list[dict[str, Any]] = []
    # By script, split and row, and by script, split and fields.
    by_row: dict[Any, list[dict[str, Any]]] = {}
    by_fields: dict[Any, dict[str, Any]] = {}
    for run in runs:
        for incident in run.log.incidents:
            split = "evaluation" if incident.get("kind") == "evaluation" else "train"
            for row, fields in _named_in(incident):
                row_key = run.log.script, split, json.dumps(row)
                fields_key = run.log.script, split, json.dumps(fields, sort_keys=True)
                # One incident may know only the row, and another only the fields.
                alike = [*by_row.get(row_key, ()), *filter(None, [by_fields.get(fields_key)])]
                sample = next((each for each in alike if _fits(each, row, fields)), None)
                if sample is None:
                    sample = {"dataset_row": None, "fields": {}, "split": split, "causes": []}
                    sample |= {"count": 0, "script": run.log.script}
                    found.append(sample)
                if row is not None and sample["dataset_row"] is None:
                    sample["dataset_row"] = row
                    by_row.setdefault(row_key, []).append(sample)
                if fields:
                    sample["fields"] = fields
                    by_fields.setdefault(fields_key, sample)
                sample["count"] += 1
                sample["causes"] = sorted({*sample["causes"], str(incident.get("cause"))})
    return found


def _fits(sample: dict[str, Any], row: Any, fields: dict[str, Any]) -> bool:
    has_row = row is None or sample["dataset_row"] in (None, row)
    return has_row and (not fields or sample["fields"] in ({}, fields))


def _named_in(incident: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    batches = items_of(incident.get("losses"), dict) + items_of(incident.get("batches"), dict)
    samples = [each for batch in batches for each in items_of(batch.get("samples"), dict)]
    for sample in [incident] if incident.get("kind") == "sample" else samples:
        row, fields = sample.get("dataset_row"), sample.get("fields")
        fields = fields if isinstance(fields, dict) else {}
        if (row is not None or fields) and incident.get("action") != "retry":
            yield row, fields
