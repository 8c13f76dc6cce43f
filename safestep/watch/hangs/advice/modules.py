"""A rank left out a module that another ran."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from safestep.watch.hangs.advice.order import apparent_lead_of, lead_in_source
from safestep.watch.hangs.advice.sides import Advice, Side, expand, same_models, some_of
from safestep.watch.hangs.evidence.model import BACKWARD, FORWARD, GRADIENTS, Place, Replica

_INDEX = re.compile(r"\d+$")
_RUN_EVERYWHERE = (
    "Run it on all ranks: on a dummy input, with its output multiplied by 0, if a batch has"
    " nothing for it. Draw a random choice such as LayerDrop from one seed, or turn it off."
)

# How often each module has run, by name.
Counts = Mapping[str, int]


def left_out_of_forward(one: Side, other: Side) -> Advice | None:
    """ZeRO-3 gathers each module as it runs, and counts the calls that await a backward pass."""
    if other.origin.wrapper != "ZeRO" or other.origin.kind not in (FORWARD, BACKWARD, GRADIENTS):
        return None
    for own, theirs, named in same_models(one, other):
        if not own.forward_calls:
            continue
        own_calls, their_calls = _calls(one, own, named), _calls(other, theirs, named)
        if other.origin.kind == FORWARD and not _in_backward(other):
            if not _in_same_pass(one, other, own, theirs):
                continue
            if not _is_further(one, other, own, theirs, own_calls, their_calls, named):
                their_calls = _before(own.inside, their_calls, named)
        # A rank that departs from the trace stops prefetching, and can fall behind.
        elif one.origin.kind == FORWARD and _in_same_pass(other, one, theirs, own):
            if named.recomputes:
                has_ended = other.is_in("end of backward")
                their_calls = _by_name(named, expand(theirs.forward_calls)) if has_ended else {}
            their_calls = _before(own.inside, their_calls, named)
        else:
            continue
        if names := _left_out(own_calls, their_calls, own.inside):
            return _advice(one, other, names, named)
    return None


def left_without_gradient(one: Side, other: Side) -> Advice | None:
    if other.origin.kind != GRADIENTS or _differ_by_a_pass(one, other):
        return None
    for own, theirs, named in same_models(one, other):
        if own.wrapper != other.origin.wrapper or own.allows_unused:
            continue
        # DeepSpeed frees gradients, and its notes on them, once it has issued their reduction.
        if own.wrapper == "ZeRO" and (one.has_gone_on or not one.is_in("reduction")):
            continue
        own_counts = _by_name(named, expand(own.gradients))
        names = _left_out(own_counts, _by_name(named, expand(theirs.gradients)), "")
        if one.is_in("backward") and not one.is_in("end of backward"):
            names = [name for name in names if _is_passed_expert(name, own_counts, named)]
        if names and any(own_counts.values()):
            return _advice(one, other, names, named)
    return None


def different_modules(one: Side, other: Side) -> Advice | None:
    """The cause is sure, but not who left out what."""
    own, theirs = one.origin, other.origin
    if (own.kind, own.wrapper) != (theirs.kind, theirs.wrapper) or _differ_by_a_pass(one, other):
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


def _differ_by_a_pass(one: Side, other: Side) -> bool:
    """In a loop around the model, not in one of the model's own."""
    outside = [_split_at_model(side.evidence.places)[0] for side in (one, other)]
    if outside[0] and outside[0] == outside[1] and one.evidence.loops == other.evidence.loops:
        return False
    leads = apparent_lead_of(one, other), apparent_lead_of(other, one)
    return any(lead and lead.by_a_pass for lead in leads)


def _in_same_pass(one: Side, other: Side, own: Replica, theirs: Replica) -> bool:
    if _differ_by_a_pass(one, other) or own.is_training != theirs.is_training:
        return False
    # The count rises by one as a pass begins, and falls again as its backward pass begins.
    behind = theirs.root_forward_calls - own.root_forward_calls
    if not _in_backward(one):
        return behind == 0 if one.origin.kind == FORWARD else behind <= 0
    # Once its host is past a reduction, the gradients that show what it ran are gone.
    pending = {call.operation for on, call in one.snapshot.pending() if on.backend != "gloo"}
    return behind <= 1 and pending <= {"all_gather"}


def _calls(side: Side, replica: Replica, named: Replica) -> Counts:
    calls = _by_name(named, expand(replica.forward_calls))
    if not _in_backward(side):
        return calls
    # The backward pass takes a call off the count, and a gradient comes in its place: at once,
    # unless the module has others inside it.
    gradients = _by_name(named, expand(replica.gradients))
    parents = {parent for name in named.module_names for parent in _ancestors(name)[:-1]} | {""}
    return {
        name: calls[name] + gradients[name] for name in calls.keys() & gradients.keys() - parents
    }


