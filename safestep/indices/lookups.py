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
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from safestep import job
from safestep.comm.voters import Voters
from safestep.diagnostics import quietly
from safestep.errors import BadIndexError
from safestep.runtime import has_asked, runtime
from safestep.step.batch_messages import tell_origin
from safestep.step.batches import rows_holding
from safestep.step.graphs import RECORDED, current_mode, graph_nodes, is_in_backward, leaves_of
from safestep.step.index_messages import Table, error_message
from safestep.step.index_records import IndexRecords, any_excess, explain
from safestep.step.model import GuardedModel, Models, ThisThread
from safestep.step.names import is_a
from safestep.text import as_message

# Scores are a few operations away from some parameter of the model that made them.
_MOST_NODES_SEARCHED = 256
_MOST_FOREIGN = 4096
_OUTSIDE_A_STEP = "outside a training step"
# The modules whose frames lie between a model's lookup and our check.
_PLUMBING = frozenset({"safestep.patches", "wrapt.wrappers", "torch.nn.functional"})

# A guarded model, and the path of one of its modules.
_Place = tuple[GuardedModel, str]

_table = functools.lru_cache(maxsize=2**15)(Table)


def clamp_indices(
    ids: Tensor,
    weight: Tensor,
    grad_enabled: bool,
    frame: FrameType | None = None,
    in_graph: bool = False,
    kernel_raises: bool = False,
) -> Tensor:
    """Within a step, record ``ids`` and return them in range. Otherwise a bad one raises.

    Args:
        frame: The frame that made the lookup, if the code is not compiled.
        kernel_raises: A bad index makes the coming kernel raise, and the caller explains that.
    """
    here = runtime[ThisThread]
    is_in_a_pass = here.model is not None or here.records is not None
    if kernel_raises and not (is_in_a_pass or grad_enabled or is_in_backward()):
        return ids  # decoding comes here for each token
    if not _can_check(ids, in_graph):
        return ids
    records = here.records or (here.model.open_forward().indices if here.model else None)
    if kernel_raises and records is not None and not records.clamps:
        return ids  # the table's name is needed only after an error
    owner, table = _table_of(weight, frame)
    records = records or _records_outside_a_pass(owner, grad_enabled)
    if records is not None and records.clamps:
        return records.clamp(ids, weight.shape[0], table, None, in_graph)
    is_guarded = owner is not None or (records is not None and ids.is_cpu)
    if is_guarded and not (in_graph or kernel_raises):
        _raise_if_bad(ids, weight.shape[0], table, None, owner, grad_enabled)
    return ids


def explain_indices(error: Exception, ids: Tensor, weight: Tensor, frame: FrameType) -> None:
    """A CPU's kernel has raised ``error``. If that was for a guarded model's index, say so."""
    owner, table = _table_of(weight, frame)
    if (owner or runtime[ThisThread].model) and _can_check(ids, in_graph=False):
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
    here = runtime[ThisThread]
    model = here.model or (_maker_of(scores) if grad_enabled else None)
    records = here.records or (here.model.open_forward().indices if here.model else None)
    if (records := records or _records_outside_a_pass(model, grad_enabled)) is None:
        return labels
    table = _classes(model.tokenizer_length if model else None, ignore_index is None)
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
    model = runtime[ThisThread].model or (_maker_of(scores) if grad_enabled else None)
    if model is not None and classes and _can_check(labels, in_graph=False):
        table = _classes(model.tokenizer_length, ignore_index is None)
        _raise_if_bad(labels, classes, table, ignore_index, model, grad_enabled, error)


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
    here, records = runtime[ThisThread], IndexRecords(model.cuda_records)
    model.cuda_records.allocate(device)
    outer, here.records, here.model = (here.records, here.model), records, model
    try:
        yield records
    except Exception as error:
        explain(error, records)
        raise
    finally:
        here.records, here.model = outer


def _table_of(weight: Tensor, frame: FrameType | None) -> tuple[GuardedModel | None, Table]:
    """Tied tables share a weight, so only the module that was called can name the right one."""
    while frame is not None and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    caller = None if frame is None else frame.f_locals.get("self")
    place = runtime[Models].place_of(caller) if issubclass(type(caller), nn.Module) else None
    owner, path = place or _place_of_weight(weight) or (None, "")
    model = runtime[ThisThread].model or owner
    name = path or (owner.name if owner else "an embedding table")
    return owner, _table(name, False, model.tokenizer_length if model else None)


