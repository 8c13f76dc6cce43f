"""``safestep doctor``: finds what would crash or hang a job, before it starts."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

from safestep.cli.output import displayable
from safestep.diagnostics import note_swallowed_error
from safestep.doctor.job_setup import MAX_RANKS
from safestep.errors import SafeStepError, SetupError, require_framework
from safestep.policy import Policy
from safestep.text import one_line, printable

if TYPE_CHECKING:
    from safestep.doctor.examination import DoctorReport

FORMAT_VERSION = 1

_SUPPORT = {
    "tested": "tested",
    "between": "between tested releases",
    "newer": "newer than the tested releases",
    "older": "too old",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config = parser.add_mutually_exclusive_group()
    config.add_argument(
        "config",
        nargs="?",
        metavar="CONFIG",
        help="a DeepSpeed config, an Accelerate config, or a YAML file of Trainer's arguments",
    )
    config.add_argument("--deepspeed", metavar="CONFIG", help="the same")
    parser.add_argument(
        "--model", metavar="NAME_OR_DIR", help="a transformers model; no weights are read"
    )
    parser.add_argument("--tokenizer", metavar="NAME_OR_DIR", help="default: the model's own")
    parser.add_argument(
        "--ranks",
        metavar="N",
        type=_rank_count,
        help="on all nodes together; default: the Accelerate config's, or this machine's GPUs",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _rank_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks, such as 8")
    return int(text)


def main(arguments: argparse.Namespace) -> int:
    if arguments.model is not None or arguments.tokenizer is not None:
        require_framework("transformers", extra="transformers", needed_by="doctor --model")
    report = _examine(arguments)
    if arguments.json:
        print(json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(report)}, indent=2))
    else:
        _print_report(report)
    return int(any(finding.severity == "error" for finding in report.findings))


def _examine(arguments: argparse.Namespace) -> DoctorReport:
    try:
        with _stdout_to_stderr():
            from safestep.doctor.examination import examine

            return examine(
                Policy(),
                config_path=arguments.deepspeed if arguments.config is None else arguments.config,
                model=arguments.model,
                tokenizer=arguments.tokenizer,
                ranks=arguments.ranks,
            )
    except SafeStepError:
        raise
    except Exception as error:  # a framework that fails on import, say
        note_swallowed_error()
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        cause = f"{type(error).__name__}: {error} (at {frame.f_code.co_filename}:{line})"
        raise SetupError(f"safestep: the doctor could not finish: {printable(cause)}") from None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """DeepSpeed, and the compiler that it tries on import, write to the descriptor of stdout."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _print_report(report: DoctorReport) -> None:
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, emoji=False)

    def table(headings: list[str], rows: list[list[str]]) -> None:
        grid = Table(*headings, box=None, pad_edge=False)
        for row in rows:
            grid.add_row(*row)
        if rows:
            console.print(grid)
            console.print()

    def say(text: str, style: str | None = None) -> None:
        console.print(displayable(text), style=style, soft_wrap=True)

    table(
        ["Library", "Version", "Integration"],
        [
            [each["name"], each["version"], f"active, {_SUPPORT[each['support']]}"]
            if each["active"]
            else [each["name"], "-", "not installed"]
            for each in report.libraries
        ],
    )
    table(
        ["Group", "Timeout", "From", "On NCCL without safestep"],
        [
            [row["group"], f"{row['seconds']:g} s", row["source"], f"{row['without_safestep']:g} s"]
            for row in report.timeouts
        ],
    )
    known = {name: value for name, value in report.setup.items() if value is not None}
    table(["Set-up", ""], [[name.replace("_", " "), f"{value:,}"] for name, value in known.items()])
    for finding in report.findings:
        say(
            f"{finding.severity}: {finding.name}",
            "red" if finding.severity == "error" else "yellow",
        )
        for text in (f"{finding.problem}.", finding.fix):
            say(f"  {one_line(text)}")
        say("")
    for gap in report.not_checked:
        say(f"Not checked: {gap}.")
    if report.silenced:
        say(f"Silenced: {', '.join(report.silenced)}.")
    errors = sum(finding.severity == "error" for finding in report.findings)
    warnings = len(report.findings) - errors
    say(f"Errors: {errors}. Warnings: {warnings}." if report.findings else "No problem found.")
