"""Gives each backward pass, and the losses in it, to the steps whose gradients it changes."""

from __future__ import annotations

import itertools
import operator
import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from safestep.runtime import runtime
from safestep.step import phase
from safestep.step.evidence import BackwardPass, Batch, Loss
from safestep.step.graphs import graph_nodes, leaves_of, nearest_nodes, nodes_reached
from safestep.step.guard import Guard, Guards
from safestep.step.model import GuardedModel, Models, ThisThread
from safestep.step.step import have_changed, marks_of

# With more models than this, the graph is asked which of them a backward pass can reach.
_FEW_MODELS = 8
# Walking so many nodes takes about as long as looking at one guard's gradients.
_NODES_FOR_A_GUARD = 16
_node_of, _current_of = operator.attrgetter("node"), operator.attrgetter("current")
_is_shared = operator.attrgetter("is_shared")


def check_loss(guards: Iterable[Guard], loss: Tensor) -> None:
    """Record a loss that the user or a framework has pointed out."""
    recorded = None
    for guard in guards:
        guard.thread = threading.get_ident()
        if guard.step.inherits_skip:
            guard.new_work_begins()
        if recorded is None:
            forward = next(filter(None, map(_current_of, guard.models)), None)
            recorded = Loss(loss, Batch() if forward is None else forward.batch)
        else:
            recorded.is_shared = True
        # Two entry points may check one loss.
        if recorded.node is None or recorded.node not in map(_node_of, guard.step.checked):
            guard.step.add_check(recorded)


class _Candidate:
    """A guard that the coming backward pass may concern, as it is before that pass."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.parameters = guard.backend.parameters()
        layout = self.layout = guard.update_plan(self.parameters).layout
        if guard.step.backwards and not layout.moves_gradients:
            guard.abandon_if_cleared()
        self.marks = marks_of(self.parameters)
        # A framework clears gradients by zero_grad(), and FSDP keeps partial ones elsewhere.
        if guard.step.losses and guard.models[0].micro_batch is None and not layout.is_sharded:
            guard.step.look_for_cleared_gradients(self.parameters)
        self.collectives = layout.count_collectives() if layout.name else []
        is_first = layout.name is not None and not guard.step.backwards
        self.undos = layout.save_reduction_state() if is_first else ()
        self.awaits_backward = False
        # That of the forward pass that was seen last.
        self.batch: Batch | None = None
        for model in guard.models:
            if (forward := model.current) is not None:
                self.batch = self.batch or forward.batch
                self.awaits_backward |= not forward.has_backward
                forward.backward_has_begun = True
        # The losses from check() that this pass starts from.
        self.checked: list[Loss] = []

    def may_hide_gradients(self, is_only_one: bool) -> bool:
        """Whether the pass counts as this guard's, though no ``.grad`` has changed."""
        hides_gradients = self.layout.is_sharded or not self.parameters
        return hides_gradients and (self.awaits_backward or bool(self.checked) or is_only_one)

    def has_communicated(self) -> bool:
        """For sharded parameters, which may hide their gradients: whether it was surely reached."""
        has_counted = self.layout.count_collectives() != self.collectives
        return has_counted or have_changed(self.parameters, self.marks)


