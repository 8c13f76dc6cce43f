"""Which back end of a process group carries our collectives, and on which device.

Every member must pick the same back end, or they would wait for each other forever. So a rank's
own tensors never decide it: the group does, or an earlier collective.
"""

from __future__ import annotations

import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from safestep import job
from safestep.comm import process_groups
from safestep.runtime import runtime


@dataclass(slots=True)
class Route:
    device_type: str
    # The CPU's back end is gloo, whose all_reduce is a ring.
    has_gloo: bool
    # The group has NCCL too, and moves to it once every member says that it uses NCCL.
    has_nccl: bool
    # Kept, since a rank that came with another GPU would wait alone for a new communicator.
    device: torch.device | None = None


class _Routes(weakref.WeakKeyDictionary[Any, Route]):
    """By process group."""


def route_of(group: Any) -> Route:
    if (route := runtime[_Routes].get(group)) is None:
        backends = {kind: each.library for kind, each in _backends(group).items()}
        route = runtime[_Routes][group] = Route(
            device_type="cpu" if "cpu" in backends else next(iter(backends), "cpu"),
            has_gloo=backends.get("cpu") == process_groups.GLOO,
            has_nccl=backends.get("cuda") == process_groups.NCCL,
        )
    return route


def uses_nccl(group: Any) -> bool:
    """Whether the script runs NCCL in this group. If not, ranks may share a GPU or have none."""
    # A bound device is no sign of it: from torch 2.15, each NCCL group binds one by itself.
    return torch.cuda.is_initialized() and bool(_backends(group)["cuda"].count())


def accelerator_for(group: Any, *hints: torch.device | None) -> torch.device:
    """This rank's device in a group whose route is not the CPU. Needs no ``set_device``."""
    route = route_of(group)
    if route.device is None:
        kind = route.device_type
        known = (getattr(group, "bound_device_id", None), *hints)
        given = [
            each.index for each in known if each and each.type == kind and each.index is not None
        ]
        if kind == "cuda":
            candidates = [*given, *_likely_gpus()]
            # A rank that left the script's communicator would wait alone for a new one.
            given = [each for each in candidates if _has_communicator(group, each)] or candidates
        route.device = torch.device(
            kind, given[0] if given else getattr(torch, kind).current_device()
        )
    return route.device


def _likely_gpus() -> list[int]:
    """The likeliest first. GPU 0 is current by default, and gets stray tensors of other ranks."""
    count = torch.cuda.device_count()
    by_launcher = int(os.environ.get("LOCAL_RANK", job.rank())) % count
    if not torch.cuda.is_initialized():
        return [by_launcher]
    current = torch.cuda.current_device()
    reserved = [torch.cuda.max_memory_reserved(index) for index in range(count)]
    used = [index for index in range(count) if reserved[index]]
    used.sort(key=lambda index: (index != by_launcher, -reserved[index]))
    if current:
        return [current, *used]
    was_set = getattr(torch._C, "_cuda_hasPrimaryContext", lambda _: False)(0)
    return used or [0 if was_set else by_launcher]


def _has_communicator(group: Any, index: int) -> bool:
    """False where torch is too old to tell."""
    with torch.cuda.device(index):
        return bool(getattr(_backends(group)["cuda"].impl, "_comm_ptr", lambda: 0)())


def _backends(group: Any) -> dict[str, process_groups.GroupBackend]:
    return {each.device_type: each for each in process_groups.backends_of(group)}
