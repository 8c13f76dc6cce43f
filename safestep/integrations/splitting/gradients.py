"""Adds the parts' gradients to a model's parameters, once each, without DDP seeing the parts.

Autograd gives a parameter its whole gradient at once. So after a backward pass has failed, each
parameter has either all of that pass's gradient, which DDP may have sent already, or none of it.
The parts then add only to those that have none, and DDP goes on from where it stopped.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safestep.integrations.splitting.parts import BatchPart, Splitter, free_memory
from safestep.integrations.splitting.rows import CannotSplit
from safestep.step import random_states
from safestep.step.graphs import graph_nodes, leaves_of
from safestep.step.memory_errors import is_out_of_memory

Gradients = list[Tensor | None]


class LateGradients(torch.autograd.Function):
    """A loss with a given value, whose backward pass calls a function and reaches each parameter.

    The function gets the loss's gradient, which has the loss scale and the accumulation's factor.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, compute: Callable[[Tensor], Gradients], *_: Any) -> Tensor:
        ctx.compute = compute
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        compute, ctx.compute = ctx.compute, None
        return None, None, *compute(gradients[0])


@contextlib.contextmanager
def noting_arrivals(parameters: list[Tensor]) -> Iterator[Counter[int]]:
    """The ids of those whose gradient is in place, and has been through DDP's hook, in order."""
    arrived: Counter[int] = Counter()

    def note(key: int, *_: Any) -> None:
        arrived[key] += 1

    # A node that nothing holds would be made anew, as for a reentrant checkpoint.
    with torch.enable_grad():
        nodes = {id(each): torch.autograd.graph.get_gradient_edge(each).node for each in parameters}
    handles = [node.register_hook(functools.partial(note, key)) for key, node in nodes.items()]
    try:
        yield arrived
    finally:
        for handle in handles:
            handle.remove()


class PartsBackward:
    """Runs the parts on twins of the parameters, which share their memory and have no hooks."""

    def __init__(
        self, module: nn.Module, splitter: Splitter, waiting: list[Tensor], trained: set[int]
    ) -> None:
        """``waiting`` lack the gradient. ``trained`` has the ids of all that optimizers hold."""
        self.parts_run = 0
        # In which the parameters have got the parts' gradients.
        self.orders: set[tuple[int, ...]] = set()
        self._module, self._splitter, self._waiting = module, splitter, waiting
        self._twins = {id(p): self._twin_of(p) for p in module.parameters() if p.requires_grad}
        self._originals = trained | self._twins.keys()
        # For the part that is running: whose gradient is thrown away, and how often each arrived.
        self._complete: set[int] = set()
        self._arrivals: Counter[int] = Counter()

    def run(self, parts: list[BatchPart], scale: Tensor) -> Gradients:
        """Returns what is still to be added to each waiting parameter's gradient."""
        # A parameter's own hooks must see the micro-batch's gradient, and see it once.
        direct = [each for each in self._waiting if not each._backward_hooks]
        for each in direct:
            self._twins[id(each)].grad = each.grad
        with self._twins_in_place():
            self._run(parts, scale, self._twins.keys() - set(map(id, self._waiting)))
        for each in direct:
            twin = self._twins[id(each)]
            each.grad, twin.grad = twin.grad, None
        return [self._twins[id(each)].grad for each in self._waiting]

    def _run(self, parts: list[BatchPart], scale: Tensor, complete: set[int]) -> None:
        for part in parts:
            if part.share and not self._fits(part, scale, complete):
                free_memory()
                arrived = complete | self._arrivals.keys()
                self._run(self._splitter.split_further(part), scale, arrived)

    def _fits(self, part: BatchPart, scale: Tensor, complete: set[int]) -> bool:
        self._complete, self._arrivals = complete, Counter()
        kept = {key: self._twins[key].grad for key in complete}
        for key in kept:
            self._twins[key].grad = None
        try:
            loss = self._forward(part)
            if not self._originals.isdisjoint(map(id, leaves_of(graph_nodes([loss])))):
                raise CannotSplit("the loss uses a parameter that it does not get from the model")
            loss.backward((scale * part.share).to(loss).reshape(loss.shape))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return False
        finally:
            for key, gradient in kept.items():
                self._twins[key].grad = gradient
        if any(self._arrivals[key] > 1 for key in complete):
            raise CannotSplit(
                "a reentrant checkpoint has left a shared parameter's gradient half done"
            )
        self.parts_run += 1
        self.orders.add(tuple(self._arrivals.elements()))
        return True

    def _forward(self, part: BatchPart) -> Tensor:
        micro_batch = self._splitter.micro_batch
        present = random_states.capture(device=micro_batch.device)
        random_states.restore(part.random_state, device=micro_batch.device)
        try:
            return micro_batch.compute(part.rows.copy())[0]
        finally:
            random_states.restore(present, device=micro_batch.device)

    def _twin_of(self, parameter: Tensor) -> nn.Parameter:
        twin = nn.Parameter(parameter.detach())
        vars(twin).update(vars(parameter))
        twin.register_post_accumulate_grad_hook(functools.partial(self._arrive, id(parameter)))
        return twin

    def _arrive(self, key: int, twin: Tensor) -> None:
        self._arrivals[key] += 1
        if key in self._complete:
            twin.grad = None

    @contextlib.contextmanager
    def _twins_in_place(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module in self._module.modules():
                for name, parameter in list(module._parameters.items()):
                    if id(parameter) in self._twins:
                        undo.callback(module._parameters.__setitem__, name, parameter)
                        module._parameters[name] = self._twins[id(parameter)]
            yield

    def release(self) -> None:
        """The twins' hooks refer to this object, in a cycle that would hold on to gradients."""
        self._twins.clear()
