"""Puts a verdict into words, on one screen however many ranks there are, and reports it once."""

from __future__ import annotations

import textwrap
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safestep.comm.pairwise import NAME_PREFIX
from safestep.diagnostics import quietly
from safestep.events import Event, Show, emit, incidents, records
from safestep.job import describe_ranks
from safestep.text import list_some, one_line
from safestep.timing import Timing
from safestep.watch.advice.causes import advise
from safestep.watch.advice.sides import Advice, call_of, origin_of
from safestep.watch.rounds import Rounds
from safestep.watch.snapshot import (
    CUT_OFF,
    DIED,
    FAILED,
    LEFT,
    LIBRARY,
    STOPPED,
    TIMED_OUT,
    Channel,
    Origin,
    Snapshot,
)
from safestep.watch.verdict import CYCLE, DEPARTURE, MISMATCH, STALL, Verdict, warnings_due

_MOST_ROWS = 8
_WIDTH = 98


class HangReport(NamedTuple):
    message: str
    ranks: list[int]
    step: int | None
    # One rank's stack for each row of the message.
    stacks: dict[str, tuple[str, ...]]
    # Where `ranks` run, and how they ended: a signal, an error, "killed", "left" or "silent".
    culprit_hosts: tuple[str, ...] = ()
    culprit_end: str | None = None

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]

    def as_incident(self, kind: str, cause: str, world_size: int) -> dict[str, Any]:
        return {"kind": kind, "cause": cause, "world_size": world_size, **self._asdict()}


class _Row(NamedTuple):
    what: str
    tensors: str = ""
    line: str = ""
    framework_line: str = ""


def explain(
    verdict: Verdict,
    snapshots: Mapping[int, Snapshot],
    world_size: int,
    never_joined: Collection[int] = (),
) -> HangReport:
    stopped = {r for each in snapshots.values() for r, state in each.neighbours if state == STOPPED}
    advice = Advice([])
    with quietly():  # the verdict stands without it
        advice = advise(verdict, snapshots, world_size, stopped, never_joined)
    culprits = advice.suspects or verdict.culprits
    steps = {each.step for each in snapshots.values() if each.step is not None}
    waiting_steps = [s.step for s in snapshots.values() if s.waiting and s.step is not None]
    step = max(waiting_steps or steps, default=None)

    # Where the user's line is the same everywhere, as with fit(), it tells nothing.
    same_line = len({each.position.line for each in snapshots.values() if each.position.line}) == 1
    rows: dict[_Row, list[int]] = defaultdict(list)
    for rank in range(world_size):
        if rank in snapshots:
            rows[_row(snapshots[rank], verdict, len(steps) > 1, same_line)].append(rank)
        elif rank in never_joined:
            rows[_Row("has not started safestep")].append(rank)
        else:
            rows[_Row("is stopped" if rank in stopped else "gave no answer")].append(rank)
    # Too many rows: keep the largest, and then the culprits'.
    largest, suspects = max(rows, key=lambda row: len(rows[row])), set(culprits)
    shown = sorted(rows, key=lambda row: (row != largest, suspects.isdisjoint(rows[row])))
    shown, hidden = sorted(shown[:_MOST_ROWS], key=rows.__getitem__), shown[_MOST_ROWS:]

    labels = {row: describe_ranks(rows[row], most_spans=3) for row in shown}
    lines = [_headline(verdict, snapshots) + ("" if step is None else f", step {step}")]
    table = _aligned([(labels[row], row.what, row.tensors, row.line) for row in shown])
    for row, text in zip(shown, table, strict=True):
        lines += [text, f"    in {row.framework_line}"] if row.framework_line else [text]
    if hidden:
        lines.append(
            f"and {sum(len(rows[row]) for row in hidden)} ranks in {len(hidden)} other states"
        )
    stacks = {
        labels[row]: snapshots[rows[row][0]].position.stack
        for row in shown
        if rows[row][0] in snapshots
    }
    for sentence in advice.sentences:
        text = sentence.replace("rank", "Rank", 1) if sentence.startswith("rank") else sentence
        lines += textwrap.wrap(
            one_line(text), _WIDTH, break_long_words=False, break_on_hyphens=False
        )
    return HangReport(
        "safestep: " + "\n  ".join(map(one_line, lines)), sorted(culprits), step, stacks
    )


