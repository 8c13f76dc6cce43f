"""A rank left out a module that another ran."""

from __future__ import annotations

from collections.abc import Sequence

from safestep.watch.hangs.advice.module_order import (
    Counts,
    Progress,
    ancestors,
    passed_experts,
    passed_in_forward,
    split_at_model,
)
from safestep.watch.hangs.advice.order import differ_by_a_pass
from safestep.watch.hangs.advice.sides import Advice, Side, expand, same_models, some_of
from safestep.watch.hangs.evidence.model import BACKWARD, FORWARD, GRADIENTS, Replica

_RUN_EVERYWHERE = (
    "Run it on all ranks: on a dummy input, with its output multiplied by 0, if a batch has"
    " nothing for it. Draw a random choice such as LayerDrop from one seed, or turn it off."
)


def left_out_of_forward(one: Side, other: Side) -> Advice | None:
    """ZeRO-3 gathers each module as it runs, and counts the calls that await a backward pass."""
    if other.origin.wrapper != "ZeRO" or other.origin.kind not in (FORWARD, BACKWARD, GRADIENTS):
        return None
    for own, theirs, named in same_models(one, other):
        if not own.forward_calls or _in_different_passes(one, other):
            continue
        own_calls, their_calls = _calls(one, own, named), _calls(other, theirs, named)
        their_places = other.evidence.places
        if not _in_backward(other):
            if not (theirs.is_in_forward and _in_same_pass(one, own, theirs)):
                continue
        # A rank that departs from the trace stops prefetching, and can fall far behind.
        elif own.is_in_forward and named.forward_order and _in_same_pass(other, theirs, own):
            their_places = ()
            if named.recomputes:  # each module that runs again is counted again
                has_ended = other.is_in("end of backward")
                their_calls = _by_name(named, expand(theirs.forward_calls)) if has_ended else {}
        else:
            continue
        if own.is_in_forward and not _in_backward(one):
            passed = passed_in_forward(
                Progress(own_calls, own.inside, one.evidence.places),
                Progress(their_calls, theirs.inside, their_places),
                named,
            )
            their_calls = {name: n for name, n in their_calls.items() if name in passed}
        elif _in_backward(other):
            continue
        if names := _left_out(own_calls, their_calls, own.inside):
            return _advice(one, other, names, named)
    return None


def left_out_of_backward(one: Side, other: Side) -> Advice | None:
    """Ranks that leave out different experts of one size get as far as the backward pass."""
    if other.origin.kind != BACKWARD or one.has_gone_on or _in_different_passes(one, other):
        return None
    for own, theirs, named in same_models(one, other):
        if own.forward_calls and one.is_in("reduction") and one.is_in("end of backward"):
            own_calls, their_calls = _calls(one, own, named), _calls(other, theirs, named)
            gradients = _by_name(named, expand(own.gradients))
            lacking = [name for name in own_calls if not gradients[name]]
            # If it lacks any other, an earlier bucket has taken gradients away.
            if lacking and all(their_calls.get(name, 0) > own_calls[name] for name in lacking):
                their_calls = {name: their_calls[name] for name in lacking}
                return _advice(one, other, _left_out(own_calls, their_calls, ""), named)
    return None


def left_without_gradient(one: Side, other: Side) -> Advice | None:
    if other.origin.kind != GRADIENTS or _in_different_passes(one, other):
        return None
    for own, theirs, named in same_models(one, other):
        if own.wrapper != other.origin.wrapper or own.allows_unused:
            continue
        # DeepSpeed frees gradients, and its notes on them, once it has issued their reduction.
        if own.wrapper == "ZeRO" and (one.has_gone_on or not one.is_in("reduction")):
            continue
        own_counts = _by_name(named, expand(own.gradients))
        their_counts = _by_name(named, expand(theirs.gradients))
        reached = {name for name, has_gradient in own_counts.items() if has_gradient}
        if one.is_in("backward") and not one.is_in("end of backward"):
            passed = passed_experts(their_counts, reached, named, forward=False)
            their_counts = {name: their_counts[name] for name in passed}
        if reached and (names := _left_out(own_counts, their_counts, "")):
            return _advice(one, other, names, named)
    return None


