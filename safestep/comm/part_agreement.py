"""Switches a part off on all ranks if any rank lacks it, and all parts if any lacks safestep.

It goes through the world group's store, since a rank whose guard is off would never come to a
collective. docs/running.md says what is covered.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from safestep import job
from safestep.comm import arrivals, process_groups
from safestep.comm.store import polls
from safestep.diagnostics import quietly
from safestep.events import Event, emit
from safestep.events.notices import MIXED_INSTALLS
from safestep.job import C10D
from safestep.parts.part import Part
from safestep.parts.table import BASE, PARTS, STEPS
from safestep.patches import Patch
from safestep.runtime import has_asked, runtime

_LACKS, _RANKS = "safestep/parts/lacks", "safestep/parts/ranks"
# Ranks append to it whether all have safestep. The first letter stands.
_OUTCOME, _ALL, _NOT_ALL = "safestep/parts/outcome", "y", "n"
_FIX = "Install safestep on every host, and turn it on in the same way for every rank."


class _Exchange:
    """What this process has done in the current world group."""

    def __init__(self) -> None:
        # The process that has joined. One that it forks must not use its connection.
        self.pid: int | None = None
        self.told: set[str] = set()
        self.has_waited = False
        # Whether every rank has come, and some without safestep.
        self.has_strangers = False


class _Start:
    """What this process has done while it made the world group."""

    def __init__(self) -> None:
        self.has_registered = False
        self.wait: arrivals.WaitWarning | None = None

    def close(self) -> None:
        wait, self.wait = self.wait, None
        if wait is not None:
            wait.end()

    def after_fork(self) -> None:
        self.wait = None


def join_world() -> None:
    """Call it once the world group exists, or has been destroyed. It waits for no rank."""
    runtime[_Exchange] = exchange = _Exchange()
    exchange.pid = os.getpid()
    tell_peers()
    with contextlib.suppress(RuntimeError):  # the store may have ended with its host
        if (store := _store()) is None:
            runtime[_Start].close()
        else:
            with quietly(), contextlib.suppress(RuntimeError):
                _note_arrival(store, exchange)
            store.add(_RANKS, 1)
    if STEPS.is_in_use:  # the script made its optimizer first
        STEPS.check()


def _note_arrival(store: Any, exchange: _Exchange) -> None:
    start, root = runtime[_Start], arrivals.root_of(store)
    was_early, start.has_registered = start.has_registered, False
    if root is None:
        return
    if not was_early:  # so other ranks may turn safestep on later still
        arrivals.register(root, job.rank())
    elif not arrivals.may_have_absent_ranks(root, job.world_size()):
        start.close()
    elif _connects_at_once():
        start.close()
        exchange.has_strangers = True
        if has_asked():
            _tell_of_absent(store, "was missing, off or older in init_process_group", _FIX)


def _connects_at_once() -> bool:
    """Whether the world group could be made only after every rank had come."""
    is_lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0"
    with contextlib.suppress(AttributeError):  # a release may lack the names that this needs
        backends = process_groups.backends_of(job.world_group())
        return not is_lazy and any(each.library == process_groups.GLOO for each in backends)
    return False


def _tell_of_absent(store: Any, what: str, advice: str) -> None:
    if (root := arrivals.root_of(store)) is None:
        emit(Event(f"safestep {what} on some ranks.\n  {advice}", MIXED_INSTALLS))
        return
    if attendance := arrivals.Attendance.for_reporter(root, job.rank(), job.world_size()):
        where = attendance.describe_absent() if attendance.absent else "some ranks"
        text = f"safestep {what} on {where}. It runs on {attendance.describe_present()}."
        emit(Event(f"{text}\n  {advice}", MIXED_INSTALLS))


def tell_peers() -> None:
    """For a framework that was imported later. Call it before that framework's first collective."""
    if (store := _store()) is None:
        return
    told, rank = runtime[_Exchange].told, sys.modules[C10D].get_rank()
    with contextlib.suppress(RuntimeError):
        for part in PARTS:
            if (lack := part.find_lack()) and part.what not in told:
                told.add(part.what)
                store.append(f"{_LACKS}/{part.what}", f"on rank {rank} {lack}\n")
                store.add(_LACKS, 1)  # it returns only once the store has both values


