"""Tells the watchdog and the crash records where in a step this rank is."""

from __future__ import annotations

import time
from typing import Literal

from safestep.patches import keep_out_of_dynamo
from safestep.runtime import runtime

Phase = Literal["forward", "backward", "vote", "optimizer", "between steps", "evaluation"]


@keep_out_of_dynamo
def enter(phase: Phase, step: int | None = None) -> None:
    runtime.status.phase = phase
    runtime.status.first_entered.setdefault(phase, time.perf_counter())
    if step is not None:
        runtime.status.step = step
