"""Puts a batch's origin into words. Pure. Users' text is quoted, so that it stays text."""

from __future__ import annotations

from typing import Any

from safestep.job import describe_ranks
from safestep.text import one_line

_MOST_SAMPLES_TOLD = 4
_MOST_ROWS_TOLD = 16


def clues(batch: dict[str, Any]) -> list[str]:
    """What is wrong with which rows of a batch."""
    found = [
        f"{one_line(name)} was not finite in {_places(rows)}"
        for name, rows in batch["non_finite_rows"].items()
    ][:2]
    if batch["unsupervised_rows"]:
        found.append(f"no token was supervised in {_places(batch['unsupervised_rows'])}")
    return found


def tell_origin(origin: dict[str, Any], batch: str = "that batch") -> str:
    """Whole sentences, or nothing if there is nothing to say."""
    samples, sentences = origin.get("samples", []), []
    if names := origin.get("non_finite_in_loader"):
        where = _places([sample["row"] for sample in samples])
        sentences.append(f"As loaded, item {names[0]!r} was not finite in {where}.")
    named = [each for each in samples if "dataset_row" in each or each["fields"]]
    if named:
        first, *others = named[:_MOST_SAMPLES_TOLD]
        parts = [f"Row {first['row']} of {batch} is {tell_sample(first)}"]
        parts += [f"row {each['row']} is {tell_sample(each)}" for each in others]
        sentences.append(", ".join(parts) + _more(len(named) - _MOST_SAMPLES_TOLD) + ".")
    if "dataset_rows_unknown" in origin:
        sentences.append(f"The dataset row is not known, as {origin['dataset_rows_unknown']}.")
    elif "dataset_rows" in origin and not (samples and all("dataset_row" in s for s in samples)):
        rows = tell_rows(origin["dataset_rows"], origin["batch_size"])
        doubt = ", in an order that is not known" if samples else ""
        sentences.append(f"{batch[0].upper()}{batch[1:]} was made from {rows}{doubt}.")
    return " ".join(sentences)


def tell_rows(first: list[Any], count: int) -> str:
    listed = ", ".join(map(repr, first[:_MOST_ROWS_TOLD]))
    return f"dataset rows {listed}{_more(count - _MOST_ROWS_TOLD)}"


def tell_sample(sample: dict[str, Any]) -> str:
    fields = ", ".join(f"{one_line(name)}: {value!r}" for name, value in sample["fields"].items())
    which = f"dataset row {sample['dataset_row']!r}" if "dataset_row" in sample else "the sample"
    return f"{which} ({fields})" if fields else which


def _places(rows: list[int]) -> str:
    return describe_ranks(rows).replace("rank", "row")


def _more(count: int) -> str:
    return f" and {count} more" if count > 0 else ""
