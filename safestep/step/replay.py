"""Runs a bad micro-batch again, to name the module where values first stopped being finite."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safestep.step import random_states
from safestep.step.batches import tensors_in
from safestep.step.graphs import graph_nodes, leaves_of
from safestep.step.names import plain_name


class RandomState:
    """Every random stream that a forward pass may draw from."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._state = device, random_states.capture(device=device)

    def rerun(self, function: Callable[[], Tensor]) -> Tensor:
        """Call ``function`` with this state, and leave the streams where they were."""
        present = random_states.capture(device=self._device)
        random_states.restore(self._state, device=self._device)
        try:
            return function()
        finally:
            random_states.restore(present, device=self._device)


def locate(model: nn.Module, compute_loss: Callable[[], Tensor], backward: bool) -> str | None:
    """Say what first went non-finite, or ``None``. It never touches ``.grad``."""
    tracer = _Tracer()
    with tracer.attached(model), torch.set_grad_enabled(backward):
        loss = compute_loss()
    if tracer.finding is None and not _is_finite(loss):
        tracer.finding = "the loss, computed from finite module outputs"
    # Also with a finding in hand: the other ranks' backward passes may hold collectives.
    if backward and loss.grad_fn is not None:
        tracer.trace_backward(loss)
    return tracer.finding


class _Tracer:
    def __init__(self) -> None:
        self.finding: str | None = None
        self._entered: list[int] = []
        # Autograd numbers its nodes as it makes them: each call's range, innermost first.
        self._calls: list[tuple[range, str]] = []

    @contextlib.contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):
                    continue
                name = f"{plain_name(path) or 'the model'} ({type(module).__name__})"
                leave = functools.partial(self._leave, name)
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._entered.append(torch._C._autograd._get_sequence_nr())

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._calls.append(
            (range(self._entered.pop(), torch._C._autograd._get_sequence_nr()), name)
        )
        if self.finding is None and not _is_finite(output):
            cause = "" if _is_finite(args) else ", whose input was not finite either"
            self.finding = f"the output of {name}{cause}"

    def trace_backward(self, loss: Tensor) -> None:
        nodes = list(graph_nodes([loss]))
        for node in nodes:
            node.register_hook(functools.partial(self._inspect, node.name(), node._sequence_nr()))
        torch.autograd.grad(loss.sum(), list(leaves_of(nodes)), allow_unused=True)

    def _inspect(self, operation: str, number: int, produced: Any, received: Any) -> None:
        if self.finding is None and not _is_finite(produced):
            owner = next((name for made, name in self._calls if number in made), "the loss")
            self.finding = f"the backward of {owner}, in {operation}"


def _is_finite(value: Any) -> bool:
    tensors = (tensor for _, tensor in tensors_in(value) if tensor.is_floating_point())
    return all(tensor.isfinite().all() for tensor in tensors)
