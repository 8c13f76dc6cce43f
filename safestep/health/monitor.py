"""Runs one guard's health checks: a look after each vote, and now and then a checkup.

A rank that is due for a checkup asks for it in the vote, so all voters hold it or none does,
whatever their own counts say.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from safestep import exits, job
from safestep.diagnostics import note_swallowed_error, quietly
from safestep.errors import InvalidStepError, SkipBudgetError
from safestep.events import is_silenced, notices, records
from safestep.events.incidents import run_dir
from safestep.health.batches import RepeatingWorkers, SameBatches
from safestep.health.check import NEVER, Check, Finding, Moment, Updates, report
from safestep.health.ddp_errors import ReadyTwice, UnusedParameters
from safestep.health.divergence import Course, Divergence
from safestep.health.evaluation_mode import EvaluationMode
from safestep.health.gradients import LossScale, NewLevel
from safestep.health.host_memory import HostMemory
from safestep.health.learning import AllSkipped, NoGradient, NoOptimizer, StillWeights
from safestep.health.loads import UnloadedWeights
from safestep.health.replicas import PartedReplicas
from safestep.health.schedules import PartialResume, ZeroLearningRate
from safestep.health.slow_rank import SlowRank
from safestep.health.stopping import NoShouldStop
from safestep.health.summed_loss import SummedLoss
from safestep.health.tensors import addresses_in, weights_of
from safestep.health.weights import NonFiniteWeights, RuinedWeights
from safestep.patches import disable_dynamo
from safestep.runtime import log_dir_for, runtime
from safestep.step import phase
from safestep.step.decision import Action, Decision
from safestep.step.faults import Cause, Fault
from safestep.step.guard import Guard, Guards, Observer
from safestep.step.vote import Vote, may_end_the_job

# In updates. The gap doubles from the first checkup until it is the longest.
FIRST_CHECKUP, LONGEST_GAP = 8, 256

# At a checkup, the ranks' measurements are matched by their place here.
_CHECKS: tuple[type[Check], ...] = (
    SlowRank,
    NonFiniteWeights,
    PartedReplicas,
    AllSkipped,
    NoGradient,
    NoOptimizer,
    StillWeights,
    ZeroLearningRate,
    EvaluationMode,
    UnloadedWeights,
    PartialResume,
    SummedLoss,
    NoShouldStop,
    UnusedParameters,
    ReadyTwice,
    SameBatches,
    RepeatingWorkers,
    Divergence,
    NewLevel,
    LossScale,
    HostMemory,
)


class Monitor(Observer):
    def __init__(self) -> None:
        self._updates = Updates()
        self.checks: dict[type[Check], Any] = {kind: kind(self._updates) for kind in _CHECKS}
        self.weights: NonFiniteWeights = self.checks[NonFiniteWeights]
        self.divergence: Divergence = self.checks[Divergence]
        self._next_checkup = FIRST_CHECKUP
        # Until that update, only these checks can be due after a healthy one.
        self._next_due: float = 0
        self._due: list[Check] = []
        self.has_raised = self._goes_on_ruined = runtime[RuinedWeights].are_in_use = False
        # Why the last vote raised, if that was for weights, which may be in another rank's shard.
        self.stopped_for: str | None = None

    def ruined_weights(self, guard: Guard) -> str | None:
        if self._goes_on_ruined:
            return None
        if not runtime[Course].will_roll_back(guard.policy):
            return self.reason_to_stop(guard)
        if text := self.weights.find(guard):
            self.divergence.give_up(text.partition("\n")[0].removesuffix("."))
        return None

    def after_vote(self, guard: Guard, vote: Vote, decision: Decision, step: int) -> None:
        is_update, fault = decision.action in (Action.APPLY, Action.DROP), decision.fault
        self.has_raised |= decision.action is Action.RAISE
        self.stopped_for = fault.text if fault and fault.cause is Cause.RUINED_WEIGHTS else None
        updates, is_counted = self._updates, vote.is_final or not is_update
        if is_update and is_counted:
            updates.count, updates.last_step = updates.count + 1, step
            if updates.count == 1:
                exits.at_exit(_check_weights_at_exit)
        count = updates.count
        moment = Moment(guard, vote, decision, step, is_update, count, _siblings)
        is_healthy = is_update and fault is None and not decision.overrun
        is_routine = is_healthy and count < self._next_due and not vote.is_checkup
        findings = []
        for check in (self._due if is_routine else self.checks.values()) if is_counted else ():
            if check.due_at <= count or not is_healthy:
                try:  # quietly() would take longer than most of these
                    findings.append(check.observe(moment))
                except Exception:
                    note_swallowed_error()
        if decision.tolerated is not None and decision.tolerated.has_sound_gradients:
            findings.append(_frequent_non_finite_loss(decision.tolerated, step))
        if vote.is_checkup:
            checks = list(self.checks.values()) if is_update else [self.divergence]
            findings += self._hold_checkup(moment, checks)
        if is_counted and not is_routine:
            self._sort_checks(count)
        self.is_checkup_due = count + 1 >= self._next_checkup or self.divergence.untold is not None
        # The first update changes the weights that checks start from, and any may clear gradients.
        self.can_wait_for_update = count > 0 and self.checks[NoGradient].due_at == NEVER
        for finding in filter(None, findings):
            if moment.is_reporter:
                report(finding, step, log_dir_for(guard.policy))
        if self.divergence.error is not None:
            error, self.divergence.error, self.has_raised = self.divergence.error, None, True
            if not decision.discards and vote.gradients is not None:
                vote.gradients.discard()
            phase.enter("between steps")
            raise error

    def after_error(self, guard: Guard, error: Exception, roots: Sequence[Tensor] = ()) -> None:
        """Any number of ranks may get here, so the first one speaks."""
        log_dir = log_dir_for(guard.policy)
        for check in self.checks.values():
            with quietly():
                finding = check.explain(guard, error, roots)
                if finding is None or is_silenced(finding.name):
                    continue
                if records.claim(run_dir(log_dir), finding.name):
                    report(finding, runtime.status.step, log_dir)

    def before_save(self, guard: Guard) -> None:
        if text := self.reason_to_stop(guard):
            self._record_stop(guard, Finding(notices.NON_FINITE_WEIGHTS, text))
            raise InvalidStepError(f"safestep: {text}")

    def training_ends(self, guard: Guard) -> None:
        self.read_last_steps(guard)
        self.before_save(guard)
        if finding := self.checks[AllSkipped].conclude():
            if not may_end_the_job():
                return report(finding, runtime.status.step, log_dir_for(guard.policy))
            self._record_stop(guard, finding)
            raise SkipBudgetError(f"safestep: {finding.text}")
        return None

    def read_last_steps(self, guard: Guard) -> None:
        if job.rank() == 0 and (finding := self.divergence.conclude()):
            report(finding, runtime.status.step, log_dir_for(guard.policy))

    def reason_to_stop(self, guard: Guard) -> str | None:
        """Say which weights are ruined, if that must end the job. It reads from the device."""
        text = self.weights.find(guard)
        if text is not None and may_end_the_job():
            advice = runtime[Course].where_to_go_back() or "Go on from the last checkpoint."
            return f"{text}\n  These weights are not saved. {advice}"
        self._goes_on_ruined = text is not None
        if text is not None or runtime[RuinedWeights].are_in_use:
            guards: list[Any] = list(guard.models[0].guards)
            monitors = [self, *(each.observer for each in guards)]
            runtime[RuinedWeights].are_in_use = any(each._goes_on_ruined for each in monitors)
        if text is not None:
            advice = runtime[Course].where_to_go_back()
            text += "\n  Training and saves go on. "
            text += advice or "Rotation spares the last good checkpoint."
            finding = Finding(notices.NON_FINITE_WEIGHTS, text)
            report(finding, runtime.status.step, log_dir_for(guard.policy))
        return None

    def _sort_checks(self, count: int) -> None:
        checks = self.checks.values()
        self._due = [each for each in checks if each.due_at <= count]
        self._next_due = min((each.due_at for each in checks if each.due_at > count), default=NEVER)

    def _hold_checkup(self, moment: Moment, checks: list[Check]) -> list[Finding | None]:
        """Every voter must call this."""
        if moment.is_update and moment.updates >= self._next_checkup:
            self._next_checkup += min(self._next_checkup, LONGEST_GAP)
        mine: list[Any] = [None] * len(checks)
        for place, check in enumerate(checks):
            with quietly():
                mine[place] = check.measure(moment)
        voters = moment.vote.voters
        everyone = voters.all_gather_json(mine, moment.vote.device)
        by_rank = sorted(zip(voters.ranks, everyone, strict=True), key=lambda pair: pair[0])
        findings = []
        for place, check in enumerate(checks):
            told = {rank: each[place] for rank, each in by_rank if each[place] is not None}
            if told := check.follow_up(moment, told):
                with quietly():
                    findings.append(check.judge(moment, told))
        return findings

    def _record_stop(self, guard: Guard, finding: Finding) -> None:
        """Any number of ranks may get here, with no way to ask each other."""
        log_dir, self.has_raised = log_dir_for(guard.policy), True
        with quietly():
            if records.claim(run_dir(log_dir), finding.name):
                report(finding, runtime.status.step, log_dir, is_raised=True)


@disable_dynamo
def check_saved_weights(saved: Any) -> bool:
    """Whether ``saved`` holds a guarded model's weights. Raises if they must not be saved."""
    guards, concerned = runtime[Guards].here(), []
    with quietly():
        addresses = set(addresses_in(saved)) if guards else set()
        for guard in guards if addresses else ():
            if any(each.data_ptr() in addresses for each in weights_of(guard).values()):
                concerned.append(guard)
    for guard in concerned:
        guard.observer.before_save(guard)
    return bool(concerned)


