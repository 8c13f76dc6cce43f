"""Reads a ``log_dir`` back: what happened in each run. Trusts nothing in the files."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safestep.events import incidents, records, state_folder

# A job that goes on for longer after a signal has not stopped for it.
LONGEST_STOP_S = 600


@dataclass
class Steps:
    """The steps of a run that met one action for one cause."""

    action: str
    cause: str
    count: int
    first_step: int | None
    last_step: int | None
    by_rank: dict[int, int]


@dataclass
class Entry:
    time: float
    kind: str
    cause: str
    ranks: list[int]
    step: int | None
    message: str
    # For a failure: the hosts that it began on, where that is known. They need not have written it.
    hosts: list[str] = field(default_factory=list)
    # For a hang, if its culprit was gone: a signal, an error's type, "killed", "left" or "silent".
    culprit_end: str | None = None


@dataclass
class End:
    """``how`` is "failed", "unknown", or one of those in the ending's file."""

    how: str = "unknown"
    cause: str | None = None
    step: int | None = None
    time: float | None = None


@dataclass
class Restart:
    """How a run took up the work of an earlier one."""

    previous: str
    # The number that this run's records give to its first step.
    first_step: int
    # How many steps the job had behind it, if that is known, and whether that leaves out skips.
    resumed_from: int | None
    counts_updates: bool


@dataclass
class LoggedRun:
    name: str
    world_size: int | None = None
    steps: list[Steps] = field(default_factory=list)
    stalls: list[Entry] = field(default_factory=list)
    first_failure: Entry | None = None
    later_failures: list[Entry] = field(default_factory=list)
    victims: list[int] = field(default_factory=list)
    other_incidents: dict[str, int] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    script: str | None = None
    job_id: str | None = None
    host: str | None = None
    end: End = field(default_factory=End)
    incidents: list[dict[str, Any]] = field(default_factory=list)
    batches: list[str] = field(default_factory=list)
    command: str | None = None
    restart: Restart | None = None
    # The last request to stop that each rank got, the earliest first.
    signals: list[Entry] = field(default_factory=list)

    def learn_from(self, record: dict[str, Any]) -> None:
        self.world_size = as_integer(record.get("world_size")) or self.world_size
        self.script = self.script or as_text(record.get("script"))
        self.command = self.command or as_text(record.get("command"))
        self.job_id = self.job_id or as_text(record.get("job_id"))
        self.host = self.host or as_text(record.get("host"))


def read_runs(folder: Path) -> list[LoggedRun]:
    """``folder`` is a ``log_dir`` or one run's folder. The oldest run comes first."""
    return [read_folder(each) for each in run_folders(folder)]


def run_folders(folder: Path) -> list[Path]:
    return list(filter(_holds_a_run, [folder, *sorted(filter(Path.is_dir, folder.iterdir()))]))


def read_run(folder: Path) -> LoggedRun | None:
    return read_folder(folder) if _holds_a_run(folder) else None


def _holds_a_run(folder: Path) -> bool:
    try:
        files = (folder / incidents.INCIDENT_FILE, folder / records.RESTART_FILE)
        return any(map(Path.is_file, files)) or any(_failure_files(folder))
    except OSError:
        return False


def _failure_files(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.glob(records.FAILURE_FILES)))


def read_folder(folder: Path, state: Path | None = None) -> LoggedRun:
    """``folder`` need not exist. A job passes no ``state`` folder, since a home may hang."""
    run = LoggedRun(folder.resolve().name)
    signals = state_folder.read_signals(state, folder.resolve()).values()
    run.signals = [
        entry_of({**each, "kind": "signal", "ranks": [each["rank"]]}) for each in signals
    ]
    run.signals.sort(key=lambda entry: entry.time)
    steps: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    others: Counter[str] = Counter()
    failures = []
    run.incidents = list(
        incidents.FORMAT.read_lines(folder / incidents.INCIDENT_FILE, run.unreadable)
    )
    for incident in run.incidents:
        run.learn_from(incident)
        entry = entry_of(incident)
        if entry.kind == "step":
            steps[str(incident.get("action")), entry.cause].append(entry)
        elif entry.kind == "stall":
            run.stalls.append(entry)
        elif entry.kind != "hang":
            others[entry.kind] += 1
        if entry.kind == "hang" or incident.get("action") == "raise":
            failures.append(entry)

    for path in _failure_files(folder):
        failure = records.read_failure(path)
        if failure is None:
            run.unreadable.append(path.name)
            continue
        run.learn_from(failure)
        if failure.get("victim"):
            run.victims.append(failure["rank"])
        else:
            failures.append(entry_of(records.as_incident(failure)))

    cut_off = [each for each in failures if _follows_a_signal(each, run.signals)]
    failures = [each for each in failures if each not in cut_off]
    failures += _silent_hosts(run.incidents)
    run.victims.sort()
    run.steps = [_tally(*key, entries) for key, entries in steps.items()]
    run.other_incidents = dict(others)
    if failures:
        run.first_failure, *run.later_failures = sorted(failures, key=_causes_first)
    run.end = _end(folder / records.ENDING_FILE, run, was_cut_off=bool(cut_off))
    run.restart = _restart(folder / records.RESTART_FILE, run)
    run.batches = sorted(path.name for path in folder.glob("batch-*.safetensors"))
    return run


