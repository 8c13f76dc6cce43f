"""Gives a guard its roll calls."""

from __future__ import annotations

from safestep.step.guard import Guard
from safestep.step.roll_call import RollCall
from safestep.step.side_channel import side_channel


def roll_call_for(guard: Guard) -> RollCall:
    """Every rank must call this, once the guard has started."""
    return RollCall(side_channel(guard.voters, guard.models.device()))
