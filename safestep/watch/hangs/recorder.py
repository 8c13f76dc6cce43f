"""PyTorch's Flight Recorder: turning it on, and reading it where that is safe."""

from __future__ import annotations

import json
import os
import pickle
import sys
from typing import Any

from safestep.comm import process_groups
from safestep.comm.process_groups import GLOO, NCCL
from safestep.diagnostics import quietly
from safestep.job import C10D, c10d_world
from safestep.patches import patch
from safestep.watch.hangs import own_record

DUMPS = {GLOO: "_dump_fr_trace", NCCL: "_dump_nccl_trace"}
SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")

_DEFAULT_SIZE = 2000  # torch's own, where it has one
_TRUE = ("1", "y", "yes", "t", "true")

_blocking_wait = False


@patch(C10D, "_new_process_group_helper", "Turns the Flight Recorder on.", optional=True)
def before_new_group(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with quietly():
        has_blocking_wait()  # a group keeps the setting that it was made with
        if not c10d_world().pg_map and "2.6" <= torch_version() < "2.11":
            turn_on(_DEFAULT_SIZE)
    result = wrapped(*args, **kwargs)
    record_what_torch_does_not()
    return result


def record_what_torch_does_not() -> None:
    size = next(filter(None, map(os.environ.get, SIZE_VARIABLES)), None)
    if size != "0":
        with quietly():
            own_record.cover_new_groups()


def turn_on(size: int) -> None:
    """A recorder reads its size at its first use. A size that the user has set stands."""
    if any(name in os.environ for name in SIZE_VARIABLES):
        return
    os.environ.update(dict.fromkeys(SIZE_VARIABLES, str(size)))
    try:
        for backend in DUMPS:
            _dumps(backend, with_entries=False)
    finally:
        # Left set, they would also make NCCL's watchdog write dumps, and reach child processes.
        for name in SIZE_VARIABLES:
            del os.environ[name]


def has_blocking_wait() -> bool:
    """torch then retires no entry, and each one points to a CUDA event that is gone."""
    global _blocking_wait
    names = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    _blocking_wait |= any(os.environ.get(name, "").lower() in _TRUE for name in names)
    return _blocking_wait


def frees_events() -> bool:
    """False if torch surely keeps each CUDA event for reuse, so that a stale entry is harmless."""
    default = "1" if torch_version() >= "2.10" else "0"
    return os.environ.get("TORCH_NCCL_CUDA_EVENT_CACHE", default).lower() not in _TRUE


def progress(library: str) -> list[tuple[Any, Any]]:
    """The last issued and the last finished number of each recorded group. Takes microseconds."""
    recorded = [
        (status["last_enqueued_collective"], status["last_completed_collective"])
        for dump in _dumps(library, with_entries=False)
        for status in dump.get("pg_status", {}).values()
    ]
    return recorded + (own_record.progress() if _has_own_record(library) else [])


def entries(library: str, with_stacks: bool = False) -> list[dict[str, Any]]:
    """Oldest first. Under NCCL this may query the event of each entry that is not retired."""
    dumps = _dumps(library, with_entries=True, with_stacks=with_stacks)
    recorded = [entry for dump in dumps for entry in dump.get("entries", [])]
    return recorded + (own_record.entries() if _has_own_record(library) else [])


def torch_version() -> Any:
    """Compares as a version. This module never imports torch: ``patch_all()`` may come first."""
    return sys.modules["torch"].__version__


def _has_own_record(library: str) -> bool:
    return library == NCCL and not has_blocking_wait()


def _dumps(library: str, with_entries: bool, with_stacks: bool = False) -> list[dict[str, Any]]:
    """The library's own recorder, and those that torch's hook keeps under a back end's name."""

    def read(function: str, **which: str) -> dict[str, Any]:
        native = sys.modules["torch"]._C._distributed_c10d
        if not hasattr(native, f"{function}_json"):
            return {}
        if with_stacks:
            return pickle.loads(getattr(native, function)(True, True, False, **which))
        return json.loads(getattr(native, f"{function}_json")(with_entries, False, **which))

    if library == GLOO:  # torch's hook writes to the same one
        return [read(DUMPS[GLOO])]
    if has_blocking_wait():
        return []
    backends = [each for each in process_groups.known_backends() if each.library == NCCL]
    names = {each.impl.name() for each in backends if each.is_recorded_by_torchs_hook}
    return [read(DUMPS[NCCL]), *(read(DUMPS[GLOO], backend=name) for name in sorted(names))]
