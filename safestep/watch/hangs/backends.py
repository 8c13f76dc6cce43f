"""Names for the back ends of this rank's groups, and how many operations each has issued."""

from __future__ import annotations

from typing import Any

from safestep import job
from safestep.comm import process_groups
from safestep.comm.process_groups import Backend

# (group, library)
Name = tuple[str, str]


def group_label(group: Any) -> str:
    return "default" if group is None or group is job.world_group() else group.group_name


def name_of(backend: Backend) -> Name:
    return group_label(backend.group), backend.library or process_groups.name_of(backend.group)


def sequence_numbers() -> dict[Name, int]:
    """On gloo, sends and receives count too. Under NCCL, captures do, and replays do not."""
    return {name_of(each): each.count() or 0 for each in process_groups.known_backends()}


def unknown_backends() -> dict[Name, int | None]:
    """With their counters, where they have one. No more is assumed than that work raises it."""
    unknown = process_groups.unknown_backends(process_groups.all_groups())
    return {name_of(each): each.count() for each in unknown}
