"""The dataset rows that ``on_bad_sample="skip"`` leaves out because they are not finite.

A row is listed when a loader has found a NaN or an infinity in it and its batch has then cost a
step. The list travels with the vote's reports and with checkpoints. ``samples/`` acts on it, and
looks at a listed row again each time, so a row that is finite is never left out.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from safestep.step.evidence import NonFiniteRow
from safestep.step.faults import Cause, Fault, Report
from safestep.step.step import Step

_MOST_ROWS = 10_000
# A loader may run a batch or an accumulation window ahead of the model.
_STEPS_UNTIL_A_BATCH_IS_USED = 3
_CAUSES = (Cause.LOSS, Cause.GRADIENT, Cause.LEFT_EARLY, Cause.ZERO_LOSS, Cause.REQUESTED)


class BadRows:
    """One list for the process. Loading an older checkpoint takes nothing off it."""

    def __init__(self) -> None:
        # The flaws, such as "audio is NaN", by the dataset's class and the row.
        self.flaws: dict[tuple[str, int | str], list[str]] = {}
        # The same as JSON. It is replaced and never changed, so saved states can share it.
        self.state: list[dict[str, Any]] = []
        # The flaws that an applied step has had, such as the NaN of a missing label.
        self._harmless: set[tuple[str, str]] = set()
        self._has_suspects = False
        self.steps_to_watch = 0

    def harmful(self, rows: Iterable[NonFiniteRow]) -> list[NonFiniteRow]:
        """The rows, without the flaws that are known to be harmless."""
        narrowed = (
            row._replace(flaws=[f for f in row.flaws if (row.dataset, f) not in self._harmless])
            for row in rows
        )
        return [row for row in narrowed if row.flaws]

    def were_loaded(self, rows: list[NonFiniteRow]) -> None:
        if self.harmful(rows):
            self._has_suspects, self.steps_to_watch = True, _STEPS_UNTIL_A_BATCH_IS_USED

    def step_was_applied(self, step: Step) -> None:
        """Call it while ``steps_to_watch`` is above 0. It reads from the device."""
        self.steps_to_watch -= 1
        for batch in (each.batch for each in step.forwards if each.has_backward):
            if rows := batch.non_finite_rows():
                self._harmless.update((row.dataset, flaw) for row in rows for flaw in row.flaws)
                self._add([])

    def report(self, step: Step, gradients_are_finite: bool, shares_all: bool) -> dict[str, Any]:
        """This rank's part of a vote's reports."""
        rows = []
        if self._has_suspects:
            batches = [batch for _, batch in step.bad_batches()]
            if not batches and (noted := step.noted_batch()):
                batches = [noted]
            elif not batches and not gradients_are_finite:
                batches = [each.batch for each in step.forwards]
            for batch in batches:
                rows += batch.non_finite_rows()
        return {"suspects": [r._asdict() for r in rows], "known": self.state if shares_all else []}

    def agree(self, reports: list[Report], fault: Fault | None) -> None:
        """``fault`` is the one for which the step or a micro-batch was lost, if any."""
        rows = list(reports[0]["bad_rows"]["known"])
        if fault is not None and fault.cause in _CAUSES:
            at_fault = (each for each in reports if not fault.ranks or each["rank"] in fault.ranks)
            rows += [row for report in at_fault for row in report["bad_rows"]["suspects"]]
        if rows:
            self._add([NonFiniteRow(**row) for row in rows])

    def load(self, guard_state: Any) -> None:
        """A damaged entry costs its row one more step, and nothing else."""
        rows = guard_state.get("bad_rows") if isinstance(guard_state, dict) else None
        if isinstance(rows, list):
            sound = filter(_is_sound, rows)
            self._add([NonFiniteRow(each["dataset"], each["row"], each["flaws"]) for each in sound])

    def _add(self, new: list[NonFiniteRow]) -> None:
        flaws: dict[tuple[str, int | str], list[str]] = {}
        for row in self.harmful([*(NonFiniteRow(**each) for each in self.state), *new]):
            if (key := (row.dataset, row.row)) in flaws or len(flaws) < _MOST_ROWS:
                flaws[key] = sorted({*flaws.get(key, ()), *row.flaws})
        self.flaws = flaws
        self.state = [NonFiniteRow(*key, each)._asdict() for key, each in flaws.items()]


def _is_sound(row: Any) -> bool:
    match row:
        case {"dataset": str(), "row": int() | str(), "flaws": [*flaws]}:
            return all(isinstance(each, str) for each in flaws)
    return False
