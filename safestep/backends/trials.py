"""Finds out whether an optimizer deals with non-finite gradients itself, by letting it try.

One with a loss scale of its own must see each overflow, or its scale never falls. So a step of an
optimizer that is not torch's is run even on such gradients, and is undone if that does harm. After
one such failure, its faulty steps are skipped without a trial.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from safestep import job
from safestep.backends.ddp import all_collectives
from safestep.backends.optimizers import (
    OptimizerBackend,
    OptimizerGradients,
    is_torchs_step,
    parameters_of,
)
from safestep.patches import keep_out_of_dynamo
from safestep.runtime import runtime
from safestep.step.gradients import Skipped, local_values
from safestep.step.model import ThisThread
from safestep.trees import every_value

# An optimizer that has survived so many trials needs no more copies.
_TRIALS_TO_TRUST = 3
# The copies go to the host, and all of its ranks together may take this share of free memory.
_SHARE_OF_MEMORY = 0.25


class OptimizerTrial:
    def __init__(
        self,
        backend: OptimizerBackend,
        optimizer: Any,
        update: Callable[[], Any],
        watch_steps: Callable[[type], object],
    ) -> None:
        self._backend, self._optimizer, self._update = backend, optimizer, update
        self._watch_steps = watch_steps
        self._snapshot: _Snapshot | None = None
        self.has_run = self.has_updated = False
        self.result: Any = None

    @keep_out_of_dynamo
    def update(self) -> Any:
        """An ordinary update, the first of which shows whether it runs collectives.

        If it does, there are no trials: one rank might raise while the others wait for it.
        """
        backend = self._backend
        if backend.has_counted_collectives or job.world_size() == 1:
            return self._update()
        before = all_collectives()
        result = self._update()
        backend.has_counted_collectives = True
        if all_collectives() != before and not backend.survived_trials:
            backend.survived_trials = None
        return result

    def is_possible(self) -> bool:
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        room = _SHARE_OF_MEMORY * psutil.virtual_memory().available / local_ranks
        return self._is_trusted() or _Snapshot(self._optimizer).size() <= room

    def run(self) -> bool:
        self.has_run = True
        if self._is_trusted():
            self.result, self.has_updated = self._update(), True
            return True
        try:
            self._snapshot = _Snapshot(self._optimizer).copy()
            with contextlib.ExitStack() as undo:
                self._watch(undo)
                self.result = self._update()
            self._stop_if_ruined()
        except (Exception, Skipped):
            return False
        self.has_updated = self._snapshot.has_changed(self._backend.parameters())
        self._backend.survived_trials = (self._backend.survived_trials or 0) + 1
        return True

    def undo(self) -> None:
        self._backend.survived_trials, self.result = None, None
        if self._snapshot is not None:
            self._snapshot.restore()

    def _is_trusted(self) -> bool:
        return (self._backend.survived_trials or 0) >= _TRIALS_TO_TRUST

    def _watch(self, undo: contextlib.ExitStack) -> None:
        """End a failing trial early, before an average of the weights, say, takes NaNs in."""
        optimizer = self._optimizer
        runtime[ThisThread].is_on_trial = True
        undo.callback(setattr, runtime[ThisThread], "is_on_trial", False)
        for base in type(optimizer).__mro__:
            if base is not torch.optim.Optimizer and is_torchs_step(vars(base).get("step")):
                self._watch_steps(base)
        if hooks := vars(optimizer).get("_optimizer_step_post_hooks"):
            first = undo.enter_context(optimizer.register_step_post_hook(self._stop_if_ruined))
            hooks.move_to_end(first.id, last=False)

    def _stop_if_ruined(self, *_: Any) -> None:
        assert self._snapshot is not None
        if self._snapshot.has_new_non_finite_values(_Snapshot(self._optimizer)):
            raise Skipped


def stop_trial_before(optimizer: Any, step: Any) -> None:
    """Call it when the optimizer on trial calls another ``step``, such as its base class's."""
    gradients = OptimizerGradients(parameters_of(optimizer)) if is_torchs_step(step) else None
    if gradients is not None and not gradients.has_finite_elements():
        raise Skipped


class _Snapshot:
    """What an optimizer holds: its attributes, its state, its weights, and inner optimizers."""

    def __init__(self, optimizer: Any) -> None:
        self._containers: dict[int, tuple[Any, Any]] = {}
        # Each tensor, and an alias of the values that it has now.
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._copies: dict[int, Tensor] = {}
        self._packages = {_package_of(kind) for kind in type(optimizer).__mro__}
        self._packages -= {"torch", "builtins"}
        for value in every_value(vars(optimizer), self._parts_of):
            if isinstance(value, Tensor):
                self._tensors[id(value)] = value, value.data
            elif isinstance(value, dict | list | deque):
                items = dict(value) if isinstance(value, dict) else list(value)
                self._containers[id(value)] = value, items

    def size(self) -> int:
        return sum(local_values(alias).nbytes for _, alias in self._tensors.values())

    def copy(self) -> _Snapshot:
        for key, (_, alias) in self._tensors.items():
            self._copies[key] = local_values(alias).to("cpu", copy=True)
        return self

    def has_changed(self, tensors: list[Tensor]) -> bool:
        pairs = ((local_values(each), self._copies.get(id(each))) for each in tensors)
        return any(old is None or not torch.equal(now.cpu(), old) for now, old in pairs)

    def has_new_non_finite_values(self, later: _Snapshot) -> bool:
        return any(
            _count_non_finite(alias) > _count_non_finite(self._copies.get(key))
            for key, (_, alias) in later._tensors.items()
        )

    def restore(self) -> None:
        for key, copy in self._copies.items():
            tensor, alias = self._tensors[key]
            local_values(alias).copy_(copy)
            if type(alias) is Tensor and alias.layout is torch.strided:
                tensor.data = alias
        for container, items in self._containers.values():
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(items)

    def _parts_of(self, value: Any) -> list[Any]:
        if isinstance(value, nn.Module):
            return [*value.parameters(), *value.buffers()]
        attributes = None if isinstance(value, Tensor) else getattr(value, "__dict__", None)
        if not isinstance(attributes, dict):
            return []
        # Such as an inner optimizer, or a preconditioner from the optimizer's own library.
        is_its_own = "param_groups" in attributes or _package_of(type(value)) in self._packages
        return [attributes] if is_its_own else []


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _count_non_finite(tensor: Tensor | None) -> int:
    values = None if tensor is None else local_values(tensor)
    if values is None or not values.is_floating_point() or values.element_size() == 1:
        return 0
    return values.numel() - int(values.isfinite().sum())
