"""A run whose loss has risen for good: where it left its level, and one verdict for all ranks.

Each rank follows its own losses. The first rank's verdict counts, and it reaches the others at a
checkup, which that rank asks for in the next vote.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from safestep.diagnostics import quietly
from safestep.errors import DivergenceError
from safestep.events import Event, emit, notices, progress
from safestep.health.check import Check, Finding, Measurements, Moment, Updates, report
from safestep.health.gradients import HugeGradients, Norm
from safestep.health.tensors import read
from safestep.health.trend import FACTOR_WITH_LABELS, FACTOR_WITHOUT, LEVEL_STEPS, Rise, Trend
from safestep.health.weights import RuinedWeights
from safestep.policy import Policy
from safestep.runtime import log_dir_for, runtime
from safestep.step.decision import APPLY
from safestep.step.faults import Cause
from safestep.step.gradients import local_values

__all__ = ["Course", "Divergence", "Rise"]

READ_EVERY = 32
_MOST_MICRO_BATCHES = 256
_OVERFLOWS_IN_A_ROW = 3
# The places of a step's gradient norms, beside those of its losses, when they are read.
_APPLIED, _UNCLIPPED = -1, -2
_ADVICE = (
    "Unless the data or the objective has changed, go back to a checkpoint from before the rise, "
    "with a lower learning rate or with gradient clipping."
)


class Course:
    """The loss of this process's training, for those who save checkpoints. Free of collectives."""

    def __init__(self) -> None:
        # Rises whenever the checks must begin again.
        self.generation = 0
        self.reset()

    def reset(self) -> None:
        """For the start and the end of a run."""
        # Whether a Run acts on the verdict and tells of it.
        self.is_handled = False
        # Given a verdict's good step, a sentence that names the checkpoint to go back to.
        self.advice: Callable[[int], str] = lambda _: ""
        self._begin_again(None)

    def good_step(self) -> int | None:
        """``None`` while this rank's loss is on its level. It reads from the device."""
        trend = self._read_trend()
        return trend.good_step if trend.is_off or runtime[RuinedWeights].are_in_use else None

    def is_high(self) -> bool:
        """Whether the loss would get a verdict if it stayed here. It reads from the device."""
        return self._read_trend().is_high()

    def where_to_go_back(self) -> str:
        """A sentence that names the last good checkpoint, or "". It reads from the device."""
        with quietly():
            return self.advice(self._read_trend().good_step)
        return ""

    def will_roll_back(self, policy: Policy) -> bool:
        return self.is_handled and policy.on_divergence == "rollback"

    def state(self) -> dict[str, Any]:
        """A little JSON for a checkpoint, as of the last read."""
        # Which of several adversaries a state is of could not be told later.
        return (Trend() if self.check and self.check.has_rival else self._trend()).state()

    def rewind(self, step: int, state: dict[str, Any] | None = None) -> None:
        """Forget the verdict, and all after ``step``. After a restart, pass the saved state."""
        trend = None
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):  # from a file
            trend = Trend.at(step, state or self.state())
        self._begin_again(trend)

    def _read_trend(self) -> Trend:
        if self.check is not None:
            with quietly():
                self.check.read()
        return self._trend()

    def _trend(self) -> Trend:
        return self.check.trend if self.check else self.kept or Trend()

    def _begin_again(self, trend: Trend | None) -> None:
        # Set on all voters in the same step.
        self.verdict: Rise | None = None
        # The last check that saw a loss, and what the next one starts from.
        self.check: Divergence | None = None
        self.kept = trend
        self.generation += 1


