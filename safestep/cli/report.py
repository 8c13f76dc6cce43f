"""``safestep report DIR``: what happened in past runs, from their files alone."""

from __future__ import annotations

import argparse
import json
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safestep.cli.output import show
from safestep.errors import SetupError
from safestep.events.run_log import End, Entry, LoggedRun, Steps, entry_of, read_runs
from safestep.job import describe_ranks
from safestep.policy import Policy
from safestep.text import list_some, one_line
from safestep.watch.restarts import History, join_restarts

FORMAT_VERSION = 1

_ACTIONS = {"skip": "Skipped", "drop": "Dropped a micro-batch", "raise": "Raised"}
_MOST_LISTED = 5
_MOST_UNASKED = 50
# The report gives these keys of an incident in its own words, or once for the run.
_TOLD_KEYS = (
    *("version", "time", "kind", "step", "action", "cause", "ranks", "message", "stacks"),
    *("run", "script", "command", "job_id", "host", "world_size"),
)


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
    histories = join_restarts(runs)
    if arguments.json:
        report = {"version": FORMAT_VERSION, "runs": runs, "histories": histories}
        show(json.dumps(report, indent=2, default=vars))
    elif len(runs) == 1 and (
        runs[0].name == folder.resolve().name or len(runs[0].incidents) <= _MOST_UNASKED
    ):
        show("\n".join(_tell(runs[0], most_incidents=None)))
    elif runs:
        # The tables come last, so that they are what stays on the screen.
        parts = [_tell(run, _MOST_LISTED) for run in runs]
        parts += [*map(_tell_history, histories), _table(runs, folder)]
        show("\n\n".join("\n".join(lines) for lines in parts))
    else:
        show(f"No run has left a record in {folder}.")
    return 0


def _table(runs: list[LoggedRun], folder: Path) -> Iterator[str]:
    rows: list[list[Any]] = [["Started (UTC), id", "Job", "Ranks", "Incidents", "End", "Script"]]
    for run in runs:
        cells = [run.name, run.job_id, run.world_size, len(run.incidents)]
        rows.append([*cells, _tell_end(run.end), run.script])
    yield from _aligned(rows)
    last = shlex.quote(str(folder / runs[-1].name))
    yield f"\nFor all of one run's incidents, name its folder: safestep report {one_line(last)}"


def _tell_history(history: History) -> Iterator[str]:
    attempts = history.attempts
    is_exact = all(attempt.steps_lost is not None for attempt in attempts[:-1])
    total = f"{'' if is_exact else 'at least '}{history.steps_lost}"
    yield f"History of {one_line(history.script or 'a job')}: {len(attempts)} runs"
    rows: list[list[Any]] = [["Run", "From step", "End", "Steps lost"]]
    rows += [[a.run, a.resumed_from, _tell_end(a.end), a.steps_lost] for a in attempts]
    yield from (f"  {line}" for line in _aligned(rows))
    yield f"  Steps lost in all: {total}"


def _aligned(rows: list[list[Any]]) -> Iterator[str]:
    texts = [["-" if cell is None else one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _tell(run: LoggedRun, most_incidents: int | None) -> Iterator[str]:
    size = f", world size {run.world_size}" if run.world_size else ""
    yield f"Run {one_line(run.name)}{size}"
    # run.host has written the first record, and is often a healthy one.
    hosts = run.first_failure.hosts if run.first_failure and (run.world_size or 1) > 1 else []
    host = ("Failed first", list_some(hosts, _MOST_LISTED)) if hosts else ("Host", run.host)
    for label, value in (("Script", run.script), ("Job", run.job_id), host):
        if value:
            yield f"  {label}: {one_line(value)}"
    if (restart := run.restart) is not None:
        step = "" if restart.resumed_from is None else f", from step {restart.resumed_from}"
        yield f"  A restart of {one_line(restart.previous)}{step}"
    if run.end.time is None:
        yield "  End: unknown. It may still be running, or have been killed."
    else:
        yield f"  End: {one_line(_tell_end(run.end))}, at {_clock(run.end.time)}"
    for steps in run.steps:
        yield f"  {one_line(_tell_steps(steps))}"
    if run.stalls:
        awaited = {rank for stall in run.stalls for rank in stall.ranks}
        about = f", awaiting {describe_ranks(awaited)}" if awaited else ""
        yield from _quote(f"Stall warnings: {len(run.stalls)}{about}. The last", run.stalls[-1])
    if run.first_failure is not None:
        yield from _quote("First failure", run.first_failure)
    elif run.victims:
        yield "  No first failure is on record."
    for later in run.later_failures[:_MOST_LISTED]:
        yield "  Also: " + _message(later).partition("\n")[0]
    if len(run.later_failures) > _MOST_LISTED:
        yield f"  And {len(run.later_failures) - _MOST_LISTED} more failures: see --json."
    if run.victims:
        yield f"  Victims of another rank's end: {describe_ranks(run.victims)}"
    for kind, count in run.other_incidents.items():
        yield f"  Incidents of kind {one_line(kind)}: {count}"
    if run.unreadable:
        unreadable = list_some(run.unreadable, _MOST_LISTED)
        yield f"  Damaged or of another version: {one_line(unreadable)}"
    if run.batches:
        yield f"  Saved batches: {one_line(list_some(run.batches, _MOST_LISTED))}"
    shown = run.incidents[:most_incidents]
    if shown:
        is_whole = len(shown) == len(run.incidents)
        yield "  Incidents:" if is_whole else f"  Incidents, {len(shown)} of {len(run.incidents)}:"
    quoted = [run.first_failure, *run.stalls[-1:]]
    for incident in shown:
        yield from (f"    {line}" for line in _tell_incident(incident, quoted))


def _tell_end(end: End) -> str:
    how = {"failed": "failed:", "stopped": "stopped by"}.get(end.how, end.how)
    step = None if end.step is None else f"in step {end.step}"
    return " ".join(filter(None, [how, end.cause, step]))


def _tell_incident(incident: dict[str, Any], quoted: list[Entry | None]) -> Iterator[str]:
    event = entry_of(incident)
    headline, *rest = _message(event).split("\n")
    yield f"{_clock(event.time)}  {headline}"
    if event not in quoted:
        yield from (f"  {line}" for line in rest)
    for key, value in incident.items():
        if key not in _TOLD_KEYS:
            for item in value if isinstance(value, list) else [value]:
                yield one_line(f"  {key}: {_tell_value(item)}")


def _tell_value(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{key}={each}" for key, each in value.items() if each not in ([], {}, None))


def _tell_steps(steps: Steps) -> str:
    text = f"{_ACTIONS.get(steps.action, steps.action)} for {steps.cause}: "
    text += f"{steps.count} {'step' if steps.count == 1 else 'steps'}"
    if steps.first_step is not None:
        span = "" if steps.first_step == steps.last_step else f" to {steps.last_step}"
        text += f" ({steps.first_step}{span})"
    by_rank = [f"{count} from rank {rank}" for rank, count in steps.by_rank.items()]
    return f"{text}; {list_some(by_rank, _MOST_LISTED)}" if by_rank else text


def _quote(title: str, event: Entry) -> Iterator[str]:
    yield f"  {title}, at {_clock(event.time)}:"
    for line in _message(event).split("\n"):
        yield f"    {line}"


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def _message(event: Entry) -> str:
    return event.message.removeprefix("safestep: ")
