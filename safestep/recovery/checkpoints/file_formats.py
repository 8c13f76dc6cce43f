"""Whether one file of a checkpoint was cut short, told from its two ends. Nothing is unpickled."""

from __future__ import annotations

import json
import os
import pickletools
import zipfile
from pathlib import Path
from typing import BinaryIO

TENSOR_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".distcp", ".pkl", ".pth.tar")

_ZIP_MAGIC = b"PK\x03\x04"
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit


def is_cut_short(path: Path) -> bool:
    """False for a format that is not known here, and for a file that cannot be read."""
    # A rank with nothing of its own to write leaves an empty shard.
    is_known = path.name.endswith(TENSOR_SUFFIXES) and path.suffix != ".distcp"
    if not (is_known or path.name == "trainer_state.json") or not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            if path.suffix == ".json":
                return not _is_json(file.read())
            if path.suffix == ".safetensors":
                return _safetensors_is_cut_short(file, path.stat().st_size)
            start = file.read(len(_ZIP_MAGIC))
            return _ZIP_MAGIC.startswith(start) and _torch_file_is_cut_short(file)
    except OSError:
        return False


def mentions(path: Path, key: str) -> bool:
    """Whether a ``torch.save`` file may have this key. True if that cannot be told."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return not pickles or key.encode() in archive.read(pickles[0])
    except (OSError, zipfile.BadZipFile):
        return True


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _safetensors_is_cut_short(file: BinaryIO, size: int) -> bool:
    header_size = int.from_bytes(file.read(8), "little")
    if header_size > _MOST_HEADER_BYTES:
        return False  # something else under this name, such as a Git LFS pointer
    if not header_size or size < 8 + header_size:
        return True
    try:
        header = json.loads(file.read(header_size))
        ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
        return size < 8 + header_size + max(ends, default=0)
    except (ValueError, TypeError, LookupError, AttributeError):
        return False


def _torch_file_is_cut_short(file: BinaryIO) -> bool:
    """An archive's directory comes last. But torch also writes it when a save raises."""
    try:
        with zipfile.ZipFile(file) as archive:
            records = {name.partition("/")[2]: name for name in archive.namelist()}
            if "data.pkl" not in records:
                return set(records) <= {"version", "byteorder", ".data/serialization_id"}
            return _lacks_a_storage(archive, records)
    except zipfile.BadZipFile:
        return True


def _lacks_a_storage(archive: zipfile.ZipFile, records: dict[str, str]) -> bool:
    """Storages are numbered from 0 in the pickle, and written after it."""
    count = sum(name.startswith("data/") for name in records)
    try:
        pickled, text = archive.read(records["data.pkl"]), str(count)
        if b"X" + len(text).to_bytes(4, "little") + text.encode() not in pickled:
            return False  # the common case, without a pass over the opcodes
        names_it = False
        for opcode, argument, _ in pickletools.genops(pickled):
            if opcode.name == "BINPERSID" and names_it:
                return f"data/{text}" not in records
            names_it = opcode.name != "MARK" and (names_it or argument == text)
    except (zipfile.BadZipFile, ValueError, RuntimeError):
        pass  # torch can leave out the checksums that zipfile insists on
    return False
