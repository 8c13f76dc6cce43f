"""Gives the job's timeout to every process group that was made without one.

The job's timeout is the first of: ``set_timeout()`` or ``Policy.timeout``; what a framework was
asked for (``ddp_timeout``); the world group's own.
"""

from __future__ import annotations

import inspect
import weakref
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from safestep import job
from safestep.job import C10D, c10d_world, world_group
from safestep.log import warn_once
from safestep.patches import patch
from safestep.policy import checked_seconds, is_switched_off

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_STOCK_TIMEOUT = timedelta(minutes=30)
_STOCK_NCCL_TIMEOUT = timedelta(minutes=10)
# Frameworks hand one of these to init_process_group when their user chose nothing.
_FRAMEWORK_DEFAULTS = (_STOCK_TIMEOUT, _STOCK_NCCL_TIMEOUT)


class _Inherited(timedelta):
    """Marks a timeout that the group's maker did not ask for, on its way through torch."""


_chosen: timedelta | None = None
_declared: timedelta | None = None
_follows_job: weakref.WeakKeyDictionary[ProcessGroup, bool] = weakref.WeakKeyDictionary()


def set_timeout(seconds: float | timedelta) -> None:
    """Set the job's timeout: that of the world group, and of every group made without one.

    Call it on every rank, and if you can before `init_process_group`: on a gloo group that exists
    already, it does not reach `send` and `recv`. It runs no collective.

    Args:
        seconds: The timeout. It may be shorter than torch's default, as well as longer.

    Raises:
        PolicyError: If it is not from 0.001 to 1e9 seconds.
    """
    global _chosen
    if is_switched_off():
        return
    _chosen = timedelta(seconds=checked_seconds("seconds", seconds))
    if (world := world_group()) is not None:
        _follows_job[world] = True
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
        for group in _groups()
        if (timeout := timeout_of(group)) is not None
    }


def inherit_timeouts(seconds: float | None = None) -> None:
    """Update the groups that exist, and cover later ones. ``seconds`` is ``Policy.timeout``."""
    global _chosen
    if seconds is not None:
        _chosen = timedelta(seconds=seconds)
    for timeout_patch in (_default_timeout, _new_group, _split_group):
        timeout_patch.apply()
    timeout = job_timeout()
    for group in _groups():
        current = timeout_of(group)
        if group not in _follows_job:
            _follows_job[group] = _is_stock(group, current)
        if _follows_job[group] and timeout is not None and current != timeout:
            _change_timeout(group, timeout)


def declare_timeout(timeout: timedelta) -> None:
    """Take note of the timeout that a framework was asked for, unless it is only its default."""
    global _declared
    if timeout != _STOCK_TIMEOUT:
        _declared = timeout
    inherit_timeouts()


def forget_timeouts() -> None:
    global _chosen, _declared
    _chosen = _declared = None


def job_timeout() -> timedelta | None:
    """``None`` if nobody chose one: NCCL's default must not shorten that of a gloo group."""
    world = world_group()
    if _chosen or _declared or world is None:
        return _chosen or _declared
    return None if timeout_of(world) == _default_of(world) else timeout_of(world)


@patch(C10D, "_get_default_timeout", "A group made without a timeout gets the job's.")
def _default_timeout(wrapped: Any, _: Any, args: Any, kwargs: Any) -> timedelta:
    return _Inherited(seconds=(job_timeout() or wrapped(*args, **kwargs)).total_seconds())


@patch(C10D, "_new_process_group_helper", "Tells explicit timeouts from inherited ones.")
def _new_group(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    call = inspect.signature(wrapped).bind(*args, **kwargs)
    timeout = call.arguments.get("timeout")
    follows_job = isinstance(timeout, _Inherited)
    if world_group() is None and timeout in _FRAMEWORK_DEFAULTS:
        follows_job = True
        call.arguments["timeout"] = job_timeout() or timeout
    group, store = wrapped(*call.args, **call.kwargs)
    if store is not None:  # None on a rank outside the group
        _follows_job[group] = follows_job
    return group, store


@patch(C10D, "ProcessGroup.split_group", "The same, for split_group.", optional=True)
def _split_group(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    group = wrapped(*args, **kwargs)
    if group is not None:
        _follows_job[group] = isinstance(kwargs.get("timeout"), _Inherited)
    return group


def _groups() -> list[ProcessGroup]:
    return list(getattr(c10d_world(), "pg_map", ()))


def timeout_of(group: ProcessGroup) -> timedelta | None:
    options = [getattr(backend, "options", None) for backend in job.backends_of(group)]
    return min(filter(None, (getattr(each, "_timeout", None) for each in options)), default=None)


def _is_stock(group: ProcessGroup, timeout: timedelta | None) -> bool:
    """For a group older than our patches, a default value is the only sign of a missing choice."""
    return timeout in (_FRAMEWORK_DEFAULTS if group is world_group() else [_default_of(group)])


def _default_of(group: ProcessGroup) -> timedelta:
    return _STOCK_NCCL_TIMEOUT if c10d_world().pg_map[group][0] == "nccl" else _STOCK_TIMEOUT


def _change_timeout(group: ProcessGroup, timeout: timedelta) -> None:
    for backend in job.backends_of(group):
        setter = getattr(backend, "_set_default_timeout", None)
        if setter is not None:
            setter(timeout)
        # Before torch had ProcessGroup.set_timeout, gloo took the new value and went by the old.
        is_old_gloo = "Gloo" in type(backend).__name__ and not hasattr(group, "set_timeout")
        if (setter is None or is_old_gloo) and job.rank() == 0:
            warn_once(
                f"this torch does not enforce a new timeout on a {type(backend).__name__} that "
                "exists already. Call safestep.set_timeout() before the group is made."
            )
