"""A rank that gives a fresh or detached zero as its loss means "skip this".

Its backward pass would reach no parameter, and the other ranks would wait for its gradients. So
it runs a stand-in, and the vote skips the step. Where nobody would wait, the zero is left alone.
"""

from __future__ import annotations

import itertools

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safestep import job
from safestep.backends.zero_loss import zero_loss
from safestep.log import warn_once
from safestep.step.faults import Cause
from safestep.step.graphs import graph_nodes
from safestep.step.guard import Guard
from safestep.step.model import GuardedModel

WHAT_HAPPENED = "the loss was a zero that came from no parameter"
# Enough for a cast, a weight, a division by the number of micro-batches and a loss scale.
_MOST_NODES = 12


def is_disconnected_zero(loss: object) -> bool:
    """Reads from the device only once the graph shows that no parameter is behind it."""
    if not isinstance(loss, Tensor) or loss.numel() != 1 or isinstance(loss, nn.Parameter):
        return False
    for count, node in enumerate(itertools.islice(graph_nodes([loss]), _MOST_NODES), 1):
        leaf = getattr(node, "variable", None)
        # A checkpoint or a compiled graph may hide parameters. ZeRO-3's and FSDP's hooks do not.
        is_opaque = hasattr(node, "_forward_cls") and "BackwardFunction" not in node.name()
        if is_opaque or count == _MOST_NODES:
            return False
        if leaf is not None and (isinstance(leaf, nn.Parameter) or leaf.numel() != 1):
            return False
    return not loss.is_meta and not loss.detach().any()


def awaits_real_loss(model: GuardedModel) -> bool:
    return model.current is None or not model.current.has_stand_in_loss


def noted_stand_in(model: GuardedModel, order: list[Tensor] | None = None) -> Tensor:
    """Record the wish to skip, and return a loss that reaches the parameters."""
    assert model.module is not None
    forward = model.open_forward()
    forward.notes.append((Cause.ZERO_LOSS, WHAT_HAPPENED))
    forward.has_stand_in_loss = True
    return zero_loss(model.module, model.device(), order)


def replacement_for(loss: Tensor, guards: list[Guard]) -> Tensor | None:
    """What to run the backward pass on instead of ``loss``, if it is such a zero."""
    waiting = {
        model: layout
        for guard in guards
        if (layout := guard.backend.layout()).name and layout.can_vote()
        for model in guard.models
        if awaits_real_loss(model) and model.current and not model.current.backward_has_begun
    }
    if not waiting or job.world_size() == 1 or not is_disconnected_zero(loss):
        return None
    stand_ins = []
    for model, layout in waiting.items():
        assert model.current is not None
        ddp = model.current.reducing_wrapper and model.current.reducing_wrapper()
        if isinstance(ddp, DistributedDataParallel) and not ddp.static_graph:
            stand_ins.append(noted_stand_in(model))
            # It has looked for unused parameters in the real output, and must look again.
            ddp.reducer.prepare_for_backward(stand_ins[-1:] if ddp.find_unused_parameters else [])
        elif layout.name != "DDP" or ddp is not None:
            say_it_cannot_be_skipped(str(layout.name))
    return sum(stand_ins[1:], stand_ins[0]) if stand_ins else None


def say_it_cannot_be_skipped(layout: str) -> None:
    job.progress.zero_loss_step = job.progress.step
    warn_once(
        f"on rank {job.rank()}, {WHAT_HAPPENED}. This {layout} set-up cannot turn that into a "
        "skip, so ranks with a real loss will wait for this one's gradients. To skip a batch, "
        "call safestep.should_skip() on every rank."
    )
