"""Gives the names and the cure for two errors of DDP's, which number the parameters."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from safestep import job
from safestep.backends.wrappers import wrappers_of
from safestep.events import notices
from safestep.health.check import NEVER, Check, Finding, list_names
from safestep.runtime import runtime
from safestep.step.graphs import graph_nodes
from safestep.step.guard import Guard
from safestep.step.model import Models
from safestep.step.names import plain_name

_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+:([ \d]+)(\.\.\.)?")
_READY_TWICE = re.compile(r"Parameter at index (\d+) .*has been marked as ready twice")

# How each framework sets DDP's find_unused_parameters.
_PLAIN_SETTING = "find_unused_parameters={} in DistributedDataParallel"
_SETTINGS = {
    "Trainer": "ddp_find_unused_parameters={} in TrainingArguments",
    "Accelerate": "DistributedDataParallelKwargs(find_unused_parameters={}) in kwargs_handlers",
    "Lightning": "strategy=DDPStrategy(find_unused_parameters={})",
}


class UnusedParameters(Check):
    due_at = NEVER

    def explain(self, guard: Guard, error: Exception, roots: Sequence[Tensor]) -> Finding | None:
        if not (found := _UNUSED.search(str(error))):
            return None
        ddp = _only_ddp([each for model in guard.models for each in wrappers_of(model)])
        if ddp is None:
            return None
        names = _names_at(ddp, found[1].split())
        which = list_names(names) if names else "some parameters"
        which += ", among others" * bool(names and found[2])
        if ddp.find_unused_parameters:
            fix = "Use in the loss every output of the model that depends on them, or freeze them."
        else:
            fix = (
                "If the loss never uses them, remove them, or call requires_grad_(False) before "
                f"DDP wraps the model. If only some steps use them, set {_setting(guard, True)}."
            )
        text = (
            f"DDP fails because the last backward pass on rank {job.rank()} gave no gradient to "
            f"{which}.\n  {fix}"
        )
        return Finding(notices.DDP_UNUSED_PARAMETERS, text, [job.rank()], _details(names))


class ReadyTwice(Check):
    due_at = NEVER

    def explain(self, guard: Guard, error: Exception, roots: Sequence[Tensor]) -> Finding | None:
        if not (found := _READY_TWICE.search(str(error))):
            return None
        # A backward pass may go through several wrappers, and the error does not say whose it is.
        ddp = _only_ddp(list(runtime[Models].wrappers))
        names = [] if ddp is None else _names_at(ddp, [found[1]])
        searches = ddp is not None and ddp.find_unused_parameters
        if any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(roots)):
            fix = "The model uses reentrant gradient checkpointing"
            fix += ", which clashes with DDP's search for unused parameters" * searches
            fix += (
                ". Pass use_reentrant=False to checkpoint(), or in gradient_checkpointing_kwargs."
            )
            fix += f" Or set {_setting(guard, False)}, if each layer runs only once." * searches
        elif searches:
            fix = (
                "That happens when the loss uses a parameter outside the model's forward(), so "
                f"that DDP takes it for unused. Use it within forward(), or set "
                f"{_setting(guard, False)}."
            )
        else:
            fix = "If every step runs the same layers, DDP's static_graph=True allows that."
        which = names[0] if names else "a parameter"
        text = f"DDP fails because it marked the gradient of {which} as ready twice.\n  {fix}"
        return Finding(notices.DDP_READY_TWICE, text, [job.rank()], _details(names))


def _only_ddp(wrappers: list[Any]) -> DistributedDataParallel | None:
    found = [each for each in wrappers if isinstance(each, DistributedDataParallel)]
    return found[0] if len(found) == 1 else None


def _names_at(ddp: Any, indices: list[str]) -> list[str]:
    """DDP numbers the parameters that needed gradients when it was made."""
    named = [
        (name, parameter)
        for name, parameter in ddp.module.named_parameters()
        if name not in ddp.parameters_to_ignore
    ]
    recorded = ddp._get_ddp_logging_data()
    # The script may have frozen some since then.
    for listed in ([each for each in named if each[1].requires_grad], named):
        size = sum(parameter.numel() * parameter.element_size() for _, parameter in listed)
        if (len(listed), size) == (
            recorded["num_parameter_tensors"],
            recorded["total_parameter_size_bytes"],
        ):
            return [plain_name(listed[int(index)][0]) for index in indices]
    return []


def _setting(guard: Guard, value: bool) -> str:
    return _SETTINGS.get(guard.adapter.name, _PLAIN_SETTING).format(value)


def _details(names: list[str]) -> dict[str, Any]:
    return {"parameter": names[0]} if names else {}
