"""The ranks disagree about when to save or stop."""

from __future__ import annotations

from safestep.watch.hangs.advice.order import wrong_pair
from safestep.watch.hangs.advice.sides import Advice, Side
from safestep.watch.hangs.evidence.model import SCRIPT
from safestep.watch.hangs.snapshot import DIED


def uneven_signal(one: Side, other: Side) -> Advice | None:
    signal = one.evidence.signal
    if not signal or other.snapshot.ending == DIED:
        return None
    if other.evidence.signal:
        cause = f"The ranks acted on {signal} at different points."
    else:
        # Python runs no handler while the main thread is inside a collective.
        cause = (
            f"{one.who} acted on {signal}, and {other.who} did not: it did not arrive there,"
            " or arrived during a collective."
        )
    fix = (
        "Install a handler that only sets a flag. Share the flag with an all_reduce after each"
        " step, and then save or stop on all ranks."
    )
    return Advice([cause, fix], () if other.evidence.signal else one.ranks)


def unshared_monitor(one: Side, other: Side) -> Advice | None:
    own, theirs = one.evidence.loops, other.evidence.loops
    if SCRIPT in (one.origin.kind, other.origin.kind) or wrong_pair(one, other):
        return None
    both_save = one.is_in("ModelCheckpoint") and other.is_in("ModelCheckpoint")
    # A rank that has not come to the checkpoint may yet log the value.
    has_passed = one.is_in("ModelCheckpoint") and theirs.epoch > own.epoch
    for monitor, their_monitor in zip(own.monitors, theirs.monitors, strict=False):
        if monitor.name != their_monitor.name:
            continue
        if monitor.is_logged and not their_monitor.is_logged and (both_save or has_passed):
            cause = f"which {one.who} logged and {other.who} did not."
        elif both_save and monitor.is_local and monitor.ranking != their_monitor.ranking:
            cause = "and each rank has its own value, so they keep different checkpoints."
        else:
            continue
        return Advice(
            [
                f"ModelCheckpoint monitors `{monitor.name}`, {cause}",
                "Log it on all ranks, with sync_dist=True and without rank_zero_only.",
            ]
        )
    return None
