"""The newest complete checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safestep import job
from safestep.checkpoints.flaws import Flaw, flaw_of, is_unfinished
from safestep.checkpoints.listing import checkpoints_in, what_to_use
from safestep.comm.store import polls
from safestep.diagnostics import quietly
from safestep.events import Event, emit
from safestep.events.notices import TORN_CHECKPOINT
from safestep.recovery.saving import hosts
from safestep.runtime import runtime
from safestep.text import list_some


@dataclasses.dataclass
class LastUse:
    # Where this process has last saved, or looked for a checkpoint.
    folder: Path | None = None
    # The save that this rank has last come through without an error.
    save: Path | None = None


class Choice(NamedTuple):
    path: Path | None
    passed_over: dict[Path, Flaw]

    def or_unproven(self) -> Choice:
        """With nothing complete, take one in doubt: a script may change each of its checkpoints."""
        doubted = [path for path, flaw in self.passed_over.items() if not flaw.is_proven]
        if self.path is not None or not doubted:
            return self
        newer = list(self.passed_over.items())[: list(self.passed_over).index(doubted[0])]
        return Choice(doubted[0], dict(newer))

    def announce(self) -> Path | None:
        """Say what was passed over, once, and return the choice."""
        if self.passed_over:
            flaws = [f"{path} ({flaw.text})" for path, flaw in self.passed_over.items()]
            outcome = f"The newest complete one is {self.path}" if self.path else "None is complete"
            message = f"passed over the checkpoint {list_some(flaws, 4)}. {outcome}."
            emit(Event(message, TORN_CHECKPOINT))
        return self.path


def latest_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """Find the newest complete checkpoint, and warn of newer ones that are incomplete.

    The newest has the highest recorded step. Where no step is recorded, it is the last one written.

    One rank may call it alone. Where each host has a disk of its own, call it on every rank once
    the process group exists, and all get the same answer.

    Args:
        folder: Holds a file or a folder for each checkpoint. It need not exist.

    Returns:
        The checkpoint's path, or ``None`` if there is no complete one.

    Raises:
        ValueError: If ``folder`` is a URL.
        OSError: If ``folder`` is a file, or cannot be read.
        SafeStepError: If only some hosts have the checkpoints.
    """
    if is_remote(folder):
        raise ValueError(f"safestep: latest_checkpoint() needs a mounted folder, not {folder!r}.")
    folder = os.path.expanduser(folder)
    try:
        found = checkpoints_in(Path(folder))
    except FileNotFoundError:
        found = []
    path = choose(Path(folder), found).or_unproven().announce()
    return None if path is None else os.path.join(folder, path.name)


def choose(
    folder: Path,
    newest_first: Sequence[Path],
    all_ranks_ask: bool = False,
    judge: Callable[[Path], Flaw | None] = flaw_of,
) -> Choice:
    """The first complete one that every host has."""
    use_folder(folder)
    if newest_first and Path(os.path.abspath(newest_first[0])) == runtime[LastUse].save:
        # A script may ask right after its save, which the other ranks have yet to finish.
        timing = runtime.timing
        patience_s = timing.other_hosts_s if all_ranks_ask else timing.save_peers_s
        any(not is_unfinished(newest_first[0]) for _ in polls(patience_s))
    hosts.agree(folder, newest_first, all_ranks_ask)
    return choose_on_this_disk(newest_first, judge)


def choose_on_this_disk(
    newest_first: Sequence[Path], judge: Callable[[Path], Flaw | None] = flaw_of
) -> Choice:
    passed_over: dict[Path, Flaw] = {}
    for path in newest_first:
        if not (flaw := judge(path) or hosts.veto_of(path)):
            return Choice(path, passed_over)
        passed_over[path] = flaw
    return Choice(None, passed_over)


def newest_complete_checkpoint(folder: str | os.PathLike[str] | None = None) -> str | None:
    """For a job that is ending: silent, with no word to other ranks, and safe in any thread.

    By default it looks where this process has last saved, or asked for the latest.
    """
    place = runtime[LastUse].folder if folder is None else Path(folder)
    with contextlib.suppress(OSError):
        if place is not None and (path := choose_on_this_disk(checkpoints_in(place)).path):
            return str(path)
    return None


def warn_if_incomplete(named: Any) -> None:
    """The script has asked for this checkpoint by name, so it gets it."""
    if job.rank() == 0 and is_local(named) and os.path.exists(named):
        with quietly():
            path = Path(named)
            if (flaw := flaw_of(path)) and flaw.is_proven:
                message = f"loading {path} as asked, though {flaw.text}. {what_to_use(path)}"
                emit(Event(message, TORN_CHECKPOINT))


def use_folder(folder: Path) -> None:
    runtime[LastUse].folder = folder.absolute()


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fsdecode(path)


def is_local(path: Any) -> bool:
    """False also for what is no path at all, which is for the framework to refuse."""
    return isinstance(path, str | Path) and path != "" and not is_remote(path)
