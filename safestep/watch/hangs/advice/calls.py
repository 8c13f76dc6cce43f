"""The script makes a call on some ranks only, or with other arguments on each."""

from __future__ import annotations

import operator

from safestep.watch.hangs.advice.order import (
    apparent_lead_of,
    differ_by_a_pass,
    lead_of,
    wrong_pair,
)
from safestep.watch.hangs.advice.sides import Advice, Side, expand, same_models, some_of
from safestep.watch.hangs.evidence.model import (
    BACKWARD,
    BUFFERS,
    FORWARD,
    GRADIENTS,
    LIBRARY,
    METRICS,
    SCRIPT,
    Origin,
)
from safestep.watch.hangs.snapshot import LEFT

_SAVE_EVERYWHERE = "Call the save on all ranks: it needs them all, and writes each file from one."


def load_in_turns(one: Side, other: Side) -> Advice | None:
    if not one.is_in("load") or other.is_in("load") or not other.is_in("main process first"):
        return None
    return Advice(
        [
            f"{one.who} tried to load a sharded model while the others wait their turn.",
            "Move from_pretrained out of main_process_first: all ranks must load together.",
        ],
        one.ranks,
    )


def behind_a_rank_test(one: Side, other: Side) -> Advice | None:
    # A smaller group may hold just the ranks that pass the test.
    if one.channel is None or len(one.channel.ranks()) < one.world_size:
        return None
    origin = _lone_origin(one, other)
    if origin is None or (origin is one.origin and apparent_lead_of(one, other)):
        return None
    if origin.kind in (BACKWARD, GRADIENTS):
        return None  # no call of the script's: a rank has left out a backward pass
    because = f"because of {origin.rank_test}."
    if origin is one.origin and one.is_in("save"):
        sentences = [f"{one.who} tried to save alone, {because}", _SAVE_EVERYWHERE]
    elif origin.kind in (FORWARD, BUFFERS) and origin.wrapper:
        sentences = [
            f"{one.verb('runs', 'run')} a forward pass alone, {because}",
            "Call model.module there: it is the model without DDP and its collectives."
            if origin.wrapper == "DDP"
            else "Run it on all ranks: each holds only a part of the model.",
        ]
    else:
        where = "" if origin is one.origin else f" at {origin.line}"  # or its row says it
        sentences = [
            f"{one.verb('calls', 'call')} a collective alone{where}, {because}",
            "Make that call on all ranks, and keep only the use of its result under the test.",
        ]
    return Advice(sentences, one.ranks)


def _lone_origin(one: Side, other: Side) -> Origin | None:
    """It may be an earlier collective, which met another of the same size."""
    same_group = other.channel and one.channel and other.channel.key == one.channel.key
    theirs = other.origins() if same_group else {}
    for number, origin in sorted(one.origins().items()):
        partner = other.origin if origin is one.origin else theirs.get(number)
        is_known = partner is not None and (partner.kind or other.snapshot.ending == LEFT)
        if origin.rank_test and partner is not None and is_known and not partner.rank_test:
            return origin
    return None


def save_alone(one: Side, other: Side) -> Advice | None:
    """Under any other test, such as whether this rank's loss is its best yet."""
    if not one.is_in("save") or other.is_in("save") or one.origin.kind != LIBRARY:
        return None
    if not lead_of(other, one):
        return None
    cause = f"{one.who} tried to save alone: {other.verb('is', 'are')} past that call."
    return Advice([cause, _SAVE_EVERYWHERE], one.ranks)


def different_buffers(one: Side, other: Side) -> Advice | None:
    if not one.origin.kind == other.origin.kind == BUFFERS:
        return None
    for own, theirs, named in same_models(one, other):
        sizes = zip(
            named.buffer_names, expand(own.buffer_sizes), expand(theirs.buffer_sizes), strict=True
        )
        if names := [name for name, size, their_size in sizes if size != their_size]:
            return Advice(
                [
                    f"The size of the buffer {some_of(names)} differs between the ranks.",
                    "Keep it one size, or pass broadcast_buffers=False to DistributedDataParallel.",
                ]
            )
    return None


def different_synced_keys(one: Side, other: Side) -> Advice | None:
    own, theirs = one.evidence.loops, other.evidence.loops
    if one.origin.kind != METRICS or other.origin.kind == SCRIPT or wrong_pair(one, other):
        return None
    # A rank that is behind may yet log them.
    is_behind = any(map(operator.lt, theirs.batches, own.batches))
    keys = [key for key in own.synced_keys if key not in theirs.synced_keys]
    if is_behind or not keys:
        return None
    return Advice(
        [
            f"{one.who} logged {some_of(keys)} with sync_dist=True, and {other.who} did not.",
            "Log the same keys, in the same order, on all ranks.",
        ],
        one.ranks,
    )


def different_sizes(one: Side, other: Side) -> Advice | None:
    if not (one.call and other.call and one.origin.kind == SCRIPT and one.origin == other.origin):
        return None
    if one.call.tensors == other.call.tensors or one.call.operation != "all_gather":
        return None
    if differ_by_a_pass(one, other) or wrong_pair(one, other):
        return None
    if len({call.tensors.partition("[")[0] for call in (one.call, other.call)}) > 1:
        return Advice(["The ranks gather different dtypes in one call.", "Cast them to one dtype."])
    return Advice(
        [
            "The ranks gather different sizes in one call.",
            "Pad to one length, or use all_gather_object.",
        ]
    )


def crossed_groups(one: Side, other: Side) -> Advice | None:
    if not (one.channel and other.channel and one.origin.kind == other.origin.kind == SCRIPT):
        return None
    if one.channel.group == other.channel.group:
        return None
    return Advice(
        [
            "The script's calls wait for each other in different groups.",
            "Call collectives in the same order, with the same group=, on all ranks.",
        ]
    )
