"""Tells the watchdog and the crash records where in a step this rank is."""

from __future__ import annotations

import time
from typing import Literal

from safestep.patches import keep_out_of_dynamo
from safestep.runtime import runtime
from safestep.status import SHARED_STATUS

Phase = Literal["forward", "backward", "vote", "optimizer", "between steps", "evaluation"]


@keep_out_of_dynamo
def enter(phase: Phase, step: int | None = None) -> None:
    status = runtime.status
    status.phase = phase
    status.first_entered.setdefault(phase, time.perf_counter())
    if step is not None:
        status.step = step
    if (shared := status.shared) is not None:  # the sidecar reads it after a SIGKILL
        number = status.step if type(status.step) is int else -1
        SHARED_STATUS.pack_into(shared, 0, number, phase.encode())
