"""Stops a job that keeps failing at one step."""

from __future__ import annotations

import dataclasses
import os
import zlib
from pathlib import Path
from typing import Any

import torch

from safestep import job
from safestep.events import records
from safestep.events.run_log import read_run
from safestep.policy import Policy
from safestep.recovery.resuming.job_record import JobRecord, remove_note, write_note

ATTEMPT_FILE = "safestep-attempt.json"
MOST_FAILURES = 3


@dataclasses.dataclass
class Attempts:
    """The count lies under ``log_dir``, or in the checkpoint if a restart has lost that folder."""

    in_log_dir: Path
    checkpoint: Path | None
    # A checksum of all that could mend the job.
    program: int
    # The step in which the run that saved the checkpoint failed, if it was the same program.
    failed_step: int | None
    # What this run puts in its checkpoints.
    record: JobRecord

    def begin(self, run_dir: Path, done: int) -> str | None:
        """Call it on one rank, with the steps ``done``. Returns why the job must not start."""
        path = self._path()
        last = records.read_record(path) or {}
        step = _failed_step(last) if last.get("program") == self.program else None
        step = step if last else self.failed_step
        before = last.get("failures") if last.get("repeated_step") == step else 0
        failures = 0 if step is None else 1 + (before if type(before) is int else 0)
        if failures >= MOST_FAILURES:
            return (
                f"this job has failed in step {step} in each of its last {failures} runs, so it is "
                f"not started again.\n  Find the cause with `safestep report {run_dir.parent}`. To "
                f"try again, change the code, its arguments or the policy, or delete {path}"
            )
        attempt = {"run_dir": str(run_dir), "program": self.program, "resumed_from": done}
        write_note(path, attempt | {"repeated_step": step, "failures": failures})
        return None

    def note_failure(self, step: int | None) -> None:
        """For a ``log_dir`` that does not outlast the restart. Any rank may call it."""
        self.record.failed_step = step
        attempt = records.read_record(path := self._path())
        if attempt is not None and "failed_step" not in attempt:
            write_note(path, attempt | {"failed_step": step})

    def forget(self) -> None:
        remove_note(self._path())

    def _path(self) -> Path:
        if self.in_log_dir.exists() or self.checkpoint is None or not self.checkpoint.is_dir():
            return self.in_log_dir
        return self.checkpoint / ATTEMPT_FILE


def checksum_of_program(policy: Policy, digests: list[str | None]) -> int:
    """``digests`` are those of the job's identity."""
    options = dataclasses.asdict(policy)
    for name in ("deadline", "log_dir", "silence", "alert_command"):  # these cure no failure
        del options[name]
    tuning = sorted(item for item in os.environ.items() if item[0].endswith("_ALLOC_CONF"))
    return zlib.crc32(
        ascii([options, digests, job.world_size(), torch.__version__, tuning]).encode()
    )


def _failed_step(attempt: dict[str, Any]) -> int | None:
    """The run's own records also know of a death that left no survivor."""
    run = read_run(Path(str(attempt.get("run_dir"))))
    if run is not None and run.end.how == "failed":
        step: Any = run.end.step
    elif "failed_step" in attempt:
        step = attempt["failed_step"]
    else:
        return None
    # Loading the next batch, like evaluating, still counts as part of the step before.
    step = attempt.get("resumed_from") if step is None else step
    return step if type(step) is int else None
