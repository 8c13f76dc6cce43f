"""Tells the watchdog and the crash records where in a step this rank is."""

from __future__ import annotations

from typing import Literal

from safestep.job import progress

Phase = Literal["forward", "backward", "vote", "optimizer", "between steps", "evaluation"]


def enter(phase: Phase, step: int | None = None) -> None:
    progress.phase = phase
    if step is not None:
        progress.step = step
