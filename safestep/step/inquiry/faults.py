"""Turns all ranks' reports into one fault. Pure, so that every rank finds the same one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from safestep.job import describe_ranks
from safestep.policy import Policy
from safestep.step.indices.ledger import headline

Report = dict[str, Any]
_MOST_RANKS_DETAILED = 8


@dataclass
class Fault:
    cause: str
    text: str
    ranks: list[int] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)


def find_fault(reports: list[Report], norm_is_finite: bool) -> Fault | None:
    """The fault that best explains a bad vote. Causes come before what they lead to."""
    return (
        _bad_index(reports)
        or _noted(reports)
        or _no_supervision(reports)
        or _bad_loss(reports)
        or (None if norm_is_finite else _bad_gradient(reports))
    )


def action_for(
    fault: Fault | None, reports: list[Report], norm_is_finite: bool, policy: Policy
) -> str:
    """One of "apply", "raise", "skip" and "drop"."""
    if fault is None:
        return "apply"
    if fault.cause in ("index", "label"):
        return policy.on_bad_index
    if fault.cause not in ("loss", "gradient", "no_supervised_token"):
        return "skip"
    if policy.on_invalid != "drop":
        return policy.on_invalid
    some_are_left = total(reports, "dropped") < total(reports, "micro_batches")
    all_were_dropped = total(reports, "dropped") == total(reports, "bad_losses")
    can_drop = fault.cause == "loss" and norm_is_finite and some_are_left and all_were_dropped
    return "drop" if can_drop else "skip"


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
    return Fault(first["kind"], text, ranks, {"index": first})


def _noted(reports: list[Report]) -> Fault | None:
    found, _ = _having(reports, "notes")
    if not found:
        return None
    cause, text = found[0]["notes"][0]
    ranks = [report["rank"] for report in found if report["notes"][0][0] == cause]
    return Fault(cause, f"{text} on {describe_ranks(ranks)}", ranks)


def _no_supervision(reports: list[Report]) -> Fault | None:
    found, ranks = _having(reports, "unsupervised")
    if len(found) < len(reports):
        return None
    return Fault("no_supervised_token", "no token was supervised: every label was -100", ranks)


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
    return Fault("loss", text, ranks, {"losses": losses})


def _bad_gradient(reports: list[Report]) -> Fault:
    found, _ = _having(reports, "parameter")
    # Gradients are reduced before the vote, so those who hold a bad one may not have caused it.
    ranks = [reports[0]["rank"]] if len(reports) == 1 else []
    if not found:
        return Fault("gradient", "the gradient norm was not finite, with a finite loss", ranks)
    _, name = min(report["parameter"] for report in found)
    text = f"the gradient of {name} was not finite, with a finite loss"
    return Fault("gradient", text, ranks, {"parameter": name})


def _rows(rows: list[int]) -> str:
    return describe_ranks(rows).replace("rank", "row")
