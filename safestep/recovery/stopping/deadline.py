"""When to ask for a stop, so that the job has saved before its time is up."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

import psutil

from safestep.step.stop_requests import DEADLINE, requests

# What is kept for the save, until one has been timed: this share of the time, up to so much.
_SAVE_SHARE, _MOST_FOR_A_SAVE_S = 0.1, 300.0


class Deadline(NamedTuple):
    ends_at: float
    length_s: float

    def is_near(self, now: float, longest_gap_s: float, longest_save_s: float) -> bool:
        """Whether the next vote might come too late."""
        for_save_s = max(min(_SAVE_SHARE * self.length_s, _MOST_FOR_A_SAVE_S), 2 * longest_save_s)
        return now + 2 * longest_gap_s + for_save_s >= self.ends_at

    def poll(self) -> None:
        if self.is_near(time.time(), requests.longest_gap_s, requests.longest_save_s):
            requests.own.add(DEADLINE)


def deadline_of(seconds: float | None) -> Deadline | None:
    """``seconds`` from the start of this process, else the end of the Slurm job."""
    started_at = psutil.Process().create_time()
    if seconds is not None:
        return Deadline(started_at + seconds, seconds)
    text = os.environ.get("SLURM_JOB_END_TIME", "")
    # The variable stays as it is when a job's limit is raised.
    if text.isdecimal() and int(text) > started_at:
        return Deadline(int(text), int(text) - started_at)
    return None