class Divergence(Check):
    """The losses and gradient norms wait on the device, and are read together."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self.trend = Trend()
        # Whether another optimizer's loss takes turns with this one, as in a GAN.
        self.has_rival = False
        # A verdict that the other voters have yet to hear, and the error that they all raise.
        self.untold: Rise | None = None
        self.error: DivergenceError | None = None
        self._told: Rise | None = None
        # Each step's losses, and its gradient norms after and before clipping.
        self._unread: list[tuple[int, list[Tensor], list[Tensor | None]]] = []
        self._huge_gradients = HugeGradients()
        self._model_name = ""
        self._generation = self._read_at = self._overflows = 0
        self._micro_batches = self._other_sizes = 0

    def observe(self, moment: Moment) -> Finding | None:
        course = runtime[Course]
        if not moment.is_update:
            return self._observe_skip(moment) if course.check is self else None
        vote, values = moment.vote, []
        for loss in vote.step.losses[:_MOST_MICRO_BATCHES]:
            if loss.value is not None and not loss.dropped:
                values.append(loss.value)
        if not values:
            if moment.updates == LEVEL_STEPS and course.check is None:
                advice = "Under protect(), pass each loss through guard.check()"
                _tell_of_no_effect(moment, f"safestep has seen no loss. {advice}")
            return None
        if course.check is not self:
            self._take_turn(course)
        self._overflows = 0
        backward, norms = vote.step.last_backward, [vote.own_norm]
        if backward is not None:
            norms += [backward.norm_before_clipping]
        if moment.decision is not APPLY and _has_faulty_gradients(moment):
            norms = []
        self._unread.append((moment.step, values, norms))
        if moment.updates < self._read_at:
            return None
        self._follow(moment)
        return self._huge_gradients.finding

    def conclude(self) -> Finding | None:
        """At the end of training, for the steps since the last read."""
        with quietly():
            self.read()
        return self._huge_gradients.finding

    def read(self) -> None:
        steps, self._unread = self._unread, []
        if not steps:
            return
        scalars = {}
        for i, (_, parts, norms) in enumerate(steps):
            scalars.update({(i, j): part for j, part in enumerate(parts)})
            for place, norm in zip((_APPLIED, _UNCLIPPED), norms, strict=False):
                if norm is not None:
                    scalars[i, place] = local_values(norm).detach()
        values = read(scalars)
        self._follow_norms([step[0] for step in steps], values)
        self._follow_losses([step[:2] for step in steps], values)

    def _follow_norms(self, steps: list[int], values: dict[tuple[int, int], float]) -> None:
        norms = []
        for i, step in enumerate(steps):
            applied = values.get((i, _APPLIED), math.nan)
            if not math.isnan(applied):
                norms.append(Norm(step, max(applied, values.get((i, _UNCLIPPED), 0)), applied))
        self._huge_gradients.add(norms)
        progress.note_curve(progress.NORM, self._model_name, [each[:2] for each in norms])

    def _follow_losses(
        self, steps: list[tuple[int, list[Tensor]]], values: dict[tuple[int, int], float]
    ) -> None:
        losses: list[tuple[int, float]] = []
        totals = [
            (step, sum([values[i, j] for j in range(len(parts))]))
            for i, (step, parts) in enumerate(steps)
        ]
        progress.note_curve(progress.LOSS, self._model_name, totals)
        for (step, total), (_, parts) in zip(totals, steps, strict=True):
            # Totals of different numbers of micro-batches may not be comparable.
            self._other_sizes += 1
            if self._other_sizes > LEVEL_STEPS:
                self.trend, self._micro_batches, losses = Trend(self.trend.factor), 0, []
            if self._micro_batches in (0, len(parts)):
                self._micro_batches, self._other_sizes = len(parts), 0
                if math.isfinite(total):  # an empty batch's is not
                    losses.append((step, total))
        self.trend.add(losses)

    def give_up(self, text: str) -> None:
        """Any rank may give this verdict, where a rollback can take the place of an error."""
        with quietly():
            self.read()
        self.untold = Rise(self.trend.good_step, 0, text, {})

    def measure(self, moment: Moment) -> Any:
        rise, self.untold = self.untold, None
        return rise

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        course, policy = runtime[Course], moment.guard.policy
        rise = Rise(*next(iter(measurements.values())))._replace(step=moment.step)
        may_act = not moment.vote.is_isolated
        if may_act:
            course.verdict = rise
            if course.is_handled:
                return None
        text = f"{rise.text} (step {rise.step})."
        if moment.is_reporter and (checkpoint := course.advice(rise.good_step)):
            text += f"\n  {checkpoint}"
        text += f"\n  {_ADVICE}"
        details = {"good_step": rise.good_step, **rise.details}
        if policy.on_divergence == "warn" or not may_act:
            return Finding(notices.DIVERGENCE, text, details=details)
        if policy.on_divergence == "rollback":
            text += "\n  safestep rolls back only under Trainer and Lightning, so it stops here."
        self.error = DivergenceError(f"safestep: {text}", rise.good_step)
        course.rewind(rise.good_step)  # the script may load a checkpoint and go on
        if moment.is_reporter:
            finding = Finding(notices.DIVERGENCE, text, details=details)
            report(finding, moment.step, log_dir_for(policy), is_raised=True)
        return None

    def _take_turn(self, course: Course) -> None:
        if self._generation == course.generation:
            self.has_rival = True
        else:
            self.trend, course.kept = course.kept or Trend(), None
            self._generation, self._unread, self.untold = course.generation, [], None
            self._read_at = self._micro_batches = self._other_sizes = 0
        course.check = self

    def _follow(self, moment: Moment) -> None:
        self._model_name = moment.guard.models[0].name
        has_labels = moment.vote.step.losses[0].batch.has_labels()
        factor = FACTOR_WITH_LABELS if has_labels else FACTOR_WITHOUT
        # Adversaries' losses rise and fall by design.
        self.trend.set_factor(math.inf if self.has_rival else factor)
        if self._read_at:  # the first step only settles the factor
            self.read()
        gap = LEVEL_STEPS if self.trend.is_off else READ_EVERY
        self._read_at = moment.updates + gap - (not self._read_at)
        self._ask_to_tell(moment)
        if self.trend.is_negative:
            why = "its loss has been negative, so a rise cannot be measured against its level"
            _tell_of_no_effect(moment, why)

    def _observe_skip(self, moment: Moment) -> Finding | None:
        fault, policy = moment.decision.fault, moment.guard.policy
        if fault is None or fault.cause not in (Cause.LOSS, Cause.GRADIENT):
            return None
        self._overflows += 1
        if self._overflows == _OVERFLOWS_IN_A_ROW:
            self.read()
            self.trend.add_overflow(moment.step)
            self._ask_to_tell(moment)
        # A verdict needs one more vote, and the one after that would end the job.
        skips = moment.guard.history.budget.state()["charged_in_a_row"]
        is_last_chance = skips == max(policy.max_consecutive_skips - 1, _OVERFLOWS_IN_A_ROW)
        if is_last_chance and runtime[Course].will_roll_back(policy) and moment.is_reporter:
            self.give_up(f"{self._overflows} steps in a row were not finite")
        return self._huge_gradients.finding

    def _ask_to_tell(self, moment: Moment) -> None:
        rise = self.trend.rise
        if moment.is_reporter and rise is not None and rise is not self._told:
            self.untold = self._told = rise


def _tell_of_no_effect(moment: Moment, why: str) -> None:
    if moment.guard.policy.on_divergence != "warn":
        emit(Event(f"on_divergence has no effect on this run: {why}.", notices.UNGUARDED))


def _has_faulty_gradients(moment: Moment) -> bool:
    """Whether an update went ahead with gradients that are known not to be finite."""
    decision, gradients = moment.decision, moment.vote.gradients
    trial = None if gradients is None else gradients.trial
    return bool(decision.overrun or decision.tolerated or (trial and trial.has_updated))