def _by_name(named: Replica, values: Sequence[int]) -> Counts:
    return {name: n for name, n in zip(named.module_names, values, strict=True) if n >= 0}


def _is_further(
    one: Side,
    other: Side,
    own: Replica,
    theirs: Replica,
    own_calls: Counts,
    their_calls: Counts,
    named: Replica,
) -> bool:
    """Whether ``one`` is past every module that ``other``, in its forward pass, has run."""
    if _in_backward(one) or one.origin.kind != FORWARD or own.inside == theirs.inside:
        return True
    if (
        _place_in_trace(own.inside, named) is not None
        and _place_in_trace(theirs.inside, named) is not None
    ):
        return False  # the trace says exactly what it is past
    # Gathers of one size pair silently, so a rank may have run the module where the other is.
    has_run_theirs = own_calls.get(theirs.inside, -1) >= their_calls.get(theirs.inside, 0)
    has_run_own = their_calls.get(own.inside, -1) >= own_calls.get(own.inside, 0)
    if has_run_theirs != has_run_own:
        return has_run_theirs
    for here, there in zip(_ancestors(own.inside), _ancestors(theirs.inside), strict=False):
        if here != there:
            if _INDEX.sub("", here) == _INDEX.sub("", there):
                in_order = _runs_in_order(_INDEX.sub("", here), own_calls, their_calls)
                return in_order and _index(here) > _index(there)
            break
    return _is_later_in_source(one.evidence.places, other.evidence.places)


def _before(inside: str, calls: Counts, named: Replica) -> Counts:
    """Those of ``calls`` that come before the module ``inside``, going by ZeRO-3's trace."""
    earlier = (
        named.module_names[i] for i in named.forward_order[: _place_in_trace(inside, named) or 0]
    )
    return {name: calls[name] for name in earlier if name in calls}


def _place_in_trace(module: str, named: Replica) -> int | None:
    names = (named.module_names[index] for index in named.forward_order)
    return next((i for i, name in enumerate(names) if f"{name}.".startswith(f"{module}.")), None)


def _runs_in_order(prefix: str, own: Counts, theirs: Counts) -> bool:
    """False if both sides have run more of a list's end than of its start."""
    both = [
        min(n, theirs[name])
        for name, n in own.items()
        if name.startswith(prefix) and name in theirs
    ]
    return "expert" in prefix or not both or both[0] >= both[-1]


def _is_later_in_source(own: Sequence[Place], theirs: Sequence[Place]) -> bool:
    """Compare the lines in the innermost module that both sides are inside."""
    for here, there in zip(_split_at_model(own)[1], _split_at_model(theirs)[1], strict=False):
        if here[:4] != there[:4]:
            return lead_in_source([here], [there]) is not None
    return False


def _split_at_model(places: Sequence[Place]) -> tuple[Sequence[Place], Sequence[Place]]:
    depth = next((i for i, place in enumerate(places) if place.function == "forward"), len(places))
    return places[:depth], places[depth:]


def _left_out(own: Counts, theirs: Counts, inside: str) -> list[str]:
    """The largest modules that the other side has run, and of which this one has run nothing."""
    counts_within: dict[str, set[int]] = {}
    for name, count in own.items():
        for ancestor in _ancestors(name):
            # One that ran more often here shows that this side has been inside.
            counts_within.setdefault(ancestor, set()).add(
                count if count <= theirs.get(name, count) else -1
            )
    entered = set(_ancestors(inside))
    found = {}
    for name in (name for name, count in theirs.items() if count > own.get(name, count)):
        untouched = (
            each
            for each in _ancestors(name)
            if counts_within[each] == {own[name]} and each not in entered
        )
        found[next(untouched, name or "the model's own parameters")] = True
    return list(found)


def _is_passed_expert(name: str, gradients: Counts, named: Replica) -> bool:
    """A backward pass reaches the experts from the last to the first."""
    prefix = _INDEX.sub("", name)
    if prefix == name or not _expert_block(name, named):
        return False
    siblings = (
        each.removeprefix(prefix)
        for each, has in gradients.items()
        if has and each.startswith(prefix)
    )
    return any(_index(rest.partition(".")[0]) < _index(name) for rest in siblings)


def _expert_block(name: str, named: Replica) -> str:
    """The class of the block that routes to this module, if it is an expert."""
    blocks = dict(named.expert_lists)
    return blocks.get(name.rpartition(".")[0]) or blocks.get(name, "")


def _index(name: str) -> float:
    digits = _INDEX.search(name)
    return int(digits[0]) if digits else float("nan")


def _ancestors(name: str) -> list[str]:
    """``a``, ``a.b`` and ``a.b.c``, for the last of these."""
    parts = name.split(".") if name else []
    return [".".join(parts[: length + 1]) for length in range(len(parts))]
