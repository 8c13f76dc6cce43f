"""The thread that notices a stall, asks all ranks where they are, and acts on the verdict."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

from safestep import job, log
from safestep.comm.store_client import StoreUnreachable
from safestep.diagnostics import note_swallowed_error, quietly
from safestep.events import incidents, records
from safestep.policy import Policy
from safestep.runtime import runtime
from safestep.watch.deaths.endings import Ending, ending_at_destroy
from safestep.watch.deaths.sidecar_client import SidecarClient
from safestep.watch.hangs import blocking, stalls
from safestep.watch.hangs.blind_spots import BlindSpots
from safestep.watch.hangs.evidence.reader import with_evidence
from safestep.watch.hangs.last_words import last_words
from safestep.watch.hangs.observer import Observer
from safestep.watch.hangs.pace import Pace
from safestep.watch.hangs.reporting import Reporter
from safestep.watch.hangs.rounds import Rounds
from safestep.watch.hangs.snapshot import ABORTING, FAILED, LEFT, Snapshot
from safestep.watch.hangs.stacks import Stack
from safestep.watch.hangs.termination import end_process, exit_after
from safestep.watch.hangs.threads import stack_of
from safestep.watch.hangs.verdict import Verdict, judge

_pace = Pace()

_BUSY_TICKS_PER_POLL = 10
_FAILURES_IN_A_ROW = 3


class Watchdog:
    """Watches one rank for the life of one world group, or a process that has none."""

    def __init__(
        self, rank: int, world_size: int, since_ns: int, log_dir: str, sidecar: SidecarClient | None
    ) -> None:
        self.is_ending_process = False
        self._policy = Policy()
        self._world_size = world_size
        self._sidecar = sidecar
        self._pace = _pace.for_job_of(world_size)
        self._observer = Observer(rank, since_ns)
        self._rounds = Rounds(self._observer.identity, world_size, self._pace)
        self._reporter = Reporter(self._rounds, world_size, self._pace, log_dir)
        self._blind_spots = BlindSpots(self._observer, world_size)
        self._polled_at = -math.inf
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="safestep-watchdog", daemon=True)

    def configure(self, policy: Policy, log_dir: str) -> None:
        """Call it on the thread that makes the world group or a guard."""
        self._policy, self._reporter.log_dir = policy, log_dir
        self._observer.thread.starter = threading.current_thread()

    def start(self, store: Any) -> None:
        if self._world_size > 1:
            self._rounds.join(store)
        self._thread.start()

    def stop(self) -> None:
        self._pause()
        self._rounds.exchange.close()

    def leave(self, stack: Stack, ending: str, cause: str) -> None:
        """Tell the others that this rank takes no further part."""
        self._pause()
        try:
            if ending in (LEFT, FAILED):
                snapshot = self._observer.brief_snapshot(stack)._replace(ending=ending, cause=cause)
                with contextlib.suppress(StoreUnreachable):
                    self._rounds.exchange.publish(with_evidence(snapshot, stack, doomed=False))
            else:
                self._observer.look()
                self._last_words(self._observer.snapshot(stack, ending), stack)
        finally:
            self._rounds.exchange.close()

    def claim_first_failure(self, is_sure: bool) -> bool:
        """True on one rank of the job at most. If it ``is_sure``, no hang is reported after it."""
        self._pause()
        if self._world_size == 1:
            return False
        return self._reporter.claim() if is_sure else self._rounds.claim("first failure")

    def _pause(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(2 * self._pace.answer_s)

    def _run(self) -> None:
        failures = 0
        while not self._closing.wait(self._pace.tick_s):
            try:
                self._tick()
                failures = 0
            except Exception as error:
                # One may be a race with the script, which makes and destroys groups.
                failures += 1
                if failures == _FAILURES_IN_A_ROW:
                    rank = self._observer.identity.rank
                    log.warn(f"the watchdog of rank {rank} has stopped: {error!r}")
                    note_swallowed_error()
                    return

    def _tick(self) -> None:
        self._observer.look()
        if self._sidecar is not None and self._sidecar.is_held():
            self._explain_abort(self._sidecar)
        if self._world_size > 1:
            self._blind_spots.tell(self._policy.silence)
            is_due = time.monotonic() - self._polled_at > _BUSY_TICKS_PER_POLL * self._pace.tick_s
            if self._observer.idle_s or is_due or self._rounds.has_strangers:
                self._answer()
        if not self._has_cause_to_ask():
            return
        if self._rounds.follow_restart():
            if self._sidecar is not None:
                self._sidecar.tell(run_dir=str(self._reporter.run_dir))
        elif self._rounds.open():
            self._preside()
            self._rounds.last_at = time.monotonic()

    def _has_cause_to_ask(self) -> bool:
        idle_s, since_round_s = self._observer.idle_s, time.monotonic() - self._rounds.last_at
        if min(idle_s, since_round_s) < self._pace.stall_s:
            return False
        if job.world_group() is None and runtime.status.step is None:
            return False  # a launcher, or any other process that has never trained
        due = self._pace.warnings_due
        return (
            idle_s >= (self._policy.stall_limit or math.inf)
            or due(idle_s) > due(idle_s - since_round_s)
            or (self._world_size > 1 and self._observer.may_be_waiting())
        )

    def _answer(self) -> None:
        self._polled_at = time.monotonic()
        try:
            is_asked, stop_reason = self._rounds.poll()
        except StoreUnreachable as error:
            if self._rounds.exchange.lost:
                self._blind_spots.note_lost_store(error)
            return
        if stop_reason is not None:
            self._end_process(stop_reason, judged_here=False)
        if is_asked:
            self._rounds.answer(self._snapshot())

    def _preside(self) -> None:
        snapshots = self._collect()
        verdict = judge(snapshots)
        if self._closing.is_set():
            return
        overdue = stalls.past_the_limit(verdict, snapshots, self._policy.stall_limit)
        if (verdict is not None and verdict.proven) or overdue is not None:
            self._confirm(verdict, snapshots)
        elif verdict is not None:
            self._reporter.warn(verdict, snapshots)
        elif self._warns_of_stalls() and (stall := stalls.quiet_stall(snapshots, self._pace)):
            self._reporter.warn(stall, snapshots)

    def _warns_of_stalls(self) -> bool:
        is_interactive = hasattr(sys, "ps1")
        is_silenced = "no-progress" in self._policy.silence
        return not (is_interactive or is_silenced or self._rounds.exchange.lost)

    def _confirm(self, verdict: Verdict | None, snapshots: dict[int, Snapshot]) -> None:
        """Snapshots are not taken at one instant. Equal ones, twice over, are as good."""
        if verdict is not None and verdict.proven:
            self._rounds.ask_for_evidence()
        if self._closing.wait(self._pace.confirm_s):
            return
        self._answer()
        self._rounds.open()
        again = self._collect()
        latest = judge(again)
        if self._closing.is_set():
            return
        has_moved = any(
            each.waiting and each.channels != again.get(rank, each).channels
            for rank, each in snapshots.items()
        )
        if latest is not None and latest.proven and latest == verdict and not has_moved:
            if self._policy.watchdog == "stop":
                self._end_job(latest, again, "Ending the job.", task="report")
            if self._reporter.claim():
                last_line = "The job cannot go on, and is left as it is."
                report = self._reporter.explain(latest, again, last_line)
                self._reporter.report_hang(report, latest, self._observer.idle_s)
        if overdue := stalls.past_the_limit(latest, again, self._policy.stall_limit):
            last_line = f"Ending the job, because it has reached stall_limit={overdue.limit_s:g} s."
            proof = "" if overdue.proven else " A deadlock is not proven."
            self._end_job(overdue, again, last_line + proof, task="limit")

    def _end_job(
        self, verdict: Verdict, snapshots: dict[int, Snapshot], last_line: str, task: str
    ) -> NoReturn:
        report = self._reporter.explain(verdict, snapshots, last_line)
        # Nothing on the way out, such as a log_dir that hangs, may keep the process alive.
        exit_after(4 * self._pace.answer_s)
        if first := self._reporter.claim(task):
            self._reporter.report_hang(report, verdict, self._observer.idle_s)
        with contextlib.suppress(StoreUnreachable):
            self._rounds.exchange.stop_job(report.headline)
        self._end_process(report.headline, judged_here=first)

    def _explain_abort(self, sidecar: SidecarClient) -> None:
        """gloo aborts on a size mismatch, and NCCL at its timeout. The sidecar holds the abort."""
        sidecar.tell(busy=True)
        self._observer.read_recorder()
        stack = self._observer.stack(doomed=True)
        snapshot = self._observer.snapshot(stack, ABORTING)
        sidecar.tell(release=True, explained=snapshot.waiting and self._last_words(snapshot, stack))

    def _last_words(self, own: Snapshot, stack: Stack) -> bool:
        own = with_evidence(own, stack, doomed=True)
        return last_words(own, self._rounds, self._reporter, self._pace)

    def _collect(self) -> dict[int, Snapshot]:
        return self._rounds.collect(self._snapshot(), self._reporter.run_dir, self._closing)

    def _snapshot(self) -> Snapshot:
        observer, doomed = self._observer, self._rounds.is_evidence_wanted()
        observer.look()
        if observer.idle_s:
            observer.read_recorder()
        stack = observer.stack(doomed)
        snapshot = observer.snapshot(stack) if observer.idle_s else observer.brief_snapshot(stack)
        ending = self._ending_under_way(stack)
        # With a collective of its own pending, it has not left: it waits.
        if ending is not None and (ending.kind != LEFT or not snapshot.pending()):
            stack = stack_of(ending.error) if ending.error else stack
            kind = LEFT if ending.kind == LEFT else FAILED
            position = observer.brief_snapshot(stack).position
            snapshot = snapshot._replace(
                ending=kind, cause=ending.cause, position=position, call=""
            )
        report_at_s = min(self._pace.warn_s, self._policy.stall_limit or math.inf)
        report_is_near = snapshot.idle_s >= report_at_s - self._pace.stall_s
        return with_evidence(snapshot, stack, doomed) if doomed or report_is_near else snapshot

    def _ending_under_way(self, stack: Stack) -> Ending | None:
        """Under NCCL, destroy_process_group() waits for the peers before our hook in it runs."""
        if blocking.is_destroying_world(stack):
            return ending_at_destroy(self._observer.thread.handled_error())
        return None

    def _end_process(self, headline: str, judged_here: bool) -> NoReturn:
        self.is_ending_process = True
        exit_after(4 * self._pace.answer_s)
        if self._sidecar is not None:
            self._sidecar.tell(quit=True)
        with quietly():
            self._print_held_error()
        if not judged_here:
            records.write_error_file(headline, time.time() + 1)
            incidents.hear_of_hang(self._reporter.log_dir)
        # Stay until all have heard, for this rank may host the store.
        end_process(linger_s=3 * self._pace.tick_s)

    def _print_held_error(self) -> None:
        """An error that is stuck in a `finally` would never be printed."""
        stack = self._observer.stack(doomed=True)
        ending, held = self._ending_under_way(stack), self._observer.thread.handled_error()
        if ending is not None and ending.kind != LEFT and held is not None:
            records.say("".join(traceback.format_exception(held)))
