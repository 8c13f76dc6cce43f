"""What is wrong with a checkpoint, by its marker and by its files. It only reads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from safestep import job
from safestep.checkpoints import marker
from safestep.checkpoints.file_formats import TENSOR_SUFFIXES, TRAINER_STATE, is_cut_short

UNFINISHED = "its save did not finish"

# Every rank of a large job asks, so a finished save's files are only sampled.
_MOST_FILES_OPENED = 64
# What a load reads.
_LOADED = (*TENSOR_SUFFIXES, TRAINER_STATE, ".metadata")
# Scripts delete these to save room, and the weights still load.
_TRAINING_STATE = re.compile(r"optim|sched|scaler|sampler|rng_|random_|training_args|global_step")
# The frameworks' fixed names: a file that each one writes, and the files that they load.
_OF_A_FRAMEWORK = re.compile(
    r"training_args\.bin|trainer_state\.json|random_states_\d+\.pkl|.*_model_states\.pt"
)
_LOADED_BY_A_FRAMEWORK = re.compile(
    r"(pytorch_|adapter_)?model([-_][\dof-]+|_fsdp)?\.(safetensors|bin)|.*_(model|optim)_states\.pt"
    r"|(optimizer|scheduler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl)|trainer_state\.json"
)


class Flaw(NamedTuple):
    text: str
    # False for a doubt: the script may have left the files like that on purpose.
    is_proven: bool = True


def flaw_of(path: Path) -> Flaw | None:
    """``None`` for a complete checkpoint."""
    doubt = None
    try:
        if not path.exists():
            return Flaw("it links to nothing" if path.is_symlink() else "it does not exist")
        if not path.is_dir():
            return Flaw("the file is cut short") if is_cut_short(path) else None
        for flaw in _flaws_of_folder(path):
            if flaw.is_proven:
                return flaw
            doubt = doubt or flaw
    except OSError:  # it may be this rank's alone, and loading will say more
        return None
    return doubt


def is_unfinished(folder: Path) -> bool:
    """By its marker alone. Other ranks may still be writing."""
    try:
        marks = marker.read_marks(folder)
        return marks is not None and _unfinished_save(folder, marks) is not None
    except OSError:
        return False


def sizes_in(folder: Path) -> dict[str, int]:
    """What a marker records of a finished save, and what is compared with that record."""
    paths = (path for path in marker.files_in(folder) if path.name.endswith((*_LOADED, ".json")))
    return {str(path.relative_to(folder)): path.stat().st_size for path in paths if path.exists()}


def _flaws_of_folder(folder: Path) -> Iterator[Flaw]:
    is_marked = marker.read_marks(folder) is not None
    unrecorded = files = marker.files_in(folder)
    for parent, _ in marker.walk(folder):
        if (marks := marker.read_marks(parent)) is None:
            continue
        if flaw := _unfinished_save(parent, marks):
            yield flaw
        elif (sizes := marker.read_sizes(parent, marks)) is not None:
            yield from _differences(parent, sizes)
            unrecorded = [path for path in unrecorded if not path.is_relative_to(parent)]
    if not any(path.stat().st_size for path in files):
        yield Flaw("it is empty")
    yield from _files_cut_short(folder, unrecorded, _MOST_FILES_OPENED if is_marked else None)
    if not is_marked:
        yield from _signs_of_the_framework({str(path.relative_to(folder)) for path in files})


def _unfinished_save(folder: Path, marks: marker.Marks) -> Flaw | None:
    if not (missing := marks.missing) or marker.is_untouched(folder):
        return None
    ranks = marks.marker.ranks
    missing &= marker.ranks_on_this_disk(folder, ranks)  # other hosts may have their own
    if not missing:
        return None
    return Flaw(f"{UNFINISHED} on {job.describe_ranks(missing)}" if ranks > 1 else UNFINISHED)


def _differences(folder: Path, recorded: dict[str, int]) -> Iterator[Flaw]:
    """A script may add files, write one anew, convert the weights or delete the training state."""
    sizes = sizes_in(folder)
    kinds = set(map(_kind_of, sizes))
    is_converted = any(name.endswith(TENSOR_SUFFIXES) for name in sizes.keys() - recorded.keys())
    for name, size in recorded.items():
        is_loaded = name.endswith(_LOADED)
        if name not in sizes:
            may_be_gone = is_converted or _TRAINING_STATE.search(name)
            # Nobody deletes one shard of several on purpose.
            if is_loaded and (_kind_of(name) in kinds or not may_be_gone):
                yield Flaw(f"it lacks {name}", is_proven=False)
        elif sizes[name] != size:
            if is_cut := is_cut_short(folder / name):
                yield Flaw(f"{name} is cut short", is_proven=is_loaded)
            elif is_cut is None and sizes[name] < size:
                yield Flaw(f"{name} has {sizes[name]} of its {size} bytes", is_proven=False)


def _kind_of(name: str) -> str:
    """The same for all shards of one file. The total in `1-of-4` stays."""
    return re.sub(r"(?<!of-)(?<!\d)\d+", "0", name)


def _files_cut_short(folder: Path, files: list[Path], most: int | None) -> Iterator[Flaw]:
    """With no sizes to compare, only a file that would fail to load counts."""
    if any(_OF_A_FRAMEWORK.fullmatch(path.name) for path in files):
        files = [path for path in files if _LOADED_BY_A_FRAMEWORK.fullmatch(path.name)]
    for path in files[:most]:
        if path.name.endswith(_LOADED) and is_cut_short(path):
            # An empty file of the script's own may be a flag, or an array with no elements.
            is_proven = bool(path.stat().st_size or _LOADED_BY_A_FRAMEWORK.fullmatch(path.name))
            if is_proven or path.suffix not in (".bin", ".pkl"):
                yield Flaw(f"{path.relative_to(folder)} is cut short", is_proven)


def _signs_of_the_framework(names: set[str]) -> Iterator[Flaw]:
    """Trainer and torch.distributed.checkpoint leave their own record of an unfinished save."""
    if "checkpoint-is-incomplete.txt" in names:
        yield Flaw(UNFINISHED)
    if {"training_args.bin", "optimizer.pt"} <= names and TRAINER_STATE not in names:
        yield Flaw(f"it lacks {TRAINER_STATE}", is_proven=False)
    # The other ranks write these at once, even before the first rank has written a marker.
    if names and all(name.startswith(("rng_state", "random_states_")) for name in names):
        yield Flaw("it holds only random states", is_proven=False)
    suffixes = {name.rpartition(".")[2] for name in names}
    if "distcp" in suffixes and "metadata" not in suffixes:
        yield Flaw("it lacks .metadata", is_proven=False)
