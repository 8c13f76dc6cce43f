"""A rank that keeps the others waiting in nearly every step.

Ranks leave a vote together. So the time from there to a later point of the step shows who is
late, where the phases' own lengths would not: the others' waiting makes up the difference.
"""

from __future__ import annotations

import collections
import socket
import statistics
import weakref
from collections.abc import Callable
from typing import Any

from safestep import job
from safestep.events import notices
from safestep.health.check import Check, Finding, Measurements, Moment, Updates
from safestep.health.replicas import ddp_wrappers
from safestep.runtime import runtime
from safestep.step.guard import Guard
from safestep.step.model import Models
from safestep.text import one_line

_ACCUMULATED = "accumulated gradients"
# Each point of a step, and what a rank that is first late there has been slow in.
_POINTS = {
    "between steps": "in the optimizer's step",
    "forward": "between steps, where batches are loaded",
    "backward": "in the forward pass",
    "gradients": "in the backward pass",
    _ACCUMULATED: "over a step's micro-batches",
    "vote": "in or after the backward pass",
}
_FEWEST_STEPS, _MOST_STEPS = 16, 256
_LEAST_DELAY_S, _LEAST_SHARE = 0.02, 0.1


class SlowRank(Check):
    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        # For each step: when the vote before it ended, and when it reached each point.
        self._steps: collections.deque[tuple[float, dict[str, float]]] = collections.deque(
            maxlen=_MOST_STEPS
        )
        # The guard's one DDP wrapper, if it has just one, and the set-up for which that holds.
        self._wrapper: Callable[[], Any] = lambda: None
        self._setup: object = None

    def observe(self, moment: Moment) -> None:
        status, vote, now = runtime.status, moment.vote, moment.vote.ended_at
        # A pipeline's stages have different work.
        is_comparable = moment.is_update and not vote.step.is_pipelined
        if vote.voters_key and vote.voters_key == status.last_voters and is_comparable:
            times = {**status.first_entered, "end": now}
            guard = moment.guard
            if self._setup != (setup := (runtime[Models].generation, len(guard.models))):
                self._wrapper, self._setup = _only_wrapper(guard), setup
            wrapper, returned_at = self._wrapper(), guard.models[0].returned_at
            if vote.step.reduced_over is not None and wrapper is not None and returned_at:
                # All ranks leave DDP's backward pass together, but it notes when each gradient
                # came, in nanoseconds from the end of its forward pass.
                ready = returned_at + max(wrapper.reducer.get_backward_stats(), default=0) / 1e9
                times["gradients" if len(vote.step.backwards) == 1 else _ACCUMULATED] = ready
            self._steps.append((status.last_vote, times))
        status.last_vote, status.last_voters, status.first_entered = now, vote.voters_key, {}

    def measure(self, moment: Moment) -> Any:
        # Without DDP, FSDP or ZeRO, ranks may have different work, as a pipeline's stages do.
        if len(self._steps) < _FEWEST_STEPS or not moment.guard.plan.layout.name:
            return None
        steps = [{name: at - start for name, at in times.items()} for start, times in self._steps]
        self._steps.clear()
        points = [point for point in (*_POINTS, "end") if all(point in each for each in steps)]
        times = {point: _spread([each[point] for each in steps]) for point in points}
        return {"host": socket.gethostname(), "steps": len(steps), "times": times}

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        return find_slow_rank(measurements)


def _only_wrapper(guard: Guard) -> Callable[[], Any]:
    wrappers = ddp_wrappers(guard) if len(guard.models) == 1 else []
    return weakref.ref(wrappers[0]) if len(wrappers) == 1 else lambda: None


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