def check_after_failure(guards: list[Guard]) -> None:
    """Raise if a run that has failed must not save its weights. The guards may be closed."""
    for guard in guards:
        monitor = guard.observer
        if isinstance(monitor, Monitor) and (
            text := monitor.stopped_for or monitor.reason_to_stop(guard)
        ):
            raise InvalidStepError(f"safestep: {text}")


def _frequent_non_finite_loss(fault: Fault, step: int) -> Finding:
    text = (
        f"applied step {step}, though {fault.text}. Its gradients are finite, and it is the third "
        "such step in 100, so these steps are now applied as they are without safestep.\n"
        "  A mean over an empty selection, such as a rare task's rows, gives such a loss."
    )
    return Finding(notices.NON_FINITE_LOSS, text, fault.ranks)


def _siblings(check: Check) -> Iterator[Any]:
    for guard in runtime[Guards].here():
        monitor = guard.observer
        if isinstance(monitor, Monitor) and monitor.checks[type(check)] is not check:
            yield monitor.checks[type(check)]


def _check_weights_at_exit() -> None:
    """A hand-written loop does not show where it ends. After an error the device may be stuck."""
    if job.rank() != 0:
        return
    has_failed = exits.fatal_error(None) is not None
    for guard in runtime[Guards].by_optimizer.values():
        monitor = guard.observer
        if not isinstance(monitor, Monitor) or (has_failed and guard.plan.device.type != "cpu"):
            continue
        monitor.read_last_steps(guard)
        if not (has_failed or monitor.has_raised) and (text := monitor.weights.find(guard)):
            finding = Finding(notices.NON_FINITE_WEIGHTS, text)
            report(finding, runtime.status.step, log_dir_for(guard.policy))
