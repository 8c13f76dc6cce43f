"""Finds the checkpoints that may be this job's, and reads whose they are."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safestep.checkpoints.listing import newest_first
from safestep.errors import SetupError
from safestep.events.formats import Format
from safestep.recovery.resuming.job_record import JobRecord, Unrecorded
from safestep.recovery.resuming.volatile import Volatile
from safestep.text import printable

# What release 0.2.0 wrote beside the checkpoints.
_RUNS_FILE, _ATTEMPT_FILE = ".safestep-runs.json", ".safestep-attempt.json"
_RUNS_FORMAT = Format(1)
_MOST_OTHER_FOLDERS, _MOST_IN_ANOTHER_FOLDER = 64, 8


@dataclasses.dataclass
class Found:
    path: Path
    record: JobRecord
    # Whether it lies in a folder that this start saves to.
    is_at_home: bool
    # Release 0.2.0 told jobs apart by the number of the call alone.
    goes_by_call: bool = False


@dataclasses.dataclass
class Search:
    """Where one call of ``train()`` or ``fit()`` saves, and how its checkpoints are read."""

    homes: list[str]
    name: re.Pattern[str]
    # None for a checkpoint from which training cannot go on.
    read: Callable[[Path], JobRecord | Unrecorded | None]
    # The argument with which a script names a checkpoint.
    keyword: str
    # A folder in which a logger makes a new one for each start.
    versions_in: str | None = None
    # Where release 0.2.0 saved, if not in the first home.
    old_home: str | None = None
    # Whether the framework saves into the homes by itself, and not only at a stop.
    saves_often: bool = True
    # Whether it writes over another job's checkpoints there, or rotates them away.
    overwrites: bool = False

    def pattern(self) -> str:
        """The first home, with ``*`` for what another start of the job would name otherwise."""
        home = self.homes[0]
        if self.versions_in is not None:
            home = os.path.join(self.versions_in, "*", "checkpoints")
        return Volatile().in_folder(os.path.abspath(home))

    def find(self, may_look_up: bool = True) -> list[Found]:
        """Newest first.

        Without ``may_look_up``, it opens only folders that a listing has shown. NFS would go on
        denying that a folder exists after another host has made it.
        """
        homes = {os.path.abspath(home): Path(home) for home in self.homes}
        found, unrecorded = [], {}
        for home in (homes[each] for each in homes if may_look_up or _matching(each, False)):
            for path in self.listed(home):
                if isinstance(record := self.read(path), JobRecord):
                    found.append(Found(path, record, is_at_home=True))
                elif record is not None:
                    unrecorded[path] = record
        pattern = self.pattern()
        place = checksum_of_path(pattern)
        others = [each for each in _matching(pattern, may_look_up) if each not in homes]
        others += [str(self._aside() / name) for name in self._jobs_set_aside(may_look_up)]
        for folder in sorted(others, key=_changed_at)[-_MOST_OTHER_FOLDERS:]:
            for path in self.listed(Path(folder))[:_MOST_IN_ANOTHER_FOLDER]:
                if isinstance(record := self.read(path), JobRecord) and record.place == place:
                    found.append(Found(path, record, is_at_home=False))
        if may_look_up:
            found += self._identify(unrecorded, found)
        return sorted(found, key=lambda each: each.record.order, reverse=True)

    def listed(self, folder: Path) -> list[Path]:
        """By time, newest first."""
        paths = (folder / name for name in _names(str(folder)) if self.name.fullmatch(name))
        return sorted(paths, key=_changed_at, reverse=True)

    def set_aside(self, checkpoint: Path, job_id: str) -> Path | None:
        """Move a checkpoint out of the framework's reach, to where :meth:`find` also looks."""
        target = self._aside() / job_id / checkpoint.name
        with contextlib.suppress(OSError):  # another host that shares the disk may be quicker
            target.parent.mkdir(parents=True, exist_ok=True)
            checkpoint.rename(target)
        if os.path.exists(target) and not os.path.exists(checkpoint):
            return target
        with contextlib.suppress(OSError):
            target.parent.rmdir()
            self._aside().rmdir()
        return None

    def _aside(self) -> Path:
        """Beside the home, since a script may take each name within it for a checkpoint's."""
        return Path(os.path.realpath(self.homes[0]) + "-unfinished")

    def _jobs_set_aside(self, may_look_up: bool) -> list[str]:
        is_there = self.overwrites and _matching(str(self._aside()), may_look_up)
        return _names(str(self._aside())) if is_there else []

    def _identify(self, unrecorded: dict[Path, Unrecorded], recorded: list[Found]) -> list[Found]:
        """Make up records for the checkpoints of stock and of release 0.2.0."""
        home, homes = Path(self.old_home or self.homes[0]), set(map(os.path.abspath, self.homes))
        runs = _read_runs(home)
        for folder in {os.path.abspath(home), *runs["folders"]} - homes:
            for path in self.listed(Path(folder)):
                if isinstance(record := self.read(path), Unrecorded) and record.has_position:
                    unrecorded[path] = record
        owners = _owners(list(unrecorded), runs)
        taken_over = {each.record.call for each in recorded if each.is_at_home}
        found = []
        for age, path in enumerate(newest_first(owners)):
            (call, named), (has_position, is_unfinished) = owners[path], unrecorded[path]
            is_last_call = call == runs["current"][0]
            is_unfinished |= has_position and os.path.exists(home / _ATTEMPT_FILE)
            record = JobRecord(f"unnamed-{call}", None, call=call, generation=-1, step=-age)
            record.is_final = not (is_unfinished and is_last_call)
            record.origin = named and [checksum_of_path(named), None]
            record.earlier_calls = [[f"unnamed-{each}", {}] for each in range(call)]
            if call not in taken_over or any(each.record.id == record.id for each in recorded):
                found.append(
                    Found(path, record, os.path.abspath(path.parent) in homes, has_position)
                )
        return found

    def forget_old_attempt(self) -> None:
        with contextlib.suppress(OSError):
            Path(self.old_home or self.homes[0], _ATTEMPT_FILE).unlink()


