"""What each checkpoint says about the job that wrote it, and the notes that are added later.

Nothing is written beside the checkpoints, where it would get in the way of the script's listings.
docs/contributing/formats.md has the keys.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from safestep.events import records
from safestep.events.formats import Format
from safestep.recovery.resuming.identity import ESSENTIAL, Identity

_FORMAT = Format(1, key="safestep_job")
# A record's JSON begins with this, so that it can be found in a pickle without loading that.
OPENING = '{"safestep_job": '

_NOTES_FOLDER = ".jobs"
_FINISHED_FILE = "safestep-finished.json"


@dataclasses.dataclass
class JobRecord:
    # It stays the same when the job resumes.
    id: str
    # None for a checkpoint that recorded none.
    identity: Identity | None
    name: str | None = None
    # The number of this call of train() or fit() in its process, and the id and the digests of
    # each call before it.
    call: int = 0
    earlier_calls: list[Any] = dataclasses.field(default_factory=list)
    # A checksum of the path of the checkpoint that the script named, and its job's id and step.
    origin: list[Any] | None = None
    # A checksum of its folder's path, without the times and ids in it.
    place: int | None = None
    # A checksum of the first rank's host, its process id, and when that process began.
    process: list[Any] | None = None
    # Larger than that of every record that this start has found, since clocks may differ.
    generation: int = 0
    step: int = 0
    time: float = 0.0
    # Whether training had reached its limit of steps or epochs.
    is_final: bool = False
    failed_step: int | None = None

    @property
    def order(self) -> tuple[int, int, float]:
        return self.generation, self.step, self.time

    @property
    def digests(self) -> dict[str, str]:
        return self.identity.digests if self.identity else {}

    def is_running(self) -> bool:
        """Two copies of one command may run side by side, each in a folder of its own."""
        with contextlib.suppress(psutil.Error, LookupError, TypeError, ValueError):
            if self.process is not None and describe_process(self.process[1]) == self.process:
                return psutil.Process(self.process[1]).status() != psutil.STATUS_ZOMBIE
        return False

    def dumps(self) -> str:
        return _FORMAT.dumps(dataclasses.asdict(self))

    @classmethod
    def loads(cls, text: Any) -> JobRecord | None:
        """``None`` for one that is damaged, or of another version. Text may follow the record."""
        try:
            fields = _FORMAT.loads(text, is_prefix=True)
            record = cls(**{each.name: fields[each.name] for each in dataclasses.fields(cls)})
            record.identity = identity = Identity(**fields["identity"])
            is_sound = (
                record.id.replace("-", "").isalnum()
                and all(type(each) in (int, float) for each in (record.call, *record.order))
                and all(type(hints) is dict for hints in identity.hints.values())
                and ESSENTIAL in identity.digests.keys() & identity.hints.keys()
                and all(type(digests) is dict for _, digests in record.earlier_calls)
            )
        except (ValueError, TypeError, KeyError, AttributeError):
            return None
        return record if is_sound else None


class Unrecorded(NamedTuple):
    """What the framework's own files tell of a checkpoint that has no record."""

    # Written by release 0.2.0 with `recover`.
    has_position: bool
    is_unfinished: bool


def describe_process(pid: int | None = None) -> list[Any]:
    process = psutil.Process(pid)
    return [zlib.crc32(os.fsencode(socket.gethostname())), process.pid, process.create_time()]


def note_in_log_dir(log_dir: str, key: str, name: str) -> Path:
    return Path(log_dir, _NOTES_FOLDER, key, name)


def write_note(path: Path, note: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        if _NOTES_FOLDER in path.parts:  # a checkpoint that is gone must not come back
            path.parent.mkdir(parents=True, exist_ok=True)
        records.write_record(path, note)


def remove_note(path: Path) -> None:
    """And ``log_dir`` if that leaves it empty, since a healthy run leaves nothing behind."""
    with contextlib.suppress(OSError):
        path.unlink()
        for folder in path.parents[:3] if _NOTES_FOLDER in path.parts else ():
            folder.rmdir()


def note_finished(checkpoint: Path, record: JobRecord, log_dir: str) -> None:
    """For a job that has ended well, but whose newest checkpoint is from before its end."""
    write_note(_finished_path(checkpoint, record, log_dir), {"after": [record.id, *record.order]})


def has_finished(checkpoint: Path, record: JobRecord, log_dir: str) -> bool:
    """Given a job's newest checkpoint."""
    note = records.read_record(_finished_path(checkpoint, record, log_dir)) or {}
    return record.is_final or note.get("after") == [record.id, *record.order]


def _finished_path(checkpoint: Path, record: JobRecord, log_dir: str) -> Path:
    if checkpoint.is_dir():
        return checkpoint / _FINISHED_FILE
    return note_in_log_dir(log_dir, record.id, _FINISHED_FILE)