@functools.lru_cache(maxsize=16)
def _classes(tokenizer_length: int | None, is_gathered: bool) -> Table:
    name = "the input of gather()" if is_gathered else "the model's output"
    return Table(name, True, tokenizer_length, is_gathered)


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
    here, where, origin = runtime[ThisThread], _OUTSIDE_A_STEP, ""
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
    if not isinstance(error, RuntimeError):
        raise BadIndexError(text)
    # Ours is an IndexError too, which a handler in an unchanged script might swallow.
    raise RuntimeBadIndexError(text) if has_asked() else RuntimeError(as_message(text))


class RuntimeBadIndexError(BadIndexError, RuntimeError):
    """For ``gather`` and ``embedding_bag``, which raise a ``RuntimeError``."""


def _records_outside_a_pass(owner: GuardedModel | None, grad_enabled: bool) -> IndexRecords | None:
    """Those of the owner's step, as when a script calls a submodule, or in a backward pass."""
    is_in_step = grad_enabled or is_in_backward()
    if owner is None or not (owner.guards and is_in_step and _is_training(owner)):
        return None
    return owner.open_forward().indices


def _is_training(model: GuardedModel) -> bool:
    return (module := model.module) is not None and module.training


def _can_check(ids: Tensor, in_graph: bool) -> bool:
    """Leave alone what is being traced, transformed or captured: our records would not replay."""
    return (
        (type(ids).__torch_dispatch__ is Tensor.__torch_dispatch__ or is_a(ids, "DTensor"))
        and not (ids.is_nested or ids.is_meta)
        and ids.numel() > 0
        and (in_graph or current_mode() is not RECORDED)
    )


def _maker_of(scores: Tensor | None) -> GuardedModel | None:
    """The model that a loss outside any forward pass will train."""
    if scores is not None:
        nodes = itertools.islice(graph_nodes([scores]), _MOST_NODES_SEARCHED)
        for leaf in leaves_of(nodes):
            if found := _place_of_weight(leaf):
                return found[0]
        if not scores.requires_grad:
            return None
    # Compiled code has no graph to ask, and FSDP's has gathered copies of the parameters.
    model = runtime[ThisThread].last_model()
    if model is None or model.current is None or model.current.has_backward:
        return None
    return model if scores is None or any(guard.is_sharded() for guard in model.guards) else None


def _place_of_weight(weight: Tensor) -> _Place | None:
    """In a compiled graph no module makes the call, but the weight's memory gives it away."""
    holder = runtime[_Holders].find(weight)
    return None if holder is None else runtime[Models].place_of(holder)


class _Holders:
    """Modules by their parameters. A weak reference to a parameter would stop torch swapping it."""

    def __init__(self) -> None:
        self._by_key: dict[int, tuple[weakref.ref[Any], str]] = {}
        # Parameters of other models, such as a frozen encoder, which come again in every step.
        self._foreign: set[tuple[int, int]] = set()
        self._generation = self._votes = -1

    def find(self, weight: Tensor) -> nn.Module | None:
        """Walks the guarded models again if it does not know ``weight``, at most once a step."""
        key = _key_of(weight)
        if (holder := self._known(key)) is not None:
            return holder
        generation, votes = runtime[Models].generation, runtime[ThisThread].votes
        if generation != self._generation or len(self._foreign) >= _MOST_FOREIGN:
            self._foreign.clear()
        is_current = (generation, votes) == (self._generation, self._votes)
        if is_current or (id(weight), key) in self._foreign:
            return None
        self._generation, self._votes = generation, votes
        self._read_models()
        if (holder := self._known(key)) is None and type(weight) is nn.Parameter:
            self._foreign.add((id(weight), key))
        return holder

    def _known(self, key: int) -> nn.Module | None:
        reference, name = self._by_key.get(key, (None, ""))
        holder = None if reference is None else reference()
        held = None if holder is None else holder._parameters.get(name)
        return holder if held is not None and _key_of(held) == key else None

    def _read_models(self) -> None:
        by_key: dict[int, tuple[weakref.ref[Any], str]] = {}
        for model in dict.fromkeys(runtime[Models].by_module.values()):
            for module in () if model.module is None else model.module.modules():
                for name, parameter in module._parameters.items():
                    if parameter is not None:
                        by_key.setdefault(_key_of(parameter), (weakref.ref(module), name))
        self._by_key = by_key


def _key_of(tensor: Tensor) -> int:
    has_address = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    has_address = has_address and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return (tensor.data_ptr() if has_address else 0) or id(tensor)
