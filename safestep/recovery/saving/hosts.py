"""Where each host has a disk of its own, the ranks agree on which checkpoints all of them have."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from safestep import job
from safestep.checkpoints import marker
from safestep.checkpoints.flaws import UNFINISHED, Flaw, flaw_of
from safestep.checkpoints.listing import written_at
from safestep.comm.store import Store, has_peers
from safestep.errors import SafeStepError
from safestep.events import Event, emit
from safestep.machine import is_networked, mount_holding
from safestep.runtime import runtime
from safestep.text import printable

# How long to wait for other hosts that are sure to ask too.
_SURE_PATIENCE_S = 300.0
# Hosts compare so many of their newest checkpoints.
_MOST_COMPARED = 16

# By a checkpoint's name: why other hosts cannot use it, and when it was written here.
_Vetoes = dict[str, tuple[str, float]]
_STORE = Store("latest checkpoint")


class _KnownVetoes(weakref.WeakKeyDictionary[Any, dict[str, _Vetoes]]):
    """For each world group and folder."""


def own_host() -> range:
    """The ranks that are known to share this rank's host."""
    rank = job.rank()
    size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or ""
    place = os.environ.get("LOCAL_RANK", "")
    if size.isdecimal() and place.isdecimal() and int(place) <= min(rank, int(size) - 1):
        first = rank - int(place)
        return range(first, min(first + int(size), job.world_size()))
    is_loopback = os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    # On CPUs Accelerate may set a size of 1, which rank 0 has believed. All must judge alike.
    is_one_host = not size.isdecimal() and (is_loopback or os.environ.get("SLURM_NNODES") == "1")
    return range(job.world_size()) if is_one_host else range(rank, rank + 1)


def may_have_own_disks(folder: Path) -> bool:
    """Whether the job has several hosts, and this one's folder is on no network file system."""
    if len(own_host()) == job.world_size():
        return False
    return not is_networked(mount_holding(folder.resolve(), psutil.disk_partitions(all=True)))


def agree(folder: Path, newest_first: Sequence[Path], all_ranks_ask: bool) -> None:
    """In a job on several hosts. A request that may be one rank's does it once for each folder."""
    is_known = os.path.abspath(folder) in _known() and not all_ranks_ask
    if len(own_host()) == job.world_size() or is_known or not has_peers():
        return
    if not may_have_own_disks(folder):
        decline(folder)  # to the host that serves the folder, it is a local one
        return
    flaws = {path: flaw_of(path) for path in newest_first[:_MOST_COMPARED]}
    view = {path.name: [flaw and flaw.text, _step_of(path)] for path, flaw in flaws.items()}
    patience_s = _SURE_PATIENCE_S if all_ranks_ask else runtime.timing.other_hosts_s
    is_declined = functools.partial(_STORE.has, f"declined {folder}")
    decision = _STORE.agree([str(folder), view], _decide, patience_s, give_up=is_declined)
    if decision is None and None in flaws.values() and not is_declined():
        emit(
            Event(
                f"not all ranks asked for the latest checkpoint in {folder} within "
                f"{patience_s:.0f} s, so rank {job.rank()} goes by what its own disk holds."
            )
        )
    if decision and decision["error"]:
        raise SafeStepError(
            printable(
                f"safestep: no checkpoint in {folder} is complete on every host: "
                f"{decision['error']}. Copy it to all hosts, or start afresh in an empty folder."
            )
        )
    vetoes = decision["vetoes"].items() if decision else ()
    _known()[os.path.abspath(folder)] = {
        name: (text, written_at(folder / name)) for name, text in vetoes
    }


def decline(folder: Path) -> None:
    """Spare the other ranks their wait for this one in :func:`agree`."""
    _STORE.set(f"declined {folder}")


def veto_of(path: Path) -> Flaw | None:
    """It holds until this job writes that checkpoint anew."""
    veto = _known().get(os.path.abspath(path.parent), {}).get(path.name)
    return Flaw(veto[0]) if veto and veto[1] == written_at(path) else None


def note_save(folder: Path) -> None:
    _known().setdefault(os.path.abspath(folder), {})


def _decide(answers: list[Any]) -> dict[str, Any]:
    folders, views = zip(*answers, strict=True)
    vetoes, stranded = {}, []
    complete_somewhere = {name for view in views for name, (flaw, _) in view.items() if not flaw}
    for name in sorted(complete_somewhere, key=lambda name: (len(name), name)):
        flaws, steps = zip(
            *(view.get(name, ["it is missing", None]) for view in views), strict=True
        )
        if ranks := [rank for rank, flaw in enumerate(flaws) if flaw]:
            vetoes[name] = f"on the disk of {job.describe_ranks(ranks)}, {flaws[ranks[0]]}"
            if not flaws[ranks[0]].startswith(UNFINISHED):
                stranded.append(f"{name} is complete on some, but {vetoes[name]}")
        elif len(set(steps) - {None}) > 1:
            vetoes[name] = "the hosts hold different steps under this name"
    # Starting afresh would throw away what a copy can still save.
    is_stuck = stranded and len(vetoes) == len(complete_somewhere)
    if is_stuck and len(set(folders)) > 1:  # each rank may be training a model of its own
        return {"vetoes": {}, "error": None}
    return {"vetoes": vetoes, "error": stranded[-1] if is_stuck else None}


def _step_of(path: Path) -> int | None:
    found = marker.marker_of_files(path)
    return found.step if found else None


def _known() -> dict[str, _Vetoes]:
    world = job.world_group()
    return {} if world is None else runtime[_KnownVetoes].setdefault(world, {})
