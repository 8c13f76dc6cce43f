"""A run in which every step was skipped."""

from __future__ import annotations

from safestep import exits
from safestep.events import notices
from safestep.health.check import Check, Moment
from safestep.health.findings import Finding, is_silenced, say
from safestep.runtime import job_has_started, log_dir_for, runtime
from safestep.step.decision import Action
from safestep.step.owners import owners
from safestep.step.vote import may_end_the_job

_FEWEST_SKIPS = 2


class AllSkipped(Check):
    def __init__(self) -> None:
        self.updates = 0
        self._updates_of_others: int | None = None
        self._is_off: bool | None = None
        self._skips = 0
        self._cause = self._log_dir = ""
        self._may_fail = False

    def observe(self, moment: Moment) -> None:
        if self._is_off is None:
            self._is_off = moment.step > 1  # a resumed run has learnt before
        self.updates = moment.updates
        runtime.status.has_updated |= moment.is_update
        fault = moment.decision.fault
        # Stock would have applied a step whose gradients are finite.
        if self.updates or fault is None or fault.has_sound_gradients:
            return
        # Another optimizer may be learning meanwhile.
        before, now = self._updates_of_others, sum(each.updates for each in moment.siblings(self))
        self._is_off |= before is not None and now > before
        self._updates_of_others = now
        self._is_off |= moment.decision.action is Action.RAISE  # that error has said it
        self._skips += 1
        self._cause, self._log_dir = fault.text, log_dir_for(moment.guard.policy)
        # One rank is enough to fail the job, and the launcher cannot end it before it has said why.
        if moment.speaks:
            self._may_fail = (
                may_end_the_job() and exits.is_in_a_script() and not owners.unguarded_optimizers
            )
            exits.at_exit(self._say_at_exit)

    def conclude(self) -> Finding | None:
        """Once, when training ends."""
        is_off, self._is_off = self._is_off or is_silenced(notices.ALL_SKIPPED), True
        if is_off or self.updates or self._skips < _FEWEST_SKIPS:
            return None
        text = (
            f"training ended with no update, as all {self._skips} steps were skipped.\n"
            f"  The last cause: {self._cause}."
        )
        return Finding(notices.ALL_SKIPPED, text)

    def _say_at_exit(self) -> None:
        """A hand-written loop does not show where it ends."""
        if not (job_has_started() and (finding := self.conclude())):
            return
        # In a sweep, another model may have learnt.
        if self._may_fail and not runtime.status.has_updated and exits.fatal_error(None) is None:
            finding.text += " The exit status is 1."
            exits.fail()
        say(finding, None, self._log_dir)
