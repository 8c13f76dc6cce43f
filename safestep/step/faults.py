"""Turns all ranks' reports into one fault. Pure, so that every rank finds the same one."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from safestep.job import describe_ranks
from safestep.step.indices.messages import headline

Report = dict[str, Any]
_MOST_RANKS_DETAILED = 8


class Cause(enum.Enum):
    LOSS = "loss"
    GRADIENT = "gradient"
    NO_SUPERVISED_TOKEN = "no_supervised_token"
    INDEX = "index"
    LABEL = "label"
    # Found too late to be undone.
    RUINED_WEIGHTS = "weights"
    SPIKE = "spike"
    LEFT_EARLY = "left_early"
    ZERO_LOSS = "zero_loss"
    REQUESTED = "requested"
    OUT_OF_MEMORY = "out_of_memory"


@dataclass
class Fault:
    cause: Cause
    text: str
    ranks: list[int] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    # Whether there was nothing to learn from, which is no sign that anything is wrong.
    is_empty_step: bool = False


def find_fault(reports: list[Report], norm_is_finite: bool) -> Fault | None:
    """The fault that best explains a bad vote. Causes come before what they lead to."""
    return (
        _bad_index(reports)
        or _noted(reports)
        or _no_supervision(reports)
        or _bad_loss(reports)
        or (None if norm_is_finite else _bad_gradient(reports))
    )


def total(reports: list[Report], key: str) -> int:
    return sum(report[key] for report in reports)


def _having(reports: list[Report], key: str) -> tuple[list[Report], list[int]]:
    found = [report for report in reports if report[key]]
    return found, [report["rank"] for report in found]


def _bad_index(reports: list[Report]) -> Fault | None:
    found, ranks = _having(reports, "index")
    if not found:
        return None
    first = found[0]["index"]
    text = f"{headline(first)}, on {describe_ranks(ranks)}"
    return Fault(Cause(first["kind"]), text, ranks, {"index": first})


def _noted(reports: list[Report]) -> Fault | None:
    found, _ = _having(reports, "notes")
    if not found:
        return None
    cause, text = found[0]["notes"][0]
    ranks = [report["rank"] for report in found if report["notes"][0][0] == cause]
    is_empty = cause == Cause.ZERO_LOSS.value and len(ranks) == len(reports)
    return Fault(Cause(cause), f"{text} on {describe_ranks(ranks)}", ranks, is_empty_step=is_empty)


def _no_supervision(reports: list[Report]) -> Fault | None:
    found, ranks = _having(reports, "unsupervised")
    if len(found) < len(reports):
        return None
    text = "no token was supervised: every label was -100"
    return Fault(Cause.NO_SUPERVISED_TOKEN, text, ranks, is_empty_step=True)


def _bad_loss(reports: list[Report]) -> Fault | None:
    found, ranks = _having(reports, "losses")
    if not found:
        return None
    first = found[0]["losses"][0]
    values = {loss["value"] for report in found for loss in report["losses"]}
    text = f"the loss was {' or '.join(sorted(values))} on {describe_ranks(ranks)}"
    clues = [
        f"{name} was not finite in {_rows(rows)}" for name, rows in first["non_finite_rows"].items()
    ][:2]
    if first["unsupervised_rows"]:
        clues.append(f"no token was supervised in {_rows(first['unsupervised_rows'])}")
    if found[0]["micro_batches"] > 1:
        clues.insert(0, f"micro-batch {first['micro_batch']} of {found[0]['micro_batches']}")
    if clues:
        text += (", " if len(ranks) == 1 else f"; on rank {ranks[0]}, ") + ", ".join(clues)
    losses = [
        {"rank": report["rank"], **loss}
        for report in found[:_MOST_RANKS_DETAILED]
        for loss in report["losses"]
    ]
    lacks_labels = total(reports, "bad_losses_without_labels") == total(reports, "bad_losses")
    return Fault(Cause.LOSS, text, ranks, {"losses": losses}, lacks_labels)


def _bad_gradient(reports: list[Report]) -> Fault:
    key = "parameter_before_clipping"
    key = key if any(report[key] for report in reports) else "parameter"
    found, _ = _having(reports, key)
    # Gradients are reduced before the vote, so those who hold a bad one may not have caused it.
    ranks = [reports[0]["rank"]] if len(reports) == 1 else []
    loss = ", with a finite loss" if total(reports, "micro_batches") else ""
    if not found:
        return Fault(Cause.GRADIENT, f"the gradient norm was not finite{loss}", ranks)
    _, name = min(report[key] for report in found)
    text = f"the gradient of {name} was not finite{loss}"
    return Fault(Cause.GRADIENT, text, ranks, {"parameter": name})


def _rows(rows: list[int]) -> str:
    return describe_ranks(rows).replace("rank", "row")
