"""A rank left out a module that another ran.

Only a module that the rank is past can be named, since it may yet run the others.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from safestep.watch.advice.sides import (
    Advice,
    Side,
    differ_by_a_pass,
    expand,
    same_models,
    some_of,
)
from safestep.watch.snapshot import BACKWARD, FORWARD, GRADIENTS, Replica

_RUN_EVERYWHERE = (
    "Run it on all ranks: on a dummy input, with its output multiplied by 0, if a batch has"
    " nothing for it. Draw a random choice such as LayerDrop from one seed, or turn it off."
)
_INDEX = re.compile(r"\d+$")

# How often each module has run, by name.
Counts = Mapping[str, int]


class ForwardPosition(NamedTuple):
    """How far one side has come in a forward pass."""

    calls: Counts
    inside: str
    is_in_forward: bool = True


def left_out_of_forward(one: Side, other: Side) -> Advice | None:
    """ZeRO-3 gathers each module as it runs, and counts the calls that await a backward pass."""
    if other.origin.wrapper != "ZeRO" or other.origin.kind not in (FORWARD, BACKWARD, GRADIENTS):
        return None
    for own, theirs, named in same_models(one, other):
        if not own.forward_calls or differ_by_a_pass(one, other):
            continue
        own_calls, their_calls = _calls(one, own, named), _calls(other, theirs, named)
        if not _in_backward(other):
            if not (theirs.is_in_forward and _in_same_pass(one, own, theirs)):
                continue
        # A rank that departs from the trace stops prefetching, and can fall far behind.
        elif own.is_in_forward and named.forward_order and _in_same_pass(other, theirs, own):
            if named.recomputes:  # each module that runs again is counted again
                has_ended = other.is_in("end of backward")
                their_calls = _by_name(named, expand(theirs.forward_calls)) if has_ended else {}
        else:
            continue
        if own.is_in_forward and not _in_backward(one):
            passed = passed_in_forward(
                ForwardPosition(own_calls, own.inside),
                ForwardPosition(their_calls, theirs.inside, not _in_backward(other)),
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
    if other.origin.kind != BACKWARD or one.has_gone_on or differ_by_a_pass(one, other):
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
    if other.origin.kind != GRADIENTS or differ_by_a_pass(one, other):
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
    if (own.kind, own.wrapper) != (theirs.kind, theirs.wrapper) or differ_by_a_pass(one, other):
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
        if one.is_in("Trainer"):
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


def passed_in_forward(own: ForwardPosition, theirs: ForwardPosition, named: Replica) -> set[str]:
    """Those of the other side's modules that this side is past."""
    only_here = [name for name, n in own.calls.items() if n > theirs.calls.get(name, n)]
    trace = [named.module_names[index] for index in named.forward_order]
    reached = {own.inside, *only_here}
    if trace and any(is_within(name, own.inside) for name in trace):
        # Of a module with others inside it, only the start has been reached for sure.
        start = next(i for i, name in enumerate(trace) if is_within(name, own.inside))
        return set(trace[: max([start, *(i for i, name in enumerate(trace) if name in reached)])])
    if theirs.is_in_forward and _is_further(own, theirs):
        return set(theirs.calls)
    return passed_experts(theirs.calls, reached, named, forward=True)


def passed_experts(
    candidates: Counts, reached: set[str], named: Replica, forward: bool
) -> set[str]:
    """Experts run from the first to the last, and a backward pass takes them the other way."""
    direction = 1 if forward else -1
    furthest: dict[str, int] = {}
    for experts, index in filter(None, (_expert_of(name, named) for name in reached)):
        furthest[experts] = max(index * direction, furthest.get(experts, index * direction))
    found = ((name, _expert_of(name, named)) for name in candidates)
    return {
        name
        for name, expert in found
        if expert and expert[0] in furthest and expert[1] * direction < furthest[expert[0]]
    }


def _expert_of(name: str, named: Replica) -> tuple[str, int] | None:
    """The list and the index of the expert that a module belongs to."""
    for experts, _ in named.expert_lists:
        if name.startswith(f"{experts}."):
            digits = _INDEX.search(name.removeprefix(f"{experts}.").partition(".")[0])
            return (experts, int(digits[0])) if digits else None
    return None


def _is_further(own: ForwardPosition, theirs: ForwardPosition) -> bool:
    if own.inside == theirs.inside and own.inside in own.calls:
        return True
    # Gathers of one size pair silently, so a rank may have run the module where the other is.
    has_run_theirs = own.calls.get(theirs.inside, -1) >= theirs.calls.get(theirs.inside, 0)
    has_run_own = theirs.calls.get(own.inside, -1) >= own.calls.get(own.inside, 0)
    if has_run_theirs != has_run_own and {own.inside, theirs.inside} <= own.calls.keys():
        return has_run_theirs
    for here, there in zip(ancestors(own.inside), ancestors(theirs.inside), strict=False):
        if here != there:
            index, their_index = _INDEX.search(here), _INDEX.search(there)
            prefix = _INDEX.sub("", here)
            if index and their_index and prefix == _INDEX.sub("", there):
                is_later = int(index[0]) > int(their_index[0])
                return is_later and _runs_in_order(prefix, own.calls, theirs.calls)
            break
    return False


def _runs_in_order(prefix: str, own: Counts, theirs: Counts) -> bool:
    """False if both sides have run more of a list's end than of its start."""
    both = [
        min(n, theirs[name])
        for name, n in own.items()
        if name.startswith(prefix) and name in theirs
    ]
    return "expert" in prefix or not both or both[0] >= both[-1]


def is_within(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def ancestors(name: str) -> list[str]:
    """``a``, ``a.b`` and ``a.b.c``, for the last of these."""
    parts = name.split(".") if name else []
    return [".".join(parts[: length + 1]) for length in range(len(parts))]
