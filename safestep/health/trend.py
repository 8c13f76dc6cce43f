"""From each step's loss to a verdict on divergence. It knows nothing of tensors or ranks.

``benchmarks/divergence.py`` measures these rules. Run it after a change to any number here.
"""

from __future__ import annotations

import collections
import math
import statistics
from typing import Any, NamedTuple

# A level is the median loss of so many steps. The spans below are counted in levels.
LEVEL_STEPS = 8
_BEST_SPAN, _LASTING_SPAN, _RUNAWAY_SPAN, _USUAL_SPAN = 4, 8, 2, 16
_RUNAWAY_FACTOR = 1000
# After so long this far above the first level, what was learnt is lost, even if the loss falls.
_LOST_FACTOR = 4
# A loss that starts below this, as a KL term does, is expected to rise.
_NEARLY_ZERO = 1e-3
# Without labels it may be reinforcement learning, or a term whose weight is being raised.
FACTOR_WITH_LABELS, FACTOR_WITHOUT = 2, 10
# With labels it is taken for a cross-entropy. A cyclic learning rate can add almost this much.
_LEAST_NATS = 0.4


class Rise(NamedTuple):
    """The verdict. A checkpoint of ``good_step``, or an earlier one, is from before the rise."""

    good_step: int
    step: int
    # One clause, without advice.
    text: str
    details: dict[str, Any]