def different_modules(one: Side, other: Side) -> Advice | None:
    """The cause is sure, but not who left out what."""
    own, theirs = one.origin, other.origin
    if (own.kind, own.wrapper) != (theirs.kind, theirs.wrapper) or _in_different_passes(one, other):
        return None
    if own.wrapper not in ("ZeRO", "FSDP") or not one.call or not other.call:
        return None
    if one.call.operation != other.call.operation or one.call.tensors == other.call.tensors:
        return None
    digests = [[each.digest for each in side.evidence.replicas] for side in (one, other)]
    if own.kind not in (FORWARD, BACKWARD, GRADIENTS) or digests[0] != digests[1]:
        return None
    return Advice(["The ranks run different modules, so a rank leaves one out.", _RUN_EVERYWHERE])


def _advice(one: Side, other: Side, names: Sequence[str], named: Replica) -> Advice:
    block = _expert_block(names[0], named)
    cause = f"{one.who} left out {some_of(names)}, which {other.who} ran"
    cause += ": an expert that got no tokens." if block else "."
    if named.wrapper == "DDP":
        fix = "Pass find_unused_parameters=True to DistributedDataParallel."
        if one.evidence.loops.trainer_step >= 0:
            fix = "Set ddp_find_unused_parameters=True in TrainingArguments."
    elif block and named.forward_calls:
        fix = (
            f"Have ZeRO-3 gather the block as one: deepspeed.utils.set_z3_leaf_modules(model,"
            f" [{block}]), before the engine is made."
        )
    elif block:
        fix = "Run every expert on all ranks, on an empty batch if it gets no tokens."
    else:
        fix = _RUN_EVERYWHERE
    return Advice([cause, fix], one.ranks)


def _in_backward(side: Side) -> bool:
    return side.is_in("backward") or side.is_in("end of backward")


def _in_different_passes(one: Side, other: Side) -> bool:
    """In a loop around the model, not in one of the model's own."""
    outside = [split_at_model(side.evidence.places)[0] for side in (one, other)]
    if outside[0] and outside[0] == outside[1] and one.evidence.loops == other.evidence.loops:
        return False
    return differ_by_a_pass(one, other)


def _in_same_pass(side: Side, own: Replica, theirs: Replica) -> bool:
    """Whether ``side`` is in, or past, the forward pass that the other is in."""
    if own.is_training != theirs.is_training:
        return False
    # The count rises by one as a pass begins, and falls again as its backward pass begins.
    behind = theirs.root_forward_calls - own.root_forward_calls
    if not _in_backward(side):
        return behind == 0 if own.is_in_forward else behind <= 0
    # Once its host is past a reduction, the gradients that show what it ran are gone.
    pending = {call.operation for on, call in side.snapshot.pending() if on.backend != "gloo"}
    return behind <= 1 and pending <= {"all_gather"}


def _calls(side: Side, replica: Replica, named: Replica) -> Counts:
    calls = _by_name(named, expand(replica.forward_calls))
    if not _in_backward(side):
        return calls
    # The backward pass takes a call off the count, and a gradient comes in its place: at once,
    # unless the module has others inside it.
    gradients = _by_name(named, expand(replica.gradients))
    parents = {parent for name in named.module_names for parent in ancestors(name)[:-1]} | {""}
    return {
        name: calls[name] + gradients[name]
        for name in calls
        if name in gradients and name not in parents
    }


def _by_name(named: Replica, values: Sequence[int]) -> Counts:
    return {name: n for name, n in zip(named.module_names, values, strict=True) if n >= 0}


def _left_out(own: Counts, theirs: Counts, inside: str) -> list[str]:
    """The largest modules that the other side has run, and of which this one has run nothing."""
    counts_within: dict[str, set[int]] = {}
    for name, count in own.items():
        for ancestor in ancestors(name):
            # One that ran more often here shows that this side has been inside.
            counts_within.setdefault(ancestor, set()).add(
                count if count <= theirs.get(name, count) else -1
            )
    entered = set(ancestors(inside))
    found = {}
    for name in (name for name, count in theirs.items() if count > own.get(name, count)):
        untouched = (
            each
            for each in ancestors(name)
            if counts_within[each] == {own[name]} and each not in entered
        )
        found[next(untouched, name or "the model's own parameters")] = True
    return list(found)


def _expert_block(name: str, named: Replica) -> str:
    """The class of the block that routes to this module, if it is an expert."""
    blocks = dict(named.expert_lists)
    return blocks.get(name.rpartition(".")[0]) or blocks.get(name, "")
