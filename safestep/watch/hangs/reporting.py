"""Tells of a verdict once for the whole job: on stderr, in the incident log and to the launcher."""

from __future__ import annotations

import time
import zlib
from collections.abc import Mapping
from pathlib import Path

from safestep.events import incidents, records
from safestep.watch.hangs.explain import Report, explain
from safestep.watch.hangs.pace import Pace
from safestep.watch.hangs.rounds import Rounds
from safestep.watch.hangs.snapshot import Snapshot
from safestep.watch.hangs.verdict import Verdict

Snapshots = Mapping[int, Snapshot]


class Reporter:
    def __init__(self, rounds: Rounds, world_size: int, pace: Pace, log_dir: str) -> None:
        self.log_dir = log_dir
        self._rounds = rounds
        self._world_size = world_size
        self._pace = pace

    @property
    def run_dir(self) -> Path:
        return incidents.run_dir(self.log_dir)

    def claim(self, task: str = "report") -> bool:
        # The store may go with the rank that reports, so the run's folder is told as well.
        return self._rounds.claim(task) and records.claim(self.run_dir, task)

    def explain(self, verdict: Verdict, snapshots: Snapshots, last_line: str = "") -> Report:
        report = explain(verdict, snapshots, self._world_size)
        return report._replace(message=f"{report.message}\n  {last_line}") if last_line else report

    def warn(self, verdict: Verdict, snapshots: Snapshots) -> None:
        """If a warning is due, and no other rank has given it."""
        in_order = [snapshots[rank] for rank in sorted(snapshots)]
        waiting = [each for each in in_order if each.waiting]
        due = self._pace.warnings_due(verdict.stalled_s or max(each.idle_s for each in waiting))
        first = (waiting or in_order)[0]
        stall = zlib.crc32(repr((first.step, [on.issued for on in first.channels])).encode())
        if due and self._rounds.claim(f"warning-{stall}-{due}"):
            report = self.explain(verdict, snapshots)
            records.say(report.message)
            self._record(report, "stall", verdict.kind)

    def report_hang(self, report: Report, verdict: Verdict, idle_s: float) -> None:
        records.say(report.message)
        records.write_error_file(report.message, time.time() - idle_s)
        self._record(report, "hang", verdict.kind if verdict.limit_s is None else "stall_limit")

    def _record(self, report: Report, kind: str, cause: str) -> None:
        incidents.record(self.log_dir, report.as_incident(kind, cause, self._world_size))
