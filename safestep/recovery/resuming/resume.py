"""Which checkpoint the same command goes on from, and what it says about that."""

from __future__ import annotations

import collections
import contextlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from safestep import job
from safestep.errors import SetupError
from safestep.log import inform, warn
from safestep.notices import INEXACT_RESUME, is_news_on_this_rank, say_unguarded
from safestep.recovery.checkpoints import latest, peers
from safestep.recovery.checkpoints.listing import checkpoints_in, newest_first
from safestep.step.voters import Voters
from safestep.text import printable
from safestep.watch.records import write_whole

FORMAT_VERSION = 1
RUNS_FILE = ".safestep-runs.json"

_calls: collections.Counter[str] = collections.Counter()


class Resume:
    """One call of ``train()`` or ``fit()``, and the checkpoints in ``home`` that are its own.

    A script may train several times into one folder, or name a checkpoint to start from. Then a
    file there tells which call has written which checkpoint.
    """

    def __init__(self, home: str, named: str | None) -> None:
        self._home, self._named = Path(home), named
        self._is_remote = latest.is_remote(home)
        self._key = [_calls[os.path.abspath(home)], named]
        _calls[os.path.abspath(home)] += 1
        self._runs = self._read()
        self._is_recorded = self._runs is not None or self._key != [0, None]
        self._folders: list[str] = (self._runs or {}).get("folders", [])
        self._owners: dict[str, list[Any]] = {}

    def choose(self, is_usable: Callable[[Path], bool]) -> str | None:
        """The newest whole checkpoint of this call, else the named one. Every rank must ask."""
        if self._is_remote:
            say_unguarded(f"recover cannot resume by itself from {printable(str(self._home))}")
            return self._named
        runs = self._runs or {"current": [0, None], "owners": {}}
        own = []
        for path in self._found():
            with contextlib.suppress(OSError):
                written_at = path.lstat().st_mtime_ns
                known_at, *key = runs["owners"].get(str(path), [None])
                call, named = key if known_at == written_at else runs["current"]
                self._owners[str(path)] = [written_at, call, named]
                if call == self._key[0] and self._named in (None, named) and is_usable(path):
                    own.append(path)
        choice = latest.choose(self._home, newest_first(own), all_ranks_ask=True)
        newest = choice.or_unproven().announce()
        return self._named if newest is None else str(newest)

    def begin(self, voters: Voters, step: int, folders: Iterable[str] = ()) -> None:
        """Every rank must call this, once it has loaded.

        ``folders``: where else this call writes checkpoints.
        """
        steps = voters.all_gather_json(step)
        if len(set(steps)) > 1:
            by_rank = zip(voters.ranks, steps, strict=True)
            behind = [rank for rank, its in by_rank if its < max(steps)]
            raise SetupError(
                f"safestep: {job.describe_ranks(behind)} found no checkpoint of step {max(steps)} "
                f"in {printable(str(self._home))}, as others did. Give all ranks the same files."
            )
        others = {*self._folders, *folders} - {os.path.abspath(self._home)}
        is_writer = voters.size == 1 or job.rank() == peers.own_host()[0]
        if (self._is_recorded or others) and is_writer and not self._is_remote:
            self._write({"current": self._key, "owners": self._owners, "folders": sorted(others)})

    def _found(self) -> list[Path]:
        found = []
        for folder in (self._home, *map(Path, self._folders)):
            with contextlib.suppress(FileNotFoundError):
                found += checkpoints_in(folder)
        return found

    def _read(self) -> dict[str, Any] | None:
        path = self._home / RUNS_FILE
        try:
            runs = json.loads(path.read_bytes())
            if runs["version"] == FORMAT_VERSION and {"current", "owners"} <= runs.keys():
                return runs
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError, KeyError):
            pass
        raise SetupError(
            printable(
                f"safestep: cannot read {path}, which tells whose checkpoints are there. Delete "
                "it to resume from the newest."
            )
        )

    def _write(self, runs: dict[str, Any]) -> None:
        try:
            self._home.mkdir(parents=True, exist_ok=True)
            write_whole(self._home / RUNS_FILE, {"version": FORMAT_VERSION, **runs})
        except OSError as error:
            warn(printable(f"cannot write to {self._home} ({error}), so a restart may not resume."))


def say_resuming(voters: Voters, step: int | None, path: Any) -> None:
    if voters.is_first:
        inform(printable(f"resuming after step {step}, from {path}."))


def rounding_differences(model: Any) -> list[str]:
    """DDP lays out its buckets anew after a process's first step. Two ranks' sum has no order."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, DistributedDataParallel) or model.process_group.size() <= 2:
        return []
    if model.find_unused_parameters and not model.static_graph:
        return []
    return ["rounding, as DDP may add up the first step's gradients in another order"]


def say_what_differs(voters: Voters, differences: list[str]) -> None:
    """Every rank must call this, with what it could not bring back."""
    ranks_of = collections.defaultdict(list)
    for rank, theirs in voters.all_gather_json([job.rank(), differences]):
        for difference in theirs:
            ranks_of[difference].append(rank)
    if ranks_of and voters.is_first and is_news_on_this_rank(INEXACT_RESUME):
        lines = [f"  On {job.describe_ranks(ranks)}: {what}." for what, ranks in ranks_of.items()]
        warn("\n".join(["from here on, this differs from a run that was never stopped.", *lines]))
