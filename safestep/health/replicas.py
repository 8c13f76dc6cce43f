"""Data-parallel ranks whose weights should be equal and differ."""

from __future__ import annotations

import collections
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from safestep import job
from safestep.backends.ddp import DataParallelLayout, collectives_of
from safestep.backends.deepspeed_engine import engine_of, is_replicated, replica_group
from safestep.diagnostics import quietly
from safestep.events import notices
from safestep.health.check import Check, Finding, Measurements, Moment, Updates, list_names
from safestep.health.schedules import learning_rates
from safestep.health.tensors import checksums, local_part, trained_parameters
from safestep.step.guard import Guard
from safestep.step.names import plain_name

_MOST_RANKS_COMPARED = 4
_MOST_PARAMETERS_SAMPLED = 16
_SAMPLE_SIZE = 32
# Each round of the search for an element that differs compares the checksums of so many blocks.
_BLOCKS = 64
_MOST_PARAMETERS_SEARCHED = 4
# Unlike devices, or stochastic rounding, may leave replicas this far apart, relative to a value.
_LEAST_GAP, _LEAST_GAP_IN_EPSILONS = 1e-5, 8
_UPDATES_WITHOUT_A_VOTE = 8
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")
_BYPASS = (
    "That happens when the forward pass goes past the wrapper, as through model.module or "
    "unwrap_model(). Call the wrapped model."
)


# Gathers what the function says of the replicated weights, from the ranks that are compared.
_Gather = Callable[[Callable[[dict[str, Tensor]], Any]], dict[int, Any]]


class _Element(NamedTuple):
    """The first element of a parameter in which the replicas differ."""

    name: str
    place: int
    by_rank: dict[int, float]
    is_only_one: bool


