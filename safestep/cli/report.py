"""``safestep report DIR``: what happened in past runs, from their files alone."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from safestep.errors import SetupError
from safestep.job import describe_ranks
from safestep.policy import Policy
from safestep.watch.records import list_some, printable
from safestep.watch.run_log import Event, Run, Steps, read_runs

FORMAT_VERSION = 1

_ACTIONS = {"skip": "Skipped", "drop": "Dropped a micro-batch", "raise": "Raised"}
_MOST_LISTED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dir", nargs="?", metavar="DIR", help="a log_dir or one run's folder; default: the log_dir"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def main(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.dir or Policy().log_dir)
    try:
        runs = read_runs(folder)
    except OSError as error:
        hint = " A healthy run leaves no folder." if isinstance(error, FileNotFoundError) else ""
        raise SetupError(f"safestep: cannot read {folder}: {error.strerror}.{hint}") from None
    if arguments.json:
        told = [dataclasses.asdict(run) for run in runs]
        text = json.dumps({"version": FORMAT_VERSION, "runs": told}, indent=2)
    else:
        text = "\n\n".join("\n".join(_tell(run)) for run in runs)
    text = printable(text or f"No run has left a record in {folder}.")
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _tell(run: Run) -> Iterator[str]:
    size = f", world size {run.world_size}" if run.world_size else ""
    yield f"Run {_one_line(run.name)}{size}"
    for steps in run.steps:
        yield f"  {_one_line(_tell_steps(steps))}"
    if run.stalls:
        awaited = {rank for stall in run.stalls for rank in stall.ranks}
        about = f", awaiting {describe_ranks(awaited)}" if awaited else ""
        yield from _quote(f"Stall warnings: {len(run.stalls)}{about}. The last", run.stalls[-1])
    if run.first_failure is None:
        yield "  No first failure is on record."
    else:
        yield from _quote("First failure", run.first_failure)
    for later in run.later_failures[:_MOST_LISTED]:
        yield "  Also: " + _message(later).partition("\n")[0]
    if len(run.later_failures) > _MOST_LISTED:
        yield f"  And {len(run.later_failures) - _MOST_LISTED} more failures: see --json."
    if run.victims:
        yield f"  Victims of another rank's end: {describe_ranks(run.victims)}"
    for kind, count in run.other_incidents.items():
        yield f"  Incidents of kind {_one_line(kind)}: {count}"
    if run.unreadable:
        unreadable = list_some(run.unreadable, _MOST_LISTED)
        yield f"  Damaged or of another version: {_one_line(unreadable)}"


def _tell_steps(steps: Steps) -> str:
    text = f"{_ACTIONS.get(steps.action, steps.action)} for {steps.cause}: "
    text += f"{steps.count} {'step' if steps.count == 1 else 'steps'}"
    if steps.first_step is not None:
        span = "" if steps.first_step == steps.last_step else f" to {steps.last_step}"
        text += f" ({steps.first_step}{span})"
    by_rank = [f"{count} from rank {rank}" for rank, count in steps.by_rank.items()]
    return f"{text}; {list_some(by_rank, _MOST_LISTED)}" if by_rank else text


def _quote(title: str, event: Event) -> Iterator[str]:
    yield f"  {title}, at {time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime(event.time))}:"
    for line in _message(event).split("\n"):
        yield f"    {line}"


def _message(event: Event) -> str:
    return event.message.removeprefix("safestep: ")


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")
