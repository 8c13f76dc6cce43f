"""A rank that gives a fresh or detached zero as its loss means "skip this".

Its backward pass would reach no parameter, and the other ranks would wait for its gradients. So
a stand-in is added to it, and the vote skips the step. A zero is left alone where nobody would
wait, and where anything trainable is behind it.
"""

from __future__ import annotations

import gc

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safestep import job
from safestep.events import Event, emit
from safestep.runtime import runtime
from safestep.step.faults import Cause
from safestep.step.graphs import leaves_of, nearest_nodes
from safestep.step.guard import Guard, Guards
from safestep.step.model import GuardedModel
from safestep.step.weak import WeakList

WHAT_HAPPENED = "the loss was a zero that came from no parameter"
# Enough for a cast, a weight, a division by the number of micro-batches and a loss scale.
_MOST_NODES = 12
_MARKS_OF_SHARDING = ("ds_id", "_fsdp_flattened", "_local_tensor")  # ZeRO-3, FSDP1, FSDP2


def is_disconnected_zero(loss: object) -> bool:
    """Reads from the device only once the graph shows that nothing trainable is behind it."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        return False
    nodes = nearest_nodes([loss], _MOST_NODES)
    if len(nodes) == _MOST_NODES:
        return False
    for node in nodes:
        # A checkpoint or a compiled graph may hide parameters. ZeRO-3's and FSDP's hooks do not.
        is_opaque = hasattr(node, "_forward_cls") and "BackwardFunction" not in node.name()
        if is_opaque or isinstance(getattr(node, "variable", None), nn.Parameter):
            return False
    leaves = _leaves_behind(loss)
    if any(isinstance(leaf, nn.Parameter) or leaf.numel() != 1 for leaf in leaves):
        return False
    if loss.is_meta or loss.detach().any() or _is_any_trained(leaves):
        return False
    # A weight that multiplies data makes a real loss, also while that weight is 0.
    products = (node for node in nodes if node.name() == "MulBackward0")
    factors = (each for node in products for each in (node._saved_self, node._saved_other))
    return all(each is None or each.numel() == 1 for each in factors)


class _TrainedByHand(WeakList[Tensor]):
    """Scalars whose zero loss was followed by the model's real one, and so was no skip."""


def _leaves_behind(zero: Tensor) -> list[Tensor]:
    return [zero] if zero.is_leaf else list(leaves_of(nearest_nodes([zero], _MOST_NODES)))


def _is_any_trained(tensors: list[Tensor]) -> bool:
    if any(each in runtime[_TrainedByHand] for each in tensors):
        return True
    known = runtime[Guards]
    if not known.knows_older_optimizers:
        known.knows_older_optimizers = True
        for each in gc.get_objects():
            if issubclass(type(each), torch.optim.Optimizer):
                known.optimizers.add(each)
    groups = (group for each in known.optimizers for group in vars(each).get("param_groups", ()))
    wanted = set(map(id, tensors))
    return any(not wanted.isdisjoint(map(id, group["params"])) for group in groups)


def awaits_real_loss(model: GuardedModel) -> bool:
    return model.current is None or not model.current.has_stand_in_loss


def noted_stand_in(model: GuardedModel, zero: Tensor, order: list[Tensor] | None = None) -> Tensor:
    """Record the wish to skip, and return ``zero`` with a term that reaches the parameters."""
    assert model.module is not None
    forward = model.open_forward()
    forward.notes.append((Cause.ZERO_LOSS, WHAT_HAPPENED))
    forward.has_stand_in_loss, forward.behind_zero = True, _leaves_behind(zero)
    return zero_loss(model.module, model.device(), order) + zero.sum().to(model.device())


def with_stand_in(loss: Tensor, guards: list[Guard]) -> Tensor:
    """``loss`` itself, unless it is such a zero."""
    is_awaited = False
    doubted: list[Tensor] = []
    for guard in guards:
        for model in guard.models:
            if (forward := model.current) is not None:
                is_awaited |= not forward.backward_has_begun
                doubted += forward.behind_zero if forward.backward_has_begun else ()
    if not (is_awaited or doubted):
        return loss
    if not is_disconnected_zero(loss):
        for leaf in doubted:
            runtime[_TrainedByHand].add(leaf)
        return loss
    waiting = {
        model: plan.layout
        for guard in guards
        if (plan := guard.update_plan()).layout.name and plan.can_vote
        for model in guard.models
        if awaits_real_loss(model) and model.current and not model.current.backward_has_begun
    }
    for model, layout in waiting.items():
        assert model.current is not None
        ddp = model.current.reducing_wrapper and model.current.reducing_wrapper()
        if isinstance(ddp, DistributedDataParallel) and not ddp.static_graph:
            loss = noted_stand_in(model, loss)
            # It has looked for unused parameters in the real output, and must look again.
            ddp.reducer.prepare_for_backward([loss] if ddp.find_unused_parameters else [])
        elif layout.name != "DDP" or ddp is not None:
            say_it_cannot_be_skipped(str(layout.name))
    return loss


def say_it_cannot_be_skipped(layout: str) -> None:
    runtime.status.zero_loss_step = runtime.status.step
    emit(
        Event(
            f"on rank {job.rank()}, {WHAT_HAPPENED}. This {layout} set-up cannot turn that into a "
            "skip, so ranks with a real loss will wait for this one's gradients. To skip a batch, "
            "call safestep.should_skip() on every rank.",
            once=True,
        )
    )


def zero_loss(model: nn.Module, device: torch.device, order: list[Tensor] | None = None) -> Tensor:
    """Zero, with a zero gradient for each parameter that DDP or ZeRO would wait for.

    With ``order``, just those parameters get one, and in that order.
    """
    _forget_unreduced_gradients(model)
    sparse = {id(module.weight) for module in model.modules() if _has_sparse_gradient(module)}
    loss = torch.zeros((), device=device, requires_grad=True) * 0
    for parameter in model.parameters() if order is None else reversed(order):
        # A sharded parameter is awaited only if it was gathered for this pass.
        is_sharded = any(hasattr(parameter, mark) for mark in _MARKS_OF_SHARDING)
        if parameter.requires_grad and not is_sharded:
            # Selecting nothing reaches the parameter in the graph, and reads none of its values.
            if id(parameter) in sparse:
                nothing = parameter.new_empty(0, dtype=torch.long)
                selected = nn.functional.embedding(nothing, parameter, sparse=True)
            else:
                selected = parameter.flatten()[:0]
            loss = loss + selected.sum().to(device)
    return loss


def _forget_unreduced_gradients(model: nn.Module) -> None:
    """FSDP1 fails if the last backward pass misses what it accumulated under ``no_sync``."""
    for module in model.modules():
        if (flat := vars(module).get("_handle")) and hasattr(flat, "flat_param"):
            for parameter in (flat.flat_param, *(getattr(flat.flat_param, "_params", None) or ())):
                parameter.grad = None
            flat.flat_param._post_backward_called = False


def _has_sparse_gradient(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
