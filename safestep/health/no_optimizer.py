"""Parameters that get gradients, and that no optimizer holds."""

from __future__ import annotations

import weakref
from typing import Any

from safestep.backends.optimizers import parameters_of
from safestep.events import notices
from safestep.health.check import Check, Measurements, Moment
from safestep.health.findings import Finding, list_names
from safestep.health.tensors import checksums, local_part, named_parameters, trained_parameters
from safestep.step.model import GuardedModel
from safestep.step.owners import owners

# The update at which each model was last looked at. One of its optimizers looks for them all.
_last_looks: weakref.WeakKeyDictionary[GuardedModel, int] = weakref.WeakKeyDictionary()


class NoOptimizer(Check):
    observes_updates = False

    def __init__(self) -> None:
        self._earlier: dict[str, int] = {}

    def measure(self, moment: Moment) -> Any:
        """Only those that stood still since the last checkup: a script may update by hand."""
        if not trained_parameters(moment.guard):
            return None
        model, *others = moment.guard.models
        if not others:
            if _last_looks.get(model) == moment.updates:
                return None
            _last_looks[model] = moment.updates
        held = {id(p) for guard in owners.guards.values() for p in trained_parameters(guard)}
        held.update(id(p) for each in owners.unguarded_optimizers for p in parameters_of(each))
        left_out = {
            name: values
            for name, each in named_parameters(moment.guard).items()
            if id(each) not in held and each.requires_grad and each.is_leaf
            if each.grad is not None and (values := local_part(each)) is not None
        }
        earlier, self._earlier = self._earlier, checksums(left_out)
        return [name for name, now in self._earlier.items() if earlier.get(name) == now]

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        names = next(filter(None, measurements.values()), None)
        if not names:
            return None
        text = (
            f"no optimizer holds {list_names(names)}, which get gradients and do not change.\n"
            "  Make the optimizer after the last change to the model. If they are meant to stay "
            "as they are, freeze them with requires_grad_(False)."
        )
        return Finding(notices.NO_OPTIMIZER, text, details={"parameter": names[0]})
