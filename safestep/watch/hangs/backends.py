"""The back ends of this rank's process groups, and how many operations each has issued."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.distributed import distributed_c10d as c10d

from safestep.job import backends_of

_KNOWN = {"ProcessGroupGloo": "gloo", "ProcessGroupNCCL": "nccl"}

# (group, backend)
Name = tuple[str, str]


def group_label(group: Any) -> str:
    return "default" if group is None or group is c10d._world.default_pg else group.group_name


def known_backends() -> Iterator[tuple[Any, str, Any]]:
    """(group, "gloo" or "nccl", backend)"""
    for group in list(c10d._world.pg_map):
        for name, backend in {type(each).__name__: each for each in backends_of(group)}.items():
            if name in _KNOWN:
                yield group, _KNOWN[name], backend


def sequence_numbers() -> dict[Name, int]:
    """On gloo, sends and receives count too. Under NCCL, captures do, and replays do not."""
    return {
        (group_label(group), kind): backend._get_sequence_number_for_group()
        for group, kind, backend in known_backends()
    }


def unknown_backends() -> dict[Name, int | None]:
    """With their counters, where they have one. No more is assumed than that work raises it."""
    found = {}
    for group, (name, _) in list(c10d._world.pg_map.items()):
        for backend in backends_of(group) or [group]:
            if type(backend).__name__ not in _KNOWN:
                found[group_label(group), str(name)] = _counter_of(backend)
    return found


def _counter_of(backend: Any) -> int | None:
    try:
        return backend._get_sequence_number_for_group()
    except (RuntimeError, AttributeError):
        return None