class PartedReplicas(Check):
    """DDP's or DeepSpeed's replicas that are no longer equal."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self.has_reduced = False
        self._unreduced = 0
        # Set by local SGD, and once the finding is made.
        self._is_off = False
        self._collectives_at_start = 0

    def observe(self, moment: Moment) -> Finding | None:
        if moment.vote.step.reduced_over is not None:
            self.has_reduced = True
            return None
        is_alone = not (moment.vote.voters_key or moment.vote.is_isolated)
        if self._is_off or is_alone or not (moment.is_update and moment.vote.step.backwards):
            return None
        if not (wrappers := ddp_wrappers(moment.guard)):
            return None
        self._unreduced += 1
        self._is_off = any(map(_was_told_not_to_reduce, wrappers))
        return self._without_a_vote(moment, wrappers) if moment.vote.is_isolated else None

    def _without_a_vote(self, moment: Moment, wrappers: list[Any]) -> Finding | None:
        """Nothing can be compared. But with too few collectives, nobody has reduced by hand."""
        if self._unreduced not in (1, _UPDATES_WITHOUT_A_VOTE) or self._is_off:
            return None
        collectives = sum(map(collectives_of, list(job.c10d_world().pg_map)))
        if self._unreduced == 1:
            self._collectives_at_start = collectives
            return None
        if (
            not collectives  # this back end keeps no count
            or collectives - self._collectives_at_start >= self._unreduced - 1
            or any(each.has_reduced for each in (self, *moment.siblings(self)))
            or any(each._has_rebuilt_buckets or each._join_config.enable for each in wrappers)
        ):
            return None
        text = (
            f"DDP has reduced no gradients of {moment.guard.models[0].name} in "
            f"{self._unreduced} steps, so each rank trains a copy of its own.\n  {_BYPASS}"
        )
        return Finding(notices.PARTED_REPLICAS, text)

    def measure(self, moment: Moment) -> Any:
        weights = {} if self._is_off or moment.vote.is_isolated else _replicated(moment.guard)
        if not weights:
            return None
        groups = [each.process_group for each in ddp_wrappers(moment.guard)]
        groups = groups or [replica_group(engine_of(moment.guard))]
        return {
            "group": _digest([dist.get_process_group_ranks(group) for group in groups]),
            "digest": _digest(checksums(weights)),
            "unreduced": self._unreduced,
            "rates": learning_rates(moment.guard),
        }

    def follow_up(self, moment: Moment, measurements: Measurements) -> Measurements:
        """A few ranks that disagree show their checksums, and then some values."""
        members = _first_group_that_disagrees(measurements)
        if not members:
            return {}
        digests = collections.Counter(each["digest"] for each in members.values())
        first_with = {each["digest"]: rank for rank, each in reversed(members.items())}
        shown = [first_with[digest] for digest, _ in digests.most_common(_MOST_RANKS_COMPARED)]

        def gather(describe: Callable[[dict[str, Tensor]], Any]) -> dict[int, Any]:
            mine = None
            with quietly():
                mine = describe(_replicated(moment.guard)) if job.rank() in shown else None
            voters = moment.vote.voters
            told = zip(voters.ranks, voters.all_gather_json(mine, moment.vote.device), strict=True)
            return {rank: each for rank, each in told if each}

        sums = list(gather(checksums).values())
        common = [name for name in (sums[0] if sums else ()) if all(name in s for s in sums)]
        names = [name for name in common if len({each[name] for each in sums}) > 1]
        sampled = names[:: -(-len(names) // _MOST_PARAMETERS_SAMPLED) or 1]
        samples = gather(lambda weights: {name: _sample(weights[name]) for name in sampled})
        # Samples would miss a change to a few elements.
        searched = names if len(names) <= _MOST_PARAMETERS_SEARCHED else []
        evidence = {
            "names": names,
            "samples": list(samples.values()),
            "elements": [found for name in searched if (found := _find_element(gather, name))],
            "reference": shown[0],
        }
        return {rank: each | evidence for rank, each in members.items()}

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        first = next(iter(measurements.values()))
        names, reference = first["names"], first["reference"]
        unreduced = max(each["unreduced"] for each in measurements.values())
        samples, elements = first["samples"], first["elements"]
        # Rounding does not stop at one element of a whole model, so there any gap counts.
        lone = elements[0] if len(names) == len(elements) == 1 and elements[0].is_only_one else None
        if not names or not (unreduced or lone or _is_beyond_rounding(samples, elements)):
            return None
        self._is_off = True
        usual = measurements[reference]
        ranks = [rank for rank, each in measurements.items() if each["digest"] != usual["digest"]]
        text = (
            f"the replicas of {moment.guard.models[0].name} have parted by step {moment.step}: "
            f"rank {reference} differs from {job.describe_ranks(ranks)} in {list_names(names)}."
        )
        other = next((r for r in ranks if measurements[r]["rates"] != usual["rates"]), None)
        if unreduced:
            text += f"\n  DDP reduced no gradients in {unreduced} of {moment.updates} steps. "
            text += _BYPASS
        elif other is not None:
            text += (
                f"\n  The learning rates are {usual['rates']} on rank {reference} and "
                f"{measurements[other]['rates']} on rank {other}. Step the scheduler alike on all."
            )
        elif lone is not None:
            values = ", ".join(f"{each!r} on rank {rank}" for rank, each in lone.by_rank.items())
            text += (
                f"\n  Only its element {lone.place} differs: {values}. Unless the script wrote to "
                "it, a bit has flipped: test the memory of those ranks' devices. Training does "
                "not repair it, but a restart from a checkpoint makes the replicas equal."
            )
        return Finding(notices.PARTED_REPLICAS, text, ranks, {"parameter": names[0]})


def ddp_wrappers(guard: Guard) -> list[DistributedDataParallel]:
    layout = guard.plan.layout
    wrappers = layout.wrappers() if isinstance(layout, DataParallelLayout) else []
    return [each for each in wrappers if each.process_group.size() > 1]


def _was_told_not_to_reduce(ddp: Any) -> bool:
    """A forward pass under ``no_sync`` lowers the second flag."""
    return not (ddp.require_backward_grad_sync and ddp.require_forward_param_sync)


def _replicated(guard: Guard) -> dict[str, Tensor]:
    """The trained weights that are meant to be equal on the ranks of a group."""
    trained = set(map(id, trained_parameters(guard)))
    return {
        plain_name(name): values
        for name, parameter in _named_replicas(guard)
        if id(parameter) in trained and parameter.requires_grad
        if not hasattr(parameter, "device_mesh") and (values := local_part(parameter)) is not None
    }


def _named_replicas(guard: Guard) -> Iterator[tuple[str, Tensor]]:
    engine, wrappers = engine_of(guard), ddp_wrappers(guard)
    if engine is not None and replica_group(engine) is not None:
        yield from (each for each in engine.module.named_parameters() if is_replicated(each[1]))
    for ddp in wrappers:
        hooks = (getattr(hook, "__module__", None) or "" for hook, _ in ddp._comm_hooks)
        if not all(module.endswith(_AVERAGING_HOOKS) for module in hooks):
            continue  # a hook that we do not know may do local SGD, or gossip
        prefix = f"{type(ddp.module).__name__}." if len(wrappers) > 1 else ""
        for name, parameter in ddp.module.named_parameters():
            if name not in ddp.parameters_to_ignore:
                yield prefix + name, parameter


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _first_group_that_disagrees(measurements: Measurements) -> Measurements:
    groups: dict[str, Measurements] = {}
    for rank, each in measurements.items():
        groups.setdefault(each["group"], {})[rank] = each
    parted = (g for g in groups.values() if len({each["digest"] for each in g.values()}) > 1)
    return next(parted, {})


def _sample(values: Tensor) -> dict[str, Any]:
    """Some values from all over the tensor, and the two extremes."""
    places = torch.arange(_SAMPLE_SIZE, device=values.device) * values.numel() // _SAMPLE_SIZE
    picked = values[torch.unravel_index(places, values.shape)] if values.dim() else values[None]
    return {
        "values": [*picked.tolist(), float(values.min()), float(values.max())],
        "rounding": max(_LEAST_GAP, _LEAST_GAP_IN_EPSILONS * torch.finfo(values.dtype).eps),
    }


def _find_element(gather: _Gather, name: str) -> _Element | None:
    """Narrows down block by block. Every voter gets the same answers, so all take each round."""
    sizes = set(gather(lambda weights: weights[name].numel()).values())
    if len(sizes) != 1 or (length := sizes.pop()) < 2:
        return None
    start, is_only_one = 0, True
    while length > 1:
        width = -(-length // _BLOCKS)
        sums = gather(functools.partial(_checksums_of_blocks, name, start, length, width))
        columns = enumerate(zip(*sums.values(), strict=True))
        if not (differing := [place for place, column in columns if len(set(column)) > 1]):
            return None
        is_only_one &= len(differing) == 1
        offset = differing[0] * width
        start, length = start + offset, min(width, length - offset)
    # As text, since a flipped bit may give a NaN.
    values = gather(lambda weights: repr(weights[name].flatten()[start].item()))
    return _Element(name, start, {rank: float(each) for rank, each in values.items()}, is_only_one)


def _checksums_of_blocks(
    name: str, start: int, length: int, width: int, weights: dict[str, Tensor]
) -> list[int]:
    blocks = weights[name].flatten()[start : start + length].split(width)
    return list(checksums(dict(enumerate(blocks))).values())


def _is_beyond_rounding(samples: list[dict[str, Any]], elements: list[_Element]) -> bool:
    for name, own in samples[0].items() if samples else ():
        allowed = own["rounding"] * max(map(abs, own["values"]))
        for values in (each.by_rank.values() for each in elements if each.name == name):
            if values and max(values) - min(values) > allowed:
                return True
        for other in samples[1:]:
            pairs = zip(own["values"], other[name]["values"], strict=True)
            if any(abs(a - b) > allowed for a, b in pairs):
                return True
    return False
