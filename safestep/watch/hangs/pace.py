"""How often the watchdog looks, and how long it waits."""

from __future__ import annotations

import dataclasses
import math

_RANKS_PER_TICK = 1024


@dataclasses.dataclass(frozen=True)
class Pace:
    tick_s: float = 0.5
    # No progress for this long is a stall. It is also the pause between rounds.
    stall_s: float = 3.0
    # How long a judge waits for snapshots, and any rank for the store.
    answer_s: float = 2.0
    # A proof must come out the same again after this long.
    confirm_s: float = 2.0
    # The first warning. Each further one takes twice as long.
    warn_s: float = 60.0

    def for_job_of(self, world_size: int) -> Pace:
        """Larger jobs poll less often, so that the store's load has a bound."""
        scale = max(1.0, world_size / _RANKS_PER_TICK)
        return dataclasses.replace(self, tick_s=self.tick_s * scale, answer_s=self.answer_s * scale)

    def warnings_due(self, waited_s: float) -> int:
        return int(math.log2(waited_s / self.warn_s)) + 1 if waited_s >= self.warn_s else 0
