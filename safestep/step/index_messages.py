"""What the user is told about an index that was out of range."""

from __future__ import annotations

import re
from typing import Any, NamedTuple


class Table(NamedTuple):
    """What is indexed: an embedding table, or the classes of a loss."""

    name: str
    is_labels: bool = False
    tokenizer_length: int | None = None
    is_gathered: bool = False


def describe(table: Table, size: int, excess: int, position: list[int] | None) -> dict[str, Any]:
    """The fault as JSON. ``excess`` is how far outside the table the index lay."""
    value = excess + (size - 1 if excess > 0 else 0)
    return {
        "kind": "label" if table.is_labels else "index",
        "table": table.name,
        "value": value,
        "size": size,
        "position": position,
        "fix": _likely_fix(table, value, size),
    }


def headline(fault: dict[str, Any]) -> str:
    unit = "classes" if fault["kind"] == "label" else "rows"
    return (
        f"{fault['kind']} {fault['value']} is out of range for {fault['table']}, "
        f"which has {fault['size']} {unit}"
    )


def error_message(fault: dict[str, Any], where: str) -> str:
    tensor = "the loss's target" if fault["kind"] == "label" else "the input"
    place = "in" if fault["position"] is None else f"at {fault['position']} of"
    return (
        f"safestep: {headline(fault)}\n"
        f"  {where}, {place} {tensor}. No weights were changed.\n"
        f"  {fault['fix']}"
    )


def _likely_fix(table: Table, value: int, size: int) -> str:
    if value < 0 and table.is_gathered:
        return "gather() has no ignore_index: give it labels.clamp(min=0), and mask its result."
    if value < 0 and table.is_labels:
        return "To leave a label out of the loss, set it to the loss's ignore_index (usually -100)."
    if value == -100:
        return "-100 marks ignored labels: give the model inputs with the pad token in its place."
    if value < 0:
        return "Indices cannot be negative: check how this input is padded."
    if re.search(r"position|pos_emb|\bwpe\b", table.name):
        return "The sequence is longer than this position table allows: truncate it."
    if re.search(r"type|segment", table.name):
        return "Check token_type_ids: this model knows fewer segment types than the input uses."
    # A classifier's few classes have nothing to do with the tokenizer.
    is_vocabulary = not table.is_labels or 2 * size > (table.tokenizer_length or 0)
    if is_vocabulary and value < (table.tokenizer_length or 0):
        return (
            f"The tokenizer has {table.tokenizer_length} tokens: "
            "call model.resize_token_embeddings(len(tokenizer))."
        )
    if table.is_labels:
        return f"Labels must lie from 0 to {size - 1}: check the data, and the model's num_labels."
    return (
        "Check that the data was encoded for this model. If tokens were added, "
        "call model.resize_token_embeddings(len(tokenizer))."
    )
