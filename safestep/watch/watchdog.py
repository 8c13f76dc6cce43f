"""The thread that notices a stall, asks all ranks where they are, and acts on the verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

from safestep import job
from safestep.comm import process_groups
from safestep.comm.store_client import StoreUnreachable
from safestep.diagnostics import note_swallowed_error, quietly
from safestep.events import Event, Show, emit, incidents, is_silenced, notices, records
from safestep.policy import Policy
from safestep.runtime import runtime
from safestep.timing import Timing
from safestep.watch import collectives, recorder, waits
from safestep.watch.advice.evidence import with_evidence
from safestep.watch.endings import Ending, ending_at_destroy
from safestep.watch.graphs import GraphLog
from safestep.watch.hosts import HostWatch
from safestep.watch.inspector import Inspector
from safestep.watch.report import Reporter
from safestep.watch.rounds import BUSY_TICKS_PER_POLL, Rounds
from safestep.watch.sidecar.client import Sidecar
from safestep.watch.snapshot import ABORTING, FAILED, LEFT, Snapshot
from safestep.watch.termination import end_process, exit_after
from safestep.watch.threads import Stack, stack_of
from safestep.watch.verdict import (
    MISMATCH,
    Verdict,
    judge,
    past_the_limit,
    quiet_stall,
    warnings_due,
)

_RANKS_PER_TICK = 1024
_FAILURES_IN_A_ROW = 3
_ONLY_WARNINGS = "so a hang gets a warning, but no verdict."


class Watchdog:
    """Watches one rank for the life of one world group, or a process that has none."""

    def __init__(
        self, rank: int, world_size: int, since_ns: int, log_dir: str, sidecar: Sidecar
    ) -> None:
        self.is_ending_process = False
        self._policy = Policy()
        self._world_size = world_size
        self._sidecar = sidecar
        self._timing = _timing_for(world_size)
        self._inspector = Inspector(rank, since_ns)
        self._rounds = Rounds(self._inspector.identity, world_size, self._timing)
        self._reporter = Reporter(self._rounds, world_size, self._timing, log_dir)
        self._blind_spots = BlindSpots(self._inspector, world_size)
        self._hosts = HostWatch(self._rounds, self._timing)
        self._polled_at = -math.inf
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="safestep-watchdog", daemon=True)

    def configure(self, policy: Policy, log_dir: str) -> None:
        """Call it on the thread that makes the world group or a guard."""
        self._policy, self._reporter.log_dir = policy, log_dir
        self._inspector.thread.starter = threading.current_thread()

    def start(self, store: Any) -> None:
        if self._world_size > 1:
            self._rounds.join(store)
        self._thread.start()

    def stop(self) -> None:
        self._pause()
        self._close()

    def leave(self, stack: Stack, ending: str, cause: str) -> None:
        """Tell the others that this rank takes no further part."""
        self._pause()
        try:
            if ending in (LEFT, FAILED):
                snapshot = self._inspector.brief_snapshot(stack)._replace(
                    ending=ending, cause=cause
                )
                with contextlib.suppress(StoreUnreachable):
                    self._rounds.store.publish(with_evidence(snapshot, stack, will_end=False))
            else:
                self._inspector.look()
                self._last_round(self._inspector.snapshot(stack, ending), stack)
        finally:
            self._close()

    def claim_first_failure(self, is_sure: bool) -> bool:
        """True on one rank of the job at most. If it ``is_sure``, no hang is reported after it."""
        self._pause()
        if self._world_size == 1:
            return False
        return self._reporter.claim() if is_sure else self._rounds.claim("first failure")

    def _close(self) -> None:
        self._rounds.store.close()
        self._hosts.close()

    def _pause(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(2 * self._timing.answer_s)

    def _run(self) -> None:
        failures = 0
        while not self._closing.wait(self._timing.tick_s):
            try:
                self._tick()
                failures = 0
            except Exception as error:
                # One may be a race with the script, which makes and destroys groups.
                failures += 1
                if failures == _FAILURES_IN_A_ROW:
                    rank = self._inspector.identity.rank
                    emit(Event(f"the watchdog of rank {rank} has stopped: {error!r}"))
                    note_swallowed_error()
                    return

    def _tick(self) -> None:
        self._inspector.look()
        if self._sidecar.holds_an_abort():
            self._explain_abort()
        if self._world_size > 1:
            self._blind_spots.tell(self._policy.silence)
            is_due = time.monotonic() - self._polled_at > BUSY_TICKS_PER_POLL * self._timing.tick_s
            if self._inspector.idle_s or is_due or self._rounds.awaits_neighbours:
                self._answer()
                self._hosts.check(self._inspector.idle_s, self._reporter.log_dir)
        if not self._has_cause_to_ask():
            return
        if self._rounds.follow_restart():
            self._sidecar.tell(run_dir=str(self._reporter.run_dir))
        elif self._rounds.open():
            self._judge_round()
            self._rounds.last_at = time.monotonic()

    def _has_cause_to_ask(self) -> bool:
        idle_s, since_round_s = self._inspector.idle_s, time.monotonic() - self._rounds.last_at
        if min(idle_s, since_round_s) < self._timing.stall_s:
            return False
        if job.world_group() is None and runtime.status.step is None:
            return False  # a launcher, or any other process that has never trained
        warn_s = self._timing.warn_s
        return (
            idle_s >= (self._policy.stall_limit or math.inf)
            or warnings_due(idle_s, warn_s) > warnings_due(idle_s - since_round_s, warn_s)
            or (self._world_size > 1 and self._inspector.may_be_waiting())
        )

    def _answer(self) -> None:
        self._polled_at = time.monotonic()
        try:
            is_asked, stop_reason = self._rounds.poll()
        except StoreUnreachable as error:
            if self._rounds.store.lost:
                self._blind_spots.note_lost_store(error)
            return
        if stop_reason is not None:
            self._end_process(stop_reason, judged_here=False)
        if is_asked:
            self._rounds.answer(self._snapshot())

    def _judge_round(self) -> None:
        snapshots = self._collect()
        verdict = judge(snapshots)
        if self._closing.is_set():
            return
        overdue = past_the_limit(verdict, snapshots, self._policy.stall_limit)
        if (verdict is not None and verdict.proven) or overdue is not None:
            self._confirm(verdict, snapshots)
        elif verdict is not None:
            self._reporter.warn(verdict, snapshots)
        elif self._warns_of_stalls() and (stall := quiet_stall(snapshots, self._timing.warn_s)):
            self._reporter.warn(stall, snapshots)

    def _warns_of_stalls(self) -> bool:
        is_interactive = hasattr(sys, "ps1")
        return not (is_interactive or is_silenced(notices.NO_PROGRESS) or self._rounds.store.lost)

    def _confirm(self, verdict: Verdict | None, snapshots: dict[int, Snapshot]) -> None:
        """Require the same verdict in two rounds, since snapshots are not taken at one instant."""
        if verdict is not None and verdict.proven:
            self._rounds.ask_for_evidence()
        if self._closing.wait(self._timing.confirm_s):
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
                self._reporter.report_hang(report, latest, self._inspector.idle_s)
        if overdue := past_the_limit(latest, again, self._policy.stall_limit):
            last_line = f"Ending the job, because it has reached stall_limit={overdue.limit_s:g} s."
            proof = "" if overdue.proven else " A deadlock is not proven."
            self._end_job(overdue, again, last_line + proof, task="limit")

    def _end_job(
        self, verdict: Verdict, snapshots: dict[int, Snapshot], last_line: str, task: str
    ) -> NoReturn:
        report = self._reporter.explain(verdict, snapshots, last_line)
        # Nothing on the way out, such as a log_dir that hangs, may keep the process alive.
        exit_after(4 * self._timing.answer_s)
        if first := self._reporter.claim(task):
            self._reporter.claim()  # a rank that misses the stop must not blame this one's exit
            self._reporter.report_hang(report, verdict, self._inspector.idle_s)
        with contextlib.suppress(StoreUnreachable):
            self._rounds.store.stop_job(report.headline)
        self._end_process(report.headline, judged_here=first)

    def _explain_abort(self) -> None:
        """gloo aborts on a size mismatch, and NCCL at its timeout. The sidecar holds the abort."""
        self._sidecar.tell(busy=True)
        self._inspector.read_recorder()
        stack = self._inspector.stack(will_end=True)
        snapshot = self._inspector.snapshot(stack, ABORTING)
        is_explained = snapshot.waiting and self._last_round(snapshot, stack)
        self._sidecar.tell(release=True, explained=is_explained)

    def _last_round(self, own: Snapshot, stack: Stack) -> bool:
        """For a rank that a collective's error is about to end. One such rank judges and reports.

        Returns whether the cause is a mismatch.
        """
        own = with_evidence(own, stack, will_end=True)
        rounds, reporter, store = self._rounds, self._reporter, self._rounds.store
        with contextlib.suppress(StoreUnreachable):
            store.publish(own)
            if not store.claim("last round"):
                return self._await_last_round()
            _, stop_reason = rounds.poll()
            if stop_reason is not None:
                return False
            rounds.ask_for_evidence()
            rounds.follow_restart()
            rounds.open()
        snapshots = rounds.collect(own, reporter.run_dir)
        verdict = judge(snapshots)
        # A rank that aborts for a reason of its own may just have a collective in flight.
        in_passing = own.ending == ABORTING and own.idle_s < self._timing.stall_s
        if verdict is not None and (verdict.proven or not in_passing) and reporter.claim():
            reporter.report_hang(reporter.explain(verdict, snapshots), verdict, own.idle_s)
        is_mismatch = verdict is not None and verdict.kind == MISMATCH
        with contextlib.suppress(StoreUnreachable):
            if is_mismatch:
                store.claim("mismatch")
            store.claim("last round is over")
        return is_mismatch

    def _await_last_round(self) -> bool:
        # Were this rank to exit now, the launcher would kill the judge.
        store, deadline = self._rounds.store, time.monotonic() + 2 * self._timing.answer_s
        while not store.is_claimed("last round is over") and time.monotonic() < deadline:
            time.sleep(self._timing.tick_s / 4)
        return store.is_claimed("mismatch")

    def _collect(self) -> dict[int, Snapshot]:
        return self._rounds.collect(self._snapshot(), self._reporter.run_dir, self._closing)

    def _snapshot(self) -> Snapshot:
        inspector, will_end = self._inspector, self._rounds.is_evidence_wanted()
        inspector.look()
        if inspector.idle_s:
            inspector.read_recorder()
        stack = inspector.stack(will_end)
        snapshot = (
            inspector.snapshot(stack) if inspector.idle_s else inspector.brief_snapshot(stack)
        )
        ending = self._ending_under_way(stack)
        # With a collective of its own pending, it has not left: it waits.
        if ending is not None and (ending.kind != LEFT or not snapshot.pending()):
            stack = stack_of(ending.error) if ending.error else stack
            kind = LEFT if ending.kind == LEFT else FAILED
            position = inspector.brief_snapshot(stack).position
            snapshot = snapshot._replace(
                ending=kind, cause=ending.cause, position=position, call=""
            )
        report_at_s = min(self._timing.warn_s, self._policy.stall_limit or math.inf)
        report_is_near = snapshot.idle_s >= report_at_s - self._timing.stall_s
        return with_evidence(snapshot, stack, will_end) if will_end or report_is_near else snapshot

    def _ending_under_way(self, stack: Stack) -> Ending | None:
        """Under NCCL, destroy_process_group() waits for the peers before our hook in it runs."""
        if waits.is_destroying_world(stack):
            return ending_at_destroy(self._inspector.thread.handled_error())
        return None

    def _end_process(self, headline: str, judged_here: bool) -> NoReturn:
        self.is_ending_process = True
        exit_after(4 * self._timing.answer_s)
        self._sidecar.tell(quit=True)
        with quietly():
            self._print_held_error()
        if not judged_here:
            records.write_error_file(headline, time.time() + 1)
            incidents.hear_of_hang(self._reporter.log_dir)
        # Stay until all have heard, for this rank may host the store. A judge that waits for a
        # silent host hears later.
        judge_is_late_s = self._timing.answer_s if self._rounds.silent_hosts() else 0
        end_process(linger_s=3 * self._timing.tick_s + judge_is_late_s)

    def _print_held_error(self) -> None:
        """An error that is stuck in a `finally` would never be printed."""
        stack = self._inspector.stack(will_end=True)
        ending, held = self._ending_under_way(stack), self._inspector.thread.handled_error()
        if ending is not None and ending.kind != LEFT and held is not None:
            text = "".join(traceback.format_exception(held))
            emit(Event(f"this rank was handling an error:\n{text}", show=Show.STDERR))


def _timing_for(world_size: int) -> Timing:
    """Larger jobs poll less often, so that the load on the store has a bound."""
    timing, scale = runtime.timing, max(1.0, world_size / _RANKS_PER_TICK)
    return dataclasses.replace(
        timing, tick_s=timing.tick_s * scale, answer_s=timing.answer_s * scale
    )


class BlindSpots:
    """Says so when the watchdog cannot prove this job's hangs."""

    def __init__(self, inspector: Inspector, world_size: int) -> None:
        self._inspector = inspector
        self._world_size = world_size
        self._numbers_at_loss: Any = None

    def tell(self, silence: tuple[str, ...]) -> None:
        if self._inspector.unknown_backends:
            process_groups.tell_of_unknown_backends(silence)
        if self._inspector.identity.rank == 0:
            for name, message in self._found():
                emit(Event(message, name))

    def note_lost_store(self, error: Exception) -> None:
        # The store also goes when rank 0 is simply the first to finish. It matters only if
        # collectives go on, and one rank is enough to say so.
        rank, numbers = self._inspector.identity.rank, self._inspector.sequence_numbers
        if rank != self._world_size - 1:
            return
        if self._numbers_at_loss is None:
            self._numbers_at_loss = numbers, str(error)
        elif self._numbers_at_loss[0] != numbers:
            message = (
                f"rank {rank} has lost the job's store ({self._numbers_at_loss[1]}). "
                "Training goes on, but a hang will get no verdict."
            )
            emit(Event(message, once="store"))

    def _found(self) -> Iterator[tuple[str, str]]:
        inspector = self._inspector
        # The first collective is numbered before it is recorded, while NCCL connects.
        if not any(n > 1 and kind == "nccl" for (_, kind), n in inspector.sequence_numbers.items()):
            return
        if recorder.has_blocking_wait():
            cause = "with TORCH_NCCL_BLOCKING_WAIT, NCCL's Flight Recorder cannot be read"
            yield notices.NO_FLIGHT_RECORDER, f"{cause}, {_ONLY_WARNINGS} Unset it to get verdicts."
        elif "nccl" not in inspector.recorded_backends:
            yield notices.NO_FLIGHT_RECORDER, _why_nothing_is_recorded()
        elif not collectives.can_read_entries("nccl"):
            cause = "NCCL's Flight Recorder is unsafe to read once collectives are in CUDA graphs"
            fix = "Set TORCH_NCCL_CUDA_EVENT_CACHE=1."
            yield notices.NO_FLIGHT_RECORDER, f"{cause}, {_ONLY_WARNINGS} {fix}"
        elif runtime[GraphLog].uncounted:
            cause = "a CUDA graph that was captured before safestep started may hold collectives"
            fix = "Call safestep.patch_all() before the capture."
            yield notices.UNCOUNTED_GRAPH, f"{cause}, {_ONLY_WARNINGS} {fix}"


def _why_nothing_is_recorded() -> str:
    if (version := recorder.torch_version()) < "2.5":
        cause = f"safestep cannot read the Flight Recorder of torch {version}"
        return f"{cause}, {_ONLY_WARNINGS} Use torch 2.5 or later."
    variable = recorder.SIZE_VARIABLES[version < "2.8"]
    return f"NCCL's Flight Recorder is off, {_ONLY_WARNINGS} Start the job with {variable}=2000."