class Backward:
    """Made before ``torch.autograd.backward``, and finished after it."""

    def __init__(self, guards: list[Guard], roots: list[Tensor], loss: Tensor | None) -> None:
        """``loss`` is the root, free of loss scaling, if there is just one and it is a scalar."""
        self._candidates = list(map(_Candidate, guards))
        self.roots, self._roots_loss = roots, loss
        self._own: Loss | None = None
        # Those that replace a dropped micro-batch's gradients.
        self.hooks: list[RemovableHandle] = []
        is_expected = has_checked = may_drop = False
        for each in self._candidates:
            is_expected |= each.awaits_backward
            has_checked |= bool(each.guard.step.checked)
            may_drop |= each.guard.policy.on_invalid == "drop"
        if has_checked:
            is_expected |= self._find_checked_losses(roots)
        if is_expected:
            phase.enter("backward")
        if may_drop:
            self._drop_if_bad(roots)

    def finish(self) -> list[Guard]:
        """Returns the guards whose gradients it has changed, or whose ranks it has gathered."""
        reached: list[_Candidate] = []
        taken: set[Loss] = set()
        is_only_one = len(self._candidates) == 1
        for each in self._candidates:
            if have_changed(each.parameters, each.marks) or each.may_hide_gradients(is_only_one):
                reached.append(each)
                taken.update(each.checked)
        backward = BackwardPass(is_shared=len(reached) > 1)
        runtime[ThisThread].last_backward = weakref.ref(backward)
        proven: list[Guard] = []
        models: set[GuardedModel] = set()
        for each in reached:
            guard, step, layout = each.guard, each.guard.step, each.layout
            if step.inherits_skip:
                guard.new_work_begins()
            guard.inherited_voters = None
            step.add_backward(backward, guard.models, self._losses_of(each), each.parameters)
            if layout.name is not None:
                backward.reduced_over = layout.reduced_over(each.collectives)
                step.reduced_over = backward.reduced_over or step.reduced_over
                step.reduction_undos = step.reduction_undos or each.undos
            for loss in step.checked:
                loss.passed_over = loss not in taken
            if not layout.is_sharded or each.has_communicated():
                proven.append(guard)
            models.update(guard.models)
        if self._own is not None:
            self._own.is_shared = backward.is_shared
        for each in self._candidates if taken else ():
            step = each.guard.step
            step.checked = list(itertools.filterfalse(taken.__contains__, step.checked))
        for model in models:
            model.backward_has_ended()
        return proven

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def _find_checked_losses(self, roots: list[Tensor]) -> bool:
        waiting = {loss.node for each in self._candidates for loss in each.guard.step.checked}
        reached = nodes_reached(roots, {node for node in waiting if node is not None})
        has_found = False
        for each in self._candidates:
            for loss in each.guard.step.checked:
                if loss.node in reached or _is_of_this_pass(loss, each.guard):
                    each.checked.append(loss)
                    has_found = True
        return has_found

    def _losses_of(self, candidate: _Candidate) -> list[Loss]:
        if candidate.checked or self._roots_loss is None or not candidate.guard.plan.records_losses:
            return candidate.checked
        self._own = self._own or Loss(self._roots_loss, candidate.batch or Batch())
        return [self._own]

    def _drop_if_bad(self, roots: list[Tensor]) -> None:
        """Read the loss. If it is not finite, replace what reaches each leaf with zeros.

        Scaling the loss by zero would not do: zero times a NaN activation is NaN.
        """
        dropping = [each for each in self._candidates if each.guard.policy.on_invalid == "drop"]
        losses = {each: self._losses_of(each) for each in dropping if each.guard.will_vote()}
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
        self.hooks = [leaf.register_hook(_zeros) for leaf in leaves.values() if leaf.requires_grad]
        for loss in bad:
            loss.dropped = True


class _GuardsByParameter:
    """Finds the guards in a backward pass's graph, so that an ensemble's cost is linear."""

    def __init__(self) -> None:
        self._generation = -1
        self._guards: list[weakref.ref[Guard]] = []
        # Places in that list: by a parameter's id, and of those that a graph may not show.
        self._places: dict[int, list[int]] = {}
        self._always: list[int] = []

    def reached_from(self, roots: list[Tensor]) -> list[Guard] | None:
        """``None`` if the graph cannot tell."""
        if self._generation != runtime[Guards].generation:
            self._index()
        most = _NODES_FOR_A_GUARD * len(self._guards)
        nodes, places = nearest_nodes(roots, most), set(self._always)
        if not nodes or len(nodes) >= most or len(roots) > 1:
            return None
        for node in nodes:
            if hasattr(node, "_forward_cls"):  # a reentrant checkpoint hides its parameters
                return None
            if hasattr(node, "variable"):
                if id(node.variable) not in self._places:  # it may have joined an optimizer since
                    return None
                places.update(self._places[id(node.variable)])
        thread, guards = threading.get_ident(), []
        for place in sorted(places):
            if (guard := self._guards[place]()) is not None and guard.thread == thread:
                if any(map(_is_shared, guard.step.checked)):  # the others must let go of that loss
                    return None
                guards.append(guard)
        return guards

    def _index(self) -> None:
        guards = runtime[Guards].by_optimizer.values()
        self._generation, self._guards = runtime[Guards].generation, list(map(weakref.ref, guards))
        self._places, self._always = {}, []
        for place, guard in enumerate(guards):
            is_frameworks = any(adapter.runs_forward for adapter in guard.adapters)
            if is_frameworks or not guard.plan.setup or guard.plan.layout.name is not None:
                self._always.append(place)
            for parameter in guard.backend.parameters():
                self._places.setdefault(id(parameter), []).append(place)


def guards_for(roots: list[Tensor]) -> list[Guard]:
    """Those that a backward pass from ``roots`` may concern."""
    guards = runtime[Guards].by_optimizer.by_id
    is_ensemble = min(len(guards), len(runtime[Models].by_module.by_id)) > _FEW_MODELS
    reached = runtime[_GuardsByParameter].reached_from(roots) if is_ensemble else None
    thread, found = threading.get_ident(), []
    for guard in reached or list(guards.values()):
        if guard.thread == thread and not guard.is_passive:
            found.append(guard)
    return found


def _is_of_this_pass(loss: Loss, guard: Guard) -> bool:
    """Whether a checked loss counts, though the backward pass does not start from it."""
    if loss.batch.value is None:
        return loss.node is None and not loss.passed_over
    return any(forward.batch is loss.batch for forward in guard.forwards())


def _zeros(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
