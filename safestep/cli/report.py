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
from safestep.cli.runs.view import Job, RunView, jobs_of, recorded_runs, runs_in
from safestep.cli.runs.words import report_command
from safestep.errors import SetupError, require_framework
from safestep.policy import Policy
from safestep.text import one_line
from safestep.watch.restarts import join_restarts

FORMAT_VERSION = 1

_PAGE_START = b"<!doctype html>"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dir", nargs="?", metavar="DIR", help="a log_dir or one run's folder; default: the log_dir"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the report as JSON")
    form.add_argument(
        "--samples", action="store_true", help="print each bad sample once, as JSON lines"
    )
    form.add_argument("--html", metavar="FILE", help="write one page with plots, to open offline")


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
    elif arguments.html is not None:
        if not jobs:
            raise SetupError(f"safestep: {_no_runs(folder)}")
        _write_page(jobs, Path(arguments.html))
    elif jobs:
        show_report(jobs, is_one_run=jobs[0].runs[-1].name == folder.resolve().name)
    else:
        show(_no_runs(folder))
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


def _write_page(jobs: list[Job], path: Path) -> None:
    for module in ("matplotlib", "jinja2"):
        require_framework(module, extra="html", needed_by="report --html")
    from safestep.cli.runs.page import render

    try:
        if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
            with path.open("rb") as file:
                if file.read(len(_PAGE_START)) not in (b"", _PAGE_START):
                    raise SetupError(f"safestep: {_named(path)} is no HTML page, so it is kept.")
        path.write_text(render(jobs), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"safestep: cannot write {_named(path)}: {error.strerror}.") from None
    show(f"Wrote {_named(path)}")


def _no_runs(folder: Path) -> str:
    return f"No run has left a record in {_named(folder)}. {_where_else()}"


def _where_else() -> str:
    text = "A healthy run leaves no folder.\n`safestep status` lists your running and recent jobs."
    for run in recorded_runs()[-1:]:
        text += f" For the latest: {one_line(report_command(run))}"
    return text


def _named(path: Path) -> str:
    return one_line(str(path))