def checksum_of_path(path: str) -> int:
    """A URL's login and query are no part of it."""
    text = Volatile().in_setting(path) if "://" in path else os.path.normpath(path)
    return zlib.crc32(os.fsencode(text))


def _changed_at(path: str | Path) -> float:
    with contextlib.suppress(OSError):
        return os.path.getmtime(path)
    return 0.0


def _matching(pattern: str, may_look_up: bool) -> list[str]:
    """Like ``glob``, which would look up each name, and takes brackets for a pattern."""
    root, *parts = Path(pattern).parts
    folders = [root]
    for part in parts:
        if may_look_up and "*" not in part:
            folders = [os.path.join(folder, part) for folder in folders]
            continue
        name = re.compile(".+".join(map(re.escape, part.split("*"))))
        matches = (
            os.path.join(f, each) for f in folders for each in _names(f) if name.fullmatch(each)
        )
        folders = sorted(matches, key=_changed_at)[-16 * _MOST_OTHER_FOLDERS :]
    return folders


def _names(folder: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return os.listdir(folder)
    return []


def _read_runs(home: Path) -> dict[str, Any]:
    path = home / _RUNS_FILE
    try:
        runs = _RUNS_FORMAT.read(path)
        owners = {os.path.abspath(name): owner for name, owner in runs["owners"].items()}
        return {"current": runs["current"], "owners": owners, "folders": runs["folders"]}
    except (FileNotFoundError, NotADirectoryError):
        return {"current": [0, None], "owners": {}, "folders": []}
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        pass
    raise SetupError(
        printable(
            f"safestep: cannot read {path}, which tells whose checkpoints are there. Delete "
            "it to resume from the newest."
        )
    )


def _owners(paths: list[Path], runs: dict[str, Any]) -> dict[Path, list[Any]]:
    """The call that wrote each, and the checkpoint that it named.

    One that the file does not list with its time was written by the last call. But a copy changes
    all times, and then a listed one may be either's, and is left out.
    """
    listed = {path: runs["owners"].get(os.path.abspath(path)) for path in paths}
    kept = {
        p: owner[1:] for p, owner in listed.items() if owner and owner[0] == p.lstat().st_mtime_ns
    }
    is_copy = not kept and None in listed.values()
    return {
        path: kept.get(path, runs["current"])
        for path, owner in listed.items()
        if not (is_copy and owner and owner[1:] != runs["current"])
    }
