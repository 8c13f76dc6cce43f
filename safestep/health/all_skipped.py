"""A run in which every step was skipped."""

from __future__ import annotations

from safestep import exits, notices
from safestep.health.check import Check, Moment
from safestep.health.findings import Finding, is_silenced, say
from safestep.runtime import job_has_started, log_dir_for
from safestep.step.decision import Action

_FEWEST_SKIPS = 2


class AllSkipped(Check):
    def __init__(self) -> None:
        self.updates = 0
        self._updates_of_others: int | None = None
        self._is_off: bool | None = None
        self._skips = 0
        self._cause = self._log_dir = ""

    def observe(self, moment: Moment) -> None:
        if self._is_off is None:
            self._is_off = moment.step > 1  # a resumed run has learnt before
        self.updates = moment.updates
        if self.updates or (fault := moment.decision.fault) is None:
            return
        # Another optimizer may be learning meanwhile.
        before, now = self._updates_of_others, sum(each.updates for each in moment.siblings(self))
        self._is_off |= before is not None and now > before
        self._updates_of_others = now
        self._is_off |= moment.decision.action is Action.RAISE  # that error has said it
        self._skips += 1
        self._cause, self._log_dir = fault.text, log_dir_for(moment.guard.policy)
        if moment.speaks:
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
        if job_has_started() and (finding := self.conclude()):
            say(finding, None, self._log_dir)
