"""One process's watchdog and crash reports, from its first process group to its exit."""

from __future__ import annotations

import os
import socket
import sys
import traceback
from typing import Any

from torch.distributed import distributed_c10d as c10d

from safestep import exits
from safestep.events import Event, Show, emit, incidents, records
from safestep.events.alerts.hooks import has_listeners
from safestep.policy import Policy
from safestep.runtime import runtime
from safestep.watch import graphs, stuck_workers
from safestep.watch.endings import Ending, current_ending, ending_at_destroy, failure_record
from safestep.watch.inspector import position_of
from safestep.watch.sidecar.client import Sidecar
from safestep.watch.snapshot import CUT_OFF, FAILED, LEFT
from safestep.watch.threads import Stack, stack_of
from safestep.watch.watchdog import Watchdog


class Session:
    def __init__(self) -> None:
        self._watchdog: Watchdog | None = None
        self._sidecar = runtime[Sidecar]
        self._rank, self._world_size = 0, 1
        self._given_log_dir = self._log_dir = ""
        self._handled: int | None = None
        self._is_alone = False
        # Of an error that was in flight when the world group was destroyed.
        self._held_error_is_first = False
        self._has_alerted = False
        exits.at_exit(self._alert_before_exit_handlers)
        try:
            self._sidecar.start_reporting()
        except OSError as error:
            emit(Event(f"this rank's death would go unexplained: {error}", once="sidecar"))

    def watch(self, group: Any, policy: Policy, since_ns: int) -> None:
        """Start on this world group, or just take up a new policy."""
        self._set_log_dir(policy.log_dir)
        if self._watchdog is not None and self._is_alone:
            self._watchdog.stop()
            self._watchdog = None
        if self._watchdog is None:
            self._rank, self._world_size = group.rank(), group.size()
            self._is_alone, self._held_error_is_first = False, False
            if c10d.is_nccl_available():
                graphs.start_counting()
            self._start_watchdog(since_ns, c10d._world.pg_map[group][1])
        self._configure(policy)

    def watch_alone(self, policy: Policy) -> None:
        """Without a world group no collective can hang, but the process can still stall or die."""
        self._set_log_dir(policy.log_dir)
        if self._watchdog is None and policy.stall_limit is not None:
            self._rank, self._world_size, self._is_alone = 0, 1, True
            self._start_watchdog(since_ns=0, store=None)
        self._configure(policy)

    def _start_watchdog(self, since_ns: int, store: Any) -> None:
        stuck_workers.follow_workers.apply()
        self._watchdog = Watchdog(
            self._rank, self._world_size, since_ns, self._log_dir, self._sidecar
        )
        self._watchdog.start(store)

    def _set_log_dir(self, log_dir: str) -> None:
        if log_dir != self._given_log_dir:
            # The script may change its directory later, and the sidecar would not follow.
            self._given_log_dir, self._log_dir = log_dir, os.path.abspath(log_dir)

    def _configure(self, policy: Policy) -> None:
        if self._watchdog is not None:
            self._watchdog.configure(policy, self._log_dir)
        self._sidecar.tell(
            rank=self._rank,
            world_size=self._world_size,
            host=socket.gethostname(),
            run_dir=str(incidents.run_dir(self._log_dir)),
            alert_command=policy.alert_command,
            stop_exit_code=policy.stop_exit_code,
            watched=True,
            erred=False,
            held_failure=None,
        )

    def leave(self, exiting: bool) -> None:
        """The process exits, or destroys its world group. The sidecar stays to the very end."""
        if self._watchdog is not None and self._watchdog.is_ending_process:
            self._watchdog.stop()  # a peer was quicker to obey the verdict, which is no news
            return
        ending = current_ending() if exiting else ending_at_destroy(sys.exc_info()[1])
        if ending.error is not None:
            stack: Stack = stack_of(ending.error)
        else:
            # With this frame in it, the list would be a cycle that keeps the group and its port.
            stack = [] if exiting else list(traceback.walk_stack(sys._getframe(1)))
        watchdog, self._watchdog = self._watchdog, None
        self._sidecar.tell(watched=False)
        if not exiting and _is_own_failure(ending):
            self._hold(ending, stack, watchdog)
        elif ending.kind != LEFT:
            self._sidecar.tell(erred=True)
            # An error that passes through `finally: destroy_process_group()` comes here twice.
            if not ending.expected and self._handled != id(ending.error):
                self._handled = id(ending.error)
                self._record(ending, stack, watchdog)
        if watchdog is not None:
            watchdog.leave(stack, ending.kind, ending.cause)
            if ending.kind == CUT_OFF:  # perhaps by a judge's exit, before its verdict was heard
                incidents.hear_of_hang(self._log_dir)

    def stop(self) -> None:
        exits.cancel(self._alert_before_exit_handlers)
        if self._watchdog is not None:
            self._watchdog.stop()
        self._sidecar.stop_reporting()

    def _alert_before_exit_handlers(self) -> None:
        """They may close a tracker that a hook uses. The watchdog stays on, as they may hang."""
        ending = current_ending()
        if ending.error is None or not _is_own_failure(ending) or not has_listeners():
            return
        is_obeying = self._watchdog is not None and self._watchdog.is_ending_process
        if not is_obeying and not records.is_claimed(incidents.run_dir(self._log_dir), "report"):
            position = position_of(stack_of(ending.error))
            self._alert(failure_record(ending, position, self._rank, self._world_size))

    def _alert(self, failure: dict[str, Any]) -> None:
        if not self._has_alerted:
            self._has_alerted = True
            incidents.alert_of_failure(self._log_dir, failure)

    def _hold(self, ending: Ending, stack: Stack, watchdog: Watchdog | None) -> None:
        """The script may be handling this error. It counts only if the process ends badly."""
        first = watchdog is not None and watchdog.claim_first_failure(is_sure=False)
        self._held_error_is_first = first
        failure = failure_record(ending, position_of(stack), self._rank, self._world_size)
        self._sidecar.tell(
            held_failure={key: failure[key] for key in ("error", "stack", "message")}
        )

    def _is_first_to_fail(self, watchdog: Watchdog | None) -> bool:
        if watchdog is not None:
            return watchdog.claim_first_failure(is_sure=True)
        run_dir = incidents.run_dir(self._log_dir)
        return self._held_error_is_first and records.claim(run_dir, "report")

    def _record(self, ending: Ending, stack: Stack, watchdog: Watchdog | None) -> None:
        failure = failure_record(ending, position_of(stack), self._rank, self._world_size)
        first = ending.kind == FAILED and self._is_first_to_fail(watchdog)
        try:
            records.write_failure(incidents.run_dir(self._log_dir), failure)
        except OSError as error:
            if first:
                incidents.warn_unwritable(self._log_dir, error)
        if ending.worker is not None:
            self._sidecar.tell(worker=ending.worker)
        elif first:
            emit(Event(f"{failure['message']}\n  {records.FIRST_TO_FAIL}", show=Show.STDERR))
        has_no_peers = watchdog is None or self._world_size == 1
        if _is_own_failure(ending) and (first or has_no_peers):
            self._alert(failure)


def _is_own_failure(ending: Ending) -> bool:
    """An error of the script's, which neither a peer nor a loader worker has caused."""
    return ending.kind == FAILED and not ending.expected and ending.worker is None
