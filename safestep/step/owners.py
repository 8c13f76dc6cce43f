"""The earlier names of ``runtime[Models]``, ``runtime[Guards]`` and ``runtime[ThisThread]``."""

from __future__ import annotations

from typing import Any

from safestep.runtime import runtime
from safestep.step.guard import Guard, Guards, close_all
from safestep.step.model import GuardedModel, Models, ThisThread
from safestep.step.weak import ByIdentity, WeakList

__all__ = ["ByIdentity", "WeakList", "owners"]


class Owners:
    weights_are_ruined = False

    @property
    def here(self) -> ThisThread:
        return runtime[ThisThread]

    @property
    def guards(self) -> ByIdentity[Guard]:
        return runtime[Guards].by_optimizer

    @property
    def handles(self) -> ByIdentity[Any]:
        return runtime[Guards].by_accelerator

    @property
    def unguarded_optimizers(self) -> WeakList[Any]:
        return runtime[Guards].unguarded_optimizers

    @property
    def models(self) -> ByIdentity[GuardedModel]:
        return runtime[Models].by_module

    @property
    def submodules(self) -> ByIdentity[tuple[GuardedModel, str]]:
        return runtime[Models].submodules

    @property
    def wrappers(self) -> WeakList[Any]:
        return runtime[Models].wrappers

    @property
    def generation(self) -> int:
        return runtime[Models].generation

    def place_of(self, module: Any) -> tuple[GuardedModel, str] | None:
        return runtime[Models].place_of(module)

    def guards_here(self) -> list[Guard]:
        return runtime[Guards].here()

    def close_all(self) -> None:
        close_all()
        self.weights_are_ruined = False


owners = Owners()
