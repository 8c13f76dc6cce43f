"""Finds the step that owns a lookup, and decides what becomes of its evidence.

Within a training step, the evidence waits for the vote. Where no vote is coming, and in one process
on a CPU, a lookup of a guarded model raises at once. One that has no owner is left to torch.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safestep import job
from safestep.comm.voters import Voters
from safestep.diagnostics import quietly
from safestep.errors import BadIndexError
from safestep.runtime import runtime
from safestep.step.batch_messages import tell_origin
from safestep.step.batches import rows_holding
from safestep.step.graphs import graph_nodes, is_in_backward, is_recorded_for_later, leaves_of
from safestep.step.index_messages import Table, error_message
from safestep.step.index_records import IndexRecords, any_excess, explain
from safestep.step.model import GuardedModel
from safestep.step.names import is_a
from safestep.step.owners import owners

# Scores are a few operations away from some parameter of the model that made them.
_MOST_NODES_SEARCHED = 256
_OUTSIDE_A_STEP = "outside a training step"

_table = functools.lru_cache(maxsize=2**15)(Table)


def clamp_indices(
    ids: Tensor,
    weight: Tensor,
    grad_enabled: bool,
    caller: Any = None,
    in_graph: bool = False,
    kernel_raises: bool = False,
) -> Tensor:
    """``kernel_raises``: a bad index makes the coming kernel raise, and the caller explains it."""
    if not _can_check(ids, in_graph):
        return ids
    owner, table = _table_of(weight, caller)
    records = _records_for(owner, grad_enabled)
    if records is not None and records.clamps:
        return records.clamp(ids, weight.shape[0], table, None, in_graph)
    if (owner is not None or (records is not None and ids.is_cpu)) and not (
        in_graph or kernel_raises
    ):
        _raise_if_bad(ids, weight.shape[0], table, None, owner, grad_enabled)
    return ids


def explain_indices(error: Exception, ids: Tensor, weight: Tensor, caller: Any) -> None:
    """A CPU's kernel has raised ``error``. If that was for a guarded model's index, say so."""
    owner, table = _table_of(weight, caller)
    if (owner or owners.here.model) and _can_check(ids, in_graph=False):
        _raise_if_bad(ids, weight.shape[0], table, None, owner, torch.is_grad_enabled(), error)


def clamp_labels(
    labels: Tensor,
    classes: int,
    ignore_index: int | None,
    grad_enabled: bool,
    scores: Tensor | None = None,
    in_graph: bool = False,
    kernel_raises: bool = False,
) -> Tensor:
    """Within a step, record ``labels`` and return them in range. Otherwise leave them to torch."""
    if classes == 0 or not _can_check(labels, in_graph):
        return labels
    model = owners.here.model or (_maker_of(scores) if grad_enabled else None)
    if (records := _records_for(model, grad_enabled)) is None:
        return labels
    table = _classes_of(model, ignore_index)
    if records.clamps:
        return records.clamp(labels, classes, table, ignore_index, in_graph)
    if ignore_index is not None and not in_graph:
        records.note_ignored(labels == ignore_index)
    if labels.is_cpu and not kernel_raises:
        _raise_if_bad(labels, classes, table, ignore_index, model, grad_enabled)
    return labels


def explain_labels(
    error: Exception, labels: Tensor, classes: int, ignore_index: int | None, scores: Tensor
) -> None:
    """Like :func:`explain_indices`, for a loss's labels."""
    grad_enabled = torch.is_grad_enabled()
    model = owners.here.model or (_maker_of(scores) if grad_enabled else None)
    if model is not None and classes and _can_check(labels, in_graph=False):
        table = _classes_of(model, ignore_index)
        _raise_if_bad(labels, classes, table, ignore_index, model, grad_enabled, error)


def is_outside_steps() -> bool:
    """Whether no step or evaluation batch can own a lookup now, whichever table it is in."""
    here = owners.here
    if here.model is not None or here.records is not None:
        return False
    return not (torch.is_grad_enabled() or is_in_backward())


@contextlib.contextmanager
def checked_together(model: GuardedModel, voters: Voters, device: torch.device) -> Iterator[None]:
    """Around one evaluation batch: a bad index on any rank raises on all of them."""
    with _recording(model, device) as records:
        records.clamps = device.type != "cpu" or job.world_size() > 1
        yield
    parts = records.excesses()
    alarm = any_excess(parts, device).float() if parts else torch.zeros((), device=device)
    if voters.all_reduce_sum(alarm, device):
        fault = records.first_fault()
        reports = voters.all_gather_json(fault and [job.rank(), fault], device)
        records.clear()
        rank, fault = next(filter(None, reports))
        raise BadIndexError(error_message(fault, f"rank {rank}, in evaluation"))


@contextlib.contextmanager
def checked_at_the_end(model: GuardedModel, device: torch.device) -> Iterator[None]:
    """Around many passes on one rank: a bad index raises after the last, with one host read."""
    with _recording(model, device) as records:
        yield
    if fault := records.first_fault():
        records.clear()
        raise BadIndexError(error_message(fault, f"rank {job.rank()}, {_OUTSIDE_A_STEP}"))


@contextlib.contextmanager
def _recording(model: GuardedModel, device: torch.device) -> Iterator[IndexRecords]:
    here, records = owners.here, IndexRecords(model.cuda_records)
    model.cuda_records.allocate(device)
    outer, here.records, here.model = (here.records, here.model), records, model
    try:
        yield records
    except Exception as error:
        explain(error, records)
        raise
    finally:
        here.records, here.model = outer


