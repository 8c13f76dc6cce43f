"""Runs the doctor's checks when training starts, and warns once for the job."""

from __future__ import annotations

import hashlib
import logging
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

from safestep import job
from safestep.comm import process_groups, timeouts
from safestep.doctor import layerdrop
from safestep.doctor.agreement import Gather, check_agreement, digests
from safestep.doctor.checks import CHECKS
from safestep.doctor.findings import Problem
from safestep.doctor.job_setup import Setup
from safestep.doctor.versions import installed_versions
from safestep.doctor.zero import zero_settings
from safestep.events import Event, emit
from safestep.policy import Policy
from safestep.runtime import job_options

if TYPE_CHECKING:
    from torch import nn

_T = TypeVar("_T")
_logger = logging.getLogger("safestep")


def run_preflight(
    policy: Policy,
    model: nn.Module,
    *,
    gather: Gather,
    tokenizer: Any = None,
    loader: Any = None,
    deepspeed_config: Mapping[str, Any] | None = None,
    sharded: bool = False,
) -> None:
    """Every rank must call this at the same point. It reads the set-up and changes nothing.

    It gathers twice, and a third time if the first shows every rank that they differ.
    """
    silence = (*policy.silence, *job_options().silence)
    loaders = _or_none(_split, loader) or {}
    listings = _listings(model, loaders, deepspeed_config, sharded)
    host = _or_none(socket.gethostname)
    everyone = gather(
        {
            "rank": job.rank(),
            "host": host,
            "digests": digests(listings),
            "random": _or_none(_random),
        }
    )
    hosts = [sent["host"] for sent in everyone]
    rank = [sent["rank"] for sent in everyone].index(job.rank())

    own: list[Problem] = []
    if rank == hosts.index(host):  # one rank speaks for its node
        setup = Setup(
            model=model,
            tokenizer=tokenizer,
            zero=_or_none(zero_settings, deepspeed_config) if deepspeed_config else None,
            deepspeed_config=deepspeed_config,
            transformers_knows_zero3=bool(_or_none(_transformers_knows_zero3)),
            fsdp=sharded,
            ranks=len(hosts),
            world_size=job.world_size(),
            local_ranks=hosts.count(host),
            nccl=bool(_or_none(_uses_nccl)),
            batches_in_flight=_or_none(_batches_in_flight, loaders) or 0,
            dataset_folders=_or_none(_dataset_folders, loaders) or (),
            silence=silence,
        )
        for check in CHECKS:
            own += _or_none(list, check(setup)) or []
    by_rank = gather([asdict(finding) for finding in own])
    differences = list(
        check_agreement([sent["digests"] for sent in everyone], rank, listings, gather)
    )

    if rank == 0:
        silenced = set(silence)
        if len({sent["random"] for sent in everyone}) == 1:
            silenced.add(layerdrop.FINDING)  # every rank will drop the same layers
        for finding, place in [*_once_each(by_rank, hosts), *((each, "") for each in differences)]:
            if finding.name not in silenced:
                message = f"{place}{finding.problem} [{finding.name}]\n  {finding.fix}"
                emit(Event(message, once=True))
        _logger.debug("safestep: timeouts in seconds: %s", _or_none(timeouts.group_timeouts))


def _or_none(function: Callable[..., _T], *args: Any) -> _T | None:
    """Users' objects may raise, as a loader with no length does. The next gather must go on."""
    try:
        return function(*args)
    except Exception:
        _logger.debug("safestep: a preflight check could not run", exc_info=True)
        return None


def _once_each(by_rank: list[Any], hosts: list[str]) -> list[tuple[Problem, str]]:
    """Each finding as its first node has it, and that node's name unless all nodes have it."""
    sightings: dict[str, list[tuple[Problem, str]]] = {}
    for sent, host in zip(by_rank, hosts, strict=True):
        for fields in sent:
            sightings.setdefault(fields["name"], []).append((Problem(**fields), host))
    nodes = len(set(hosts))
    return [
        (seen[0][0], f"on {seen[0][1]} ({len(seen)} of {nodes} nodes), " * (len(seen) < nodes))
        for seen in sightings.values()
    ]


def _listings(
    model: nn.Module,
    loaders: dict[str, Any],
    deepspeed_config: Mapping[str, Any] | None,
    sharded: bool,
) -> dict[str, dict[str, str]]:
    listings = {
        "ranks-differ-versions": _or_none(installed_versions),
        "ranks-differ-loader-length": _or_none(_lengths, loaders) or None,
        "ranks-differ-trainable": _or_none(_trainable, model),
    }
    if not _or_none(_is_tensor_parallel, deepspeed_config or {}):
        listings["ranks-differ-shapes"] = _or_none(_shapes, model, sharded)
    return {name: listing for name, listing in listings.items() if listing is not None}


def _is_tensor_parallel(deepspeed_config: Mapping[str, Any]) -> bool:
    """Then each rank holds another part of each weight, and the parts need not be equal."""
    return deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 1) > 1


def _split(loader: Any) -> dict[str, Any]:
    """By name. Lightning may train on a list or a dict of loaders."""
    from torch.utils.data import DataLoader

    from safestep.trees import has_type

    parts = dict(enumerate(loader)) if type(loader) in (list, tuple) else loader
    if type(parts) is dict and all(has_type(part, DataLoader) for part in parts.values()):
        return {f"loader[{key!r}]": part for key, part in parts.items()}
    return {} if loader is None else {"loader": loader}


def _lengths(loaders: dict[str, Any]) -> dict[str, str]:
    from safestep.samples import datasets

    lengths = {f"len({name})": datasets.known_length(each) for name, each in loaders.items()}
    return {} if None in lengths.values() else {name: str(n) for name, n in lengths.items()}


def _shapes(model: nn.Module, sharded: bool) -> dict[str, str]:
    return {
        name: str(list(getattr(parameter, "ds_shape", parameter.shape)))
        for name, parameter in model.named_parameters()
        # FSDP's first version shows a rank's own shard. A DTensor knows the whole shape.
        if not sharded or hasattr(parameter, "placements")
    }


def _trainable(model: nn.Module) -> dict[str, str]:
    # Sorted: parameters in another order are a difference in shapes, and are told once.
    return {
        name: "trained" if parameter.requires_grad else "frozen"
        for name, parameter in sorted(model.named_parameters(), key=lambda named: named[0])
    }


def _random() -> str:
    import torch

    return hashlib.sha256(bytes(torch.get_rng_state().tolist())).hexdigest()[:16]


def _transformers_knows_zero3() -> bool:
    integration = sys.modules.get("transformers.integrations.deepspeed")
    return integration is not None and integration.is_deepspeed_zero3_enabled()


def _uses_nccl() -> bool:
    return any(each.library == process_groups.NCCL for each in process_groups.known_backends())


def _batches_in_flight(loaders: dict[str, Any]) -> int:
    from safestep.samples import datasets

    return sum(map(datasets.batches_in_flight, loaders.values()))


def _dataset_folders(loaders: dict[str, Any]) -> tuple[str, ...]:
    """Where the files lie that datasets of the datasets library have mapped into memory."""
    from safestep.samples import datasets

    return tuple(sorted(set().union(*map(datasets.mapped_folders, loaders.values()))))
