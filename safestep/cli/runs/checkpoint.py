"""Which checkpoint a job should go on from, by its recorded saves and by what is on the disk."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safestep.checkpoints.flaws import flaw_of
from safestep.checkpoints.listing import checkpoints_in, folder_of_checkpoints, written_at
from safestep.cli.runs.record import RecordedSave, saved_in
from safestep.cli.runs.view import Job, RunView
from safestep.events.run_log import as_integer

# For the clocks of a host and its file server.
_SKEW_S = 60


class CheckpointAdvice(NamedTuple):
    path: str
    # The job's own, if it is known.
    step: int | None
    # Why it may not do. Empty if it is there and complete.
    doubt: str = ""


def saves_of(run: RunView) -> list[RecordedSave]:
    """With the job's own steps, the oldest first. Only an incident tells of a survivor's save."""
    saves = list(run.record.saves) if run.record else []
    for incident in run.log.incidents:
        is_save = incident.get("kind") == "stop" or incident.get("cause") == "saved"
        if is_save and (saved := _named_in(incident, run)):
            saves.append(saved)
    saves.sort(key=lambda saved: saved.time)
    return [saved._replace(step=run.job_step(saved.step)) for saved in saves]


def _named_in(incident: dict[str, Any], run: RunView) -> RecordedSave | None:
    return saved_in(incident, "checkpoint", within=run.record.working_folder if run.record else "")


def _last_rise(run: RunView) -> dict[str, Any]:
    """The incident of a rise of the loss that no rollback has undone."""
    rises = (each for each in reversed(run.log.incidents) if "good_step" in each)
    last: dict[str, Any] = next(rises, {})
    return {} if last.get("kind") == "rollback" else last


def good_step(run: RunView) -> int | None:
    return run.job_step(as_integer(_last_rise(run).get("good_step")))


def choose(job: Job) -> CheckpointAdvice | None:
    limit = good_step(job.runs[-1])
    # A later save to one path replaces the earlier.
    own = [saved for run in job.runs for saved in saves_of(run)]
    by_path = {saved.path: saved for saved in _resumed_from(job) + own}
    saves = sorted(by_path.values(), key=lambda saved: saved.time, reverse=True)
    if limit is not None:
        saves = [saved for saved in saves if saved.step is not None and saved.step <= limit]
        # The job itself has also seen the checkpoints of runs that left no record.
        if named := _named_in(_last_rise(job.runs[-1]), job.runs[-1]):
            saves.insert(0, by_path.get(named.path, named._replace(step=None)))
    best = None
    for choice in _choices(saves, may_search=limit is None):
        if not choice.doubt or "://" in choice.path:
            return choice
        best = best or choice
    return best


def _resumed_from(job: Job) -> list[RecordedSave]:
    """An earlier run's save of the step that the job went on from, if only one path has that."""
    start = job.runs[0].steps_before
    found = [saved for run in job.earlier for saved in saves_of(run) if saved.step == start]
    return found[-1:] if len({saved.path for saved in found}) == 1 else []


def _choices(saves: list[RecordedSave], may_search: bool) -> Iterator[CheckpointAdvice]:
    for saved in saves:
        yield CheckpointAdvice(saved.path, saved.step, _doubt_about(saved))
    # The script may have renamed what it saved.
    for saved in saves[:1] if may_search else ():
        with contextlib.suppress(OSError):
            for path in checkpoints_in(folder_of_checkpoints(Path(saved.path))):
                if not flaw_of(path) and abs(written_at(path) - saved.time) < _SKEW_S:
                    yield CheckpointAdvice(str(path), None)


def _doubt_about(saved: RecordedSave) -> str:
    if "://" in saved.path:
        return "not checked"
    path = Path(saved.path)
    try:
        if not path.exists():
            return "not found from here"
    except OSError as error:
        return f"not readable from here: {error.strerror}"
    if flaw := flaw_of(path):
        return flaw.text
    return "written again since" if written_at(path) > saved.time + _SKEW_S else ""
