"""DistributedDataParallel: which ranks have reduced gradients together, and ``Join``."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from safestep import job
from safestep.backends.comm_hooks import HookSnapshot, attributes_of
from safestep.comm.voters import Voters
from safestep.events import Event, emit, notices
from safestep.patches import disable_dynamo, patch
from safestep.runtime import runtime
from safestep.step.model import Models
from safestep.step.plan import Layout
from safestep.step.weak import ByIdentity

_JOIN = "torch.distributed.algorithms.join"
_JOIN_REASON = "Ranks cannot vote within a Join block, and DDP does not show that one is over."


class _FinishedJoins(ByIdentity[object]):
    """The settings that each DDP wrapper keeps from a Join block that is over."""


class DataParallelLayout(Layout):
    name = "DDP"

    def __init__(self, wrappers: list[DistributedDataParallel]) -> None:
        self._references = list(map(weakref.ref, wrappers))
        # The group of the last reduction, and its voters.
        self._last: tuple[weakref.ref[Any], Voters] | None = None

    def wrappers(self) -> list[DistributedDataParallel]:
        return [ddp for reference in self._references if (ddp := reference()) is not None]

    def can_vote(self) -> bool:
        """Under ``Join``, a rank that has run out of data would never come to a vote."""
        for reference in self._references:
            config = None if (ddp := reference()) is None else ddp._join_config
            if config and config.enable and config is not runtime[_FinishedJoins].get(ddp):
                break
        else:
            return True
        emit(
            Event(
                "under DDP's Join, ranks cannot vote. Steps with non-finite gradients are still "
                "skipped on all of them, but a non-finite loss with finite gradients is not.",
                notices.UNGUARDED,
            )
        )
        return False

    def count_collectives(self) -> list[int]:
        counts = []
        for reference in self._references:
            counts.append(0 if (ddp := reference()) is None else collectives_of(ddp.process_group))
        return counts

    def reduced_over(self, counts_before: list[int]) -> Voters | None:
        """The group's own count is the proof: it also holds under compilation and custom hooks."""
        groups = {}
        for reference, before in zip(self._references, counts_before, strict=True):
            if (ddp := reference()) is not None and collectives_of(ddp.process_group) > before:
                groups[id(ddp.process_group)] = ddp.process_group
        if len(groups) != 1:
            return Voters(*_without_subsets(list(groups.values()))) if groups else None
        (group,) = groups.values()
        if self._last is None or self._last[0]() is not group:
            self._last = weakref.ref(group), Voters(group)
        return self._last[1]

    def save_reduction_state(self) -> list[Callable[[], None]]:
        undos = []
        for reference in self._references:
            for _, state in () if (ddp := reference()) is None else ddp._comm_hooks:
                if attributes_of(state):
                    undos.append(HookSnapshot(state).restore)
        return undos


def collectives_of(group: Any) -> int:
    """How many this rank has begun on ``group``, or 0 if its back end keeps no count."""
    count = 0
    try:
        for backend in map(group._get_backend, group._device_types):
            # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around it.
            count += getattr(backend, "wrapped_pg", backend)._get_sequence_number_for_group()
    except RuntimeError:
        return 0
    return count


@disable_dynamo
def all_collectives() -> int:
    """How many this rank has begun on all of its groups."""
    return sum(map(collectives_of, list(job.c10d_world().pg_map)))


def _without_subsets(groups: list[Any]) -> list[Any]:
    kept: list[Any] = []
    for group in sorted(groups, key=lambda each: -each.size()):
        if not any(_ranks(group) <= _ranks(larger) for larger in kept):
            kept.append(group)
    return kept


def _ranks(group: Any) -> set[int]:
    return set(dist.get_process_group_ranks(group))


@patch(_JOIN, "Join.__init__", _JOIN_REASON)
def _join_is_made(wrapped: Any, join: Any, args: Any, kwargs: Any) -> Any:
    runtime[Models].generation += 1
    return wrapped(*args, **kwargs)


@patch(_JOIN, "Join.__enter__", _JOIN_REASON)
def _join_begins(wrapped: Any, join: Any, args: Any, kwargs: Any) -> Any:
    runtime[Models].generation += 1
    for joinable in join._joinables:
        runtime[_FinishedJoins].discard(joinable)
    return wrapped(*args, **kwargs)


@patch(_JOIN, "Join.__exit__", _JOIN_REASON)
def _join_ends(wrapped: Any, join: Any, args: Any, kwargs: Any) -> Any:
    try:
        return wrapped(*args, **kwargs)
    finally:
        runtime[Models].generation += 1
        for joinable in join._joinables:
            runtime[_FinishedJoins][joinable] = joinable._join_config


PATCHES = [_join_is_made, _join_begins, _join_ends]
