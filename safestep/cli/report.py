"""``safestep report DIR``: how jobs ended and what happened in them, from their files alone."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from safestep.cli.output import displayable, show
from safestep.cli.runs.samples import bad_samples
from safestep.cli.runs.text import show_report
from safestep.cli.runs.view import RunView, jobs_of, recorded_runs, runs_in
from safestep.cli.runs.words import report_command
from safestep.errors import SetupError
from safestep.policy import Policy
from safestep.text import one_line
from safestep.watch.restarts import join_restarts

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dir", nargs="?", metavar="DIR", help="a log_dir or one run's folder; default: the log_dir"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the report as JSON")
    form.add_argument(
        "--samples", action="store_true", help="print each bad sample once, as JSON lines"
    )


def main(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.dir or Policy().log_dir)
    try:
        logged, others = runs_in(folder)
    except OSError as error:
        raise SetupError(f"safestep: cannot read {_named(folder)}: {error.strerror}.") from None
    if arguments.dir and not others and not os.path.lexists(folder):
        raise SetupError(f"safestep: {_named(folder)} does not exist. {_where_else()}")
    jobs = jobs_of(logged, others)
    if arguments.json:
        _show_json(logged)
    elif arguments.samples:
        _show_samples(logged, folder)
    elif jobs:
        show_report(jobs, is_one_run=jobs[0].runs[-1].name == folder.resolve().name)
    else:
        show(f"No run has left a record in {_named(folder)}. {_where_else()}")
    return 0


def _show_json(runs: list[RunView]) -> None:
    told = [vars(run.log) | {"state": run.state, "step_offset": run.step_offset} for run in runs]
    histories = join_restarts([run.log for run in runs])
    report = {"version": FORMAT_VERSION, "runs": told, "histories": histories}
    show(json.dumps(report, indent=2, default=vars))


def _show_samples(runs: list[RunView], folder: Path) -> None:
    if samples := bad_samples(runs):
        show("\n".join(map(json.dumps, samples)))
    else:
        print(displayable(f"No incident in {_named(folder)} names a sample."), file=sys.stderr)


def _where_else() -> str:
    text = "A healthy run leaves no folder.\n`safestep status` lists your running and recent jobs."
    for run in recorded_runs()[-1:]:
        text += f" For the latest: {one_line(report_command(run))}"
    return text


def _named(path: Path) -> str:
    return one_line(str(path))
