"""Which modules a rank is past. Only those can it have left out: it may yet run the others."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from safestep.watch.hangs.advice.order import lead_in_source
from safestep.watch.hangs.evidence.model import Place, Replica

_INDEX = re.compile(r"\d+$")

# How often each module has run, by name.
Counts = Mapping[str, int]


class Progress(NamedTuple):
    """How far one side has come in a forward pass."""

    calls: Counts
    inside: str
    places: Sequence[Place]


def passed_in_forward(own: Progress, theirs: Progress, named: Replica) -> set[str]:
    """Those of the other side's modules that this side is past."""
    only_here = [name for name, n in own.calls.items() if n > theirs.calls.get(name, n)]
    trace = [named.module_names[index] for index in named.forward_order]
    reached = {own.inside, *only_here}
    if trace and any(is_within(name, own.inside) for name in trace):
        # Of a module with others inside it, only the start has been reached for sure.
        start = next(i for i, name in enumerate(trace) if is_within(name, own.inside))
        return set(trace[: max([start, *(i for i, name in enumerate(trace) if name in reached)])])
    if theirs.places and _is_further(own, theirs):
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


def _is_further(own: Progress, theirs: Progress) -> bool:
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
    return _is_later_in_source(own.places, theirs.places)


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
    for here, there in zip(split_at_model(own)[1], split_at_model(theirs)[1], strict=False):
        if here[:4] != there[:4]:
            return lead_in_source([here], [there]) is not None
    return False


def split_at_model(places: Sequence[Place]) -> tuple[Sequence[Place], Sequence[Place]]:
    depth = next((i for i, place in enumerate(places) if place.function == "forward"), len(places))
    return places[:depth], places[depth:]


def is_within(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def ancestors(name: str) -> list[str]:
    """``a``, ``a.b`` and ``a.b.c``, for the last of these."""
    parts = name.split(".") if name else []
    return [".".join(parts[: length + 1]) for length in range(len(parts))]
