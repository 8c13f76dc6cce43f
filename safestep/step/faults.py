"""Turns all ranks' reports into one fault. Pure, so that every rank finds the same one."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import Any

from safestep.job import describe_ranks
from safestep.step.batch_messages import clues, tell_origin
from safestep.step.index_messages import headline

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
    BAD_SAMPLES = "bad_samples"
    OUT_OF_MEMORY = "out_of_memory"


@dataclass
class Fault:
    cause: Cause
    text: str
    ranks: list[int] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    # Whether there was nothing to learn from, which is no sign that anything is wrong.
    is_empty_step: bool = False
    # Sentences that name the samples at fault.
    origin: str = ""
    # Whether only the loss is not finite, so that stock would make a good update.
    has_sound_gradients: bool = False
    is_skipped_by_stock: bool = False


def find_fault(reports: list[Report], norm: float) -> Fault | None:
    """The fault that best explains a bad vote. Causes come before what they lead to."""
    fault = (
        _ruined_weights(reports)
        or _bad_index(reports)
        or _too_many_bad_samples(reports)
        or _noted(reports)
    )
    if fault is None:
        # Gradients show that another term of the loss had something to learn from.
        has_learnt = 0 < norm < math.inf
        fault = (
            (None if has_learnt else _no_supervision(reports))
            or _bad_loss(reports, norm)
            or (None if math.isfinite(norm) else _bad_gradient(reports))
        )
        if fault is not None:
            fault.is_skipped_by_stock = bool(total(reports, "is_skipped_by_stock"))
    return fault


def total(reports: list[Report], key: str) -> int:
    return sum(report[key] for report in reports)


def _having(reports: list[Report], key: str) -> tuple[list[Report], list[int]]:
    found = [report for report in reports if report[key]]
    return found, [report["rank"] for report in found]


def _ruined_weights(reports: list[Report]) -> Fault | None:
    text = next(filter(None, (report.get("ruined_weights") for report in reports)), None)
    return Fault(Cause.RUINED_WEIGHTS, text, details={"by_update": True}) if text else None


def _bad_index(reports: list[Report]) -> Fault | None:
    found, ranks = _having(reports, "index")
    if not found:
        return None
    first = found[0]["index"]
    text = f"{headline(first)}, on {describe_ranks(ranks)}"
    return _with_batches(Fault(Cause(first["kind"]), text, ranks, {"index": first}), found)


def _too_many_bad_samples(reports: list[Report]) -> Fault | None:
    """It ends the run, so no other note may hide it."""
    cause = Cause.BAD_SAMPLES
    texts = {r["rank"]: text for r in reports for name, text in r["notes"] if name == cause.value}
    if not texts:
        return None
    return Fault(cause, f"{texts[min(texts)]} on {describe_ranks(texts)}", list(texts))


def _noted(reports: list[Report]) -> Fault | None:
    found, _ = _having(reports, "notes")
    if not found:
        return None
    cause, text = found[0]["notes"][0]
    ranks = [report["rank"] for report in found if report["notes"][0][0] == cause]
    # With no gradients on any rank, stock makes no update either.
    is_free = cause in (Cause.ZERO_LOSS.value, Cause.LEFT_EARLY.value) and len(ranks) == len(
        reports
    )
    found = [report for report in found if report["rank"] in ranks]
    text += f" on {describe_ranks(ranks)}"
    if batch := found[0].get("batch"):
        text += _listed(clues(batch), ranks)
    return _with_batches(Fault(Cause(cause), text, ranks, is_skipped_by_stock=is_free), found)


def _no_supervision(reports: list[Report]) -> Fault | None:
    found, ranks = _having(reports, "unsupervised")
    if len(found) < len(reports):
        return None
    text = "no token was supervised: every label was -100"
    fault = Fault(Cause.NO_SUPERVISED_TOKEN, text, ranks, is_empty_step=True)
    return _with_batches(fault, found)


def _bad_loss(reports: list[Report], norm: float) -> Fault | None:
    found, ranks = _having(reports, "losses")
    if not found:
        return None
    first = found[0]["losses"][0]
    values = {loss["value"] for report in found for loss in report["losses"]}
    text = f"the loss was {' or '.join(sorted(values))} on {describe_ranks(ranks)}"
    facts = clues(first)
    if found[0]["micro_batches"] > 1:
        facts.insert(0, f"micro-batch {first['micro_batch']} of {found[0]['micro_batches']}")
    text += _listed(facts, ranks)
    losses = [
        {"rank": report["rank"], **loss}
        for report in found[:_MOST_RANKS_DETAILED]
        for loss in report["losses"]
    ]
    fault = Fault(Cause.LOSS, text, ranks, {"losses": losses}, origin=_origin(first, ranks))
    without_labels = total(reports, "bad_losses_without_labels")
    fault.is_empty_step = without_labels == total(reports, "bad_losses")
    is_unsupervised = without_labels == total(reports, "micro_batches") and not norm
    fault.has_sound_gradients = (
        math.isfinite(norm) and not is_unsupervised and not total(reports, "dropped")
    )
    return fault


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


def _listed(facts: list[str], ranks: list[int]) -> str:
    lead = ", " if len(ranks) == 1 else f"; on rank {ranks[0]}, "
    return lead + ", ".join(facts) if facts else ""


def _with_batches(fault: Fault, found: list[Report]) -> Fault:
    told = [report for report in found[:_MOST_RANKS_DETAILED] if report.get("batch")]
    if batches := [{"rank": r["rank"], **r["batch"]} for r in told if any(r["batch"].values())]:
        fault.details["batches"] = batches
        fault.origin = _origin(found[0].get("batch") or {}, fault.ranks)
    return fault


def _origin(batch: dict[str, Any], ranks: list[int]) -> str:
    return tell_origin(batch, "that batch" if len(ranks) == 1 else f"rank {ranks[0]}'s batch")
