"""After a bad vote: all ranks pool what they saw, find the same fault, and act on it alike."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from safestep import job
from safestep.step.gradients import Gradients
from safestep.step.indices import lookups
from safestep.step.inquiry import faults
from safestep.step.inquiry.announce import announce
from safestep.step.inquiry.faults import Fault, Report
from safestep.step.outcome import Outcome
from safestep.step.voters import Voters

if TYPE_CHECKING:
    from safestep.step.guard import Guard


@dataclass
class Inquiry:
    guard: Guard
    voters: Voters
    gradients: Gradients
    # Several optimizers may step on one loss. Then the first one's outcome binds the others.
    earlier_outcome: Outcome | None

    def hold(self, own_norm: Tensor | None) -> Outcome:
        history, policy = self.guard.history, self.guard.policy
        report = self._report(0.0 if own_norm is None else float(own_norm))
        reports = self.voters.all_gather_json(report, self.guard.models.device())
        # With the first rank's counters, no rank can reach the end of the budget alone.
        history.load(reports[0]["state"], is_shared=True)
        if faults.total(reports, "inherits_skip"):
            self.gradients.discard("inherited")
            return Outcome.SKIP

        norm = math.hypot(*(report["norm"] for report in reports)) / math.sqrt(len(reports))
        fault = faults.find_fault(reports, math.isfinite(norm))
        if fault is not None and fault.cause == "gradient" and faults.total(reports, "overflow"):
            history.budget.count_overflow()
            return Outcome.OVERFLOW
        action = faults.action_for(fault, reports, math.isfinite(norm), policy)
        if action in ("apply", "drop") and (excess := history.spikes.excess(norm, policy)):
            history.spikes.count_spike()
            fault = Fault("spike", f"the gradient norm was {excess:.3g} times its recent median")
            action = "skip"
        if fault is not None:
            return self._act(fault, action, reports, norm)
        if self.earlier_outcome is None:
            history.count_update(norm, policy)
        return Outcome.APPLY

    def _report(self, norm: float) -> Report:
        guard, is_finite = self.guard, math.isfinite(norm)
        bad_parameters = [] if is_finite else self.gradients.non_finite_parameters()
        return {
            "rank": job.rank(),
            **guard.window.report(),
            "index": lookups.training_ledger.first_fault(),
            "norm": norm,
            "parameter": guard.models.first_of(bad_parameters),
            "overflow": not is_finite and self.gradients.can_overflow(),
            "can_replay": bool(guard.window.micro_batches),
            "inherits_skip": self.earlier_outcome is Outcome.SKIP,
            "state": guard.history.state() if self.voters.is_first else None,
        }

    def _act(self, fault: Fault, action: str, reports: list[Report], norm: float) -> Outcome:
        guard, policy, budget = self.guard, self.guard.policy, self.guard.history.budget
        step = guard.step_number()
        if action == "drop":
            counts = {key: faults.total(reports, key) for key in ("dropped", "micro_batches")}
            fault.details.update(counts)
            guard.history.count_update(norm, policy, **counts)
        else:
            budget.count_skip()
        is_discarded = action != "drop" or budget.overrun(policy) is not None
        if is_discarded:
            self.gradients.discard(fault.cause)
            guard.buffers.restore()
        if fault.cause in ("loss", "gradient") and all(r["can_replay"] for r in reports):
            models = guard.models
            guard.diagnosis.locate(fault, guard.window, models.first, self.voters, models.device())
        guard.diagnosis.save_batches(fault, guard.window, step, policy)
        if error := announce(fault, action, step, budget, policy, self.voters):
            raise error
        return Outcome.SKIP if is_discarded else Outcome.APPLY