def _headline(verdict: Verdict, snapshots: Mapping[int, Snapshot]) -> str:
    place = ""
    if verdict.channel is not None:
        place = f" at collective {verdict.number} of {_group(verdict.channel)}"
    if verdict.kind == MISMATCH:
        return f"deadlock{place}"
    if verdict.kind == CYCLE:
        return "deadlock across groups: the ranks wait for each other"
    if verdict.kind == STALL:
        return f"no step and no collective on any rank for {verdict.stalled_s:.0f} s"
    waiting = [each for each in snapshots.values() if each.waiting]
    who = describe_ranks((each.rank for each in waiting), most_spans=3)
    whom = describe_ranks(verdict.culprits, most_spans=3) if verdict.culprits else ""
    if verdict.kind == DEPARTURE:
        return f"{whom} {'is' if len(verdict.culprits) == 1 else 'are'} gone, and needed{place}"
    for_whom = f" for {whom}" if whom else ""
    if any(each.ending == TIMED_OUT for each in waiting):
        return f"the timeout struck while {who} waited{for_whom}{place}"
    if any(each.ending for each in waiting):
        return f"the job failed while {who} waited{for_whom}{place}"
    waited_s = max(each.idle_s for each in waiting)
    return (
        f"{who} {'has' if len(waiting) == 1 else 'have'} waited {waited_s:.0f} s{for_whom}{place}"
    )


def _group(channel: Channel) -> str:
    if channel.group.startswith(NAME_PREFIX):
        return channel.group[:48]
    return "the default group" if channel.group == "default" else f"group {channel.group[:12]}"


def _row(snapshot: Snapshot, verdict: Verdict, with_step: bool, same_line: bool) -> _Row:
    what, tensors, line, notes = snapshot.call or "is at work", "", snapshot.position.line, []
    if verdict.kind == STALL and snapshot.resting:
        what = "waits"
    origin = Origin(framework_line=snapshot.evidence.framework_line)
    if snapshot.ending in (LEFT, FAILED, DIED):
        what, tensors = snapshot.ending, snapshot.cause
    elif found := call_of(snapshot, verdict):
        channel, call = found
        what, tensors = call.operation, call.tensors
        if verdict.kind == CYCLE or verdict.channel is None or channel.key != verdict.channel.key:
            what += f" on {_group(channel)}"
        if (known := origin_of(snapshot, channel, call)).kind:
            origin = known
            notes.append(origin.description)
        if origin.line and origin.line != line:
            notes.append(f"now at {line}")
            line = origin.line
        # On gloo, the rank that expected more data than it got does not notice.
        elif not origin.line and not call.pending and snapshot.ending not in (CUT_OFF, TIMED_OUT):
            line = f"and has gone on to {line}"
    elif snapshot.idle_s and any(on.issued and not on.recorded for on in snapshot.channels):
        tensors = f"after {sum(on.issued for on in snapshot.channels)} operations"
    if (gathering := snapshot.position.gathering) and not origin.description.endswith(gathering):
        notes.append(f"gathering {gathering}")
    if with_step and snapshot.step is not None:
        notes.append(f"step {snapshot.step}, {snapshot.phase}")
    if snapshot.ending == CUT_OFF:
        notes.append("a victim: its connection was closed")
    line += f" ({'; '.join(notes)})" if notes else ""
    shows_framework = same_line or origin.kind in (LIBRARY, "")
    return _Row(what, tensors, line, origin.framework_line if shows_framework else "")


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width
        ).rstrip()
        for row in rows
    ]


