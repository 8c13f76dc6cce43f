"""Finds the loader's batch that a model was called with.

A batch is recognized by its values, so neither look-ahead nor a copy to the device can mislead.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safestep.samples import datasets
from safestep.samples.ledger import Delivery
from safestep.samples.sketch import Probe, Sketch

# A slice with fewer of the kept values than this must have half of them.
_ENOUGH_VALUES = 16


class Match(NamedTuple):
    delivery: Delivery
    # The model's inputs that are in it, each with the values that were compared.
    inputs: dict[str, Probe]


def recognize(sketch: Sketch, deliveries: list[Delivery]) -> tuple[Match | None, str]:
    """The delivery that has the most of these inputs, or else why there is none."""
    matches = _matches(sketch, deliveries, {}) or _matches(sketch, deliveries, sketch.tensors)
    if not matches:
        return None, "the model's input is not a batch as this rank's DataLoader gave it"
    most = max(len(each.inputs) for each in matches)
    *others, latest = (each for each in matches if len(each.inputs) == most)
    if any(_identity(each.delivery) != _identity(latest.delivery) for each in others):
        return None, "several recent batches look alike"
    return latest, ""


def rows_of(delivery: Delivery) -> list[tuple[Any, Any]] | None:
    """Each row with its dataset, in the sampler's order."""
    dataset = delivery.source.dataset()
    if dataset is None or not delivery.keys:
        return None
    rows = [datasets.own_row(dataset, key) for key in delivery.keys]
    return None if any(row is None for _, row in rows) else rows


def is_in_place(sketch: Sketch, match: Match, name: str, place: int, places: list[int]) -> bool:
    """Whether row ``place`` of this input is that of the loader's batch. ``places`` are bad."""
    if name in match.inputs:
        return _has_not_moved(match, name, place, places)
    if (probe := sketch.probes.get(name)) is None:
        return False
    # The script has made or changed this input. Another one, such as the labels, shows the order.
    others = (n for n, p in match.inputs.items() if len(p.values) == len(probe.values))
    if not any(
        is_telling(match.inputs[n]) and _has_not_moved(match, n, place, places) for n in others
    ):
        return False
    loaded = match.delivery.sketch
    if was_bad := {row for rows in loaded.non_finite_rows().values() for row in rows}:
        return was_bad == set(places)
    # Where every row of an input has changed, as in mixup, a fault may be another row's.
    originals = [each for each in loaded.probes.values() if _have_one_shape(probe, each)]
    rest = [row for row in range(len(probe.values)) if row not in places]
    return not originals or any(_are_equal(probe.values[rest], p.values[rest]) for p in originals)


def is_telling(probe: Probe) -> bool:
    """A mask of ones is in every batch."""
    return bool((probe.values != probe.values[0, 0]).any() or not probe.values.isfinite().all())


def is_copy(seen: Probe, loaded: Probe) -> bool:
    return _have_one_shape(seen, loaded) and _are_equal(seen.values, loaded.values)


def _matches(sketch: Sketch, deliveries: list[Delivery], sliced: dict[str, Tensor]) -> list[Match]:
    """``sliced`` has the inputs that may be only a part of what was loaded."""
    matches = []
    for delivery in deliveries:
        inputs: dict[str, Probe] = {}
        for loaded in delivery.sketch.probes.values():
            inputs |= {name: each for name, each in sketch.probes.items() if is_copy(each, loaded)}
            inputs |= {name: p for name, each in sliced.items() for p in _as_slice(each, loaded)}
        if any(map(is_telling, inputs.values())):
            matches.append(Match(delivery, inputs))
    return matches


def _as_slice(tensor: Tensor, loaded: Probe) -> Iterator[Probe]:
    """The values that they share, if ``tensor`` is such a part as ``[:, :-1]`` or ``[:, 1:]``."""
    part, whole = tensor.shape, loaded.shape
    cuts = [dim for dim, (a, b) in enumerate(zip(part, whole, strict=False)) if a != b]
    if len(part) != len(whole) or len(cuts) != 1 or not (dim := cuts[0]) or part[dim] > whole[dim]:
        return
    kept = torch.arange(0, loaded.row_size, loaded.stride, device="cpu")
    coordinates = list(torch.unravel_index(kept, whole[1:]))
    in_whole = coordinates[dim - 1]
    for start in {0, 1, whole[dim] - part[dim]}:
        coordinates[dim - 1] = in_whole - start
        is_inside = (in_whole >= start) & (in_whole < start + part[dim])
        theirs = loaded.values[:, is_inside]
        if theirs.numel() >= min(_ENOUGH_VALUES, loaded.values.numel() / 2):
            index: Any = slice(None), *(each[is_inside] for each in coordinates)
            ours = tensor.detach()[index].cpu()
            if _are_equal(ours, theirs):
                yield Probe(tensor[0].numel(), ours, part, loaded.stride)


def _identity(delivery: Delivery) -> object:
    """Equal for one batch in two epochs."""
    fields = delivery.sketch.fields.values()
    names = [each.tolist() if isinstance(each, Tensor) else each for each in fields]
    rows = rows_of(delivery)
    return rows and [(id(dataset), row) for dataset, row in rows], names


def _has_not_moved(match: Match, name: str, place: int, places: list[int]) -> bool:
    """The script may have swapped rows that look alike in the few values that were kept."""
    probe = match.inputs[name]
    if probe.is_whole:
        return True
    twins = _equal(probe.values, probe.values[place]).all(1)
    for values in (each.values for each in match.inputs.values()):
        if len(values) == len(twins):
            twins &= _equal(values, values[place]).all(1)
    return set(twins.nonzero().flatten().tolist()) <= set(places)


def _have_one_shape(seen: Probe, loaded: Probe) -> bool:
    return seen.row_size == loaded.row_size and seen.values.shape == loaded.values.shape


def _are_equal(ours: Tensor, theirs: Tensor) -> bool:
    """Ours may have been cast to a floating-point type."""
    if ours.dtype != theirs.dtype and (not ours.is_floating_point() or theirs.is_complex()):
        return False
    return bool(_equal(ours, theirs.to(ours.dtype)).all())


def _equal(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())
