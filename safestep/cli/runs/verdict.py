"""The few lines that a report begins with: how a job ended, what it lost, and what to do."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from safestep.cli.runs import view
from safestep.cli.runs.checkpoint import CheckpointAdvice, choose, good_step
from safestep.cli.runs.costs import Cost, losses_of
from safestep.cli.runs.samples import bad_samples
from safestep.cli.runs.view import Job, RunView
from safestep.cli.runs.words import clock, count, message_of, tell_place, tell_state
from safestep.events.run_log import Entry, entry_of
from safestep.job import describe_ranks
from safestep.text import describe_seconds, list_some

_MOST_LISTED = 5
_WARNINGS = ("health", "evaluation", "memory")


@dataclass
class Summary:
    state: str
    headline: str
    # Each with its label.
    lines: list[tuple[str, str]]
    losses: list[Cost]


def summarize(job: Job) -> Summary:
    run, checkpoint = job.runs[-1], choose(job)
    losses, log = losses_of(job, checkpoint), run.log
    restarts = f", after {count(len(job.runs) - 1, 'restart')}" if job.history else ""
    hosts = log.first_failure.hosts if log.first_failure and (log.world_size or 1) > 1 else []
    ended = f"ended {clock(run.end.time)}" if run.end.time else ""
    lines = [
        ("Run", ", ".join(filter(None, [run.name, tell_place(run), ended]))),
        ("Why", _why(run)),
        ("Failed first", list_some(hosts, _MOST_LISTED) if hosts else ""),
        ("Lost", _tell_losses(job, losses)),
        ("Checkpoint", _tell_checkpoint(run, checkpoint)),
        ("Next", " ".join(_next_steps(job, checkpoint)) or "Nothing."),
    ]
    headline = f"{log.script or 'The job'}: {tell_state(run)}{restarts}"
    return Summary(run.state, headline, [line for line in lines if line[1]], losses)


def _why(run: RunView) -> str:
    log, state = run.log, run.state
    stall = _headline(run, log.stalls[-1]) if log.stalls and run.stalled_now_s else ""
    if state == view.STOPPED:
        stops = [entry_of(each) for each in log.incidents if each.get("kind") == "stop"]
        ranks = {each.ranks[0] for each in log.signals if each.cause == run.end.cause}
        ranks -= set(log.victims)  # the launcher has passed it on to those
        who = describe_ranks(ranks) if ranks else "the job"
        why = _headline(run, stops[-1]) if stops else f"{who} got {run.end.cause}."
        why = "it was interrupted." if run.end.how == "raised" else why
        return f"{why} Before that, {stall}" if stall else why
    if state == view.FAILED and log.end.how == "failed" and log.first_failure:
        return _headline(run, log.first_failure)
    if state == view.FAILED and run.end.cause == view.VANISHED:
        return "rank 0 is gone, as after SIGKILL, a signal that it did not handle, or a lost host."
    if state == view.FAILED:
        return f"the script raised {run.end.cause}."
    if state == view.UNKNOWN:
        return "its end is not on record. It may still be running, or have been killed."
    return stall if state == view.STALLED else ""


def _headline(run: RunView, entry: Entry) -> str:
    line = message_of(entry).partition("\n")[0]
    is_own_count = run.step_offset != 0 and f"step {entry.step}" in line
    return line + " [steps from this start]" * is_own_count


def _tell_losses(job: Job, losses: list[Cost]) -> str:
    parts = [
        f"{count(cost.steps, 'step') if cost.steps else describe_seconds(cost.seconds)} {cost.what}"
        for cost in losses
    ]
    if job.history and any(each.steps_lost is None for each in job.history.attempts[:-1]):
        parts.append("an unknown number of steps taken again")
    if not parts:
        return "nothing" if job.runs[-1].record else "nothing that is on record"
    seconds = sum(cost.seconds for cost in losses)
    is_told = len(losses) == 1 and not losses[0].steps
    return ", ".join(parts) + (
        f" (about {describe_seconds(seconds)})" if seconds and not is_told else ""
    )


def _tell_checkpoint(run: RunView, checkpoint: CheckpointAdvice | None) -> str:
    limit = good_step(run)
    before = "" if limit is None else f" from before the loss rose (step {limit})"
    if checkpoint is None:
        start = f"; this run went on from step {run.steps_before}" if run.steps_before else ""
        return f"none{before} is on record{start}"
    step = None if checkpoint.step is None else f"step {checkpoint.step}"
    facts = ", ".join(filter(None, [step, checkpoint.doubt or "complete"]))
    return f"{checkpoint.path} ({facts})" + (f", the last{before}" if before else "")


def _next_steps(job: Job, checkpoint: CheckpointAdvice | None) -> list[str]:
    run = job.runs[-1]
    steps = []
    again = "start it again" + (" from the checkpoint" if checkpoint else "")
    if good_step(run) is not None:
        steps.append("Go back to before the rise, with a lower learning rate or with clipping.")
    elif run.state == view.FAILED:
        steps.append(f"{_cure(run)}, and {again}.")
    elif run.state == view.STOPPED and run.log.stalls and run.stalled_now_s:
        steps.append(f"See where the ranks had stalled, below, and {again}.")
    elif run.state == view.STOPPED:
        steps.append(f"{again.capitalize()}.")
    elif run.state == view.STALLED:
        steps.append("See in its output where the ranks wait. With stall_limit, a stall ends it.")
    elif run.state == view.UNKNOWN:
        steps.append("Ask the scheduler whether it still runs.")
    if samples := bad_samples(job.runs):
        folder = shlex.quote(str(run.folder.parent if job.history else run.folder))
        steps.append(
            f"Leave out {count(len(samples), 'bad sample')}: safestep report {folder} --samples"
        )
    elif run.state != view.FAILED and (causes := _warnings_of(run)):
        steps.append(f"Read the warnings below: {list_some(causes, _MOST_LISTED)}.")
    elif run.state == view.FINISHED and any(each.skipped for each in job.runs):
        steps.append("See below why steps were skipped.")
    return steps


def _warnings_of(run: RunView) -> list[str]:
    causes = (each.get("cause") for each in run.log.incidents if each.get("kind") in _WARNINGS)
    return list(dict.fromkeys(map(str, causes)))


def _cure(run: RunView) -> str:
    failure, cause = run.log.first_failure, run.end.cause or ""
    if cause in ("SIGKILL", "killed", view.VANISHED):
        return "See in the scheduler's log or in dmesg whether it ran out of memory or time"
    if cause == "silent host":
        return "Have that host checked or leave it out"
    if failure is None or run.log.end.how != "failed":
        return "Fix the error that the job's output shows"
    if cause == "hang" and failure.cause in ("mismatch", "cycle", "departure"):
        return "Make all ranks call the same collectives, as the failure below explains"
    if cause == "hang":
        return "Find what the awaited ranks were doing, below"
    return "Fix the cause of the first failure, below"