def _adopt_lacks_of_peers() -> None:
    tell_peers()
    # In a script that has asked, a rank that lacks a needed part raises, and the job ends.
    if has_asked() or (store := _store()) is None:
        return
    news = {}
    with contextlib.suppress(RuntimeError):
        if _do_all_have_safestep(store):
            news = _read_lacks(store)
        else:
            news, BASE.is_lack_explained = {BASE: "it does not run on every rank"}, True
    for part, lack in news.items():
        part.lack = lack
    for part in PARTS if news else ():
        if part.is_in_use:
            part.check()


def _do_all_have_safestep(store: Any) -> bool:
    """The first call waits until all ranks have made the world group. All get the same answer.

    A rank that is very late cannot be told from one without safestep, which would never vote.
    """
    exchange, size = runtime[_Exchange], job.world_size()
    if exchange.has_waited:
        return True
    exchange.has_waited = True
    patience_s = 0 if exchange.has_strangers else runtime.timing.part_agreement_s
    have_all_come = any(store.add(_RANKS, 0) >= size for _ in polls(patience_s))
    runtime[_Start].close()
    if not store.check([_OUTCOME]):
        store.append(_OUTCOME, _ALL if have_all_come else _NOT_ALL)
    if store.get(_OUTCOME).decode().startswith(_ALL):
        return True
    exchange.told.add(BASE.what)
    late = "" if exchange.has_strangers else f", or had not started after {patience_s:.0f} s,"
    advice = f"So it is now off on all ranks, and the job runs unguarded. {_FIX}"
    with quietly(), contextlib.suppress(RuntimeError):
        _tell_of_absent(store, f"is missing, off or older{late}", advice)
    return False


def _read_lacks(store: Any) -> dict[Part, str]:
    parts = [part for part in PARTS if part.lack is None] if store.add(_LACKS, 0) else []
    keys = {part: f"{_LACKS}/{part.what}" for part in parts}
    found = {part: store.get(key) for part, key in keys.items() if store.check([key])}
    return {part: lines.decode().partition("\n")[0] for part, lines in found.items()}


def _store() -> Any:
    """Unlike ``Store``, this must work in a release that lacks the private names that we use."""
    c10d: Any = sys.modules.get(C10D)
    if runtime[_Exchange].pid != os.getpid() or not c10d.is_initialized():
        return None
    if c10d.get_world_size() == 1 or c10d.get_backend() == "fake":
        return None
    # A release may lack either way to the store.
    public = getattr(c10d.group.WORLD, "get_group_store", lambda: None)
    return getattr(c10d, "_get_default_store", public)()


# Every part with a collective requires this one.
STEPS.before_check = _adopt_lacks_of_peers


def _world_changes(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    join_world()
    return result


def _store_is_made(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if len(args) < 4 or args[3] < 2:
        return wrapped(*args, **kwargs)
    host, port, rank, size = args[:4]
    wait = arrivals.WaitWarning((host, port), rank, size)
    with quietly():
        wait.start(serves_store=rank == 0)
    try:
        return wrapped(*args, **kwargs)
    finally:
        wait.end()


def _group_is_made(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    is_world = job.world_group() is None and len(args) >= 5 and args[0] > 1
    if not is_world or args[3] == "fake" or (root := arrivals.root_of(args[4])) is None:
        return wrapped(*args, **kwargs)
    start, (size, rank) = runtime[_Start], args[:2]
    start.close()
    with quietly(), contextlib.suppress(RuntimeError):
        arrivals.register(root, rank)
        start.has_registered = True
        # Not the TCPStore itself, whose port stays open for as long as it is held.
        address = (root.host, root.port) if hasattr(root, "port") else root
        start.wait = arrivals.WaitWarning(address, rank, size)
        start.wait.start()
    try:
        result = wrapped(*args, **kwargs)
    except BaseException:
        start.close()
        raise
    if start.wait is not None:
        start.wait.has_group = True
    return result


_REASON = "Tells the other ranks which parts this rank lacks."
WORLD_PATCH = Patch(
    C10D,
    "_update_default_pg",
    _world_changes,
    _REASON,
    # Second best, as the script may have imported this one by name already.
    fallback=Patch("torch.distributed", "init_process_group", _world_changes, _REASON, True),
)
_WARNS = "Says which ranks have not come."
PATCHES = (
    WORLD_PATCH,
    Patch("torch.distributed.rendezvous", "_create_c10d_store", _store_is_made, _WARNS, True),
    Patch(C10D, "_new_process_group_helper", _group_is_made, _WARNS, True),
)
