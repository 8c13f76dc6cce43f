"""``safestep status``: the user's running and recent jobs, healthy ones included."""

from __future__ import annotations

import argparse
import json
import time
from typing import Any

from safestep.cli.output import Screen, show
from safestep.cli.runs.checkpoint import saves_of
from safestep.cli.runs.view import RunView, recorded_runs
from safestep.cli.runs.words import STYLES, clock, report_command, tell_place, tell_state
from safestep.events import state_folder
from safestep.text import describe_seconds, one_line

FORMAT_VERSION = 1

_MOST_ENDED, _MOST_ENDED_IN_JSON = 10, 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the jobs as JSON")


def main(arguments: argparse.Namespace) -> int:
    runs = recorded_runs()
    ended = sorted((run for run in runs if run.is_over), key=_last_written)
    most = _MOST_ENDED_IN_JSON if arguments.json else _MOST_ENDED
    # Those that run come last, so that they are what stays on the screen.
    runs = ended[-most:] + [run for run in runs if not run.is_over]
    if arguments.json:
        show(json.dumps({"version": FORMAT_VERSION, "jobs": list(map(_facts, runs))}, indent=2))
    elif runs:
        screen = Screen()
        for run in runs:
            _tell(screen, run)
            if run is not runs[-1]:
                screen.say()
        screen.show()
    else:
        where = f" in {folder}" if (folder := state_folder.path()) else ""
        show(
            f"No job is on record{where}.\nA job is listed from its first guarded step, if its "
            "rank 0 can write to that folder. XDG_STATE_HOME moves it."
        )
    return 0


def _last_written(run: RunView) -> float:
    return run.record.time if run.record else 0.0


def _facts(run: RunView) -> dict[str, Any]:
    record, saves = run.record, saves_of(run)
    assert record is not None
    return {
        "run": run.name,
        "state": run.state,
        "cause": run.end.cause,
        **{key: getattr(run.log, key) for key in ("script", "job_id", "host", "world_size")},
        "pid": record.pid,
        "guarded": record.guarded,
        "unguarded": record.unguarded,
        "step": run.job_step(run.end.step),
        "counted_from_this_start": run.step_offset is None,
        "seconds_per_step": record.pace_s,
        "skipped": run.skipped,
        "checkpoint": saves[-1]._asdict() if saves else None,
        "started": record.started,
        "updated": run.last_time,
        "folder": str(run.folder),
    }


def _tell(screen: Screen, run: RunView) -> None:
    record, saves = run.record, saves_of(run)
    assert record is not None
    headline = f"{run.log.script or 'A job without a script'}: {tell_state(run)}"
    screen.say(one_line(headline), STYLES.get(run.state))
    seen = f"{'ended' if run.is_over else 'seen'} {_ago(run.last_time)}"
    checkpoint = "none"
    for saved in saves[-1:]:
        step = "" if saved.step is None else f"step {saved.step}, "
        checkpoint = f"{saved.path} ({step}{_ago(saved.time)})"
    rows = [
        ("Run", f"{tell_place(run)}, started {clock(record.started)}, {seen}"),
        *(("Guarded", line) for line in record.guarded or ["nothing"]),
        *(("Not guarded", line) for line in record.unguarded),
        ("Pace", f"{describe_seconds(record.pace_s)} a step" if record.pace_s else None),
        ("Skipped", run.skipped),
        ("Checkpoint", checkpoint),
    ]
    if run.log.incidents or run.log.first_failure:
        rows.append(("More", report_command(run)))
    screen.table(rows, has_heading=False, indent=2)


def _ago(when: float) -> str:
    return f"{describe_seconds(max(1.0, round(time.time() - when)))} ago"
