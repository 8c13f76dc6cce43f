"""A resume that loses the optimizer's state or the schedule, and a learning rate that stays 0."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from safestep import job
from safestep.backends.deepspeed_engine import engine_of
from safestep.events import notices
from safestep.health.check import NEVER, Check, Finding, Moment, Updates
from safestep.runtime import runtime
from safestep.step.guard import Adapter, Guard
from safestep.step.schedulers import SchedulerHolds

_UPDATES_BETWEEN_LOOKS = 8
_UPDATES_AT_ZERO = 16
# Their next rate follows from the optimizer's present one, and not from their count of steps.
_WITHOUT_POSITION = ExponentialLR, ReduceLROnPlateau


def learning_rates(guard: Guard) -> list[float]:
    return list(dict.fromkeys(map(float, _rates_of(guard))))


def _groups_of(guard: Guard) -> Any:
    engine = engine_of(guard)
    optimizer = getattr(guard.backend if engine is None else engine, "optimizer", None)
    return getattr(optimizer, "param_groups", ())


def _rates_of(guard: Guard) -> list[Any]:
    return [group["lr"] for group in _groups_of(guard) if group.get("lr") is not None]


def _highest_rate(guard: Guard) -> float | None:
    """``None`` if there is none, or if it would have to be read from the device."""
    rates = _rates_of(guard)
    if any(isinstance(rate, Tensor) and not rate.is_cpu for rate in rates):
        return None
    return max(map(float, rates), default=None)


def _positions(guard: Guard) -> list[int]:
    """How many steps each of the optimizer's schedulers has counted."""
    groups = _groups_of(guard)
    return [
        max(0, position)
        for scheduler in runtime[SchedulerHolds].keys()  # noqa: SIM118
        if not isinstance(scheduler, _WITHOUT_POSITION)
        and type(position := getattr(scheduler, "last_epoch", None)) is int
        and getattr(getattr(scheduler, "optimizer", None), "param_groups", None) is groups
    ]


def _states_of(guard: Guard) -> list[dict[str, Any]]:
    """The optimizer's state for each parameter that has any."""
    states = getattr(guard.backend.optimizer, "state", {}).values()
    return [
        each
        for each in states
        if isinstance(each, dict) and any(isinstance(value, Tensor) for value in each.values())
    ]


class _FirstVotes:
    """The entry points that have begun to train, and how many optimizers have."""

    def __init__(self) -> None:
        self.adapters: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self.count = 0


class _Start(NamedTuple):
    """An optimizer before its first update in this process."""

    # The steps of earlier runs, as the optimizer or the framework has counted them.
    steps_done: int
    has_state: bool
    positions: list[int]
    rate: float | None
    logged_rate: float | None


