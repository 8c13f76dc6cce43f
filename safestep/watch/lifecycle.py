"""When watching starts and ends. Imports torch only once a process group exists."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import multiprocessing.util
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from safestep import job
from safestep.comm import process_groups
from safestep.diagnostics import note_swallowed_error
from safestep.events.alerts import hooks
from safestep.job import C10D, world_group
from safestep.log import warn_once
from safestep.patches import patch
from safestep.policy import Policy
from safestep.runtime import runtime
from safestep.watch.hangs import own_record, recorder

if TYPE_CHECKING:
    from safestep.watch.session import Session

_policy: Policy | None = None
_session: Session | None = None
# The pid in which the hooks for exit are set, and when the world group was made, if known.
_hooked_pid: int | None = None
_world_since_ns = 0
_group_is_inherited = _forked_in_training = False


def start_watching(policy: Policy) -> None:
    """Watch the world group from now on, or from when it is made. Idempotent."""
    global _policy
    if policy.watchdog == "off":
        if policy.stall_limit is not None and job.rank() == 0:
            warn_once('stall_limit does nothing, because the watchdog is "off".')
        stop_watching()
        return
    _policy = policy
    _world_changes.apply()
    recorder.before_new_group.apply()
    recorder.record_what_torch_does_not()
    _watch_world()
    if policy.stall_limit is not None and C10D in sys.modules and not _forked_in_training:
        watch_lone_process()


def watch_lone_process() -> None:
    """Call when training starts. With no world group, only alerts and a limit need watching."""
    global _session
    if _policy is None or world_group() is not None:
        return
    if _policy.alert_command or _policy.stall_limit or runtime[hooks.Functions]:
        with _quietly():
            from safestep.watch.session import Session

            _hook_exit()
            _session = _session or Session()
            _session.watch_alone(_policy)


def stop_watching() -> None:
    global _policy, _session
    session, _session, _policy = _session, None, None
    with _quietly():
        own_record.stop()
        process_groups.stop_noting_calls()
        if session is not None:
            session.stop()


@patch(C10D, "_update_default_pg", "The watchdog lives as long as the world group.", optional=True)
def _world_changes(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    global _world_since_ns, _group_is_inherited
    if _session is not None and world_group() is not None:
        with _quietly():
            _session.leave(exiting=False)
    result = wrapped(*args, **kwargs)
    _world_since_ns, _group_is_inherited = time.time_ns(), False
    _watch_world()
    return result


def _watch_world() -> None:
    global _session
    group = world_group()
    if _policy is None or group is None or _group_is_inherited:
        return
    with _quietly():
        if sys.modules[C10D].get_backend(group) == "fake":  # one process posing as many
            return
        from safestep.watch.session import Session

        _hook_exit()
        _session = _session or Session()
        _session.watch(group, _policy, _world_since_ns)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_once(f"the watchdog has failed, and training goes on without it: {error!r}", "watch")
        note_swallowed_error()


class _AfterExitHandlers:
    """Python drops this once all atexit handlers have run, any of which may use a collective."""

    def __del__(self) -> None:
        _at_exit()


def _hook_exit() -> None:
    global _hooked_pid
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        atexit.register(id, _AfterExitHandlers())
        if multiprocessing.parent_process() is not None:  # such a process may skip atexit
            multiprocessing.util.Finalize(None, _at_exit, exitpriority=-1000)


def _at_exit() -> None:
    if _session is not None:
        with _quietly():
            _session.leave(exiting=True)


def _after_fork() -> None:
    global _session, _group_is_inherited, _forked_in_training
    session, _session = _session, None
    _forked_in_training = runtime.status.step is not None
    _group_is_inherited = world_group() is not None
    if session is not None:
        with _quietly():
            session.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
