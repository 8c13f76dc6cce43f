"""What is wrong with a checkpoint, by its marker and by its files. It only reads."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from safestep import job
from safestep.recovery.checkpoints import marker
from safestep.recovery.checkpoints.file_formats import TENSOR_SUFFIXES, is_cut_short

UNFINISHED = "its save did not finish"

# Every rank of a large job asks, so a finished save's files are only sampled.
_MOST_FILES_OPENED = 64
_TRAINER_STATE = "trainer_state.json"
_TRAINER_FILES = re.compile(r"training_args\.bin|rng_state(_\d+)?\.pth")
_ACCELERATE_FILES = re.compile(r"random_states_\d+\.pkl")
_RANDOM_STATE = re.compile(r"rng_state_\d+\.pth|random_states_\d+\.pkl")
# People delete these to save room, and the number of ranks may change.
_MAY_BE_GONE = re.compile(r"optim|sched|scaler|\d")


class Flaw(NamedTuple):
    text: str
    # False if a file is merely absent, which its owner may have meant.
    is_proven: bool = True


def flaw_of(path: Path, older: Sequence[Path] = ()) -> Flaw | None:
    """``None`` for a whole checkpoint. ``older``: the job's earlier ones, newest first."""
    try:
        if not path.exists():
            return Flaw("it links to nothing" if path.is_symlink() else "it does not exist")
        if not path.is_dir():
            return Flaw("the file is cut short") if is_cut_short(path) else None
        return next(_flaws_of_folder(path, [each for each in older if os.path.isdir(each)]), None)
    except OSError:  # it may be this rank's alone, and loading will say more
        return None


def is_unfinished(folder: Path) -> bool:
    """By its marker alone. Other ranks may still be writing."""
    try:
        return _unfinished_save(folder) is not None
    except OSError:
        return False


def judged(newest_first: Sequence[Path]) -> Iterator[tuple[Path, Flaw | None]]:
    for place, path in enumerate(newest_first):
        yield path, flaw_of(path, newest_first[place + 1 : place + 3])


def _flaws_of_folder(folder: Path, older: list[Path]) -> Iterator[Flaw]:
    for parent, _ in marker.walk(folder):
        if flaw := _unfinished_save(parent):
            yield flaw
    files = marker.files_in(folder)
    names = {str(path.relative_to(folder)) for path in files}
    is_marked = marker.read_marks(folder) is not None
    if not files:
        yield Flaw("it is empty")
    # Trainer's own sign, which it removes a moment after the save has finished.
    if "checkpoint-is-incomplete.txt" in names and not is_marked:
        yield Flaw(UNFINISHED)
    for path in files[:_MOST_FILES_OPENED] if is_marked else files:
        if is_cut_short(path):
            yield Flaw(f"{path.relative_to(folder)} is cut short")
    for name in _absent_files(folder, names, is_marked, older):
        yield Flaw(f"it lacks {name}", is_proven=False)


def _unfinished_save(folder: Path) -> Flaw | None:
    marks = marker.read_marks(folder)
    if marks is None or not (missing := marks.missing) or marker.is_untouched(folder):
        return None
    ranks = marks.marker.ranks
    missing &= marker.ranks_on_this_disk(folder, ranks)  # other hosts may have their own
    if not missing:
        return None
    return Flaw(f"{UNFINISHED} on {job.describe_ranks(missing)}" if ranks > 1 else UNFINISHED)


def _absent_files(
    folder: Path, names: set[str], is_marked: bool, older: list[Path]
) -> Iterator[str]:
    for name in sorted(names):
        if name.endswith((".safetensors.index.json", ".bin.index.json")):
            yield from _absent_shards(folder / name)
    for parent in sorted({Path(name).parent for name in names if name.endswith(".distcp")}):
        if not any((folder / parent).glob("*.metadata")):
            yield str(parent / ".metadata")

    # Trainer and Accelerate each write one kind of file last.
    before = [_names_in(each) for each in older[:2]]
    is_trainers = _any_match(_TRAINER_FILES, names) or any(_TRAINER_STATE in b for b in before)
    is_accelerates = _any_match(_ACCELERATE_FILES, names)
    if _TRAINER_STATE in names or is_accelerates:
        yield from () if is_marked or not before else _absent_random_states(names, before[0])
    elif is_trainers:
        yield _TRAINER_STATE
    elif not is_marked and any(_any_match(_ACCELERATE_FILES, each) for each in before):
        yield "its random states"
    elif before:
        shared = set.intersection(*(_tensor_files(*each) for each in zip(older, before)))  # noqa: B905
        if (own := _tensor_files(folder, names)) < shared:
            absent = sorted(shared - own)
            yield from (name for name in absent if not (is_marked and _MAY_BE_GONE.search(name)))


def _absent_shards(index: Path) -> list[str]:
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return [name for name in shards if not (index.parent / name).exists()]
    except (ValueError, TypeError, KeyError, AttributeError):
        return []


def _absent_random_states(names: set[str], before: set[str]) -> list[str]:
    """Only if this job has as many ranks as the one before: it may have shrunk."""
    expected = set(filter(_RANDOM_STATE.fullmatch, before))
    ranks = job.world_size() if job.world_group() else os.environ.get("WORLD_SIZE")
    return sorted(expected - names) if str(len(expected)) == str(ranks) and expected & names else []


def _names_in(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in marker.files_in(folder)}


def _tensor_files(folder: Path, names: set[str]) -> set[str]:
    """With ``step_20/model_20.pt`` the same as ``step_10/model_10.pt``."""
    own_numbers = set(re.findall(r"\d\d+", folder.name))
    return {
        re.sub(r"\d+", lambda number: "*" if number[0] in own_numbers else number[0], name)
        for name in names
        if name.endswith(TENSOR_SUFFIXES) and not name.endswith(".distcp")
    }


def _any_match(pattern: re.Pattern[str], names: set[str]) -> bool:
    return any(map(pattern.fullmatch, names))
