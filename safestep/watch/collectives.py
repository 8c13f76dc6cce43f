"""This rank's recent collectives, from torch's sequence numbers and its Flight Recorder.

A proof needs the Nth collective to be the same one on all members of a group:

- gloo pairs calls by a tag that comes from the recorded number, so those numbers hold. Without a
  recorder, its only counter also counts sends and receives.
- NCCL pairs calls by the order of their launch. torch's number rises when a CUDA graph captures a
  call, and not when it replays one, so ``graphs.py`` corrects it. In older releases it also rises
  for ``batch_isend_irecv``, which leaves a gap.
- torch 2.16's FlightRecorderHook counts the calls of a whole group, and leaves a call that raised
  pending. We count back from the back end's own counter, and trust no number while an NCCL call
  from before the last error is pending.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch.distributed import distributed_c10d as c10d

from safestep.comm import pairwise, process_groups
from safestep.runtime import runtime
from safestep.watch import recorder
from safestep.watch.graphs import CaptureHistory, GraphLog
from safestep.watch.recorder import Name, name_of
from safestep.watch.snapshot import Channel, Collective, spans_of

Entry = dict[str, Any]

# Kept around the oldest pending collective. Under NCCL the host may be far ahead of it.
_BEFORE, _AFTER = 4, 8

_OPERATIONS = {
    "all_reduce_barrier": "barrier",
    "allreduce_coalesced": "all_reduce",
    "all_reduce_coalesced": "all_reduce",
    "_all_gather_base": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "all_gather_into_tensor_coalesced": "all_gather",
    "all_gather_single": "all_gather",
    "all_gather_single_coalesced": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_single_coalesced": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}
_SAME_SIZE_EVERYWHERE = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"}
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


class Recording(NamedTuple):
    channels: list[Channel]
    # For each channel, the threads that issued its pending collectives.
    pending_threads: list[set[int]]
    # How many of the recorded collectives each thread issued.
    issued_by_thread: Counter[int]
    # Some operation that `channels` does not show may be unfinished: a receive, say.
    is_partial: bool
    # The channels on which a call that has raised looks like one that is pending.
    hooked: frozenset[Name] = frozenset()


class Entries(NamedTuple):
    # By torch's name for the group, with the numbers of the back end's own counter.
    by_channel: dict[Name, list[Entry]]
    # For each library that has entries: whether its ring still holds the first one.
    from_the_first: dict[str, bool]
    # The channels that torch's hook records, and whether their numbers are accounted for.
    hooked: dict[Name, bool]


def bare_channels() -> list[Channel]:
    """The channels with their sequence numbers alone, which costs no dump."""
    return _torch_channels() + [each._replace(recent=()) for each in _pairwise_channels()]


def read_recording(since_ns: int) -> Recording:
    """``since_ns``: when the world group was made."""
    by_channel, recorded, hooked = read_entries(since_ns)
    recording = Recording([], [], Counter(), runtime[GraphLog].has_collectives)
    ours, is_partial = _pairwise_channels(), recording.is_partial
    for bare in _torch_channels():
        group = c10d._get_default_group().group_name if bare.group == "default" else bare.group
        entries = by_channel.pop((group, bare.backend), [])
        channel, is_whole = bare._replace(recorded=bare.backend in recorded), not bare.issued
        calls = _one_for_each_number(entries) if bare.issued else []
        if calls:
            name = bare.group, bare.backend
            from_the_first = recorded[bare.backend] and name not in hooked
            channel = channel._replace(numbered=channel.numbered and hooked.get(name, True))
            channel = _with_calls(channel, calls, from_the_first)
            is_whole = _shows_all(channel, bare.issued, entries)
        is_partial |= not is_whole
        recording.channels.append(channel)
        recording.pending_threads.append({_thread_of(each) for each in calls if _is_pending(each)})
        recording.issued_by_thread.update(map(_thread_of, calls))
    # What is left belongs to back ends that were made by hand.
    is_partial |= any(_is_pending(each) for entries in by_channel.values() for each in entries)
    recording.channels.extend(ours)
    recording.pending_threads.extend(set() for _ in ours)
    return recording._replace(is_partial=is_partial, hooked=frozenset(hooked))


def read_entries(since_ns: int, with_stacks: bool = False) -> Entries:
    found = Entries(defaultdict(list), {}, {})
    for library in filter(can_read_entries, recorder.DUMPS):
        for entry in recorder.entries(library, with_stacks):
            found.from_the_first.setdefault(library, entry["record_id"] == 0)
            if entry["time_created_ns"] >= since_ns:
                _append(found.by_channel[entry["process_group"][0], library], entry)
    hooked = [each for each in process_groups.known_backends() if each.is_recorded_by_torchs_hook]
    for group in {each.group for each in hooked}:
        _renumber([each for each in hooked if each.group is group], found)
    return found


def _renumber(backends: list[process_groups.GroupBackend], found: Entries) -> None:
    """Give the entries of torch's FlightRecorderHook the numbers by which a back end pairs calls.

    In torch 2.16 that hook counts the calls of a whole group, whose ``backends`` these are. It
    also records a call that raises, which then looks pending for ever.
    """
    keys = {each: (each.group.group_name, str(each.library)) for each in backends}
    newest = [entry for key in keys.values() for entry in found.by_channel[key][-1:]]
    total = max((entry["collective_seq_id"] for entry in newest), default=0)
    for backend in sorted(backends, key=lambda each: each.library != "nccl"):
        key, name, counter = keys[backend], name_of(backend), backend.count() or 0
        entries = found.by_channel[key]
        if backend.library == "nccl":
            history = runtime[GraphLog].history(name)
            found.by_channel[key] = _numbered_as_on_nccl(entries, counter, history)
            raised_at_ns = runtime[recorder.Recorder].raised_at_ns
            found.hooked[name] = not any(
                _is_pending(entry) and entry["time_created_ns"] <= raised_at_ns
                for entry in found.by_channel[key]
            )
            total -= counter - history.captured
        else:
            found.by_channel[key] = _numbered_as_on_gloo(entries, total)
            # With more calls than gloo has counted, one has raised, perhaps on this rank alone.
            sends = sum(bool(entry.get("is_p2p")) for entry in entries)
            found.hooked[name] = total + sends <= counter


def can_read_entries(backend: str) -> bool:
    # Some releases record a captured collective, and never retire it.
    return backend != "nccl" or not (runtime[GraphLog].has_collectives and recorder.frees_events())


def collective(
    number: int, operation: str, pending: bool, dtype: Any = None, shape: Any = ()
) -> Collective:
    operation = _OPERATIONS.get(operation, operation)
    if dtype is None:
        return Collective(number, operation, pending)
    # NCCL's barrier is an all_reduce of a tensor of its own.
    comparable = operation in {*_SAME_SIZE_EVERYWHERE, "barrier"} and isinstance(dtype, torch.dtype)
    nbytes = math.prod(shape) * dtype.itemsize if comparable else None
    tensors = f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"
    return Collective(number, operation, pending, "" if operation == "barrier" else tensors, nbytes)


def _torch_channels() -> list[Channel]:
    channels = []
    for backend in process_groups.known_backends():
        group, name = backend.group, name_of(backend)
        members = spans_of(c10d._world.pg_group_ranks.get(group) or range(group.size()))
        issued = runtime[GraphLog].launched(name, backend.count() or 0)
        numbered = name not in runtime[GraphLog].uncounted
        channels.append(Channel(*name, members, issued, recorded=False, numbered=numbered))
    return channels


def _pairwise_channels() -> list[Channel]:
    """Our own, which torch does not know. They keep their own record, on any torch."""
    return [
        Channel(
            each.name,
            "gloo",
            spans_of(each.ranks),
            issued=issued,
            recent=(Collective(issued, "all_reduce", True),) if pending else (),
            ours=True,
        )
        for each in pairwise.open_channels()
        for issued, pending in [each.progress]
    ]


def _append(entries: list[Entry], entry: Entry) -> None:
    # Names are used again after destroy_process_group(), and the numbers start anew.
    if entries and (
        entries[-1]["pg_id"] != entry["pg_id"]
        or entries[-1]["collective_seq_id"] > entry["collective_seq_id"]
    ):
        entries.clear()
    # A batch ends with an entry that has no inputs and the number of the collective before it.
    is_first_or_after_p2p = not entries or entries[-1].get("is_p2p")
    if entry["profiling_name"] == "nccl:coalesced" and is_first_or_after_p2p:
        entry = entry | {"is_p2p": True}
    entries.append(entry)


def _one_for_each_number(entries: list[Entry]) -> list[Entry]:
    """The operations of a coalesced batch share a number. Only the last entry is ever retired."""
    by_number: dict[int, Entry] = {}
    for entry in entries:
        number = entry["collective_seq_id"]
        if not entry.get("is_p2p"):
            is_batch = number in by_number
            by_number[number] = entry | {"profiling_name": ":coalesced"} if is_batch else entry
    return list(by_number.values())


def _with_calls(channel: Channel, entries: list[Entry], from_the_first: bool) -> Channel:
    if channel.backend == "nccl":
        history = runtime[GraphLog].history((channel.group, channel.backend))
        calls, numbered = in_launch_order(entries, history, from_the_first)
        channel = channel._replace(numbered=channel.numbered and numbered)
    else:
        calls = [_from_entry(entry, entry["collective_seq_id"]) for entry in entries]
        channel = channel._replace(issued=calls[-1].number)  # without the sends and receives
    oldest = next((index for index, call in enumerate(calls) if call.pending), len(calls))
    # The newest is kept too, for it is the one that a blocking call waits for.
    kept = calls[max(0, oldest - _BEFORE) : oldest + _AFTER] + calls[oldest + _AFTER :][-1:]
    return channel._replace(recent=tuple(kept))


def in_launch_order(
    entries: list[Entry], history: CaptureHistory, from_the_first: bool
) -> tuple[list[Collective], bool]:
    """NCCL pairs collectives by that order. Also returns whether every number is accounted for."""
    calls, numbered = [], True
    expected = 1 if from_the_first else None
    for entry in entries:
        number = entry["collective_seq_id"]
        totals = history.before(number)
        if history.is_captured(number):
            # Any other entry there is of a thread that ran a collective during the capture.
            numbered &= entry["profiling_name"].endswith("coalesced")
        elif totals is None:
            numbered &= not _is_pending(entry)
            expected = None
        else:
            # A gap is a capture that we did not see, or a batch of sends on an older torch.
            numbered &= expected in (None, number - totals.captured)
            expected = number - totals.captured + 1
            calls.append(_from_entry(entry, history.launch_number(number)))
    return calls, numbered


def _shows_all(channel: Channel, counter: int, entries: list[Entry]) -> bool:
    if channel.backend == "gloo":  # whose sends and receives show in the counter alone
        return channel.issued == counter
    last_p2p = next((entry for entry in reversed(entries) if entry.get("is_p2p")), None)
    return last_p2p is None or not _is_pending(last_p2p)


def _from_entry(entry: Entry, number: int) -> Collective:
    head = (number, entry["profiling_name"].partition(":")[2], _is_pending(entry))
    if head[1] == "barrier" and entry["profiling_name"].startswith("nccl"):
        return collective(*head, torch.float32, [1])  # the hook does not see its tensor
    if head[1] in ("all_gather", "reduce_scatter") and _has_uneven_parts(entry):
        return collective(number, "coalesced", head[2])  # NCCL runs a call for each part
    if len(entry["input_sizes"]) != 1:
        return collective(*head)
    dtype = entry["input_dtypes"][0]
    return collective(*head, _DTYPES.get(dtype, dtype), entry["input_sizes"][0])


def _has_uneven_parts(entry: Entry) -> bool:
    sides = (entry["input_sizes"], entry.get("output_sizes", ()))
    return any(len(set(map(math.prod, sizes))) > 1 for sizes in sides)


def _is_pending(entry: Entry) -> bool:
    # On gloo the state stays "scheduled", and only `retired` tells.
    return not entry["retired"] and entry["state"] != "completed"


def _thread_of(entry: Entry) -> int:
    ident = str(entry.get("thread_id", ""))
    return int(ident) if ident.isdigit() else 0


def _numbered_as_on_nccl(
    entries: list[Entry], counter: int, history: CaptureHistory
) -> list[Entry]:
    """Counts back from the back end's own ``counter``, so that old faults shift no new number."""
    kept, later_has_finished = [], False
    for entry in reversed(entries):
        if not entry.get("is_p2p"):
            # NCCL runs a group's collectives in order, so this one has raised, or has finished.
            if later_has_finished and not entry["retired"]:
                break
            later_has_finished |= entry["retired"]
        while counter and history.is_captured(counter):
            counter -= 1
        kept.append(entry | {"collective_seq_id": counter})
        counter -= not entry.get("is_p2p")
    return kept[::-1]


def _numbered_as_on_gloo(entries: list[Entry], total: int) -> list[Entry]:
    """``total``: how many collectives gloo was asked for. Its counter has sends in it too."""
    calls = [entry for entry in entries if not entry.get("is_p2p")]
    first = total - len(calls) + 1
    return [entry | {"collective_seq_id": number} for number, entry in enumerate(calls, first)]
