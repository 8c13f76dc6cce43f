"""A rank is about to go down over a collective. One such rank asks the others, and says why."""

from __future__ import annotations

import contextlib
import time

from safestep.comm.store_client import StoreUnreachable
from safestep.watch.hangs.pace import Pace
from safestep.watch.hangs.reporting import Reporter
from safestep.watch.hangs.rounds import Rounds
from safestep.watch.hangs.snapshot import ABORTING, Snapshot
from safestep.watch.hangs.verdict import MISMATCH, judge


def last_words(own: Snapshot, rounds: Rounds, reporter: Reporter, pace: Pace) -> bool:
    """True if the cause is a mismatch."""
    exchange = rounds.exchange
    with contextlib.suppress(StoreUnreachable):
        exchange.publish(own)
        if not exchange.claim("last round"):
            return _await_last_round(rounds, pace)
        _, stop_reason = rounds.poll()
        if stop_reason is not None:
            return False
        rounds.ask_for_evidence()
        rounds.follow_restart()
        rounds.open()
    snapshots = rounds.collect(own, reporter.run_dir)
    verdict = judge(snapshots)
    # A rank that aborts for a reason of its own may just have a collective in flight.
    in_passing = own.ending == ABORTING and own.idle_s < pace.stall_s
    if verdict is not None and (verdict.proven or not in_passing) and reporter.claim():
        reporter.report_hang(reporter.explain(verdict, snapshots), verdict, own.idle_s)
    is_mismatch = verdict is not None and verdict.kind == MISMATCH
    with contextlib.suppress(StoreUnreachable):
        if is_mismatch:
            exchange.claim("mismatch")
        exchange.claim("last round is over")
    return is_mismatch


def _await_last_round(rounds: Rounds, pace: Pace) -> bool:
    # Were this rank to exit now, the launcher would kill the judge.
    deadline = time.monotonic() + 2 * pace.answer_s
    while not rounds.exchange.is_claimed("last round is over") and time.monotonic() < deadline:
        time.sleep(pace.tick_s / 4)
    return rounds.exchange.is_claimed("mismatch")
