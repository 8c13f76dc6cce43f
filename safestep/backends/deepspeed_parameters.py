"""Which of a DeepSpeed engine's parameters are trained, and which are equal on several ranks."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safestep.backends.deepspeed_engine import is_engine
from safestep.backends.optimizers import OptimizerBackend
from safestep.runtime import runtime
from safestep.step.guard import Guard, Guards

# These take steps of their own on each rank, and agree only now and then.
_LOCAL_OPTIMIZERS = ("ZeroOneAdam", "OnebitAdam", "OnebitLamb")


def engine_of(guard: Guard) -> Any:
    """``None`` for a torch optimizer's guard."""
    if isinstance(guard.backend, OptimizerBackend):
        return None  # without a search through all guards, of which there may be hundreds
    known = runtime[Guards].by_optimizer
    owner = next((each for each in known.keys() if known.get(each) is guard), None)  # noqa: SIM118
    return owner if is_engine(owner) else None


def optimized_parameters(engine: Any) -> list[Tensor]:
    """Under ZeRO and with 16 bits, ``param_groups`` holds flat copies in their place."""
    optimizer = engine.optimizer
    for name in ("bit16_groups", "bf16_groups", "fp16_groups"):
        if groups := getattr(optimizer, name, None):
            return [parameter for group in groups for parameter in group]
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def replica_group(engine: Any) -> Any:
    """The ranks whose weights should be equal, or ``None`` if there are no others."""
    is_local = type(engine.basic_optimizer).__name__ in _LOCAL_OPTIMIZERS
    if engine.zero_optimization_stage() == 3 or is_local or not engine.enable_backward_allreduce:
        return None
    return engine.data_parallel_group if engine.dp_world_size > 1 else None


def is_replicated(parameter: Tensor) -> bool:
    """It is neither an expert's, nor a shard of an ``OptimizedLinear``."""
    return getattr(parameter, "allreduce", True) and not hasattr(parameter, "ds_optim_param")
