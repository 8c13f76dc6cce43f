"""PyTorch's Flight Recorder: turning it on, and reading it where that is safe.

In torch 2.14, ProcessGroupNCCL2 feeds no recorder. There we record its collectives ourselves,
through the group's public hooks. This module does not import torch.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import sys
import threading
import time
import weakref
from collections import deque
from typing import Any

from safestep import job
from safestep.comm import process_groups
from safestep.comm.process_groups import GLOO, NCCL, GroupBackend
from safestep.diagnostics import quietly
from safestep.job import C10D, c10d_world
from safestep.patches import patch
from safestep.runtime import runtime

DUMPS = {GLOO: "_dump_fr_trace", NCCL: "_dump_nccl_trace"}
SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")

_DEFAULT_SIZE = 2000  # torch's own, where it has one
_TRUE = ("1", "y", "yes", "t", "true")

_HOOK_ID = 0x5AFE
_ENTRIES_KEPT = 256
_OPERATIONS = {
    "ALLREDUCE": "all_reduce",
    "ALLGATHER": "all_gather",
    "ALLTOALL": "all_to_all",
}

# (group, library)
Name = tuple[str, str]


class Recorder:
    """What this process records besides torch's Flight Recorder."""

    outlasts_reset = True  # as the process groups do

    def __init__(self) -> None:
        self.has_blocking_wait = False
        # When a function of torch.distributed last raised an error.
        self.raised_at_ns = 0
        self.own: weakref.WeakKeyDictionary[Any, _OwnRecord] = weakref.WeakKeyDictionary()

    def close(self) -> None:
        for group in list(self.own):
            del self.own[group]
            group.unregister_pre_hook(_HOOK_ID)
            group.unregister_post_hook(_HOOK_ID)


@patch(
    "torch.distributed.c10d_logger",
    "_get_msg_dict",
    "Notes that a collective has raised, which the Flight Recorder does not.",
    optional=True,
)
def note_errors(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    runtime[Recorder].raised_at_ns = time.time_ns()
    return wrapped(*args, **kwargs)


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
            _hook_new_groups()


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
    state = runtime[Recorder]
    names = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    state.has_blocking_wait |= any(os.environ.get(name, "").lower() in _TRUE for name in names)
    return state.has_blocking_wait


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
    return recorded + (_own_progress() if _has_own_record(library) else [])


def entries(library: str, with_stacks: bool = False) -> list[dict[str, Any]]:
    """Oldest first. Under NCCL this may query the event of each entry that is not retired."""
    dumps = _dumps(library, with_entries=True, with_stacks=with_stacks)
    recorded = [entry for dump in dumps for entry in dump.get("entries", [])]
    return recorded + (_own_entries() if _has_own_record(library) else [])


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


def group_label(group: Any) -> str:
    return "default" if group is None or group is job.world_group() else group.group_name


def name_of(backend: GroupBackend) -> Name:
    return group_label(backend.group), backend.library or process_groups.name_of(backend.group)


def sequence_numbers() -> dict[Name, int]:
    """On gloo, sends and receives count too. Under NCCL, captures do, and replays do not."""
    return {name_of(each): each.count() or 0 for each in process_groups.known_backends()}


def unknown_backends() -> dict[Name, int | None]:
    """With their counters, where they have one. No more is assumed than that work raises it."""
    unknown = process_groups.unknown_backends(process_groups.all_groups())
    return {name_of(each): each.count() for each in unknown}


class _OwnRecord:
    """One group's. It holds no tensor and no ``Work``, which would keep memory in use."""

    def __init__(self, backend: process_groups.GroupBackend) -> None:
        self._count = backend.impl._get_sequence_number_for_group
        self._name = backend.group.group_name
        self._issuing = threading.local()
        # Each entry with the future that tells when its operation has ended.
        self.calls: deque[tuple[dict[str, Any], Any]] = deque(maxlen=_ENTRIES_KEPT)

    def before(self, call: Any) -> None:
        with quietly():
            inputs, outputs = call.input_tensors, call.output_tensors
            self._issuing.entry = {
                "profiling_name": f"nccl:{_OPERATIONS.get(call.name.name, call.name.name.lower())}",
                "is_p2p": call.name.name in ("SEND", "RECV"),
                "input_sizes": [tensor.shape for tensor in inputs],
                "input_dtypes": [tensor.dtype for tensor in inputs],
                "output_sizes": [tensor.shape for tensor in outputs],
                "on_gpu": all(tensor.is_cuda for tensor in (*inputs, *outputs)),
                "count_before": self._count(),
            }

    def after(self, call: Any) -> None:
        """torch leaves this out for a call that raised."""
        with quietly():
            entry, number = self._issuing.entry, self._count()
            # A barrier has no tensors, so only the count shows whether NCCL or gloo ran it.
            on_nccl = entry["on_gpu"] and (entry["is_p2p"] or number > entry["count_before"])
            if not on_nccl or sys.modules["torch"].cuda.is_current_stream_capturing():
                return
            entry.update(
                collective_seq_id=number,
                process_group=(self._name,),
                pg_id=id(self),
                time_created_ns=time.time_ns(),
                thread_id=threading.get_ident(),
            )
            future = None
            with contextlib.suppress(RuntimeError, AttributeError):  # a send within a batch
                future = call.work.get_future_result()
            self.calls.append((entry, future))


def _hook_new_groups() -> None:
    """Call it on the thread that makes groups, since torch does not lock its table of hooks."""
    if hasattr(job.c10d_world(), "pg_flight_recorder_hooks"):
        return
    for backend in process_groups.known_backends():
        group = backend.group
        if not backend.records_itself and group not in runtime[Recorder].own:
            record = runtime[Recorder].own[group] = _OwnRecord(backend)
            group.register_pre_hook(_HOOK_ID, record.before)
            group.register_post_hook(_HOOK_ID, record.after)


def _own_progress() -> list[tuple[int, int]]:
    """For each group that has run a collective: the last number, and that less the open ones."""
    return [
        (last, last - sum(not _has_ended(future) for _, future in calls))
        for calls in _all_calls()
        for last in [calls[-1][0]["collective_seq_id"]]
    ]


def _own_entries() -> list[dict[str, Any]]:
    return [
        entry | {"retired": _has_ended(future), "state": "scheduled", "record_id": None}
        for calls in _all_calls()
        for entry, future in calls
    ]


def _all_calls() -> list[list[tuple[dict[str, Any], Any]]]:
    records = [runtime[Recorder].own.get(group) for group in process_groups.all_groups()]
    return [list(record.calls) for record in records if record and record.calls]


def _has_ended(future: Any) -> bool:
    return future is None or future.done()
