"""What one file of a checkpoint says of itself. Nothing is unpickled."""

from __future__ import annotations

import itertools
import json
import os
import pickletools
import re
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

TENSOR_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".distcp", ".pkl", ".pth.tar")
TRAINER_STATE = "trainer_state.json"

_ZIP_MAGIC = b"PK\x03\x04"
# safetensors' errors for a file that ends too soon, as old and new releases word them.
_ENDS_TOO_SOON = re.compile(r"too ?small|header ?length|incomplete", re.IGNORECASE)
# Lightning's checkpoint begins with `epoch`, `global_step` and its version.
_FIRST_OPCODES = 16


def is_cut_short(path: Path) -> bool | None:
    """``None`` if its format cannot tell, or if the file cannot be read."""
    # A rank with nothing of its own to write leaves an empty shard.
    is_known = path.name.endswith((*TENSOR_SUFFIXES, ".json")) and path.suffix != ".distcp"
    if not is_known or not os.path.isfile(path):
        return None
    try:
        if path.suffix == ".json":
            return not _is_json(path.read_bytes())
        if path.suffix == ".safetensors":
            return _safetensors_is_cut_short(path)
        with path.open("rb") as file:
            is_archive = _ZIP_MAGIC.startswith(file.read(len(_ZIP_MAGIC)))
            return _torch_file_is_cut_short(file) if is_archive else None
    except OSError:
        return None


def global_step_in(checkpoint: Path) -> int | None:
    """The step that Trainer has written into its folder, or Lightning into its file."""
    step = None
    try:
        if checkpoint.is_dir() and TRAINER_STATE in os.listdir(checkpoint):
            step = json.loads((checkpoint / TRAINER_STATE).read_bytes())["global_step"]
        elif checkpoint.suffix == ".ckpt" and checkpoint.is_file():
            values = _first_values(checkpoint)
            key, value = values[: values.index("pytorch-lightning_version")][-2:]
            step = value if key == "global_step" else None
    except (OSError, ValueError, TypeError, LookupError, RuntimeError, zipfile.BadZipFile):
        pass
    return step if type(step) is int else None


def mentions(path: Path, key: str) -> bool:
    """Whether a ``torch.save`` file may have this key. True if that cannot be told."""
    try:
        with zipfile.ZipFile(path) as archive:
            return key.encode() in archive.read(_pickle_in(archive))
    except (OSError, KeyError, zipfile.BadZipFile):
        return True


def _first_values(path: Path) -> list[Any]:
    with zipfile.ZipFile(path) as archive, archive.open(_pickle_in(archive)) as pickled:
        opcodes = itertools.islice(pickletools.genops(pickled), _FIRST_OPCODES)
        return [value for code, value, _ in opcodes if value is not None and "PUT" not in code.name]


def _pickle_in(archive: zipfile.ZipFile) -> str:
    return next((name for name in archive.namelist() if name.endswith("/data.pkl")), "data.pkl")


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _safetensors_is_cut_short(path: Path) -> bool | None:
    try:
        import safetensors  # the sidecar's path may lack it, or NumPy

        with safetensors.safe_open(os.fspath(path), "np"):
            return False
    except Exception as error:
        is_refused = type(error).__name__ == "SafetensorError"
        return True if is_refused and _ENDS_TOO_SOON.search(str(error)) else None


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
