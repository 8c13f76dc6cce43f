"""Joins the runs of one job into a history, with the steps that each lost."""

from __future__ import annotations

from dataclasses import dataclass

from safestep.events.run_log import End, LoggedRun, Restart


@dataclass
class Attempt:
    run: str
    resumed_from: int | None
    end: End
    # The steps that it began, and that the next run had to take again.
    steps_lost: int | None


@dataclass
class Restarts:
    script: str | None
    attempts: list[Attempt]
    steps_lost: int


def join_restarts(runs: list[LoggedRun]) -> list[Restarts]:
    """One history for each job that was restarted. ``runs`` has the oldest first."""
    following: dict[str, LoggedRun] = {}
    for run in runs:
        if run.restart is not None:
            following.setdefault(run.restart.previous, run)
    later = {following[run.name].name for run in runs if run.name in following}
    histories = []
    for first in runs:
        chain = [] if first.name in later else [first]
        while chain and chain[-1].name in following:
            chain.append(following.pop(chain[-1].name))
        if len(chain) > 1:
            restarts = [*(run.restart for run in chain[1:]), None]
            attempts = list(map(_attempt, chain, restarts))
            total = sum(attempt.steps_lost or 0 for attempt in attempts)
            histories.append(Restarts(first.script, attempts, total))
    return histories


def steps_ahead(run: LoggedRun, restart: Restart) -> int | None:
    """How far ``run`` had come beyond the step from which ``restart`` goes on."""
    own = run.restart or Restart("", first_step=1, resumed_from=0, counts_updates=False)
    if own.resumed_from is None or restart.resumed_from is None or run.end.time is None:
        return None
    if run.end.step is None:  # it ended before its first step
        return own.resumed_from - restart.resumed_from if run.restart else None
    reached = own.resumed_from + run.end.step - own.first_step + 1
    if restart.counts_updates:
        reached -= sum(steps.count for steps in run.steps if steps.action == "skip")
    return reached - restart.resumed_from


def _attempt(run: LoggedRun, restart: Restart | None) -> Attempt:
    ahead = None if restart is None else steps_ahead(run, restart)
    # A survivor may have finished one step more than the rank whose end is on record.
    lost = None if ahead is None else max(ahead, 0)
    return Attempt(run.name, run.restart.resumed_from if run.restart else None, run.end, lost)