def _table_of(weight: Tensor, caller: Any) -> tuple[GuardedModel | None, Table]:
    owner, path = _submodule(caller) or _submodule(_holder_of(weight)) or (None, "")
    model = owners.here.model or owner
    name = path or (owner.name if owner else "an embedding table")
    return owner, _table(name, False, model.tokenizer_length if model else None)


def _classes_of(model: GuardedModel | None, ignore_index: int | None) -> Table:
    name = "the input of gather()" if ignore_index is None else "the model's output"
    length = model.tokenizer_length if model else None
    return Table(name, True, length, is_gathered=ignore_index is None)


def _raise_if_bad(
    ids: Tensor,
    size: int,
    table: Table,
    ignore_index: int | None,
    owner: GuardedModel | None,
    grad_enabled: bool,
    error: Exception | None = None,
) -> None:
    """Raise at the lookup. A handler that would catch torch's ``error`` catches this one too."""
    records = IndexRecords()
    records.clamp(ids, size, table, ignore_index)
    if (fault := records.first_fault()) is None:
        return
    here, where, origin = owners.here, _OUTSIDE_A_STEP, ""
    model = here.model or owner
    if here.records is not None:
        where = "in evaluation"
    elif model is not None and grad_enabled and _is_training(model):
        guard = next(iter(model.guards), None)
        where = "in a forward pass" if guard is None else f"step {guard.step_number()}"
        if model.current is not None:
            with quietly():
                batch = model.current.batch
                origin = tell_origin(batch.origin(rows_holding(batch.value, fault)), "that batch")
    lines = [error_message(fault, f"rank {job.rank()}, {where}"), origin]
    text = "\n  ".join(filter(None, [*lines, f"torch says: {error}" if error else ""]))
    raise (RuntimeBadIndexError if isinstance(error, RuntimeError) else BadIndexError)(text)


class RuntimeBadIndexError(BadIndexError, RuntimeError):
    """For ``gather`` and ``embedding_bag``, which raise a ``RuntimeError``."""


def _records_for(owner: GuardedModel | None, grad_enabled: bool) -> IndexRecords | None:
    """Those of the step or the evaluation batch that this lookup is part of."""
    here = owners.here
    if here.records is not None:
        return here.records
    model = here.model
    if model is None:
        is_in_step = grad_enabled or is_in_backward()
        if owner is None or not (owner.guards and is_in_step and _is_training(owner)):
            return None
        model = owner
    return model.open_forward().indices


def _is_training(model: GuardedModel) -> bool:
    return (module := model.module) is not None and module.training


def _can_check(ids: Tensor, in_graph: bool) -> bool:
    """Leave alone what is being traced, transformed or captured: our records would not replay."""
    return (
        (type(ids).__torch_dispatch__ is Tensor.__torch_dispatch__ or is_a(ids, "DTensor"))
        and not (ids.is_nested or ids.is_meta)
        and ids.numel() > 0
        and (in_graph or not is_recorded_for_later())
    )


def _submodule(module: Any) -> tuple[GuardedModel, str] | None:
    return owners.place_of(module) if isinstance(module, nn.Module) else None


def _maker_of(scores: Tensor | None) -> GuardedModel | None:
    """The model that a loss outside any forward pass will train."""
    if scores is not None:
        nodes = itertools.islice(graph_nodes([scores]), _MOST_NODES_SEARCHED)
        for leaf in leaves_of(nodes):
            if found := _submodule(_holder_of(leaf)):
                return found[0]
        if not scores.requires_grad:
            return None
    # Compiled code has no graph to ask, and FSDP's has gathered copies of the parameters.
    model = owners.here.last_model()
    if model is None or model.current is None or model.current.has_backward:
        return None
    return model if scores is None or any(guard.is_sharded() for guard in model.guards) else None


class _Holders:
    """Modules by their parameters. A weak reference to a parameter would stop torch swapping it."""

    def __init__(self) -> None:
        self.by_key: dict[int, tuple[weakref.ref[Any], str]] = {}
        self.date: object = None


def _holder_of(weight: Tensor) -> nn.Module | None:
    """In a compiled graph no module makes the call, but the weight's memory gives it away."""
    holder = _known_holder(weight)
    date = (owners.generation, owners.here.votes)
    holders = runtime[_Holders]
    if holder is None and holders.date != date:
        holders.date, holders.by_key = date, _find_holders()
        holder = _known_holder(weight)
    return holder


def _known_holder(weight: Tensor) -> nn.Module | None:
    key = _key_of(weight)
    reference, name = runtime[_Holders].by_key.get(key, (None, ""))
    holder = None if reference is None else reference()
    held = None if holder is None else holder._parameters.get(name)
    return holder if held is not None and _key_of(held) == key else None


def _find_holders() -> dict[int, tuple[weakref.ref[Any], str]]:
    holders: dict[int, tuple[weakref.ref[Any], str]] = {}
    for model in dict.fromkeys(owners.models.values()):
        for module in () if model.module is None else model.module.modules():
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    holders.setdefault(_key_of(parameter), (weakref.ref(module), name))
    return holders


def _key_of(tensor: Tensor) -> int:
    has_address = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    has_address = has_address and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return (tensor.data_ptr() if has_address else 0) or id(tensor)
