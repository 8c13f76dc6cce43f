"""The one reader and writer of stored JSON records. docs/contributing/formats.md has them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_MOST_LINE_BYTES = 2**22


class OtherVersionError(ValueError):
    """The record is sound, but of a version that this release cannot read."""


@dataclass(frozen=True)
class Format:
    """One kind of record: a JSON object that names its version under ``key``.

    ``version`` is the one that is written, or ``None`` for a record that has never had one.
    Reading raises only ``OSError`` and ``ValueError``, whatever the file holds.
    """

    version: int | None
    also_reads: tuple[int, ...] = ()
    key: str = "version"
    most_bytes: int = -1

    def stamp(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return dict(record) if self.version is None else {self.key: self.version, **record}

    def dumps(self, record: Mapping[str, Any]) -> str:
        return json.dumps(self.stamp(record))

    def loads(self, text: str | bytes, is_prefix: bool = False) -> dict[str, Any]:
        """With ``is_prefix``, other text may follow the record."""
        try:
            if is_prefix and isinstance(text, str):
                record = json.JSONDecoder().raw_decode(text)[0]
            else:
                record = json.loads(text)
        except (RecursionError, TypeError) as error:
            raise ValueError(str(error)) from None
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
        if self.version is not None:
            if self.key not in record:
                raise ValueError("it names no version")
            if record[self.key] not in (self.version, *self.also_reads):
                raise OtherVersionError(f"version {record[self.key]!r} needs a newer safestep")
        return record

    def write(self, path: Path, record: Mapping[str, Any], opener: Any = None) -> None:
        """Through a temporary file, so that no reader sees half of the record."""
        draft = path.with_name(f".{path.name.lstrip('.')}.{os.urandom(4).hex()}")
        try:
            with open(draft, "w", encoding="utf-8", opener=opener) as file:
                file.write(self.dumps(record))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def read(self, path: Path) -> dict[str, Any]:
        with path.open("rb") as file:
            return self.loads(file.read(self.most_bytes))

    def read_lines(self, path: Path, unreadable: list[str]) -> Iterator[dict[str, Any]]:
        """A record on each line. Adds what could not be read to ``unreadable``."""
        damaged = 0
        try:
            if path.is_file():
                with path.open("rb") as file:
                    while line := file.readline(_MOST_LINE_BYTES):
                        try:
                            yield self.loads(line)
                        except ValueError:
                            damaged += not line.isspace()
        except OSError as error:
            unreadable.append(f"{path.name} ({error.strerror})")
        if damaged:
            unreadable.append(f"{damaged} {'line' if damaged == 1 else 'lines'} of {path.name}")

    def read_or_none(self, path: Path) -> dict[str, Any] | None:
        """``None`` for a file that is missing, damaged, or of another version."""
        try:
            return self.read(path)
        except (OSError, ValueError):
            return None


# For files of other programs, such as trainer_state.json, and for ours that have no version.
PLAIN_JSON = Format(None)
