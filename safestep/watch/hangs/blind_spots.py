"""Says so when the watchdog cannot prove this job's hangs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from safestep.comm import process_groups
from safestep.log import warn_once
from safestep.watch.hangs import collectives, graphs, recorder
from safestep.watch.hangs.observer import Observer

_ONLY_WARNINGS = "so a hang gets a warning, but no verdict."


class BlindSpots:
    def __init__(self, observer: Observer, world_size: int) -> None:
        self._observer = observer
        self._world_size = world_size
        self._numbers_at_loss: Any = None

    def tell(self, silence: tuple[str, ...]) -> None:
        if self._observer.unknown_backends:
            process_groups.tell_of_unknown_backends(silence)
        if self._observer.identity.rank == 0:
            for name, message in self._found():
                if name not in silence:
                    warn_once(f"{message} [{name}]", name)

    def note_lost_store(self, error: Exception) -> None:
        # The store also goes when rank 0 is simply the first to finish. It matters only if
        # collectives go on, and one rank is enough to say so.
        rank, numbers = self._observer.identity.rank, self._observer.sequence_numbers
        if rank != self._world_size - 1:
            return
        if self._numbers_at_loss is None:
            self._numbers_at_loss = numbers, str(error)
        elif self._numbers_at_loss[0] != numbers:
            warn_once(
                f"rank {rank} has lost the job's store ({self._numbers_at_loss[1]}). "
                "Training goes on, but a hang will get no verdict.",
                "store",
            )

    def _found(self) -> Iterator[tuple[str, str]]:
        observer = self._observer
        # The first collective is numbered before it is recorded, while NCCL connects.
        if not any(n > 1 and kind == "nccl" for (_, kind), n in observer.sequence_numbers.items()):
            return
        if recorder.has_blocking_wait():
            cause = "with TORCH_NCCL_BLOCKING_WAIT, NCCL's Flight Recorder cannot be read"
            yield "no-flight-recorder", f"{cause}, {_ONLY_WARNINGS} Unset it to get verdicts."
        elif "nccl" not in observer.recorded_backends:
            yield "no-flight-recorder", _why_nothing_is_recorded()
        elif not collectives.can_read_entries("nccl"):
            cause = "NCCL's Flight Recorder is unsafe to read once collectives are in CUDA graphs"
            fix = "Set TORCH_NCCL_CUDA_EVENT_CACHE=1."
            yield "no-flight-recorder", f"{cause}, {_ONLY_WARNINGS} {fix}"
        elif graphs.log.uncounted:
            cause = "a CUDA graph that was captured before safestep started may hold collectives"
            fix = "Call safestep.patch_all() before the capture."
            yield "uncounted-graph", f"{cause}, {_ONLY_WARNINGS} {fix}"


def _why_nothing_is_recorded() -> str:
    if (version := recorder.torch_version()) < "2.5":
        cause = f"safestep cannot read the Flight Recorder of torch {version}"
        return f"{cause}, {_ONLY_WARNINGS} Use torch 2.5 or later."
    variable = recorder.SIZE_VARIABLES[version < "2.8"]
    return f"NCCL's Flight Recorder is off, {_ONLY_WARNINGS} Start the job with {variable}=2000."
