"""One process's watchdog and sidecar, from its first process group to its exit."""

from __future__ import annotations

import os
import socket
import sys
import traceback
from typing import Any

from torch.distributed import distributed_c10d as c10d

from safestep import incidents
from safestep.policy import Policy
from safestep.watch import records
from safestep.watch.deaths.endings import Ending, current_ending, failure_record
from safestep.watch.deaths.sidecar_client import SidecarClient
from safestep.watch.hangs.observer import Stack, position_of, stack_of
from safestep.watch.hangs.snapshot import FAILED, LEFT
from safestep.watch.hangs.watchdog import Watchdog


class Session:
    def __init__(self) -> None:
        self._watchdog: Watchdog | None = None
        self._sidecar: SidecarClient | None = None
        self._rank, self._world_size = 0, 1
        self._given_log_dir = self._log_dir = ""
        self._handled: int | None = None
        if sys.platform == "linux":
            try:
                self._sidecar = SidecarClient()
            except OSError as error:
                incidents.warn_once(f"this rank's death would go unexplained: {error}", "sidecar")

    def watch(self, group: Any, policy: Policy, since_ns: int) -> None:
        """Start on this world group, or just take up a new policy."""
        self._set_log_dir(policy.log_dir)
        if self._watchdog is None:
            self._rank, self._world_size = group.rank(), group.size()
            self._watchdog = Watchdog(
                self._rank, self._world_size, since_ns, self._log_dir, self._sidecar
            )
            self._watchdog.start(c10d._world.pg_map[group][1])
        self._watchdog.log_dir = self._log_dir
        self._watchdog.may_stop = policy.watchdog == "stop"
        self._brief_sidecar(policy)

    def watch_alone(self, policy: Policy) -> None:
        """Without a world group nothing can hang, but the process can still die."""
        self._set_log_dir(policy.log_dir)
        self._brief_sidecar(policy)

    def _set_log_dir(self, log_dir: str) -> None:
        if log_dir != self._given_log_dir:
            # The script may change its directory later, and the sidecar would not follow.
            self._given_log_dir, self._log_dir = log_dir, os.path.abspath(log_dir)

    def _brief_sidecar(self, policy: Policy) -> None:
        self._tell(
            rank=self._rank,
            world_size=self._world_size,
            host=socket.gethostname(),
            run_dir=str(incidents.run_dir(self._log_dir)),
            alert_command=policy.alert_command,
            watched=True,
            erred=False,
        )

    def leave(self, exiting: bool) -> None:
        """The process exits, or destroys its world group. The sidecar stays to the very end."""
        if self._watchdog is not None and self._watchdog.is_ending_process:
            self._watchdog.stop()  # a peer was quicker to obey the verdict, which is no news
            return
        ending = current_ending()
        if ending.error is not None:
            stack: Stack = stack_of(ending.error)
        else:
            stack = [] if exiting else list(traceback.walk_stack(sys._getframe()))
        watchdog, self._watchdog = self._watchdog, None
        self._tell(watched=False)
        if ending.kind != LEFT:
            self._tell(erred=True)
        # An error that passes through `finally: destroy_process_group()` comes here twice.
        if not ending.expected and self._handled != id(ending.error):
            self._handled = id(ending.error)
            self._record(ending, stack, watchdog)
        if watchdog is not None:
            watchdog.leave(stack, ending.kind, ending.cause)

    def stop(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
        if self._sidecar is not None:
            self._sidecar.dismiss()

    def disown(self) -> None:
        """In a forked child, which has neither the threads nor a part in the job."""
        if self._sidecar is not None:
            self._sidecar.disown()

    def _record(self, ending: Ending, stack: Stack, watchdog: Watchdog | None) -> None:
        failure = failure_record(ending, position_of(stack), self._rank, self._world_size)
        first = ending.kind == FAILED and watchdog is not None and watchdog.claim_first_failure()
        try:
            records.write_failure(incidents.run_dir(self._log_dir), failure)
        except OSError as error:
            if first:
                incidents.warn_unwritable(self._log_dir, error)
        if ending.worker is not None:
            self._tell(worker=ending.worker)
        elif first:
            records.say(f"{failure['message']}\n  {records.FIRST_TO_FAIL}")
        has_no_peers = watchdog is None or self._world_size == 1
        if ending.kind == FAILED and ending.worker is None and (first or has_no_peers):
            incidents.alert_of_failure(self._log_dir, failure)

    def _tell(self, **news: Any) -> None:
        if self._sidecar is not None:
            self._sidecar.tell(**news)
