"""A rank that keeps the others waiting in nearly every step.

Ranks leave a vote together. So the time from there to a later point of the step shows who is
late, where the phases' own lengths would not: the others' waiting makes up the difference.
"""

from __future__ import annotations

import collections
import socket
import statistics
import time
from typing import Any

from safestep import job
from safestep.events import notices
from safestep.health.check import Check, Measurements, Moment
from safestep.health.findings import Finding
from safestep.health.replicas import wrappers_of
from safestep.runtime import runtime
from safestep.text import one_line

# Each point of a step, and what a rank that is first late there has been slow in.
_POINTS = {
    "between steps": "in the optimizer's step",
    "forward": "between steps, where batches are loaded",
    "backward": "in the forward pass",
    "gradients": "in the backward pass",
    "accumulated gradients": "over a step's micro-batches",
    "vote": "in or after the backward pass",
}
_FEWEST_STEPS, _MOST_STEPS = 16, 256
_LEAST_DELAY_S, _LEAST_SHARE = 0.02, 0.1


class SlowRank(Check):
    def __init__(self) -> None:
        self._arrivals: collections.deque[dict[str, float]] = collections.deque(maxlen=_MOST_STEPS)

    def observe(self, moment: Moment) -> None:
        progress, voters = runtime.status, moment.vote.voters_key
        now = time.perf_counter()
        # A pipeline's stages have different work.
        is_comparable = moment.is_update and not moment.vote.step.is_pipelined
        if voters and voters == progress.last_voters and is_comparable:
            times = {**progress.first_entered, **_gradients_were_ready(moment), "end": now}
            self._arrivals.append({name: at - progress.last_vote for name, at in times.items()})
        progress.last_vote, progress.last_voters, progress.first_entered = now, voters, {}

    def measure(self, moment: Moment) -> Any:
        # Without DDP, FSDP or ZeRO, ranks may have different work, as a pipeline's stages do.
        if len(self._arrivals) < _FEWEST_STEPS or not moment.guard.backend.layout().name:
            return None
        steps = list(self._arrivals)
        self._arrivals.clear()
        points = [point for point in (*_POINTS, "end") if all(point in each for each in steps)]
        times = {point: _spread([each[point] for each in steps]) for point in points}
        return {"host": socket.gethostname(), "steps": len(steps), "times": times}

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        return find_slow_rank(measurements)


def _gradients_were_ready(moment: Moment) -> dict[str, float]:
    """All ranks leave DDP's backward pass together, but it notes when each gradient was ready."""
    guard, step = moment.guard, moment.vote.step
    wrappers = wrappers_of(guard) if step.reduced_over is not None else []
    if len(wrappers) != 1 or len(guard.models) != 1 or not guard.models[0].returned_at:
        return {}
    # In nanoseconds from the end of its forward pass.
    latest = max(wrappers[0].reducer.get_backward_stats(), default=0)
    point = "gradients" if len(step.backwards) == 1 else "accumulated gradients"
    return {point: guard.models[0].returned_at + latest / 1e9}


def _spread(seconds: list[float]) -> list[float]:
    """The first decile, the median and the last decile."""
    return [round(each, 4) for each in statistics.quantiles(seconds, n=10, method="inclusive")[::4]]


def find_slow_rank(measurements: Measurements) -> Finding | None:
    if len(measurements) < 2:
        return None
    step_time = statistics.median(each["times"]["end"][1] for each in measurements.values())
    least = max(_LEAST_DELAY_S, _LEAST_SHARE * step_time)
    for point, phase in _POINTS.items():
        if not all(point in each["times"] for each in measurements.values()):
            continue
        times = {rank: each["times"][point] for rank, each in measurements.items()}
        usual, usual_high = (statistics.median_low(t[i] for t in times.values()) for i in (1, 2))
        late = [rank for rank, (low, _, _) in times.items() if low - usual_high >= least]
        if not late:
            continue
        slowest = max(late, key=lambda rank: times[rank][1])
        delay, own = times[slowest][1] - usual, measurements[slowest]
        share = min(1.0, delay / step_time)
        others = [rank for rank in late if rank != slowest]
        text = (
            f"rank {slowest} on {one_line(own['host'])} is slow {phase}: it was about "
            f"{delay * 1000:.0f} ms late in nearly all of the last {own['steps']} steps. The "
            f"others wait for it, which costs {share:.0%} of the job's time."
        ) + (f" Also late: {job.describe_ranks(others)}." if others else "")
        details = {"slow_host": own["host"], "phase": phase, "share": round(share, 3)}
        return Finding(notices.SLOW_RANK, text, late, details)
    return None
