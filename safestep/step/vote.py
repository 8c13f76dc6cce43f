"""A step's collectives: one sum that only sounds the alarm and, after an alarm, the reports."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from safestep import job
from safestep.policy import Policy
from safestep.recovery.stopping.stop_requests import requests
from safestep.step.decision import APPLY, Decision, decide
from safestep.step.faults import Report
from safestep.step.gradients import Gradients, Measured, combined_norm, total_norm
from safestep.step.history import History
from safestep.step.step import Step
from safestep.step.voters import Voters


@dataclass(slots=True)
class Vote:
    step: Step
    gradients: Gradients | None
    voters: Voters
    device: torch.device
    policy: Policy
    history: History
    name_first_of: Callable[[list[Tensor]], tuple[int, str] | None]
    # The gradients of other optimizers on the same loss. One bad part stops all the updates.
    others: list[Gradients] = field(default_factory=list)
    # Whether there are other ranks, which cannot be asked.
    is_isolated: bool = False
    # Whether this rank sounds the alarm only so that all voters hold a health checkup.
    asks_for_checkup: bool = False
    # Why this rank wants the job to stop. It sounds the alarm too, and the step goes ahead.
    stop_causes: Sequence[str] = ()
    # Says which weights an earlier update has made non-finite. Called only after an alarm.
    find_ruined_weights: Callable[[], str | None] | None = None
    # The voters' key, which takes a while to work out.
    voters_key: tuple[str, ...] = field(init=False)
    # Set by a quiet vote: the ranks' mean gradient norm, if spikes are looked for.
    norm: float = 0.0
    has_gradients: bool = False
    # Set by an alarm.
    all_can_replay: bool = False
    is_checkup: bool = False

    def __post_init__(self) -> None:
        self.voters_key = self.voters.key

    def hold(self) -> Decision:
        """Every voter must call this."""
        own = None if self.gradients is None or self.gradients.is_spent else self.gradients.norm()
        self.has_gradients = own is not None or self.step.last_backward is not None
        everything = self._with_others(own) if self.others else own
        ballot = self._ballot(everything)
        if self.policy.spike_factor is None:
            if 0 < self.voters.all_reduce_sum(ballot, self.device) < math.inf:
                return APPLY
        else:
            own = self._before_clipping(own)
            square = torch.zeros_like(ballot) if own is None else own.to(ballot).square()
            total, squares = self.voters.all_reduce_sum(torch.stack([ballot, square]), self.device)
            if total > 0 and total + squares < math.inf:
                self.norm = math.sqrt(squares / self.voters.size)
                if not self.history.spikes.excess(self.norm, self.policy):
                    return APPLY
        is_finite = everything is None or bool(everything.isfinite())
        return self.compare_reports(
            math.inf if not is_finite else 0.0 if own is None else float(own)
        )

    def compare_reports(self, norm: float = 0.0) -> Decision:
        """Every voter must call this. It is for when all know that something is wrong."""
        reports = self.voters.all_gather_json(self._report(norm), self.device)
        self.all_can_replay = all(report["can_replay"] for report in reports)
        self.is_checkup = any(report["asks_for_checkup"] for report in reports)
        requests.agree((report["rank"], report["stop_causes"]) for report in reports)
        return decide(reports, self.policy)

    def _with_others(self, own: Tensor | None) -> Tensor | None:
        """One fused pass covers the other optimizers, however many there are."""
        theirs = total_norm([pair[1] for each in self.others for pair in each.by_parameter()])
        return combined_norm([norm for norm in (own, theirs) if norm is not None])

    def _ballot(self, norm: Tensor | None) -> Tensor:
        """One float32 on the device: not finite after a fault, and 0 if no label was supervised.

        One number and not a flag for each cause, because gloo takes twice as long to add up two.
        """
        step, one = self.step, _one(self.device)
        is_shared = self.history.shared_with in (None, self.voters_key)
        has_news = self.asks_for_checkup or self.stop_causes
        if step.inherits_skip or step.has_notes() or not is_shared or has_news:
            return one * math.nan
        loss = step.loss_magnitude(self.device)
        base = loss if loss is not None and step.losses[0].batch.has_labels() else one
        # Zero times infinity is NaN, so neither factor can hide the other.
        mine = torch.addcmul(
            base, one if loss is None else loss, one if norm is None else norm.to(one)
        )
        bad_index = step.index_alarm(self.device) if step.forwards else None
        return mine if bad_index is None else mine.masked_fill_(bad_index, math.nan)

    def _measured(self) -> Measured:
        backward = self.step.last_backward
        return {} if backward is None else backward.norms_before_clipping

    def _before_clipping(self, norm: Tensor | None) -> Tensor | None:
        if norm is None or self.gradients is None or not self._measured():
            return norm
        before = self.gradients.norm_before_clipping(self._measured())
        return norm if before is None else torch.where(before.isfinite(), before, norm).to(norm)

    def _report(self, norm: float) -> Report:
        is_finite = math.isfinite(norm)
        every = [] if is_finite or self.gradients is None else [self.gradients, *self.others]
        found = [each.non_finite_parameters(self._measured()) for each in every]
        return {
            "rank": job.rank(),
            **self.step.report(is_finite),
            "norm": norm,
            "parameter": self.name_first_of([p for bad, _ in found for p in bad]),
            "parameter_before_clipping": self.name_first_of([p for _, bad in found for p in bad]),
            "overflow": bool(every) and every[0].can_overflow(),
            "can_replay": any(forward.replay for forward in self.step.forwards),
            "is_isolated": self.is_isolated,
            "asks_for_checkup": self.asks_for_checkup,
            "stop_causes": self.stop_causes,
            "ruined_weights": self.find_ruined_weights and self.find_ruined_weights(),
            "history": self.history.state() if self.voters.is_first else None,
        }


@functools.cache
def _one(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones((), dtype=torch.float32, device=device)
