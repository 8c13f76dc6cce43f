"""Gives each backward pass, and the losses in it, to the steps whose gradients it changes."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from safestep.step import phase
from safestep.step.evidence import BackwardPass, Batch, Loss
from safestep.step.graphs import graph_nodes, leaves_of, nodes_reached
from safestep.step.guard import Guard
from safestep.step.owners import owners
from safestep.step.step import mark_of, marks_of

_node_of = operator.attrgetter("node")


def check(guards: Iterable[Guard], loss: Tensor) -> None:
    """Record a loss that the user or a framework has pointed out."""
    recorded = None
    for guard in guards:
        guard.thread = threading.get_ident()
        guard.new_work_begins()
        if recorded is None:
            recorded = Loss.of(loss, _batch_of(guard))
        else:
            recorded.is_shared = True
        # Two entry points may check one loss.
        if recorded.node is None or recorded.node not in map(_node_of, guard.step.checked):
            guard.step.add_check(recorded)


class _Candidate:
    """A guard that the coming backward pass may concern, as it is before that pass."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.layout = guard.backend.layout()
        if not self.layout.moves_gradients:
            guard.abandon_if_cleared()
        self.parameters = guard.backend.parameters()
        self.marks = marks_of(self.parameters)
        # A framework clears gradients by zero_grad(), and FSDP keeps partial ones elsewhere.
        if guard.step.losses and guard.models[0].micro_batch is None and not self.layout.is_sharded:
            guard.step.look_for_cleared_gradients(self.parameters)
        self.collectives = self.layout.count_collectives()
        self.awaits_backward = False
        for forward in guard.forwards():
            self.awaits_backward |= not forward.has_backward
        self.checked: list[Loss] = []
        self.restore = None if guard.step.backwards else self.layout.save_reduction_state()

    def is_proven(self) -> bool:
        """Whether it was reached for sure. Sharded parameters may hide their gradients."""
        layout = self.layout
        return (
            not layout.is_sharded
            or layout.count_collectives() != self.collectives
            or marks_of(self.parameters) != self.marks
        )

    def was_reached(self, is_only_one: bool) -> bool:
        # The first parameter nearly always settles it.
        if self.parameters and mark_of(self.parameters[0]) != self.marks[0]:
            return True
        if marks_of(self.parameters) != self.marks:
            return True
        hides_gradients = self.layout.is_sharded or not self.parameters
        return hides_gradients and (self.awaits_backward or bool(self.checked) or is_only_one)


class Backward:
    """Made before ``torch.autograd.backward``, and finished after it."""

    def __init__(self, guards: list[Guard], roots: list[Tensor], loss: Tensor | None) -> None:
        """``loss`` is the root, free of loss scaling, if there is just one and it is a scalar."""
        self._candidates = [_Candidate(guard) for guard in guards]
        self._roots_loss = loss
        self._own: Loss | None = None
        self._hooks: list[RemovableHandle] = []
        waiting = {each.node for guard in guards for each in guard.step.checked}
        reached = nodes_reached(roots, {node for node in waiting if node is not None})
        is_expected = False
        for each in self._candidates:
            for checked in each.guard.step.checked:
                if checked.node in reached or _is_of_this_pass(checked, each.guard):
                    each.checked.append(checked)
            is_expected = is_expected or each.awaits_backward or bool(each.checked)
            for model in each.guard.models:
                if model.current is not None:
                    model.current.backward_has_begun = True
        if is_expected:
            phase.enter("backward")
        self._drop_if_bad(roots)

    def finish(self) -> list[Guard]:
        """Returns the guards whose gradients it has changed, or whose ranks it has gathered."""
        is_only_one = len(self._candidates) == 1
        reached = [each for each in self._candidates if each.was_reached(is_only_one)]
        backward = BackwardPass(is_shared=len(reached) > 1)
        owners.here.last_backward = weakref.ref(backward)
        taken = {loss for each in reached for loss in each.checked}
        for each in reached:
            guard, step = each.guard, each.guard.step
            guard.backward_was_seen()
            step.add_backward(backward, guard.forwards(), self._losses_of(each), each.parameters)
            step.reduced_over = each.layout.reduced_over(each.collectives) or step.reduced_over
            step.restore_reduction_state = step.restore_reduction_state or each.restore
            for loss in step.checked:
                loss.passed_over = loss not in taken
        if self._own is not None:
            self._own.is_shared = backward.is_shared
        for each in self._candidates:
            if (step := each.guard.step).checked:
                step.checked = [loss for loss in step.checked if loss not in taken]
        for model in {model for each in reached for model in each.guard.models}:
            model.backward_has_ended()
        return [each.guard for each in reached if each.is_proven()]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _losses_of(self, candidate: _Candidate) -> list[Loss]:
        if (
            candidate.checked
            or self._roots_loss is None
            or not candidate.guard.memberships.record_losses()
        ):
            return candidate.checked
        self._own = self._own or Loss.of(self._roots_loss, _batch_of(candidate.guard))
        return [self._own]

    def _drop_if_bad(self, roots: list[Tensor]) -> None:
        """Read the loss. If it is not finite, replace what reaches each leaf with zeros.

        Scaling the loss by zero would not do: zero times a NaN activation is NaN.
        """
        dropping = [each for each in self._candidates if each.guard.policy.on_invalid == "drop"]
        if not dropping:
            return
        losses = {each: self._losses_of(each) for each in dropping if each.guard.will_be_heard()}
        distinct = {loss for each in losses.values() for loss in each}
        bad = {loss for loss in distinct if loss.is_bad()}
        if not bad:
            return
        leaves = {id(leaf): leaf for leaf in leaves_of(graph_nodes(roots))}
        models = {
            model
            for each in losses
            if bad.intersection(losses[each])
            and (
                each.checked
                or each.awaits_backward
                or any(id(p) in leaves for p in each.parameters)
            )
            for model in each.guard.models
        }
        if not models:
            return
        # The graph knows FSDP's gathered parameters. The models know those behind a reentrant
        # checkpoint, whose graph does not exist yet.
        for model in models:
            parameters = () if model.module is None else model.module.parameters()
            leaves.update((id(parameter), parameter) for parameter in parameters)
            model.micro_batch_buffers.restore()
            if model.micro_batch is not None:
                model.micro_batch.was_dropped = True
        self._hooks = [leaf.register_hook(_zeros) for leaf in leaves.values() if leaf.requires_grad]
        for loss in bad:
            loss.dropped = True


def _batch_of(guard: Guard) -> Batch:
    """The batch of the forward pass that was seen last, or one that stands for an unseen one."""
    forwards = guard.forwards()
    return forwards[0].batch if forwards else Batch()


def _is_of_this_pass(loss: Loss, guard: Guard) -> bool:
    """Whether a checked loss counts, though the backward pass does not start from it."""
    if loss.batch.value is None:
        return loss.node is None and not loss.passed_over
    return any(forward.batch is loss.batch for forward in guard.forwards())


def _zeros(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
