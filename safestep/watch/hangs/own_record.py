"""Records NCCL's collectives where torch does not: under ProcessGroupNCCL2 in torch 2.14.

It uses the group's public hooks, and writes entries as the Flight Recorder does.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import weakref
from collections import deque
from typing import Any

from safestep import job
from safestep.comm import process_groups
from safestep.diagnostics import quietly

_HOOK_ID = 0x5AFE
_ENTRIES_KEPT = 256
_OPERATIONS = {
    "ALLREDUCE": "all_reduce",
    "ALLGATHER": "all_gather",
    "ALLTOALL": "all_to_all",
}


class _Record:
    """One group's. It holds no tensor and no ``Work``, which would keep memory in use."""

    def __init__(self, backend: process_groups.Backend) -> None:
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


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()


def cover_new_groups() -> None:
    """Call it on the thread that makes groups, since torch does not lock its table of hooks."""
    if hasattr(job.c10d_world(), "pg_flight_recorder_hooks"):
        return
    for backend in process_groups.known_backends():
        group = backend.group
        if not backend.records_itself and group not in _records:
            record = _records[group] = _Record(backend)
            group.register_pre_hook(_HOOK_ID, record.before)
            group.register_post_hook(_HOOK_ID, record.after)


def stop() -> None:
    for group in list(_records):
        del _records[group]
        group.unregister_pre_hook(_HOOK_ID)
        group.unregister_post_hook(_HOOK_ID)


def progress() -> list[tuple[int, int]]:
    """For each group that has run a collective: the last number, and that less the open ones."""
    return [
        (last, last - sum(not _has_ended(future) for _, future in calls))
        for calls in _all_calls()
        for last in [calls[-1][0]["collective_seq_id"]]
    ]


def entries() -> list[dict[str, Any]]:
    return [
        entry | {"retired": _has_ended(future), "state": "scheduled", "record_id": None}
        for calls in _all_calls()
        for entry, future in calls
    ]


def _all_calls() -> list[list[tuple[dict[str, Any], Any]]]:
    records = [_records.get(group) for group in process_groups.all_groups()]
    return [list(record.calls) for record in records if record and record.calls]


def _has_ended(future: Any) -> bool:
    return future is None or future.done()
