"""The message for an epoch that ends early, which Trainer and Lightning share."""

from __future__ import annotations

from safestep import job
from safestep.events import Event, emit


def say_out_of_data(is_dry: list[bool]) -> None:
    """Given each rank's answer, tell the job who ended the epoch, unless all did."""
    if job.rank() == 0 and not all(is_dry):
        ranks = job.describe_ranks(rank for rank, dry in enumerate(is_dry) if dry)
        emit(Event(f"{ranks} ran out of data first, so all ranks end the epoch here."))
