"""``on_out_of_memory`` under Lightning: runs ``training_step`` on parts, and logs once for all."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from safestep.integrations.out_of_memory import MemoryGuard, Outcome
from safestep.integrations.splitting.rows import CannotSplit
from safestep.patches import wrap_method
from safestep.step.guard import Adapter
from safestep.trees import has_type, value_in

COLLECTIVES = ("all_gather", "reduce", "broadcast", "barrier")
_OUTPUT, _LOGGED = "output", "logged"


class LightningMemory:
    def __init__(self, trainer: Any, adapter: Adapter, guard: MemoryGuard) -> None:
        self._trainer, self._module, self._guard = trainer, trainer.lightning_module, guard
        # The names that this batch has logged. With sync_dist, each was a collective.
        self._logged: set[str] = set()
        # The other arguments of each name that a part has logged.
        self._log_arguments: dict[str, tuple[Any, dict[str, Any]]] = {}
        self._other_outputs: list[Any] = []
        if adapter.policy.on_out_of_memory == "split":
            adapter.wrap(self._module, "log", self._log)

    def training_step(self, step: Any, args: Any, kwargs: Any) -> tuple[bool, Any]:
        """Whether there is an output, and that output. Without one, the step will be skipped."""
        is_automatic = self._module.automatic_optimization
        compute = functools.partial(self._run_part, step, args[1:], kwargs)
        self._logged, self._other_outputs = set(), []
        output = self._guard.forward(
            lambda: step(*args, **kwargs),
            args[0] if args else None,
            compute if is_automatic and args else None,
        )
        if type(output) is Outcome:
            return output.loss is not None, None if output.loss is None else self._joined(output)
        if is_automatic and type(output) is dict and "loss" in output:
            self._other_outputs = list(output.values())
            return True, output | {"loss": self._guard.watched(output["loss"])}
        return True, self._guard.watched(output) if is_automatic else output

    def backward(self, run: Callable[[Tensor], Any], loss: Tensor) -> Any:
        others, self._other_outputs = self._other_outputs, []
        return self._guard.backward(run, loss, others)

    def gradient_order(self) -> list[Tensor] | None:
        return self._guard.gradient_order()

    def _log(self, method: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        result = method(name, *args, **kwargs)
        self._logged.add(name)
        return result

    def _run_part(
        self, step: Any, args: Any, kwargs: Any, batch: Any
    ) -> tuple[Any, dict[Any, Any]]:
        trainer, extras = self._trainer, dict[Any, Any]()

        def log(_: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            extras[_LOGGED, name] = value
            self._log_arguments[name] = args, kwargs

        with contextlib.ExitStack() as undo:
            undo.callback(wrap_method(self._module, "log", log))
            for name in COLLECTIVES if trainer.world_size > 1 else ():
                undo.callback(wrap_method(trainer.strategy, name, _refuse_collective))
            undo.enter_context(trainer.precision_plugin.train_step_context())
            output = step(batch, *args, **kwargs)
        if has_type(output, Tensor):
            return output, extras
        if value_in(output, "loss") is None:
            raise CannotSplit("training_step returns no loss for a part of it")
        extras |= {(_OUTPUT, key): value for key, value in output.items()}
        return output["loss"], extras

    def _joined(self, outcome: Outcome) -> Any:
        """Makes the calls of ``log`` that the failed pass did not get to."""
        output = {}
        for (kind, name), value in outcome.extras.items():
            if kind == _OUTPUT:
                output[name] = value
            elif name not in self._logged:
                args, kwargs = self._log_arguments[name]
                self._module.log(name, value, *args, **kwargs | {"batch_size": outcome.rows})
        return output | {"loss": outcome.loss} if output else outcome.loss


def _refuse_collective(*_: Any, **__: Any) -> NoReturn:
    """Not ``HasCollective``: before these the ranks ask whether one has left, so a skip works."""
    raise CannotSplit("training_step has a collective, which all ranks must call once")
