"""Many incidents, or many ranks, as a few groups."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from safestep.cli.runs.record import items_of
from safestep.cli.runs.view import FAILED, STOPPED, Job, RunView
from safestep.cli.runs.words import tell_state
from safestep.events import records
from safestep.events.run_log import Entry, as_integer, entry_of
from safestep.job import describe_ranks
from safestep.text import list_some
from safestep.watch.source import Line, user_line

_MOST_GROUPS, _MOST_PLACES, _MOST_LISTED = 30, 12, 5
_ACTIONS = {
    "skip": "Skipped",
    "drop": "Dropped a micro-batch",
    "raise": "Raised",
    "warn": "Warned",
}
_VICTIM = "a victim of another rank's end"
_FRAME = re.compile(r"(.*):(\d{1,9}) in (.*)")


class Group(NamedTuple):
    title: str
    # The first few and the last. `left_out` is the number of those between them.
    examples: list[Entry]
    left_out: int


class RankLocation(NamedTuple):
    ranks: str
    what: str
    step: int | None
    line: str


def incident_groups(run: RunView, most_examples: int) -> list[Group]:
    """In the order in which each first happened."""
    by_kind: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    for incident in run.log.incidents:
        if (entry := entry_of(incident)) == run.log.first_failure:
            continue  # which is told by itself
        key = tuple(str(incident.get(name) or "") for name in ("kind", "action", "cause"))
        is_full = len(by_kind) >= _MOST_GROUPS and key not in by_kind
        by_kind[("other incidents", "", "") if is_full else key].append(entry)
    return [
        Group(
            f"{_name(kind, action, cause, run.state == STOPPED)}: {_extent(run, entries)}",
            entries[:-1][: most_examples - 1] + entries[-1:],
            max(0, len(entries) - most_examples),
        )
        for (kind, action, cause), entries in by_kind.items()
    ]


def _name(kind: str, action: str, cause: str, has_stopped: bool) -> str:
    if kind == "hang" and has_stopped:
        return "Ranks cut off by the stop"
    if (kind, cause) == ("hang", "departure"):
        return "Ranks needed one that was gone"
    if (kind, cause) == ("memory", "split"):
        return "Split a micro-batch (only some splits are logged)"
    if kind == "step":
        return f"{_ACTIONS.get(action, action or 'Step')} for {cause}"
    return kind[:1].upper() + kind[1:] + (f" ({cause})" if cause else "")


def _extent(run: RunView, entries: list[Entry]) -> str:
    text = "once" if len(entries) == 1 else f"{len(entries):,} times"
    if steps := [entry.step for entry in entries if entry.step is not None]:
        first, last = run.job_step(min(steps)), run.job_step(max(steps))
        text += f", in step {first}" if first == last else f", in steps {first} to {last}"
    by_rank = Counter(rank for entry in entries for rank in entry.ranks)
    if len(entries) > 1 and len(by_rank) > 1:
        shares = [f"{number} from rank {rank}" for rank, number in by_rank.most_common()]
        ranks = " ranks" * (len(shares) > _MOST_LISTED)
        return f"{text}; {list_some(shares, _MOST_LISTED)}{ranks}"
    return f"{text}; {describe_ranks(by_rank)}" if by_rank else text


def history_rows(job: Job) -> list[tuple[object, ...]]:
    attempts = job.history.attempts if job.history else []
    return [
        (run.name, run.steps_before, tell_state(run), attempt.steps_lost)
        for run, attempt in zip(job.runs, attempts, strict=False)
    ]


def notes_on(run: RunView) -> list[str]:
    log, notes = run.log, []
    if run.step_offset and (log.incidents or log.first_failure):
        notes.append(f"These messages count steps from this start: add {run.step_offset}.")
    if log.victims and not log.first_failure and run.state != STOPPED:
        notes.append(f"No first failure is on record. Victims: {describe_ranks(log.victims)}.")
    if log.batches:
        notes.append(f"Saved batches: {list_some(log.batches, _MOST_LISTED)}")
    if log.unreadable:
        notes.append(f"Damaged or of another version: {list_some(log.unreadable, _MOST_LISTED)}")
    return notes


def places_at_failure(run: RunView) -> list[RankLocation]:
    """Where the ranks were when the run failed, or was stopped without a common last step."""
    if run.state not in (FAILED, STOPPED):
        return []
    ranks: dict[tuple[str, int | None, str], list[int]] = defaultdict(list)
    failures = records.read_failures(run.folder)
    for failure in failures:
        step = run.job_step(as_integer(failure.get("step")))
        # The stack that is stored may end before the script's own line. The message has that.
        line = str(failure.get("message")).partition("\n")[0].partition(", at ")[2]
        ranks[_what_ended(failure), step, line].append(failure["rank"])
    failed = {failure["rank"] for failure in failures}
    for signal in run.log.signals if failures else ():
        if signal.ranks[0] not in failed:
            ranks[f"got {signal.cause}", run.job_step(signal.step), ""] += signal.ranks
    # Those that failed by themselves stay in their order, and the victims' largest groups follow.
    rows = sorted(ranks.items(), key=lambda row: row[0][0].startswith(_VICTIM) and 1 / len(row[1]))
    places = [
        RankLocation(describe_ranks(members, 3), *key) for key, members in rows[:_MOST_PLACES]
    ]
    if others := [rank for _, members in rows[_MOST_PLACES:] for rank in members]:
        places.append(RankLocation(describe_ranks(others, 3), "ended in other places", None, ""))
    # The watchdog has asked all ranks, and has grouped them already.
    for hang in [each for each in run.log.incidents if each.get("kind") in ("hang", "stall")][-1:]:
        stacks = hang.get("stacks")
        if isinstance(stacks, dict) and (hang["kind"] == "hang" or run.stalled_now_s):
            asked = [
                RankLocation(label, "at the watchdog's last look", None, _line_of(stack))
                for label, stack in list(stacks.items())[:_MOST_PLACES]
            ]
            known = {place.ranks for place in places}
            places += [place for place in asked if place.line and place.ranks not in known]
    return places


def _what_ended(failure: dict[str, Any]) -> str:
    if failure.get("victim"):
        what = _VICTIM
    elif failure.get("signal"):
        what = f"died of {failure['signal']}"
    elif failure.get("error"):
        what = f"raised {failure['error']}"
    else:
        what = f"exited with code {failure.get('exit_code')}"
    return f"{what} ({failure['phase']})" if failure.get("phase") else what


def _line_of(stack: Any) -> str:
    frames = filter(None, map(_FRAME.fullmatch, items_of(stack, str)))
    return user_line([Line(frame[1], int(frame[2]), frame[3]) for frame in frames])
