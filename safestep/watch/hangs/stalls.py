"""Jobs that stand still with no proof of a deadlock. Pure functions of the snapshots."""

from __future__ import annotations

from collections.abc import Mapping

from safestep.watch.hangs.pace import Pace
from safestep.watch.hangs.snapshot import Snapshot
from safestep.watch.hangs.verdict import STALL, Verdict

# Ranks that compute may be tokenizing or compiling, so they get this many warnings fewer.
_WARNINGS_SPARED_AT_WORK = 3


def stalled_s(snapshots: Mapping[int, Snapshot]) -> float:
    """For how long no rank has moved. One that gives no answer shows no progress."""
    remaining = [each.idle_s for each in snapshots.values() if not each.ending]
    return min(remaining) if remaining else max(each.idle_s for each in snapshots.values())


def quiet_stall(snapshots: Mapping[int, Snapshot], pace: Pace) -> Verdict | None:
    """A stall that is worth a warning, in a job where no rank waits for another."""
    if any(each.ending for each in snapshots.values()):
        return None  # the job is winding down, and the last rank may upload for as long as it likes
    seconds = stalled_s(snapshots)
    due = pace.warnings_due(seconds)
    if not all(each.resting for each in snapshots.values()):
        has_trained = any(each.step is not None for each in snapshots.values())
        due = due - _WARNINGS_SPARED_AT_WORK if has_trained else 0
    return Verdict(STALL, (), stalled_s=seconds) if due > 0 else None


def past_the_limit(
    verdict: Verdict | None, snapshots: Mapping[int, Snapshot], limit_s: float | None
) -> Verdict | None:
    """``verdict``, or a stall, marked as the reason to end the job."""
    seconds = stalled_s(snapshots)
    if limit_s is None or seconds < limit_s:
        return None
    return (verdict or Verdict(STALL, ()))._replace(stalled_s=seconds, limit_s=limit_s)
