"""The steps and the time that a job has lost, and where all its time went."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from safestep.cli.runs.checkpoint import CheckpointAdvice
from safestep.cli.runs.view import FAILED, STOPPED, Job, RunView
from safestep.events.run_log import as_integer

STALLS, WAITING = "stalled", "waiting for a restart"


class Cost(NamedTuple):
    what: str
    steps: int = 0
    # For steps, it is their number times the pace.
    seconds: float = 0.0


def losses_of(job: Job, checkpoint: CheckpointAdvice | None) -> list[Cost]:
    runs, last = job.runs, job.runs[-1]
    attempts = job.history.attempts if job.history else []
    repeated = [(run, each.steps_lost or 0) for run, each in zip(runs, attempts, strict=False)]
    costs = [
        _unsaved(last, checkpoint),
        _steps("taken again after restarts", repeated),
        _steps("rolled back", [(run, _rolled_back(run)) for run in runs]),
        _steps("skipped", [(run, run.skipped) for run in runs]),
        Cost(STALLS, seconds=sum(map(_stalled_s, runs))),
        Cost(WAITING, seconds=sum(itertools.starmap(_gap_s, itertools.pairwise(runs)))),
    ]
    return [cost for cost in costs if cost.steps or cost.seconds]


def time_spent(job: Job, losses: list[Cost]) -> list[Cost]:
    """Of the runs that have a status record."""
    known = [(run, run.record) for run in job.runs if run.record]
    waits = [cost for cost in losses if not cost.steps]
    others = [
        Cost("saving", seconds=sum(record.saving_s for _, record in known)),
        Cost("evaluation", seconds=sum(record.evaluation_s for _, record in known)),
    ]
    training_s = sum(run.last_time - record.began - _stalled_s(run) for run, record in known)
    training_s = max(0.0, training_s - sum(cost.seconds for cost in others))
    lost_s = min(training_s, sum(cost.seconds for cost in losses if cost.steps))
    parts = [
        Cost("start-up", seconds=sum(record.began - record.started for _, record in known)),
        Cost("steps that were kept", seconds=training_s - lost_s),
        Cost("steps that were lost", seconds=lost_s),
    ]
    return [cost for cost in parts + others + waits if cost.seconds > 0]


def _steps(what: str, counts: list[tuple[RunView, int]]) -> Cost:
    seconds = sum(steps * ((run.record and run.record.pace_s) or 0) for run, steps in counts)
    return Cost(what, sum(steps for _, steps in counts), seconds)


def _unsaved(run: RunView, checkpoint: CheckpointAdvice | None) -> Cost:
    reached = run.job_step(run.end.step)
    if run.state not in (FAILED, STOPPED) or reached is None:
        return Cost("")
    if checkpoint is not None:
        what, kept = "since the checkpoint", checkpoint.step
    else:  # without a status record, nothing is known of its saves
        what, kept = "since this start", (run.steps_before or 0) if run.record else None
    return _steps(what, [(run, 0 if kept is None else max(0, reached - kept))])


def rollbacks_of(run: RunView) -> list[tuple[int, int]]:
    """The step that each left, and the step that it went back to."""
    found = (each for each in run.log.incidents if each.get("kind") == "rollback")
    pairs = (map(as_integer, (each.get("step"), each.get("checkpoint_step"))) for each in found)
    return [(left, target) for left, target in pairs if left is not None and target is not None]


def _rolled_back(run: RunView) -> int:
    return sum(max(0, left - target) for left, target in rollbacks_of(run))


def _stalled_s(run: RunView) -> float:
    # After its last step, a job that ends well may upload for as long as it likes.
    at_end_s = 0.0 if run.end.how == "exited" else run.stalled_now_s
    return run.record.stalled_s + at_end_s if run.record else 0.0


def _gap_s(earlier: RunView, later: RunView) -> float:
    if later.record is None or not earlier.last_time:
        return 0.0
    return max(0.0, later.record.started - earlier.last_time)