class Reporter:
    def __init__(self, rounds: Rounds, world_size: int, timing: Timing, log_dir: str) -> None:
        self.log_dir = log_dir
        self._rounds = rounds
        self._world_size = world_size
        self._timing = timing

    @property
    def run_dir(self) -> Path:
        return incidents.run_dir(self.log_dir)

    def claim(self, task: str = "report") -> bool:
        # The store may go with the rank that reports, so the run's folder is told as well.
        return self._rounds.claim(task) and records.claim(self.run_dir, task)

    def explain(
        self, verdict: Verdict, snapshots: Mapping[int, Snapshot], last_line: str = ""
    ) -> HangReport:
        rounds = self._rounds
        report = explain(verdict, snapshots, self._world_size, rounds.never_joined)
        ranks = [rank for rank in report.ranks if rank in rounds.hosts]
        lines = [report.message]
        if rounds.store.lost or not rounds.store_answers:
            lines.append("The job's store does not answer, so no other rank could be asked.")
            beside_store = rounds.store_host.ranks() if rounds.store_host else []
            ranks = [rank for rank in ranks if rank in snapshots or rank in beside_store]
        hosts = sorted({rounds.hosts[rank] for rank in ranks})
        end = next(filter(None, (self._end_of(rank, snapshots) for rank in ranks)), None)
        if hosts and len(set(rounds.hosts.values())) > 1:
            who = describe_ranks(ranks, most_spans=3).capitalize()
            lines.append(one_line(f"{who}: on {list_some(hosts, _MOST_ROWS)}."))
        if end == "killed":
            lines.append("A rank that vanishes and leaves no record was most likely killed.")
        message = "\n  ".join(filter(None, [*lines, last_line]))
        return report._replace(message=message, culprit_hosts=tuple(hosts), culprit_end=end)

    def _end_of(self, rank: int, snapshots: Mapping[int, Snapshot]) -> str | None:
        known = snapshots.get(rank, Snapshot(rank))
        if known.ending in (DIED, FAILED, LEFT):
            return known.cause or ("killed" if known.ending == DIED else known.ending)
        if known.host:  # it has answered
            return None
        endings = {each.ending for each in snapshots.values()}
        # A closed connection shows a kill, unless a long wait for that host came first.
        is_closed = CUT_OFF in endings and TIMED_OUT not in endings
        least_s, name = self._timing.silent_host_s if is_closed else 0, self._rounds.hosts[rank]
        hosts = self._rounds.silent_hosts()
        if any(host.name == name and host.silent_s >= least_s for host in hosts):
            return "silent"
        return "killed" if CUT_OFF in endings else None

    def warn(self, verdict: Verdict, snapshots: Mapping[int, Snapshot]) -> None:
        """If a warning is due, and no other rank has given it."""
        in_order = [snapshots[rank] for rank in sorted(snapshots)]
        waiting = [each for each in in_order if each.waiting]
        waited_s = verdict.stalled_s or max(each.idle_s for each in waiting)
        due = warnings_due(waited_s, self._timing.warn_s)
        first = (waiting or in_order)[0]
        stall = zlib.crc32(repr((first.step, [on.issued for on in first.channels])).encode())
        if due and self._rounds.claim(f"warning-{stall}-{due}"):
            report = self.explain(verdict, snapshots)
            emit(Event(report.message, show=Show.STDERR))
            self._record(report, "stall", verdict.kind)

    def report_hang(self, report: HangReport, verdict: Verdict, idle_s: float) -> None:
        emit(Event(report.message, show=Show.STDERR))
        records.write_error_file(report.message, time.time() - idle_s)
        self._record(report, "hang", verdict.kind if verdict.limit_s is None else "stall_limit")

    def _record(self, report: HangReport, kind: str, cause: str) -> None:
        incident = report.as_incident(kind, cause, self._world_size)
        emit(Event(report.message, show=Show.NOWHERE, incident=incident, log_dir=self.log_dir))
