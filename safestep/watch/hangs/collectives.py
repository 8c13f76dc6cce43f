"""This rank's collectives, from torch's sequence numbers and its Flight Recorder."""

from __future__ import annotations

import json
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from safestep.job import backends_of
from safestep.step import pairwise
from safestep.watch.hangs.snapshot import Channel, Collective, spans_of

_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_BACKENDS = {"ProcessGroupGloo": "gloo", "ProcessGroupNCCL": "nccl"}

# Kept around the oldest pending collective. Under NCCL the host may be far ahead of it.
_BEFORE, _AFTER = 4, 8

_OPERATIONS = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "all_gather_single": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}
_SAME_SIZE_EVERYWHERE = {"all_reduce", "all_gather", "broadcast", "reduce"}
_DTYPES = {
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "Bool": torch.bool,
}

# (group, backend)
Name = tuple[str, str]


def group_label(group: Any) -> str:
    return "default" if group is None or group is c10d._world.default_pg else group.group_name


def sequence_numbers() -> dict[Name, int]:
    """How many operations each channel has issued. On gloo, sends and receives count too."""
    return {
        (group_label(group), kind): backend._get_sequence_number_for_group()
        for group, kind, backend in _backends()
    } | {(each.name, "gloo"): each.progress.issued for each in pairwise.open_channels()}


def bare_channels() -> list[Channel]:
    """The channels with their sequence numbers alone, which costs no dump."""
    return _torch_channels() + [each._replace(recent=()) for each in _pairwise_channels()]


def _torch_channels() -> list[Channel]:
    return [
        Channel(
            group_label(group),
            kind,
            spans_of(c10d._world.pg_group_ranks.get(group) or range(group.size())),
            issued=backend._get_sequence_number_for_group(),
            recorded=False,
        )
        for group, kind, backend in _backends()
    ]


def recorder_progress() -> list[tuple[str, str]]:
    """The last issued and the last finished number of each recorded channel. Microseconds."""
    return [
        (status["last_enqueued_collective"], status["last_completed_collective"])
        for kind in _DUMPS
        for status in _dump(kind, with_entries=False).get("pg_status", {}).values()
    ]


def recorded_channels(since_ns: int) -> list[Channel]:
    """The channels with their recent collectives. ``since_ns``: when the world group was made."""
    entries: dict[Name, list[dict[str, Any]]] = defaultdict(list)
    recorded = set()
    for kind in _DUMPS:
        for entry in _dump(kind, with_entries=True).get("entries", ()):
            recorded.add(kind)
            if entry.get("is_p2p") or entry["time_created_ns"] < since_ns:
                continue
            earlier = entries[entry["process_group"][0], kind]
            # Names are used again after destroy_process_group(), and the numbers start anew.
            if earlier and (
                earlier[-1]["pg_id"] != entry["pg_id"]
                or earlier[-1]["collective_seq_id"] > entry["collective_seq_id"]
            ):
                earlier.clear()
            earlier.append(entry)
    default_name = c10d._get_default_group().group_name
    channels = []
    for channel in _torch_channels():
        name = default_name if channel.group == "default" else channel.group
        channel = channel._replace(recorded=channel.backend in recorded)
        if channel.issued and (own := entries.get((name, channel.backend))):
            channel = _with_entries(channel, own)
        channels.append(channel)
    return channels + _pairwise_channels()


def _pairwise_channels() -> list[Channel]:
    """Our own, which torch does not know. They keep their own record, on any torch."""
    return [
        Channel(
            each.name,
            "gloo",
            spans_of(each.ranks),
            issued=issued,
            recent=(Collective(issued, "all_reduce", True),) if pending else (),
            threaded=each.threads != {threading.main_thread().ident},
        )
        for each in pairwise.open_channels()
        for issued, pending in [each.progress]
    ]


def collective(
    number: int, operation: str, pending: bool, dtype: Any = None, shape: Any = ()
) -> Collective:
    operation = _OPERATIONS.get(operation, operation)
    if dtype is None or operation == "barrier":
        return Collective(number, operation, pending)
    tensors = f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"
    comparable = operation in _SAME_SIZE_EVERYWHERE and isinstance(dtype, torch.dtype)
    nbytes = math.prod(shape) * dtype.itemsize if comparable else None
    return Collective(number, operation, pending, tensors, nbytes)


def _with_entries(channel: Channel, entries: list[dict[str, Any]]) -> Channel:
    by_number: dict[int, Collective] = {}
    for entry in entries:
        call = _from_entry(entry)
        if call.number in by_number:  # NCCL gives one number to operations that it coalesces
            call = Collective(call.number, "coalesced", call.pending)
        by_number[call.number] = call
    calls = list(by_number.values())
    oldest = next((index for index, call in enumerate(calls) if call.pending), len(calls))
    # The newest is kept too, for it is the one that a blocking call waits for.
    kept = calls[max(0, oldest - _BEFORE) : oldest + _AFTER] + calls[oldest + _AFTER :][-1:]
    background = {
        str(thread.ident)
        for thread in threading.enumerate()
        # Autograd's threads, which Python did not start, work for the main thread.
        if thread is not threading.main_thread() and not isinstance(thread, threading._DummyThread)
    }
    return channel._replace(
        issued=calls[-1].number,
        recent=tuple(kept),
        threaded=any(entry.get("thread_id") in background for entry in entries),
    )


def _from_entry(entry: dict[str, Any]) -> Collective:
    # On gloo the state stays "scheduled", and only `retired` tells.
    pending = not entry["retired"] and entry["state"] != "completed"
    head = (entry["collective_seq_id"], entry["profiling_name"].partition(":")[2], pending)
    if len(entry["input_sizes"]) != 1:
        return collective(*head)
    dtype = entry["input_dtypes"][0]
    return collective(*head, _DTYPES.get(dtype, dtype), entry["input_sizes"][0])


def _dump(kind: str, with_entries: bool) -> dict[str, Any]:
    dump = getattr(torch._C._distributed_c10d, _DUMPS[kind], None)
    return json.loads(dump(with_entries, False)) if dump else {}


def _backends() -> Iterator[tuple[Any, str, Any]]:
    for group in list(c10d._world.pg_map):
        for name, backend in {type(each).__name__: each for each in backends_of(group)}.items():
            if name in _BACKENDS:
                yield group, _BACKENDS[name], backend
