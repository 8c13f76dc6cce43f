"""Asks torch how code is being run, and walks autograd's graph, nearest nodes first."""

from __future__ import annotations

import enum
import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

_TRACING_MODES = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)
_MOST_NODES_SEARCHED = 2**14
_node_of = operator.attrgetter("grad_fn")


class Mode(enum.Enum):
    """How this thread's operations are being run."""

    EAGER = enum.auto()
    # By autograd's engine, as in a hook or a checkpoint's second forward pass.
    BACKWARD = enum.auto()
    # They are traced, transformed or captured, and will run again without us.
    RECORDED = enum.auto()


EAGER, BACKWARD, RECORDED = Mode


def current_mode() -> Mode:
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or (torch._C._len_torch_dispatch_stack() > 0 and any(map(_is_on, _TRACING_MODES)))
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    ):
        return RECORDED
    return EAGER if torch._C._current_graph_task_id() == -1 else BACKWARD


def is_in_backward() -> bool:
    """Cheaper than :func:`current_mode`, and true also while the pass is recorded."""
    return torch._C._current_graph_task_id() != -1


def graph_nodes(roots: Iterable[Tensor], no_older_than: int = 0) -> Iterator[Any]:
    seen, waiting = set(), deque(root.grad_fn for root in roots)
    while waiting:
        node = waiting.popleft()
        if node is not None and node not in seen and node._sequence_nr() >= no_older_than:
            seen.add(node)
            yield node
            waiting.extend(following for following, _ in node.next_functions)


def nearest_nodes(roots: list[Tensor], most: int) -> list[Any]:
    """The first of :func:`graph_nodes`. With fewer than ``most``, that is the whole graph."""
    nodes = list(dict.fromkeys(filter(None, map(_node_of, roots))))
    seen = {None, *nodes}
    for node in nodes:  # grows as it goes
        for following, _ in node.next_functions:
            if len(nodes) >= most:
                return nodes
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def leaves_of(nodes: Iterable[Any]) -> Iterator[Tensor]:
    return (node.variable for node in nodes if hasattr(node, "variable"))


def nodes_reached(roots: list[Tensor], wanted: set[int]) -> set[int]:
    """Which of the ``wanted`` nodes, by their numbers, a backward pass from ``roots`` runs.

    It looks only so far from the roots. A loss beyond that still shows in the gradients.
    """
    if len(wanted) == len(roots) == 1:  # the usual case: the loss is the root
        root = roots[0].grad_fn
        if root is not None and root._sequence_nr() in wanted:
            return wanted
    found: set[int] = set()
    nodes = graph_nodes(roots, min(wanted)) if wanted else ()
    for node in itertools.islice(nodes, _MOST_NODES_SEARCHED):
        found |= wanted & {node._sequence_nr()}
        if len(found) == len(wanted):
            break
    return found


def _is_on(mode: Any) -> bool:
    return torch._C._get_dispatch_mode(mode) is not None
