"""What a ``Handle`` is given. New adapters subclass ``step.guard.Adapter``."""

from __future__ import annotations

from typing import Any

from safestep.step.decision import Action
from safestep.step.guard import Facts

__all__ = ["Adapter", "Facts"]


class Adapter:
    name = "PyTorch"
    runs_forward = can_replay = is_implicit = False
    records_losses = True

    def facts(self) -> Facts:
        return Facts()

    def step_number(self) -> int | None:
        return None

    def on_step(self, optimizer: Any, action: Action) -> None:
        pass

    def save_checkpoint(self) -> str | None:
        return None
