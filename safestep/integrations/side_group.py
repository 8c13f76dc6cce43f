"""A gloo group beside the job's own, for roll calls that must not wait for the device."""

from __future__ import annotations

import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from safestep.integrations.guarding import say_unguarded
from safestep.step.guard import Guard
from safestep.step.roll_call import RollCall
from safestep.step.voters import Voters

# The ranks have just met, so a longer wait means that gloo cannot reach them.
_CONNECT_TIMEOUT = timedelta(seconds=120)

_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def roll_call_for(guard: Guard) -> RollCall:
    """Every rank must call this, once the guard has started."""
    if guard.voters.size == 1:
        return RollCall(guard.voters)
    if dist.group.WORLD not in _side_groups:
        _side_groups[dist.group.WORLD] = _connect(guard)
    return RollCall(Voters(_side_groups[dist.group.WORLD]))


def _connect(guard: Guard) -> Any:
    # A trial first: the real group needs the job's timeout, and old gloo cannot change its own.
    failure = None
    try:
        trial = dist.new_group(backend="gloo", timeout=_CONNECT_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        failure = str(error)[:200]
    if failure := next(filter(None, guard.gather(failure)), None):
        say_unguarded(
            f"gloo could not connect the ranks ({failure}), so roll calls use the default group "
            "and wait for the device. Setting GLOO_SOCKET_IFNAME may mend this"
        )
        return None
    dist.destroy_process_group(trial)
    return dist.new_group(backend="gloo")
