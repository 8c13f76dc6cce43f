"""Finds ranks that differ in what they must have in common."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from safestep.doctor.findings import Problem
from safestep.job import describe_ranks

# Returns every rank's value, in rank order. All ranks must call it together.
Gather = Callable[[Any], list[Any]]
# For each finding's name, what one rank has: {"ranks-differ-versions": {"torch": "2.3.1"}}.
Listings = Mapping[str, Mapping[str, str]]

_SUBJECTS_AND_FIXES = {
    "ranks-differ-versions": (
        "library versions",
        "Install the same versions on every node.",
    ),
    "ranks-differ-shapes": (
        "parameter shapes",
        "Build and resize the model in the same way on every rank.",
    ),
    "ranks-differ-trainable": (
        "trainable parameters",
        "Freeze the same parameters on every rank.",
    ),
    "ranks-differ-loader-length": (
        "loader length",
        "Give every rank the same number of batches, as DistributedSampler does: a rank that "
        "runs out first leaves the others waiting.",
    ),
}


def digests(listings: Listings) -> dict[str, str]:
    """What a rank sends first: small, whatever the model's size."""
    return {
        name: hashlib.sha256(json.dumps(list(listing.items())).encode()).hexdigest()[:16]
        for name, listing in listings.items()
    }


def check_agreement(
    all_digests: Sequence[Mapping[str, str]], rank: int, listings: Listings, gather: Gather
) -> Iterator[Problem]:
    """Every rank must run this to its end, with the same ``all_digests``.

    It gathers once if ranks differ, and then only two ranks send their listing.
    """
    camps = {name: _camps(name, all_digests) for name in _SUBJECTS_AND_FIXES}
    disputes = {name: found for name, found in camps.items() if len(found) > 1}
    if not disputes:
        return
    speaks_for = [name for name, found in disputes.items() if rank in (found[0][0], found[1][0])]
    # As pairs, so that the order survives a gather that sorts keys.
    details = gather({name: list(listings[name].items()) for name in speaks_for})
    for name, (most, others, *rest) in disputes.items():
        subject, fix = _SUBJECTS_AND_FIXES[name]
        item, theirs, ours = _first_difference(details[others[0]][name], details[most[0]][name])
        yield Problem(
            name,
            "warning",
            f"ranks differ in {subject}: {item} is {theirs} on {describe_ranks(others)}, and "
            f"{ours} on {describe_ranks(most)}"
            + (f" (other differences on {describe_ranks(itertools.chain(*rest))})" if rest else ""),
            fix,
            {"item": item, "values": [ours, theirs], "ranks": [most, others]},
        )


def _camps(name: str, all_digests: Sequence[Mapping[str, str]]) -> list[list[int]]:
    """Ranks that agree with each other, most first. One that could not measure has no say."""
    camps: dict[str, list[int]] = {}
    for rank, sent in enumerate(all_digests):
        if name in sent:
            camps.setdefault(sent[name], []).append(rank)
    return sorted(camps.values(), key=len, reverse=True)


def _first_difference(left_pairs: Any, right_pairs: Any) -> tuple[str, str, str]:
    left, right = dict(left_pairs), dict(right_pairs)
    for item in left | right:
        if left.get(item) != right.get(item):
            return item, left.get(item, "absent"), right.get(item, "absent")
    position, (one, other) = next(
        (index, pair)
        for index, pair in enumerate(zip(left, right, strict=True))
        if len({*pair}) > 1
    )
    return f"parameter number {position}", one, other
