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
from safestep.diagnostics import note_swallowed_error
from safestep.events import Event, emit
from safestep.events.alerts import hooks
from safestep.job import C10D, world_group
from safestep.patches import patch
from safestep.policy import Policy
from safestep.runtime import runtime
from safestep.watch import recorder

if TYPE_CHECKING:
    from safestep.watch.session import Session


class Watching:
    # These are facts about the process and its world group, which unpatch_all() does not change.
    outlasts_reset = True

    def __init__(self) -> None:
        # None while the watchdog is off.
        self.policy: Policy | None = None
        self.session: Session | None = None
        # The pid in which the hooks for exit are set, and when the world group was made, if known.
        self.hooked_pid: int | None = None
        self.world_since_ns = 0
        self.group_is_inherited = self.forked_in_training = False

    def close(self) -> None:
        session, self.session, self.policy = self.session, None, None
        with _quietly():
            runtime[recorder.Recorder].close()
            if session is not None:
                session.stop()

    def after_fork(self) -> None:
        """A forked child has neither the watchdog's threads nor a part in the job."""
        self.session = None
        self.forked_in_training = runtime.status.step is not None
        self.group_is_inherited = world_group() is not None

    def open_session(self) -> Session:
        from safestep.watch.session import Session  # which imports torch

        if self.hooked_pid != os.getpid():
            self.hooked_pid = os.getpid()
            atexit.register(id, _AfterExitHandlers())
            if multiprocessing.parent_process() is not None:  # such a process may skip atexit
                multiprocessing.util.Finalize(None, _at_exit, exitpriority=-1000)
        self.session = self.session or Session()
        return self.session


def start_watching(policy: Policy) -> None:
    """Watch the world group from now on, or from when it is made. Idempotent."""
    if policy.watchdog == "off":
        if policy.stall_limit is not None and job.rank() == 0:
            emit(Event('stall_limit does nothing, because the watchdog is "off".', once=True))
        stop_watching()
        return
    state = runtime[Watching]
    state.policy = policy
    for each in (_world_changes, recorder.before_new_group, recorder.note_errors):
        each.apply()
    recorder.record_what_torch_does_not()
    _watch_world()
    if policy.stall_limit is not None and C10D in sys.modules and not state.forked_in_training:
        watch_lone_process()


def watch_lone_process() -> None:
    """Call when training starts. With no world group, only alerts and a limit need watching."""
    state = runtime[Watching]
    if state.policy is None or world_group() is not None:
        return
    if state.policy.alert_command or state.policy.stall_limit or runtime[hooks.Functions]:
        with _quietly():
            state.open_session().watch_alone(state.policy)


def stop_watching() -> None:
    runtime[Watching].close()


@patch(C10D, "_update_default_pg", "The watchdog lives as long as the world group.", optional=True)
def _world_changes(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    state = runtime[Watching]
    if state.session is not None and world_group() is not None:
        with _quietly():
            state.session.leave(exiting=False)
    result = wrapped(*args, **kwargs)
    state.world_since_ns, state.group_is_inherited = time.time_ns(), False
    _watch_world()
    return result


def _watch_world() -> None:
    state, group = runtime[Watching], world_group()
    if state.policy is None or group is None or state.group_is_inherited:
        return
    with _quietly():
        if sys.modules[C10D].get_backend(group) != "fake":  # which is one process posing as many
            state.open_session().watch(group, state.policy, state.world_since_ns)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"the watchdog has failed, and training goes on without it: {error!r}"
        emit(Event(message, once="watch"))
        note_swallowed_error()


class _AfterExitHandlers:
    """Python drops this once all atexit handlers have run, any of which may use a collective."""

    def __del__(self) -> None:
        _at_exit()


def _at_exit() -> None:
    if (session := runtime[Watching].session) is not None:
        with _quietly():
            session.leave(exiting=True)
