"""Ranks or loader workers that repeat each other's batches."""

from __future__ import annotations

import itertools
import os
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
from safestep.runtime import runtime
from safestep.samples.ledger import Delivery, Ledger
from safestep.samples.recognition import is_copy
from safestep.step.batches import tensors_in
from safestep.step.guard import Guard
from safestep.text import one_line

# Those that lead up to the first two checkups.
_COMPARED_UPDATES = (5, 6, 7, 8, 13, 14, 15, 16)
_MOST_TENSORS = 16
_SPLITS_A_BATCH = re.compile(r"(^|_)(tp|cp|sp|pp|ep)($|_)|tensor|context|seq|model")
# So many different batches must each have come once from every worker.
_REPEATED_BATCHES = 3


class RepeatingWorkers(Check):
    """An iterable dataset that gives every loader worker the same stream."""

    due_at = NEVER

    def measure(self, moment: Moment) -> Any:
        deliveries = runtime[Ledger].deliveries()
        if not deliveries:
            return None
        source = deliveries[-1].source
        if not source.is_iterable or (workers := source.workers) < 2:
            return None
        # The workers take turns. The first run of equal batches and the last may be cut short.
        recent = [each for each in deliveries if each.source is source]
        runs = _runs_of_equal(recent[-(_REPEATED_BATCHES + 2) * workers :])[1:-1]
        if len(runs) < _REPEATED_BATCHES or set(runs) != {workers}:
            return None
        return {"dataset": type(source.dataset()).__name__, "workers": workers}

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        first = next(iter(measurements.values()))
        text = (
            f"each batch of {one_line(first['dataset'])} came {first['workers']} times in a row on "
            f"{job.describe_ranks(measurements)}, once from each loader worker.\n"
            "  Every worker runs the whole of an iterable dataset's __iter__. Split the stream "
            "there by the id and num_workers of torch.utils.data.get_worker_info(), or set "
            "num_workers=1."
        )
        return Finding(notices.REPEATING_WORKERS, text, list(measurements), first)


def _runs_of_equal(deliveries: list[Delivery]) -> list[int]:
    runs = [1]
    for before, after in itertools.pairwise(each.sketch.probes for each in deliveries):
        if before.keys() == after.keys() and all(is_copy(before[n], after[n]) for n in before):
            runs[-1] += 1
        else:
            runs.append(1)
    return runs


class SameBatches(Check):
    """Data-parallel ranks that are fed the same batches: all, or those with one local rank."""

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
        if not (checksums := [[values[key] for key in keys] for _, keys in by_update]):
            return None
        # Ranks of different DDP groups may share a batch by design.
        size, wrappers = moment.vote.voters.size, ddp_wrappers(moment.guard)
        is_one_group = all(each.process_group.size() == size for each in wrappers)
        return {"checksums": checksums, "local_rank": is_one_group and os.getenv("LOCAL_RANK")}

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        first, size = next(iter(measurements.values()))["checksums"], moment.vote.voters.size
        groups = _ranks_by("checksums", measurements)
        is_by_host = len(groups) < size and groups == _ranks_by("local_rank", measurements)
        if len(measurements) < size or not (len(groups) == 1 or is_by_host):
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
        if len(groups) > 1:
            largest: list[int] = max(groups, key=len)
            text = (
                f"the {size} ranks got only {len(groups)} different batches in each step that was "
                f"compared. Ranks with the same LOCAL_RANK got the same batch, such as "
                f"{job.describe_ranks(largest)}.\n"
                "  Split the data by torch.distributed.get_rank(), and not by the local rank."
            )
        return Finding(notices.SAME_BATCHES, text, list(measurements))


def _ranks_by(key: str, measurements: Measurements) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for rank, each in measurements.items():
        groups.setdefault(repr(each[key]), []).append(rank)
    return list(groups.values())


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
