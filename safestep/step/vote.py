"""A step's collectives: one sum that only sounds the alarm and, after an alarm, the reports."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from safestep import job
from safestep.comm.voters import Voters, read
from safestep.policy import Policy
from safestep.runtime import has_asked, runtime
from safestep.step.bad_rows import BadRows
from safestep.step.decision import Action, Decision, decide, overflow
from safestep.step.faults import Cause, Report
from safestep.step.gradients import Gradients, Measured, combined_norm, total_norm
from safestep.step.history import History
from safestep.step.index_records import any_excess
from safestep.step.model import GuardedModel
from safestep.step.step import Step
from safestep.step.stop_requests import StopRequests


@dataclass(slots=True)
class Vote:
    step: Step
    gradients: Gradients | None
    voters: Voters
    voters_key: tuple[str, ...]
    device: torch.device
    policy: Policy
    history: History
    # Those of this optimizer, and of the others on the same loss.
    models: Sequence[GuardedModel] = ()
    # The gradients of other optimizers on the same loss. One bad part stops all the updates.
    others: Sequence[Gradients] = ()
    # Whether there are other ranks, which cannot be asked.
    is_isolated: bool = False
    # False if another vote on the same update follows, as with LBFGS.
    is_final: bool = True
    # Whether this rank sounds the alarm only so that all voters hold a health checkup.
    asks_for_checkup: bool = False
    # Why this rank wants the job to stop. It sounds the alarm too, and the step goes ahead.
    stop_causes: Sequence[str] = ()
    # Set by a quiet vote: the ranks' mean gradient norm, if spikes are looked for.
    norm: float = 0.0
    has_gradients: bool = False
    # This rank's gradient norm, still on the device.
    own_norm: Tensor | None = None
    # By time.perf_counter().
    ended_at: float = 0.0
    # Set by an alarm.
    reported_norm: float = 0.0
    all_can_replay: bool = False
    is_checkup: bool = False

    @property
    def sees_final_weights(self) -> bool:
        """Within the step of LBFGS or SAM, the weights are on trial and may be put back."""
        return self.is_final and not (self.gradients is not None and self.gradients.is_spent)

    def hold(self) -> bool:
        """Every voter must call this. If it returns False, all must then compare reports."""
        own, everything = self._norms()
        is_shared = self.history.shared_with in (None, self.voters_key)
        has_news = self.asks_for_checkup or bool(self.stop_causes) or not is_shared
        mine = ballot(self.step, everything, self.device, has_news)
        if self.policy.spike_factor is None:
            total = (
                self.voters.all_reduce_sum(mine, self.device) if self.voters_key else mine.item()
            )
            if 0 < total < math.inf:
                return True
        else:
            own = self._before_clipping(own)
            total, squares = self.voters.all_reduce_sum(with_square(mine, own), self.device)
            if 0 < total < math.inf and self._is_no_spike(squares / self.voters.size):
                return True
        self.reported_norm = self._read_norm(own, everything)
        return False

    def is_quiet(self, early_total: Tensor) -> bool:
        """Whether neither the sum from the backward pass nor this rank's step shows a fault.

        It makes one host read and no collective. The sum has the squared norms too, where each
        rank holds other gradients and spikes are looked for.
        """
        own, everything = self._norms()
        if (
            self.step.is_in_early_vote
            and everything is not None
            and not self.step.has_known_fault()
        ):
            mine = everything.to(self.device, torch.float32)  # the sum has all else
        else:
            mine = ballot(self.step, everything, self.device)
        if self.policy.spike_factor is not None:
            mine = with_square(mine, self._before_clipping(own))
        values, count = read(torch.hstack([mine, early_total.to(mine)])), mine.numel()
        (own_ballot, *own_square), (total, *squares) = values[:count], values[count:]
        if not (own_ballot < math.inf and 0 < total < math.inf):
            return False
        if squares and self.gradients is not None:
            scale = self.gradients.loss_scale() or 1.0
            return self._is_no_spike(squares[0] / self.voters.size / scale**2)
        return not own_square or self._is_no_spike(own_square[0])

    def compare_reports(self, ruined_weights: str | None = None) -> Decision:
        """Every voter must call this. It is for when all know that something is wrong."""
        reports = self.voters.all_gather_json(self._report(ruined_weights), self.device)
        self.all_can_replay = all(report["can_replay"] for report in reports)
        self.is_checkup = any(report["asks_for_checkup"] for report in reports)
        runtime[StopRequests].agree((report["rank"], report["stop_causes"]) for report in reports)
        may_raise = may_end_the_job("max_consecutive_skips", "max_skip_rate")
        decision = decide(reports, self.policy, may_raise)
        is_worth_trying = (
            decision.discards
            and decision.fault is not None
            and decision.fault.cause in (Cause.LOSS, Cause.GRADIENT)
            and not all(math.isfinite(report["norm"]) for report in reports)
            and all(report["can_try"] for report in reports)
        )
        if is_worth_trying:
            decision = self._try_update(decision, reports, may_raise)
        is_lost = decision.discards or decision.action is Action.DROP
        runtime[BadRows].agree(reports, decision.fault if is_lost else None)
        return decision

    def _try_update(self, skip: Decision, reports: list[Report], may_raise: bool) -> Decision:
        """Let an optimizer show whether it deals with non-finite gradients by itself."""
        assert self.gradients is not None and skip.fault is not None
        trial = self.gradients.trial
        assert trial is not None
        outcomes = self.voters.all_gather_json([trial.run(), trial.has_updated], self.device)
        if not all(is_finite for is_finite, _ in outcomes):
            trial.undo()
            return skip
        history = History.from_state(reports[0]["history"])
        if not any(has_updated for _, has_updated in outcomes):
            return overflow(skip.fault, history, self.policy, may_raise)
        history.budget.count_update()
        return Decision(Action.APPLY, history=history)

    def _norms(self) -> tuple[Tensor | None, Tensor | None]:
        """That of this optimizer's gradients, and that of the other optimizers' too."""
        own = None if self.gradients is None or self.gradients.is_spent else self.gradients.norm()
        self.own_norm = own
        self.has_gradients = own is not None or self.step.last_backward is not None
        return own, self._with_others(own) if self.others else own

    def _is_no_spike(self, mean_square: float) -> bool:
        self.norm = math.sqrt(mean_square)
        return self.norm < math.inf and not self.history.spikes.excess(self.norm, self.policy)

    def _read_norm(self, own: Tensor | None, everything: Tensor | None) -> float:
        """Infinite only if some element of a gradient is not finite."""
        if everything is None or everything.isfinite():
            return 0.0 if own is None else float(own)
        assert self.gradients is not None
        is_finite = all(each.has_finite_elements() for each in (self.gradients, *self.others))
        return torch.finfo(torch.float32).max if is_finite else math.inf

    def _with_others(self, own: Tensor | None) -> Tensor | None:
        """One fused pass covers the other optimizers, however many there are."""
        theirs = total_norm([pair[1] for each in self.others for pair in each.by_parameter()])
        return combined_norm([norm for norm in (own, theirs) if norm is not None])

    def _measured(self) -> Measured:
        backward = self.step.last_backward
        return {} if backward is None else backward.norms_before_clipping

    def _before_clipping(self, norm: Tensor | None) -> Tensor | None:
        if norm is None or self.gradients is None or not self._measured():
            return norm
        before = self.gradients.norm_before_clipping(self._measured())
        return norm if before is None else torch.where(before.isfinite(), before, norm).to(norm)

    def _first_of(self, parameters: list[Tensor]) -> tuple[int, str] | None:
        return next(filter(None, (model.first_of(parameters) for model in self.models)), None)

    def _report(self, ruined_weights: str | None) -> Report:
        is_finite = math.isfinite(self.reported_norm)
        every = [] if is_finite or self.gradients is None else [self.gradients, *self.others]
        found = [each.non_finite_parameters(self._measured()) for each in every]
        self.step.forget_cleared_losses()
        trial = None if self.gradients is None or self.others else self.gradients.trial
        # Only the first rank may have read the checkpoint.
        has_loaded = self.history.shared_with not in (None, self.voters_key)
        bad_rows = runtime[BadRows].report(
            self.step, is_finite, has_loaded and self.voters.is_first
        )
        return {
            "rank": job.rank(),
            "bad_rows": bad_rows,
            **self.step.report(is_finite),
            "norm": self.reported_norm,
            "parameter": self._first_of([p for bad, _ in found for p in bad]),
            "parameter_before_clipping": self._first_of([p for _, bad in found for p in bad]),
            "overflow": bool(every) and every[0].can_overflow(),
            "is_skipped_by_stock": bool(every) and every[0].is_skipped_by_stock(),
            "can_try": trial is not None
            and self.policy.on_invalid != "raise"
            and trial.is_possible(),
            "can_replay": any(forward.replay for forward in self.step.forwards),
            "is_isolated": self.is_isolated,
            "asks_for_checkup": self.asks_for_checkup,
            "stop_causes": self.stop_causes,
            "ruined_weights": ruined_weights,
            "history": self.history.state() if self.voters.is_first else None,
        }


def ballot(step: Step, norm: Tensor | None, device: torch.device, has_news: bool = False) -> Tensor:
    """One float32 on the device: not finite after a fault, and 0 if no label was supervised.

    One number and not a flag for each cause, because gloo takes twice as long to add up two.
    """
    one = _one(device)
    if has_news or step.has_known_fault():
        return one * math.nan
    loss = step.loss_magnitude(device)
    if loss is None:
        mine = one + (one if norm is None else norm.to(one))
    elif norm is None:
        mine = loss if step.losses[0].batch.has_labels() else one + loss
    else:
        # Zero times infinity is NaN, so neither factor can hide the other.
        mine = torch.addcmul(loss if step.losses[0].batch.has_labels() else one, loss, norm.to(one))
    excesses: list[Tensor] = []
    for forward in step.forwards:
        excesses += forward.indices.excesses()
    return mine.masked_fill_(any_excess(excesses, device), math.nan) if excesses else mine


def with_square(ballot: Tensor, norm: Tensor | None) -> Tensor:
    square = torch.zeros_like(ballot) if norm is None else norm.to(ballot).square()
    return torch.stack([ballot, square])


def may_end_the_job(*options: str) -> bool:
    """In one process, we do not end a script that never asked for it."""
    return job.world_size() > 1 or has_asked(*options)


@functools.cache
def _one(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones((), dtype=torch.float32, device=device)
