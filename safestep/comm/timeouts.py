"""Gives the job's timeout to every process group that was made without one.

The job's timeout is the first of: ``set_timeout()`` or ``Policy.timeout``; what a framework was
asked for (``ddp_timeout``); the world group's own. In a script that never asked for safestep, only
the first can make a timeout shorter.
"""

from __future__ import annotations

import inspect
import weakref
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from safestep import job
from safestep.comm import process_groups
from safestep.events import Event, emit
from safestep.job import C10D, world_group
from safestep.patches import patch
from safestep.policy import checked_seconds, is_switched_off
from safestep.runtime import has_asked, runtime

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_STOCK_TIMEOUT = timedelta(minutes=30)
_STOCK_NCCL_TIMEOUT = timedelta(minutes=10)
# Frameworks hand one of these to init_process_group when their user chose nothing.
_FRAMEWORK_DEFAULTS = (_STOCK_TIMEOUT, _STOCK_NCCL_TIMEOUT)


class _Inherited(timedelta):
    """Marks a timeout that the group's maker did not ask for, on its way through torch."""


class _Timeouts:
    def __init__(self) -> None:
        # By the script or its policy, and by an option of its framework.
        self.chosen: timedelta | None = None
        self.declared: timedelta | None = None
        # The timeout that each group had when we last saw it, or None if its maker chose one.
        self.followers: weakref.WeakKeyDictionary[ProcessGroup, timedelta | None]
        self.followers = weakref.WeakKeyDictionary()


def set_timeout(seconds: float | timedelta) -> None:
    """Set the job's timeout: that of the world group, and of every group made without one.

    Call it on every rank, and if you can before `init_process_group`: on a gloo group that exists
    already, it does not reach `send` and `recv`. It runs no collective.

    Args:
        seconds: The timeout. It may be shorter than torch's default, as well as longer.

    Raises:
        PolicyError: If it is not from 0.001 to 1e9 seconds.
    """
    if is_switched_off():
        return
    runtime[_Timeouts].chosen = timedelta(seconds=checked_seconds("seconds", seconds))
    if (world := world_group()) is not None:
        runtime[_Timeouts].followers[world] = timeout_of(world)
    inherit_timeouts()


def group_timeouts() -> dict[str, float]:
    """Read the timeouts that are in force. Any rank may call it alone.

    Returns:
        Seconds, for each process group that this rank is in. The world group's key is `"default"`,
            and the others go by torch's names for them.
    """
    world = world_group()
    return {
        "default" if group is world else group.group_name: timeout.total_seconds()
        for group in process_groups.all_groups()
        if (timeout := timeout_of(group)) is not None
    }


def inherit_timeouts(seconds: float | None = None) -> None:
    """Update the groups that exist, and cover later ones. ``seconds`` is ``Policy.timeout``."""
    if seconds is not None:
        runtime[_Timeouts].chosen = timedelta(seconds=seconds)
    for timeout_patch in (_default_timeout, _new_group, _split_group):
        timeout_patch.apply()
    followers = runtime[_Timeouts].followers
    for group in process_groups.all_groups():
        current = timeout_of(group)
        expected = followers.setdefault(group, current if _is_stock(group, current) else None)
        # With another value than expected, the script has called dist.set_timeout on it.
        if current is not None and current == expected and _in_place_of(current) != current:
            _change_timeout(group, _in_place_of(current))
            followers[group] = timeout_of(group)


def declare_timeout(timeout: timedelta) -> None:
    """Take note of the timeout that a framework was asked for, unless it is only its default."""
    if timeout != _STOCK_TIMEOUT:
        runtime[_Timeouts].declared = timeout
    inherit_timeouts()


def job_timeout() -> timedelta | None:
    """``None`` if nobody chose one: NCCL's default must not shorten that of a gloo group."""
    world = world_group()
    if (wanted := runtime[_Timeouts].chosen or runtime[_Timeouts].declared) or world is None:
        return wanted
    return None if timeout_of(world) == _default_of(world) else timeout_of(world)


def _in_place_of(stock: timedelta) -> timedelta:
    """What a group gets that would otherwise have ``stock``."""
    timeout = job_timeout() or stock
    return timeout if runtime[_Timeouts].chosen or has_asked() else max(timeout, stock)


@patch(C10D, "_get_default_timeout", "A group made without a timeout gets the job's.")
def _default_timeout(wrapped: Any, _: Any, args: Any, kwargs: Any) -> timedelta:
    return _Inherited(seconds=_in_place_of(wrapped(*args, **kwargs)).total_seconds())


@patch(C10D, "_new_process_group_helper", "Tells explicit timeouts from inherited ones.")
def _new_group(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    call = inspect.signature(wrapped).bind(*args, **kwargs)
    timeout = call.arguments.get("timeout")
    follows_job = isinstance(timeout, _Inherited)
    if world_group() is None and timeout in _FRAMEWORK_DEFAULTS:
        follows_job = True
        call.arguments["timeout"] = _in_place_of(timeout)
    group, store = wrapped(*call.args, **call.kwargs)
    if store is not None:  # None on a rank outside the group
        runtime[_Timeouts].followers[group] = timeout_of(group) if follows_job else None
    return group, store


@patch(C10D, "ProcessGroup.split_group", "The same, for split_group.", optional=True)
def _split_group(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    group = wrapped(*args, **kwargs)
    if group is not None:
        follows_job = isinstance(kwargs.get("timeout"), _Inherited)
        runtime[_Timeouts].followers[group] = timeout_of(group) if follows_job else None
    return group


def timeout_of(group: ProcessGroup) -> timedelta | None:
    timeouts = (backend.timeout for backend in process_groups.backends_of(group))
    return min(filter(None, timeouts), default=None)


def _is_stock(group: ProcessGroup, timeout: timedelta | None) -> bool:
    """For a group older than our patches, a default value is the only sign of a missing choice."""
    return timeout in (_FRAMEWORK_DEFAULTS if group is world_group() else [_default_of(group)])


def _default_of(group: ProcessGroup) -> timedelta:
    """torch goes by the name: "cuda:nccl" gets the longer one, and "nccl2" the shorter."""
    is_nccl = process_groups.name_of(group).startswith("nccl")
    return _STOCK_NCCL_TIMEOUT if is_nccl else _STOCK_TIMEOUT


def _change_timeout(group: ProcessGroup, timeout: timedelta) -> None:
    for backend in process_groups.backends_of(group):
        if backend.library and not backend.set_timeout(timeout) and job.rank() == 0:
            message = (
                f"this torch does not enforce a new timeout on a {backend.library} group that "
                "exists already. Call safestep.set_timeout() before the group is made."
            )
            emit(Event(message, once=True))