class PartialResume(Check):
    """The step count, the optimizer and the scheduler disagree on whether training is new."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self._first_votes_before = runtime[_FirstVotes].count
        self._passes_before = runtime.status.backward_passes
        self._start: _Start | None = None
        # The updates and the schedulers' steps at the last look.
        self._earlier: tuple[int, int] | None = None
        self._has_restarted_schedule = False

    def observe(self, moment: Moment) -> Finding | None:
        if self._start is None:
            self._note_start(moment)
            return None
        if self.due_at > moment.updates:
            return None
        self.due_at = 2 * moment.updates
        return self._lost_state(moment, self._start) or self._lost_schedule(moment, self._start)

    def _note_start(self, moment: Moment) -> None:
        guard, first_votes = moment.guard, runtime[_FirstVotes]
        # An optimizer that starts late, or is made again in the middle of a run, is new by design.
        is_late = first_votes.count > self._first_votes_before
        is_late |= guard.adapter in first_votes.adapters
        first_votes.adapters.add(guard.adapter)
        first_votes.count += 1
        states = _states_of(guard)
        own_count = next((int(each["step"]) for each in states if "step" in each), 0)
        done = own_count or moment.step - 1
        logged_rate = guard.adapter.facts().last_logged_rate if done else None
        self._start = _Start(
            done, bool(states), _positions(guard), _highest_rate(guard), logged_rate
        )
        # A scheduler may step before the optimizer does, and with each micro-batch.
        passes = max(1, runtime.status.backward_passes - self._passes_before)
        is_resumed = done > 1 or max(self._start.positions, default=0) > passes
        self.due_at = 2 if is_resumed and not is_late else NEVER

    def _lost_state(self, moment: Moment, start: _Start) -> Finding | None:
        """Only its first update shows whether an optimizer keeps any state."""
        guard = moment.guard
        if start.has_state or not _states_of(guard):
            return None
        self.due_at = NEVER
        if start.steps_done:
            text = f"training was resumed after step {start.steps_done}"
        else:
            text = f"the scheduler was resumed at its step {max(start.positions)}"
        text += f", but the state of {guard.backend.name} was not restored: it began empty."
        if start.positions and not any(start.positions) and start.rate is not None:
            before = start.logged_rate
            text += (
                f"\n  The schedule is back at its step 0, with a learning rate of {start.rate:g}"
            )
            text += "." if before is None else f". The last one that was logged is {before:g}."
        return Finding(notices.PARTIAL_RESUME, f"{text}\n  {_advice_to_restore(guard)}")

    def _lost_schedule(self, moment: Moment, start: _Start) -> Finding | None:
        """A scheduler that steps once an epoch is rightly at 0 within the first, so pace counts."""
        guard, updates = moment.guard, moment.updates
        position = sum(_positions(guard))  # SequentialLR's schedulers count in turn
        earlier, self._earlier = self._earlier, (updates, position)
        if not start.positions or any(start.positions):
            self.due_at = NEVER
        elif not self._has_restarted_schedule and earlier and position - earlier[1] >= 2:
            least_pace = (position - earlier[1] - 1) / (updates - earlier[0])
            has_moved_since_start = position >= least_pace * updates
            is_behind = position + 1 < least_pace * (updates + start.steps_done)
            self._has_restarted_schedule = has_moved_since_start and is_behind
            self.due_at = self.due_at if self._has_restarted_schedule else NEVER
        rate = _highest_rate(guard)
        # A constant rate has lost nothing.
        if not self._has_restarted_schedule or rate == start.rate or None in (rate, start.rate):
            return None
        self.due_at = NEVER
        text = (
            f"training was resumed after step {start.steps_done}, but the scheduler was not "
            f"restored: it began again at its step 0.\n  The learning rate was {start.rate:g} in "
            f"the first update since then, and is {rate:g} in update {updates}."
            f"\n  {_advice_to_restore(guard)}"
        )
        return Finding(notices.PARTIAL_RESUME, text)


def _advice_to_restore(guard: Guard) -> str:
    if guard.adapter.name == "Trainer":
        return (
            "Resume from a checkpoint that has optimizer.pt and scheduler.pt. "
            "save_only_model=True leaves them out."
        )
    return "Save and load the state_dict() of the optimizer and of its scheduler."


class ZeroLearningRate(Check):
    """A rate that has fallen to 0. One that was never higher is left to ``StillWeights``."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        # The step and the rate, when that was last seen above 0.
        self._last_positive: tuple[int, float] | None = None
        # The update, the step and the schedule's position, when it was first seen at 0 since then.
        self._first_zero: tuple[int, int, int] | None = None
        self._rate: float | None = None
        self._updates_of_others = 0

    def observe(self, moment: Moment) -> Finding | None:
        if not moment.is_update:
            return None
        guard, updates = moment.guard, moment.updates
        rate = self._rate = _highest_rate(guard)
        if rate:
            self._last_positive = moment.step, rate
        if rate != 0 or self._last_positive is None or self._others_have_learnt(moment):
            self._first_zero, self.due_at = None, updates + _UPDATES_BETWEEN_LOOKS
            return None
        position = max(_positions(guard), default=0)
        self._first_zero = self._first_zero or (updates, moment.step, position)
        first_update, first_step, first_position = self._first_zero
        if updates - first_update < _UPDATES_AT_ZERO:
            return None
        self.due_at = NEVER
        text = (
            f"the learning rate of {guard.backend.name} has been 0 from step {first_step} to "
            f"{moment.step}, and training goes on. It was {self._last_positive[1]:g} in step "
            f"{self._last_positive[0]}.\n  "
            + _advice_for_zero(guard, round((position - first_position) / _UPDATES_AT_ZERO))
        )
        return Finding(notices.ZERO_LEARNING_RATE, text)

    def _others_have_learnt(self, moment: Moment) -> bool:
        """Optimizers may take turns by their rates."""
        others = [each for each in moment.siblings(self) if each._rate]
        before, now = self._updates_of_others, sum(each.updates.count for each in others)
        self._updates_of_others = now
        return self._first_zero is not None and now > before


def _advice_for_zero(guard: Guard, pace: int) -> str:
    """``pace`` is the scheduler's steps for each update."""
    if pace < 2:
        return "Make the schedule as long as the run, or end the run with the schedule."
    text = f"The scheduler takes {pace} steps for each update, so it ran out early. "
    if guard.adapter.name == "Accelerate" and pace == job.world_size():
        return text + (
            f"Accelerate steps it once for each rank: make it {pace} times as long, or pass "
            "step_scheduler_with_optimizer=False to Accelerator."
        )
    return text + "Step it once after each optimizer.step(), or make it that many times as long."
