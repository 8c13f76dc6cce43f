"""Reads a status record, which ``events/progress.py`` has written. Trusts nothing in the file."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from safestep.events import records, state_folder
from safestep.events.run_log import End, as_integer, as_text


class RecordedSave(NamedTuple):
    path: str
    step: int | None
    time: float


class Series(NamedTuple):
    name: str
    model: str
    # The step, the mean since the point before, and the highest value since then.
    points: list[tuple[float, float, float]]


@dataclass
class StatusRecord:
    """docs/contributing/formats.md explains the fields."""

    folder: Path
    working_folder: str
    identity: dict[str, Any]
    pid: int
    process: str
    time: float
    started: float
    began: float
    moved: float
    stall_s: float | None
    step: int | None
    first_step: int | None
    step_offset: int | None
    pace_s: float | None
    skipped: int
    saving_s: float
    evaluation_s: float
    stalled_s: float
    guarded: list[str]
    unguarded: list[str]
    saves: list[RecordedSave]
    curves: list[Series]
    ending: End | None

    def is_alive(self) -> bool | None:
        """``None`` if its process cannot be seen from here, as on another host."""
        here = state_folder.fingerprint(os.getpid()).rpartition(" ")[0]
        if not here or here != self.process.rpartition(" ")[0]:
            return None
        try:
            is_same = state_folder.fingerprint(self.pid) == self.process
            return is_same and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


def read_status(path: Path) -> StatusRecord | None:
    fields = records.read_record(path) if os.path.isfile(path) else None
    folder = None if fields is None else as_text(fields.get("folder"))
    if fields is None or not folder or not _is_path(folder):
        return None
    time, step, ending = fields["time"], as_integer(fields.get("step")), fields.get("ending")
    started, began, moved = (_amount(fields.get(k)) or time for k in ("started", "began", "moved"))
    return StatusRecord(
        folder=Path(folder),
        working_folder=as_text(fields.get("working_folder")) or "",
        identity={k: fields.get(k) for k in ("script", "command", "job_id", "host", "world_size")},
        pid=as_integer(fields.get("pid")) or 0,
        process=as_text(fields.get("process")) or "",
        time=time,
        started=started,
        began=began,
        moved=moved,
        stall_s=_amount(fields.get("stall_s")),
        step=step,
        first_step=as_integer(fields.get("first_step")),
        step_offset=as_integer(fields.get("step_offset")),
        pace_s=_amount(fields.get("pace_s")),
        skipped=as_integer(fields.get("skipped")) or 0,
        saving_s=_amount(fields.get("saving_s")) or 0.0,
        evaluation_s=_amount(fields.get("evaluation_s")) or 0.0,
        stalled_s=_amount(fields.get("stalled_s")) or 0.0,
        guarded=items_of(fields.get("guarded"), str),
        unguarded=items_of(fields.get("unguarded"), str),
        saves=list(filter(None, map(saved_in, items_of(fields.get("saves"), dict)))),
        curves=list(map(_series, items_of(fields.get("curves"), dict))),
        ending=End(str(ending.get("how")), as_text(ending.get("cause")), step, time)
        if isinstance(ending, dict)
        else None,
    )


def saved_in(fields: dict[str, Any], key: str = "path", within: str = "") -> RecordedSave | None:
    """``key`` has the path, and ``within`` is the folder that a relative one starts from."""
    path = as_text(fields.get(key))
    if not path or not _is_path(within + path):
        return None
    if "://" not in path:
        path = os.path.normpath(os.path.join(within, path))
    return RecordedSave(path, as_integer(fields.get("step")), _amount(fields.get("time")) or 0.0)


def items_of(value: Any, kind: type) -> list[Any]:
    return [each for each in value if isinstance(each, kind)] if isinstance(value, list) else []


def _series(fields: dict[str, Any]) -> Series:
    points = [
        (point[0], point[1], point[2])
        for point in items_of(fields.get("points"), list)
        if len(point) > 2 and all(type(n) in (int, float) and abs(n) < 1e100 for n in point)
    ]
    return Series(str(fields.get("name")), str(fields.get("model")), points)


def _amount(value: Any) -> float | None:
    return value if records.is_time(value) else None


def _is_path(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False
