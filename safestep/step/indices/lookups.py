"""Finds the step that owns a lookup, and decides what becomes of its evidence.

Within a training step, the evidence waits for the vote. Anywhere else no vote is coming, so a
lookup of a guarded model is read at once, and raises. One that has no owner is left to torch.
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
from safestep.errors import BadIndexError
from safestep.runtime import owners
from safestep.step.graphs import graph_nodes, is_in_backward, is_recorded_for_later, leaves_of
from safestep.step.indices.messages import Table, error_message
from safestep.step.indices.records import IndexRecords, any_excess
from safestep.step.model import GuardedModel
from safestep.step.names import is_a
from safestep.step.voters import Voters

# Scores are a few operations away from some parameter of the model that made them.
_MOST_NODES_SEARCHED = 256

_table = functools.lru_cache(maxsize=2**15)(Table)


def clamp_indices(
    ids: Tensor, weight: Tensor, grad_enabled: bool, caller: Any = None, in_graph: bool = False
) -> Tensor:
    if not _can_check(ids, in_graph):
        return ids
    found = owners.place_of(caller) if isinstance(caller, nn.Module) else None
    owner, path = found or _submodule(_holder_of(weight)) or (None, "")
    model = owners.here.model or owner
    name = path or (owner.name if owner else "an embedding table")
    table = _table(name, False, model.tokenizer_length if model else None)
    if (records := _records_for(owner, grad_enabled)) is not None:
        return records.clamp(ids, weight.shape[0], table, None, in_graph)
    if owner is not None and not in_graph:
        records = IndexRecords()
        records.clamp(ids, weight.shape[0], table, None)
        if fault := records.first_fault():
            raise _error_without_a_vote(fault, is_training=grad_enabled and _is_training(owner))
    return ids


def clamp_labels(
    labels: Tensor,
    classes: int,
    ignore_index: int | None,
    grad_enabled: bool,
    scores: Tensor | None = None,
    in_graph: bool = False,
) -> Tensor:
    """Within a step, record ``labels`` and return them in range. Otherwise leave them to torch."""
    if classes == 0 or not _can_check(labels, in_graph):
        return labels
    here = owners.here
    model = here.model or (_maker_of(scores) if grad_enabled else None)
    if (records := _records_for(model, grad_enabled)) is None:
        return labels
    length = model.tokenizer_length if model else None
    name = "the input of gather()" if ignore_index is None else "the model's output"
    table = Table(name, True, length, is_gathered=ignore_index is None)
    return records.clamp(labels, classes, table, ignore_index, in_graph)


def is_outside_steps() -> bool:
    """Whether no step or evaluation batch can own a lookup now, whichever table it is in."""
    here = owners.here
    if here.model is not None or here.records is not None:
        return False
    return not (torch.is_grad_enabled() or is_in_backward())


def explain(error: Exception, records: IndexRecords) -> None:
    """An operation that we do not check may have met a bad index too. If so, raise ours."""
    if not isinstance(error, BadIndexError) and (fault := records.fault_after_error()):
        with contextlib.suppress(RuntimeError):  # the device may be lost
            records.clear()
        raise BadIndexError(error_message(fault, f"rank {job.rank()}")) from error


@contextlib.contextmanager
def checked_together(model: GuardedModel, voters: Voters, device: torch.device) -> Iterator[None]:
    """Around one evaluation batch: a bad index on any rank raises on all of them."""
    with _recording(model, device) as records:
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
        raise _error_without_a_vote(fault, is_training=False)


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


def _error_without_a_vote(fault: dict[str, Any], is_training: bool) -> BadIndexError:
    where = f"rank {job.rank()}" + ("" if is_training else ", outside a training step")
    return BadIndexError(error_message(fault, where))


def _records_for(owner: GuardedModel | None, grad_enabled: bool) -> IndexRecords | None:
    """Where the evidence goes, if somebody is sure to look at it."""
    here = owners.here
    if here.records is not None:
        return here.records
    model = here.model
    if model is None:
        is_in_step = grad_enabled or is_in_backward()
        if owner is None or not (owner.guards and is_in_step and _is_training(owner)):
            return None
        model = owner
    forward = model.open_forward()
    return forward.indices if forward.clamps else None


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


def _holder_of(weight: Tensor) -> nn.Module | None:
    """In a compiled graph no module makes the call, but the weight's memory gives it away."""
    holder = _known_holder(weight)
    date = (owners.generation, owners.here.votes)
    if holder is None and owners.holders_date != date:
        owners.holders_date, owners.holders = date, _find_holders()
        holder = _known_holder(weight)
    return holder


def _known_holder(weight: Tensor) -> nn.Module | None:
    key = _key_of(weight)
    reference, name = owners.holders.get(key, (None, ""))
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
