"""Takes one micro-batch out of a step, while its backward pass runs the usual collectives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from safestep.step.buffers import BufferSnapshot


class Dropper:
    def __init__(self, models: Iterable[nn.Module]) -> None:
        self.has_dropped = False
        self._models = list(models)
        self._buffers = BufferSnapshot(self._models)
        self._hooks: list[RemovableHandle] = []

    def begin_micro_batch(self) -> None:
        self._buffers.save()

    def drop_if_bad(self, loss: Tensor, size: Tensor) -> bool:
        """Read the loss. If it is not finite, replace what reaches each leaf with zeros.

        Scaling the loss by zero would not do: zero times a NaN activation is NaN.
        """
        self.stop()
        self.has_dropped = not math.isfinite(size)
        if self.has_dropped:
            # The graph knows FSDP's gathered parameters. The models know those behind a
            # reentrant checkpoint, whose graph does not exist yet.
            leaves = [node.variable for node in graph_nodes(loss) if hasattr(node, "variable")]
            leaves += [parameter for model in self._models for parameter in model.parameters()]
            unique = {id(leaf): leaf for leaf in leaves if leaf.requires_grad}
            self._hooks = [leaf.register_hook(_zeros) for leaf in unique.values()]
            self._buffers.restore()
        return self.has_dropped

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _zeros(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def graph_nodes(loss: Tensor) -> Iterator[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node