def _follows_a_signal(failure: Entry, signals: list[Entry]) -> bool:
    """Whether it is the hang of ranks whose peers were asked to stop.

    A launcher also sends SIGTERM to the survivors of a failure, but never to its culprit before it.
    """
    culprits = set(failure.ranks)
    # Of a rank that a signal has killed, the sidecar can tell only afterwards.
    late_s = LONGEST_STOP_S if failure.culprit_end == "killed" else 0
    return failure.kind == "hang" and any(
        -late_s <= failure.time - signal.time < LONGEST_STOP_S
        for signal in signals
        if not culprits or signal.ranks[0] in culprits
    )


def _end(path: Path, run: LoggedRun, was_cut_off: bool) -> End:
    end = End()
    if (ending := records.read_record(path)) is not None:
        cause, step = as_text(ending.get("cause")), as_integer(ending.get("step"))
        end = End(str(ending.get("how")), cause, step, ending["time"])
    elif os.path.exists(path):
        run.unreadable.append(path.name)
    stops = [entry_of(each) for each in run.incidents if each.get("kind") == "stop"]
    if stops and end.how in ("exited", "unknown"):
        end = End("stopped", stops[-1].cause, stops[-1].step, stops[-1].time)
    elif signal := next((each for each in run.signals if each.ranks[0] not in run.victims), None):
        is_for_it = end.time is not None and end.time - signal.time < LONGEST_STOP_S
        if was_cut_off or run.victims or (is_for_it and end.how != "raised"):
            step = end.step if signal.step is None else signal.step
            end = End("stopped", signal.cause, step, max(signal.time, end.time or 0))
    failures = [run.first_failure, *run.later_failures] if run.first_failure else []
    if end.how == "exited":  # so the script has caught whatever safestep raised
        failures = [failure for failure in failures if failure.kind in ("hang", "failure")]
    # While a host is only silent, the job may still go on.
    is_over = end.how == "raised" or run.victims or any(each.kind != "host" for each in failures)
    if not failures or not is_over:
        return end
    first = failures[0]
    return End("failed", _cause_of(first), first.step, first.time)


def _cause_of(failure: Entry) -> str:
    cause = failure.culprit_end if failure.kind == "hang" else failure.cause
    if cause in (None, "left"):
        return "hang"
    return "silent host" if cause == "silent" else str(cause)


def _silent_hosts(incidents: list[dict[str, Any]]) -> list[Entry]:
    """Those that never answered again, each at the time of its last answer."""
    silent: list[tuple[bool, Entry]] = []
    for incident in (each for each in incidents if each.get("kind") == "host"):
        entry = entry_of({**incident, "time": incident.get("since", incident.get("time"))})
        if entry.cause == "silent":
            silent.append((incident.get("has_store") is True, entry))
        elif entry.cause == "back":
            silent = [each for each in silent if not set(each[1].hosts) <= set(entry.hosts)]
    # A writer that could not reach the store may itself be the one that was cut off.
    return [entry for has_store, entry in silent if has_store] or [entry for _, entry in silent]


def _restart(path: Path, run: LoggedRun) -> Restart | None:
    record = records.read_record(path) or {}
    previous, first_step = as_text(record.get("previous")), as_integer(record.get("first_step"))
    if previous is None or first_step is None:
        run.unreadable += [path.name] if os.path.exists(path) else []
        return None
    run.learn_from(record)
    resumed_from = as_integer(record.get("resumed_from"))
    return Restart(previous, first_step, resumed_from, record.get("counts_updates") is True)


def _causes_first(failure: Entry) -> tuple[int, float]:
    # A verdict is written after the abort or the timeout that it explains, but a rank's
    # departure is better explained by that rank's own record.
    if failure.kind == "hang":
        return (2 if failure.cause == "departure" or failure.culprit_end else 0), failure.time
    return 1, failure.time


def _tally(action: str, cause: str, entries: list[Entry]) -> Steps:
    numbers = [entry.step for entry in entries if entry.step is not None]
    by_rank = Counter(rank for entry in entries for rank in entry.ranks)
    first, last = min(numbers, default=None), max(numbers, default=None)
    return Steps(action, cause, len(entries), first, last, dict(by_rank.most_common()))


def entry_of(fields: dict[str, Any]) -> Entry:
    when, ranks = fields.get("time"), fields.get("ranks")
    kind, culprit_end = fields.get("kind"), as_text(fields.get("culprit_end"))
    hosts = [fields.get("host")] if kind == "failure" else fields.get("culprit_hosts")
    is_blame = isinstance(hosts, list) and (kind in ("failure", "host") or culprit_end is not None)
    return Entry(
        time=when if records.is_time(when) else 0.0,
        kind=str(kind),
        cause=str(fields.get("cause")),
        ranks=[rank for rank in ranks if type(rank) is int] if isinstance(ranks, list) else [],
        step=as_integer(fields.get("step")),
        message=str(fields.get("message", "")),
        hosts=list(filter(None, map(as_text, hosts or ()))) if is_blame else [],
        culprit_end=culprit_end,
    )


def as_integer(value: Any) -> int | None:
    return value if type(value) is int and abs(value) < 2**63 else None


def as_text(value: Any) -> str | None:
    return value if isinstance(value, str) else None
