"""Stops a job that keeps failing at one step. The count lies beside its checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import zlib
from pathlib import Path
from typing import Any

from safestep import job
from safestep.policy import Policy
from safestep.watch import records
from safestep.watch.run_log import read_run

ATTEMPT_FILE = ".safestep-attempt.json"
MOST_FAILURES = 3


def begin_attempt(folder: Path, run_dir: Path, policy: Policy, done: int) -> str | None:
    """Call it on one rank, with the steps ``done``. Returns why the job must not start, if so."""
    path, program = folder / ATTEMPT_FILE, _checksum_of_program(policy)
    last = records.read_record(path) or {}
    step = _failed_step(last) if last.get("program") == program else None
    before = last.get("failures") if last.get("repeated_step") == step else 0
    failures = 0 if step is None else 1 + (before if type(before) is int else 0)
    if failures >= MOST_FAILURES:
        return (
            f"this job has failed in step {step} in each of its last {failures} runs, so it is not "
            f"started again.\n  Find the cause with `safestep report {run_dir.parent}`. To try "
            f"again, change the script or the policy, or delete {path}"
        )
    attempt = {"run_dir": str(run_dir), "program": program, "resumed_from": done}
    with contextlib.suppress(OSError):  # the first save will tell
        folder.mkdir(parents=True, exist_ok=True)
        records.write_record(path, attempt | {"repeated_step": step, "failures": failures})
    return None


def note_failure(folder: Path, step: int | None) -> None:
    """For a ``log_dir`` that does not outlast the restart. Any rank may call it."""
    attempt = records.read_record(folder / ATTEMPT_FILE)
    if attempt is not None and "failed_step" not in attempt:
        with contextlib.suppress(OSError):
            records.write_record(folder / ATTEMPT_FILE, attempt | {"failed_step": step})


def forget_attempts(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / ATTEMPT_FILE).unlink()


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


def _checksum_of_program(policy: Policy) -> int:
    options = dataclasses.asdict(policy)
    for name in ("deadline", "log_dir", "silence", "alert_command"):  # these cure no failure
        del options[name]
    script = b""
    with contextlib.suppress(OSError):
        script = Path(job.identity()["script"] or "").read_bytes()
    return zlib.crc32(ascii(options).encode() + script)
