"""Puts times, counts and a run's end into words."""

from __future__ import annotations

import shlex
import time

from safestep.cli.runs.view import FAILED, FINISHED, RUNNING, STALLED, STOPPED, VANISHED, RunView
from safestep.events.run_log import Entry
from safestep.text import describe_seconds

STYLES = {
    RUNNING: "bold green",
    FINISHED: "bold green",
    STALLED: "bold yellow",
    STOPPED: "bold yellow",
    FAILED: "bold red",
}
_CAUSES = {
    VANISHED: "killed, with no record of how",
    "KeyboardInterrupt": "Ctrl-C",
    "deadline": "its deadline",
    "memory": "low host memory",
}


def clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def message_of(entry: Entry) -> str:
    return entry.message.removeprefix("safestep: ")


def report_command(run: RunView) -> str:
    return f"safestep report {shlex.quote(str(run.folder))}"


def tell_state(run: RunView) -> str:
    """Such as "failed: SIGKILL in step 14"."""
    state, end = run.state, run.end
    step, cause = run.tell_step(end.step), _CAUSES.get(end.cause or "", end.cause)
    words = {
        STALLED: f"stalled for {describe_seconds(run.stalled_now_s)}",
        STOPPED: f"stopped by {cause}",
        FAILED: f"failed: {cause}",
    }.get(state, state)
    if step and end.cause == VANISHED:
        return f"{words}, last seen in {step}"
    return f"{words} {'at' if state in (RUNNING, FINISHED) else 'in'} {step}" if step else words


def tell_place(run: RunView) -> str:
    """Such as "8 ranks, host node3, job 481516"."""
    log = run.log
    ranks = count(log.world_size, "rank") if log.world_size else None
    host = log.host and f"host {log.host}"
    return ", ".join(filter(None, [ranks, host, log.job_id and f"job {log.job_id}"]))