class Trend:
    """Two heights matter. Above the lower one the loss is off its level, which is only a reason to
    keep a checkpoint. Staying above the higher one, the limit, is a divergence.
    """

    def __init__(self, factor: float = FACTOR_WITHOUT) -> None:
        # How many times its best the loss may be. With infinity, only a runaway counts.
        self.factor = factor
        self.good_step = 0
        self.is_off = False
        self.rise: Rise | None = None
        # Where a loss can be negative, its ratios mean nothing.
        self.is_negative = False
        # The first level, then the lowest that have held, each with its step. One for each tenth.
        self._marks: list[tuple[int, float]] = []
        self._best = self._off_above = math.inf
        self._levels: collections.deque[float] = collections.deque(maxlen=_USUAL_SPAN)
        self._losses: collections.deque[float] = collections.deque(maxlen=LEVEL_STEPS)
        self._calm: collections.deque[float] = collections.deque(maxlen=_BEST_SPAN * LEVEL_STEPS)
        self._count = 0
        self._was_high = False
        # The highest level since the loss left its usual one.
        self._peak = 0.0

    def is_high(self) -> bool:
        """Whether the last losses are above the limit, for however short a time."""
        if not (self.is_off and self._marks and self._losses):
            return self.is_off and self._was_high
        return statistics.median(self._losses) > self._limit()

    def add(self, losses: list[tuple[int, float]]) -> None:
        """Steps and their finite losses. The result is the same however they are grouped."""
        for step, loss in losses:
            if loss < 0 or self.is_negative:
                self.is_negative, self.is_off, self.rise = True, False, None
                return
            self._losses.append(loss)
            is_high = loss > self._off_above
            if is_high or self.is_off:
                calm = max(self._calm, default=0)
                is_outlier = is_high and loss > 1.5 * calm
                # A ruined model may still get a small batch right, so one low loss clears nothing.
                is_outlier |= max(self._losses) > max(10 * calm, self._off_above)
                self.is_off = is_outlier or statistics.median(self._losses) > self._off_above
            if not self.is_off:
                self._calm.append(loss)
                # A step's loss vouches for the weights from before its update.
                self.good_step = self.good_step if is_high else step - 1
            self._count += 1
            if self._count % LEVEL_STEPS == 0:
                self._add_level(step, statistics.median(self._losses))

    def add_overflow(self, step: int) -> None:
        """For a row of steps that were not finite. After a steep rise, that is its end."""
        if self.is_off and self.rise is None and self._losses and self._losses[-1] > self._limit():
            self.rise = self._rise(step, self._losses[-1], "and then steps were not finite")

    def state(self) -> dict[str, Any]:
        good_step = self.good_step if self.is_off else None
        return {"marks": self._marks[:], "good_step": good_step, "is_high": self.is_high()}

    @classmethod
    def at(cls, step: int, state: dict[str, Any]) -> Trend:
        """What was known of the loss at ``step``, from the state of that step or a later one."""
        trend, good_step = cls(), state["good_step"]
        marks = [(int(when), float(level)) for when, level in state["marks"]]
        trend._marks = marks[:1] + [mark for mark in marks[1:] if mark[0] <= step]
        trend.good_step = step if good_step is None else min(step, int(good_step))
        trend.is_off, trend._was_high = trend.good_step < step, bool(state.get("is_high"))
        if trend._marks:
            trend._best = trend._marks[-1][1]
        return trend

    def set_factor(self, factor: float) -> None:
        self.factor = factor
        if self._marks:
            # A loss that has settled somewhat higher, as on other data, is on a new level.
            is_settled = len(self._levels) == _USUAL_SPAN and not self._has_not_come_back()
            usual = max(self._best, min(self._levels)) if is_settled else self._best
            limit = self._limit()
            margin = (limit - self._best) / 4
            if factor == FACTOR_WITHOUT and self._marks[0][1] >= _NEARLY_ZERO:
                margin = min(margin, max(self._best, self._marks[0][1] / 8))
            self._off_above = min(limit, usual + margin)

    def _add_level(self, step: int, level: float) -> None:
        self._levels.append(level)
        levels = list(self._levels)
        if not self._marks:
            self._marks, self._best = [(step, level)], level
        if len(levels) >= _BEST_SPAN:
            self._best = min(self._best, max(levels[-_BEST_SPAN:]))
        if self._best < 0.9 * self._marks[-1][1]:
            self._marks.append((step, self._best))
        self._peak = max(self._peak, level) if self.is_off else 0.0
        self.set_factor(self.factor)
        if not self.is_off:
            self.rise = None
        elif self.rise is None and self._has_left(levels):
            self.rise = self._rise(step, level, "and has stayed high")

    def _runaway(self) -> float:
        return _RUNAWAY_FACTOR * max(self._marks[0][1], _NEARLY_ZERO)

    def _limit(self) -> float:
        first = self._marks[0][1]
        if first < _NEARLY_ZERO or self.factor == math.inf:
            return self._runaway()
        # It must also have lost much of what it had gained: near 0, any noise is a large factor.
        gain = first - self._best
        rise = max(gain / 2, _LEAST_NATS) if self.factor == FACTOR_WITH_LABELS else gain * 3 / 4
        return max(self.factor * self._best, self._best + rise)

    def _has_not_come_back(self) -> bool:
        """Whether it has passed the limit, and has been at least part of the way there since."""
        limit = self._limit()
        floor = self._best + (limit - self._best) / 3
        return len(self._levels) == _USUAL_SPAN and self._peak > limit and min(self._levels) > floor

    def _has_left(self, levels: list[float]) -> bool:
        if len(levels) >= _RUNAWAY_SPAN and min(levels[-_RUNAWAY_SPAN:]) > self._runaway():
            return True
        lasting = levels[-_LASTING_SPAN:]
        if len(lasting) < _LASTING_SPAN:
            return False
        if min(lasting) > self._limit():
            is_falling = lasting[-1] < 0.8 * statistics.median(lasting[: _LASTING_SPAN // 2])
            return not is_falling or min(lasting) > _LOST_FACTOR * self._marks[0][1]
        if not self._has_not_come_back():
            return False
        # A language model that has collapsed comes back part of the way, since it soon learns
        # again how common each token is. Then it stops falling.
        before, now = statistics.median(levels[:-_LASTING_SPAN]), statistics.median(lasting)
        return now - self._best > 0.8 * (before - self._best)

    def _rise(self, step: int, loss: float, sequel: str) -> Rise:
        text = (
            f"the loss rose from {self._best:.3g} to {loss:.3g} after step {self.good_step}, "
            f"{sequel}"
        )
        return Rise(self.good_step, step, text, {"earlier_loss": self._best, "loss": loss})
