"""Where this rank is in its training. Warnings, verdicts and crash records all read it."""

from __future__ import annotations

import mmap
import struct
from dataclasses import dataclass, field

# The step (-1 for none) and the phase. SIGKILL gives no notice, so each change is written at once.
SHARED_STATUS = struct.Struct("q32s")


@dataclass(slots=True)
class Status:
    """Written by the guard with plain assignments, and read by the watchdog's thread."""

    step: int | None = None
    phase: str = "setup"
    # When the last vote ended, among whom, and when each phase was first entered after it.
    last_vote: float = 0.0
    last_voters: object = None
    first_entered: dict[str, float] = field(default_factory=dict)
    # Whether any guard of this process has let an update through.
    has_updated: bool = False
    # How many have begun: a guarded model's forward passes with gradients and without them, and
    # backward passes. A hang's advice compares them between ranks.
    forward_passes: int = 0
    no_grad_passes: int = 0
    backward_passes: int = 0
    # The host is reading the result of one of our collectives. Under NCCL, that is where it waits.
    reads_collective: bool = False
    # While there is a sidecar: memory that outlives this process, in the format of SHARED_STATUS.
    shared: mmap.mmap | None = None
    # The last step whose loss was a zero from no parameter, and could not be made a skip.
    zero_loss_step: int | None = None
    # Where the last out-of-memory error that reached the script was raised, in words.
    out_of_memory: str = ""

    def reset(self) -> None:
        """In place, since other threads hold this object."""
        Status.__init__(self)
