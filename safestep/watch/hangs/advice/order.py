"""Which side is further on in the program.

All collectives before the fatal one were paired. So the side that is ahead has left out one that
the side behind runs. Without this, a rank that skips a step looks just like a rank that adds a
collective of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from safestep.watch.hangs.advice.sides import Side
from safestep.watch.hangs.evidence.model import LIBRARY, METRICS, SCRIPT, Place
from safestep.watch.hangs.snapshot import LEFT


class Lead(NamedTuple):
    # Completes "rank 1 is ahead of rank 0: ...".
    fact: str
    # False if both are in the same pass of the same loop.
    by_a_pass: bool


def lead_of(one: Side, other: Side) -> Lead | None:
    """How ``one`` is ahead of ``other``, if that is sure."""
    ran_ahead = one.has_gone_on and one.snapshot.position.line != other.snapshot.position.line
    return None if ran_ahead or wrong_pair(one, other) else apparent_lead_of(one, other)


def apparent_lead_of(one: Side, other: Side) -> Lead | None:
    """Enough to rule a cause out, but not to name one."""
    if LEFT in (one.snapshot.ending, other.snapshot.ending):
        return None if other.snapshot.ending == LEFT else Lead("it has finished", True)
    own, theirs = one.evidence.loops.trainer_step, other.evidence.loops.trainer_step
    if own != theirs and min(own, theirs) >= 0:
        return Lead(f"Trainer has done {own} steps, not {theirs}", True) if own > theirs else None
    return lead_in_source(one.evidence.places, other.evidence.places)


def differ_by_a_pass(one: Side, other: Side) -> bool:
    leads = apparent_lead_of(one, other), apparent_lead_of(other, one)
    return any(lead and lead.by_a_pass for lead in leads)


def lead_in_source(own: Sequence[Place], theirs: Sequence[Place]) -> Lead | None:
    for depth, (here, there) in enumerate(zip(own, theirs, strict=False)):
        if not here.file or (here.file, here.function) != (there.file, there.function):
            return None
        shared = 0
        for loop, their_loop in zip(here.loops, there.loops, strict=False):
            if loop.line != their_loop.line:
                break
            if not (loop.counter and their_loop.counter) or loop.value < their_loop.value:
                return None
            if loop.value > their_loop.value:
                return Lead(f"`{loop.counter}` is {loop.value}, not {their_loop.value}", True)
            shared += 1
        if here.first_line == there.first_line:
            continue
        in_another_arm = any((line, not is_first) in there.arms for line, is_first in here.arms)
        if here.first_line <= there.last_line or in_another_arm:
            return None
        left = _first_loop([there._replace(loops=there.loops[shared:]), *theirs[depth + 1 :]])
        if left:
            return Lead(f"it has left {left}", True)
        return Lead(f"it is past {there.file}:{there.first_line}", False)
    return None


def _first_loop(places: Sequence[Place]) -> str:
    for place in places:
        if place.function == "forward":  # a model's loop over its layers
            break
        if place.loops:
            return f"the loop at {place.file}:{place.loops[0].line}"
    return ""


def wrong_pair(one: Side, other: Side) -> int | None:
    """The number at which two unrelated calls met, which had the same size by chance."""
    if one.channel is None or other.channel is None or one.channel.key != other.channel.key:
        return None
    own, theirs = one.origins(), other.origins()
    for number in sorted(own.keys() & theirs.keys()):
        kinds = {own[number].kind, theirs[number].kind}
        # Lightning begins its reductions with a barrier, which pairs with any other of its own.
        is_odd = len(kinds) > 1 and kinds & {SCRIPT, LIBRARY} and kinds != {LIBRARY, METRICS}
        if one.call and number < one.call.number and is_odd:
            return number
    return None
