"""Steps whose gradients the script has cleared without calling ``optimizer.step()``.

It may have its own check for NaN, or update the weights in another way. No other rank knows.
"""

from __future__ import annotations

import torch
from torch import Tensor

from safestep import job
from safestep.errors import SkipBudgetError
from safestep.events import Event, Show, emit, notices
from safestep.policy import Policy
from safestep.runtime import has_asked, log_dir_for
from safestep.step.faults import Cause
from safestep.step.history import MOST_STEPS_WITHOUT_AN_UPDATE
from safestep.step.step import Step

# So many steps may be left out before the first vote, and not show that none is coming.
_MOST_AT_THE_START = 100


class LeftOutSteps:
    """One optimizer's, since its last vote."""

    def __init__(self, model: str, optimizer: str) -> None:
        self._model, self._optimizer = model, optimizer
        self._steps = self._updates = 0
        # For each of the last steps without an update, its losses' total. They stay on the device.
        self._losses: list[Tensor] = []

    def count(self, step: Step, has_voted: bool, policy: Policy, device: torch.device) -> None:
        is_update = step.weights_have_changed()
        self._steps, self._updates = self._steps + 1, self._updates + is_update
        if self._updates == 2 or (not has_voted and self._steps == _MOST_AT_THE_START):
            text = (
                f"{self._model} gets gradients, and {self._optimizer}.step() is not called. "
                "Updates that are made in another way are not guarded."
            )
            emit(Event(text, notices.UNGUARDED))
        if is_update or step.is_shared() or (loss := step.loss_magnitude(device)) is None:
            self._losses = []
        else:
            self._count_loss(loss, policy)

    def _count_loss(self, loss: Tensor, policy: Policy) -> None:
        """The script's own check has the same limit as a loss scaler."""
        limit = max(MOST_STEPS_WITHOUT_AN_UPDATE, policy.max_consecutive_skips)
        losses = self._losses
        losses.append(loss)
        if len(losses) <= limit:
            return
        # One read for all of them. Those after the last finite loss still count.
        finite = torch.stack([each.to(loss) for each in losses]).isfinite().tolist()
        if any(finite):
            self._losses = losses[len(finite) - finite[::-1].index(True) :]
        else:
            self._losses = []
            _announce(len(losses), limit, self._optimizer, policy)


def _announce(count: int, limit: int, optimizer: str, policy: Policy) -> None:
    text = (
        f"{count} steps in a row made no update: the loss was not finite, and the script did not "
        f"call {optimizer}.step()."
    )
    # No rank may end the job alone.
    raises = job.world_size() == 1 and has_asked("max_consecutive_skips")
    if raises:
        text += f" To allow more than {limit}, set max_consecutive_skips higher."
    incident = {"kind": "step", "action": "raise" if raises else "warn", "cause": Cause.LOSS.value}
    show, log_dir = Show.NOWHERE if raises else Show.WARNING, log_dir_for(policy)
    emit(Event(text, once=not raises, show=show, incident=incident, log_dir=log_dir))
    if raises:
        raise SkipBudgetError(f"safestep: {text}")
