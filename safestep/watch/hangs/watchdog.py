"""The thread that notices a stall, asks all ranks where they are, and acts on the verdict."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import zlib
from dataclasses import dataclass
from typing import Any, NoReturn

from safestep import incidents, job
from safestep.watch import records
from safestep.watch.deaths.sidecar_client import SidecarClient
from safestep.watch.hangs.evidence.reader import with_evidence
from safestep.watch.hangs.exchange import Exchange, StoreUnreachable
from safestep.watch.hangs.explain import Report, explain
from safestep.watch.hangs.neighbours import Neighbours, with_the_silent
from safestep.watch.hangs.observer import Observer, Stack, main_stack
from safestep.watch.hangs.snapshot import ABORTING, FAILED, LEFT, Snapshot
from safestep.watch.hangs.termination import end_process, exit_after
from safestep.watch.hangs.verdict import MISMATCH, Verdict, judge


@dataclass(frozen=True)
class _Pace:
    tick_s: float = 0.5
    # No progress for this long is a stall. It is also the pause between rounds.
    stall_s: float = 3.0
    # How long a judge waits for snapshots, and any rank for the store.
    answer_s: float = 2.0
    # A proof must come out the same again after this long.
    confirm_s: float = 2.0
    # The first warning. Each further one takes twice as long.
    warn_s: float = 60.0


_pace = _Pace()

_RANKS_PER_TICK = 1024
_BUSY_TICKS_PER_POLL = 10
_ROUNDS_A_POSITION_HOLDS = 3
_FAILURES_IN_A_ROW = 3
# Claimed by a judge that expects to report, so that the next snapshots carry their evidence.
_EVIDENCE_WANTED = "evidence wanted"


class Watchdog:
    """Watches one rank for the life of one world group."""

    def __init__(
        self, rank: int, world_size: int, since_ns: int, log_dir: str, sidecar: SidecarClient | None
    ) -> None:
        self.log_dir = log_dir
        self.may_stop = True
        self.is_ending_process = False
        self._rank = rank
        self._world_size = world_size
        self._sidecar = sidecar
        self._pace = _pace
        # Larger jobs poll less often, so that the store's load has a bound.
        scale = max(1.0, world_size / _RANKS_PER_TICK)
        self._tick_s = _pace.tick_s * scale
        self._answer_s = _pace.answer_s * scale
        self._observer = Observer(rank, since_ns)
        self._exchange = Exchange(rank, self._answer_s)
        self._round = 0
        self._round_at = self._polled_at = -math.inf
        self._neighbours = Neighbours(self._observer.identity, world_size)
        self._numbers_at_loss: Any = None
        self._claimed: set[str] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="safestep-watchdog", daemon=True)

    def start(self, store: Any) -> None:
        if self._world_size > 1:
            with contextlib.suppress(StoreUnreachable):
                self._exchange.join(store, self._observer.identity)
                job.set_run_name(self._exchange.run)
        self._thread.start()

    def stop(self) -> None:
        self._pause()
        self._exchange.close()

    def leave(self, stack: Stack, ending: str, cause: str) -> None:
        """Tell the others that this rank takes no further part. Called on its main thread."""
        self._pause()
        try:
            if ending in (LEFT, FAILED):
                snapshot = self._observer.brief_snapshot(stack)._replace(ending=ending, cause=cause)
                with contextlib.suppress(StoreUnreachable):
                    self._exchange.publish(with_evidence(snapshot, stack, doomed=False))
            else:
                self._observer.look()
                snapshot = self._observer.snapshot(stack, ending)
                self._last_words(with_evidence(snapshot, stack, doomed=True))
        finally:
            self._exchange.close()

    def claim_first_failure(self) -> bool:
        """True on one rank of the job at most."""
        self._pause()
        return self._world_size > 1 and self._claim("report")

    def _pause(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(2 * self._answer_s)

    def _run(self) -> None:
        failures = 0
        while not self._closing.wait(self._tick_s):
            try:
                self._tick()
                failures = 0
            except Exception as error:
                # One may be a race with the main thread, which makes and destroys groups.
                failures += 1
                if failures == _FAILURES_IN_A_ROW:
                    incidents.warn(f"the watchdog of rank {self._rank} has stopped: {error!r}")
                    return

    def _tick(self) -> None:
        self._observer.look()
        if self._sidecar is not None and self._sidecar.is_held():
            self._explain_abort(self._sidecar)
        if self._world_size == 1:
            return
        idle_s, now = self._observer.idle_s, time.monotonic()
        if idle_s or now - self._polled_at > _BUSY_TICKS_PER_POLL * self._tick_s:
            self._polled_at = now
            self._answer()
        if (
            min(idle_s, time.monotonic() - self._round_at) >= self._pace.stall_s
            and self._observer.may_be_waiting()
            and self._open_round()
        ):
            self._preside()
            self._round_at = time.monotonic()

    def _answer(self) -> None:
        try:
            number, stop_reason = self._exchange.read_round()
            if stop_reason is not None:
                self._end_process(stop_reason, judged_here=False)
            self._neighbours.meet(self._exchange)
            if number != self._round:
                self._round, self._round_at = number, time.monotonic()
                self._exchange.publish(self._snapshot())
        except StoreUnreachable as error:
            self._note_loss(error)

    def _note_loss(self, error: StoreUnreachable) -> None:
        # The store also goes when rank 0 is simply the first to finish. It matters only if
        # collectives go on, and one rank is enough to say so.
        if not self._exchange.lost or self._rank != self._world_size - 1:
            return
        if self._numbers_at_loss is None:
            self._numbers_at_loss = self._observer.sequence_numbers, error
        elif self._numbers_at_loss[0] != self._observer.sequence_numbers:
            incidents.warn_once(
                f"rank {self._rank} has lost the job's store ({self._numbers_at_loss[1]}). "
                "Training goes on, but a hang will get no verdict.",
                "store",
            )

    def _open_round(self) -> bool:
        try:
            if self._exchange.follow_restart(self._observer.identity):
                job.set_run_name(self._exchange.run)
                self._round = 0
                self._neighbours.forget()
                if self._sidecar is not None:
                    self._sidecar.tell(run_dir=str(incidents.run_dir(self.log_dir)))
                return False
            if not self._exchange.open_round(self._round + 1):
                return False
            self._round += 1
        except StoreUnreachable:
            pass  # each rank judges what it can see by itself
        return True

    def _preside(self) -> None:
        snapshots = self._collect(self._snapshot())
        verdict = judge(snapshots)
        if verdict is None or self._closing.is_set():
            return
        if not verdict.proven:
            self._warn(verdict, snapshots)
            return
        self._claim(_EVIDENCE_WANTED)
        # Snapshots are not taken at one instant. Equal ones, twice over, are as good.
        if self._closing.wait(self._pace.confirm_s):
            return
        self._answer()
        self._open_round()
        again = self._collect(self._snapshot())
        if self._closing.is_set() or judge(again) != verdict:
            return
        if any(s.waiting and s.channels != again.get(r, s).channels for r, s in snapshots.items()):
            return
        report = explain(verdict, again, self._world_size)
        first = self._claim("report")
        if self.may_stop:
            # Nothing on the way out, such as a log_dir that hangs, may keep the process alive.
            exit_after(4 * self._answer_s)
        if first:
            ending = (
                "Ending the job."
                if self.may_stop
                else "The job cannot go on, and is left as it is."
            )
            self._publish(report._replace(message=f"{report.message}\n  {ending}"), verdict)
        if self.may_stop:
            with contextlib.suppress(StoreUnreachable):
                self._exchange.stop_job(report.headline)
            self._end_process(report.headline, judged_here=first)

    def _warn(self, verdict: Verdict, snapshots: dict[int, Snapshot]) -> None:
        waiting = [snapshots[rank] for rank in sorted(snapshots) if snapshots[rank].waiting]
        waited_s = max(each.idle_s for each in waiting)
        if waited_s < self._pace.warn_s:
            return
        stall = zlib.crc32(repr((waiting[0].step, waiting[0].channels)).encode())
        if self._claim(f"warning-{stall}-{int(math.log2(waited_s / self._pace.warn_s))}"):
            report = explain(verdict, snapshots, self._world_size)
            records.say(report.message)
            self._record(report, "stall", verdict)

    def _explain_abort(self, sidecar: SidecarClient) -> None:
        """gloo aborts on a size mismatch, and NCCL at its timeout. The sidecar holds the abort."""
        sidecar.tell(busy=True)
        stack = main_stack()
        snapshot = self._observer.snapshot(stack, ABORTING)
        if snapshot.waiting:
            snapshot = with_evidence(snapshot, stack, doomed=True)
        verdict = self._last_words(snapshot) if snapshot.waiting else None
        sidecar.tell(release=True, explained=verdict is not None and verdict.kind == MISMATCH)

    def _last_words(self, own: Snapshot) -> Verdict | None:
        """This rank is about to go down over a collective. One such rank says why."""
        with contextlib.suppress(StoreUnreachable):
            self._exchange.publish(own)
            self._neighbours.meet(self._exchange)
            if not self._exchange.claim("last round"):
                return self._await_last_round()
            self._round, stop_reason = self._exchange.read_round()
            if stop_reason is not None:
                return None
            self._exchange.claim(_EVIDENCE_WANTED)
            self._open_round()
        snapshots = self._collect(own._replace(neighbours=self._neighbours.look()))
        verdict = judge(snapshots)
        # A rank that aborts for a reason of its own may just have a collective in flight.
        in_passing = own.ending == ABORTING and own.idle_s < self._pace.stall_s
        if verdict is not None and (verdict.proven or not in_passing) and self._claim("report"):
            self._publish(explain(verdict, snapshots, self._world_size), verdict)
        with contextlib.suppress(StoreUnreachable):
            if verdict is not None and verdict.kind == MISMATCH:
                self._exchange.claim("mismatch")
            self._exchange.claim("last round is over")
        return verdict

    def _await_last_round(self) -> Verdict | None:
        # Were this rank to exit now, the launcher would kill the judge.
        deadline = time.monotonic() + 2 * self._answer_s
        while not self._exchange.is_claimed("last round is over") and time.monotonic() < deadline:
            time.sleep(self._tick_s / 4)
        return Verdict(MISMATCH, ()) if self._exchange.is_claimed("mismatch") else None

    def _snapshot(self) -> Snapshot:
        self._observer.look()
        take = self._observer.snapshot if self._observer.idle_s else self._observer.brief_snapshot
        stack = main_stack()
        snapshot = take(stack)._replace(round=self._round, neighbours=self._neighbours.look())
        doomed = False
        with contextlib.suppress(StoreUnreachable):
            doomed = self._exchange.is_claimed(_EVIDENCE_WANTED)
        warning_is_near = snapshot.idle_s >= self._pace.warn_s - self._pace.stall_s
        return with_evidence(snapshot, stack, doomed) if doomed or warning_is_near else snapshot

    def _collect(self, own: Snapshot) -> dict[int, Snapshot]:
        found, late = {self._rank: own}, {}
        deadline = time.monotonic() + self._answer_s
        with contextlib.suppress(StoreUnreachable):
            self._exchange.publish(own)
            while missing := [rank for rank in range(self._world_size) if rank not in found]:
                if own.ending:
                    time.sleep(self._tick_s / 2)
                elif self._closing.wait(self._tick_s / 2):
                    break
                overdue = time.monotonic() > deadline
                late = self._exchange.read(missing)
                found |= {r: s for r, s in late.items() if s.round >= self._round or s.ending}
                if overdue:
                    break
        # A rank at work answers late. Where it was lately is worth telling, but proves nothing.
        for rank, old in late.items():
            if old.round > 0 and self._round - old.round <= _ROUNDS_A_POSITION_HOLDS:
                found.setdefault(
                    rank, Snapshot(rank, step=old.step, phase=old.phase, position=old.position)
                )
        return with_the_silent(found, self._world_size, incidents.run_dir(self.log_dir))

    def _claim(self, task: str) -> bool:
        if task in self._claimed:
            return False
        self._claimed.add(task)
        with contextlib.suppress(StoreUnreachable):
            first = self._exchange.claim(task)
            # The store may go with the rank that reports, so the run's folder is told as well.
            if not first or task != "report":
                return first
        return records.claim(incidents.run_dir(self.log_dir), task)

    def _publish(self, report: Report, verdict: Verdict) -> None:
        records.say(report.message)
        records.write_error_file(report.message, time.time() - self._observer.idle_s)
        self._record(report, "hang", verdict)

    def _record(self, report: Report, kind: str, verdict: Verdict) -> None:
        incidents.record(self.log_dir, report.as_incident(kind, verdict.kind, self._world_size))

    def _end_process(self, headline: str, judged_here: bool) -> NoReturn:
        self.is_ending_process = True
        exit_after(4 * self._answer_s)
        if self._sidecar is not None:
            self._sidecar.tell(quit=True)
        if not judged_here:
            records.write_error_file(headline, time.time() + 1)
            incidents.hear_of_hang(self.log_dir)
        # Stay until all have heard, for this rank may host the store.
        end_process(linger_s=3 * self._tick_s)
