"""Where each host has a disk of its own, the ranks agree on which checkpoints all of them have."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from safestep import job
from safestep.checkpoints import marker
from safestep.checkpoints.flaws import UNFINISHED, Flaw, flaw_of
from safestep.checkpoints.listing import written_at
from safestep.errors import SafeStepError
from safestep.log import warn
from safestep.machine import is_networked, mount_holding
from safestep.recovery.saving import peers
from safestep.text import printable

# How long to wait for the other ranks, if they are sure to ask too, and if they may not.
SURE_PATIENCE_S, PATIENCE_S = 300.0, 30.0
# Hosts compare so many of their newest checkpoints.
_MOST_COMPARED = 16

# By a checkpoint's name: why other hosts cannot use it, and when it was written here.
_Vetoes = dict[str, tuple[str, float]]
# For each world group and folder.
_vetoes: weakref.WeakKeyDictionary[Any, dict[str, _Vetoes]] = weakref.WeakKeyDictionary()


def agree(folder: Path, newest_first: Sequence[Path], all_ranks_ask: bool) -> None:
    """In a job on several hosts. A request that may be one rank's does it once for each folder."""
    is_known = os.path.abspath(folder) in _known() and not all_ranks_ask
    if len(peers.own_host()) == job.world_size() or is_known:
        return
    if sys.modules[job.C10D].get_backend() == "fake":  # one process posing as many
        return
    topic = f"latest in {folder}"
    if is_networked(mount_holding(folder.resolve(), psutil.disk_partitions(all=True))):
        peers.decline(topic)  # to the host that serves the folder, it is a local one
        return
    flaws = {path: flaw_of(path) for path in newest_first[:_MOST_COMPARED]}
    view = {path.name: [flaw and flaw.text, _step_of(path)] for path, flaw in flaws.items()}
    patience_s = SURE_PATIENCE_S if all_ranks_ask else PATIENCE_S
    decision = peers.settle(topic, [str(folder), view], _decide, patience_s)
    if decision is None and None in flaws.values() and not peers.is_declined(topic):
        warn(
            f"not all ranks asked for the latest checkpoint in {folder} within "
            f"{patience_s:.0f} s, so rank {job.rank()} goes by what its own disk holds."
        )
    if decision and decision["error"]:
        raise SafeStepError(
            printable(
                f"safestep: no checkpoint in {folder} is whole on every host: {decision['error']}. "
                "Copy it to all hosts, or use an empty folder to start afresh."
            )
        )
    vetoes = decision["vetoes"].items() if decision else ()
    _known()[os.path.abspath(folder)] = {
        name: (text, written_at(folder / name)) for name, text in vetoes
    }


def veto_of(path: Path) -> Flaw | None:
    """It holds until this job writes that checkpoint anew."""
    veto = _known().get(os.path.abspath(path.parent), {}).get(path.name)
    return Flaw(veto[0]) if veto and veto[1] == written_at(path) else None


def note_save(folder: Path) -> None:
    _known().setdefault(os.path.abspath(folder), {})


def _decide(answers: list[Any]) -> dict[str, Any]:
    folders, views = zip(*answers, strict=True)
    vetoes, stranded = {}, []
    whole_somewhere = {name for view in views for name, (flaw, _) in view.items() if not flaw}
    for name in sorted(whole_somewhere, key=lambda name: (len(name), name)):
        flaws, steps = zip(
            *(view.get(name, ["it is missing", None]) for view in views), strict=True
        )
        if ranks := [rank for rank, flaw in enumerate(flaws) if flaw]:
            vetoes[name] = f"on the disk of {job.describe_ranks(ranks)}, {flaws[ranks[0]]}"
            if not flaws[ranks[0]].startswith(UNFINISHED):
                stranded.append(f"{name} is whole on some, but {vetoes[name]}")
        elif len(set(steps) - {None}) > 1:
            vetoes[name] = "the hosts hold different steps under this name"
    # Starting afresh would throw away what a copy can still save.
    is_stuck = stranded and len(vetoes) == len(whole_somewhere)
    if is_stuck and len(set(folders)) > 1:  # each rank may be training a model of its own
        return {"vetoes": {}, "error": None}
    return {"vetoes": vetoes, "error": stranded[-1] if is_stuck else None}


def _step_of(path: Path) -> int | None:
    found = marker.marker_of_files(path)
    return found.step if found else None


def _known() -> dict[str, _Vetoes]:
    world = job.world_group()
    return {} if world is None else _vetoes.setdefault(world, {})
