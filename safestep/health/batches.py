"""Ranks or loader workers that repeat each other's batches."""

from __future__ import annotations

import itertools
import re
from typing import Any

from torch import Tensor

from safestep import job
from safestep.backends.deepspeed_engine import is_engine
from safestep.backends.wrappers import wrappers_of
from safestep.events import notices
from safestep.health.check import NEVER, Check, Finding, Measurements, Moment, Updates
from safestep.health.replicas import ddp_wrappers
from safestep.health.tensors import checksum, read
from safestep.step.batches import tensors_in
from safestep.step.guard import Guard

# Those that lead up to the first two checkups.
_COMPARED_UPDATES = (5, 6, 7, 8, 13, 14, 15, 16)
_MOST_TENSORS = 16
_SPLITS_A_BATCH = re.compile(r"(^|_)(tp|cp|sp|pp|ep)($|_)|tensor|context|seq|model")


class SameBatches(Check):
    """Data-parallel ranks that are all fed the same batches."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self.have_differed = False
        self._checksums: dict[tuple[int, int], Tensor] = {}
        self._times_equal = 0

    def observe(self, moment: Moment) -> None:
        self.due_at = next((each for each in _COMPARED_UPDATES if each > moment.updates), NEVER)
        if moment.updates not in _COMPARED_UPDATES or self.have_differed or not moment.is_update:
            return
        losses = moment.vote.step.losses
        if not losses or moment.vote.voters.size == 1 or not _is_data_parallel(moment.guard):
            return
        batch = losses[-1].batch
        found = (each for _, each in tensors_in(batch.value) if not each.is_complex())
        tensors = list(itertools.islice(found, _MOST_TENSORS))
        if not batch.has_labels():
            tensors.append(losses[-1].scalar)  # the targets may differ where we cannot see
        for place, each in enumerate(tensors):
            self._checksums[moment.updates, place] = checksum(each.resolve_neg())

    def measure(self, moment: Moment) -> Any:
        values, self._checksums = read(self._checksums), {}
        by_update = itertools.groupby(values, lambda key: key[0])
        return [[values[key] for key in keys] for _, keys in by_update] or None

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        first, *others = measurements.values()
        size = moment.vote.voters.size
        if len(measurements) < size or any(each != first for each in others):
            self.have_differed = True
            return None
        # A benchmark repeats one batch. The last number may be the loss's, which changes anyway.
        self._times_equal += len({tuple(each[:-1]) for each in first}) > 1
        # A generator's noise may be alike on all ranks, while the discriminator's data is not.
        if self._times_equal < 2 or any(each.have_differed for each in moment.siblings(self)):
            return None
        text = (
            f"all {size} ranks got the same batch in each step that was compared, so they do the "
            "work of one.\n  Give the loader a DistributedSampler, or split the stream by rank."
        )
        return Finding(notices.SAME_BATCHES, text, list(measurements))


def _is_data_parallel(guard: Guard) -> bool:
    """Under tensor, context or sequence parallelism, ranks share a batch by design."""
    layout = guard.plan.layout
    wrappers: list[Any] = wrappers_of(guard.models[0])
    for engine in filter(is_engine, wrappers):
        is_split = getattr(engine, "sequence_parallel_size", 1) > 1 or engine.mpu is not None
        return not is_split and engine.dp_world_size == job.world_size()
    if layout.name == "FSDP2":
        meshes = {getattr(each, "device_mesh", None) for each in guard.backend.parameters()}
        names = [name for each in meshes for name in getattr(each, "mesh_dim_names", None) or ()]
        return not any(_SPLITS_A_BATCH.search(name.lower()) for name in names)
    return layout.name == "FSDP1" or bool(ddp_wrappers(guard))
