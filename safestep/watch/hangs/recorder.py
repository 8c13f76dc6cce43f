"""PyTorch's Flight Recorder: turning it on, and reading it where that is safe."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from safestep.diagnostics import quietly
from safestep.job import C10D, c10d_world
from safestep.patches import patch

DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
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
    return wrapped(*args, **kwargs)


def turn_on(size: int) -> None:
    """A recorder reads its size at its first use. A size that the user has set stands."""
    if any(name in os.environ for name in SIZE_VARIABLES):
        return
    os.environ.update(dict.fromkeys(SIZE_VARIABLES, str(size)))
    try:
        for backend in DUMPS:
            _dump(backend, with_entries=False)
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


def progress(backend: str) -> list[tuple[str, str]]:
    """The last issued and the last finished number of each recorded group. Takes microseconds."""
    return [
        (status["last_enqueued_collective"], status["last_completed_collective"])
        for status in _dump(backend, with_entries=False).get("pg_status", {}).values()
    ]


def entries(backend: str) -> list[dict[str, Any]]:
    """Oldest first. Under NCCL this queries the event of each entry that is not retired."""
    return _dump(backend, with_entries=True).get("entries", [])


def torch_version() -> Any:
    """Compares as a version. This module never imports torch: ``patch_all()`` may come first."""
    return sys.modules["torch"].__version__


def _dump(backend: str, with_entries: bool) -> dict[str, Any]:
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, DUMPS[backend], None)
    if dump is None or (backend == "nccl" and has_blocking_wait()):
        return {}
    return json.loads(dump(with_entries, False))
