"""``on_out_of_memory`` under ZeRO 0, 1 and 2, whose forward pass has no collective."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from safestep import job
from safestep.backends.deepspeed_engine import config_of
from safestep.integrations.splitting.gradients import Gradients

# With these, the engine's own forward() computes, keeps state or communicates. Parts run past it.
_FORWARD_FEATURES = (
    *("torch_autocast", "amp", "compile", "wall_clock_breakdown", "flops_profiler", "autotuning"),
    *("progressive_layer_drop", "curriculum_learning", "data_efficiency", "compression_training"),
    *("eigenvalue", "hybrid_engine", "tensor_parallel", "expert_parallel"),
)


def engine_obstacle(engine: Any) -> str | None:
    if engine.zero_optimization_stage() == 3:
        return "ZeRO-3 has collectives throughout both passes"
    if engine.has_moe_layers or engine.mpu is not None:
        return "DeepSpeed's experts and model parallelism have collectives in the forward pass"
    config = config_of(engine) or {}
    for name in _FORWARD_FEATURES:
        if (value := config.get(name)) and (type(value) is not dict or value.get("enabled", True)):
            return f'a pass cannot be done again with "{name}" in DeepSpeed\'s config'
    return None


class EngineReductions:
    """Gives the engine a micro-batch's gradients as the other ranks' backward passes do.

    ZeRO fills its buckets with the gradients that arrive, as they arrive. No rank checks that
    another's bucket holds the same parameters.
    """

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self._order_matters = job.world_size() > 1 and engine.zero_optimization_stage() > 0
        # Of the first backward pass: the parameters' ids, once for each arrival.
        self._order: tuple[int, ...] = ()
        self._order_varies = False

    def note(self, arrivals: Counter[int]) -> None:
        order = tuple(arrivals.elements())
        self._order = self._order or order
        self._order_varies |= order != self._order

    def doubt(self) -> str | None:
        """Why it is not known what the other ranks will send."""
        if not self._order_matters:
            return None
        if not self._order:
            return "ZeRO needs the gradients in their usual order, which no pass has shown yet"
        if self._order_varies or len(set(self._order)) < len(self._order):
            return "ZeRO needs each gradient once and in one order, which this model does not keep"
        return None

    def is_usual(self, orders: set[tuple[int, ...]]) -> bool:
        return not self._order_matters or orders <= {self._order}

    def order(self) -> list[Tensor] | None:
        """None if any order will do, or if none is known."""
        if not self._order_matters or self.doubt():
            return None
        by_id = {id(each): each for each in self.engine.module.parameters()}
        return [by_id[key] for key in self._order if key in by_id]

    def as_output(self, loss: Tensor) -> Tensor:
        """New releases begin their backward pass in a hook that ``forward`` puts on its result."""
        attributes, module = vars(self.engine), self.engine.module
        attributes["module"] = nn.Identity()
        try:
            return self.engine.forward(input=loss)  # it may cast what is passed by position
        finally:
            attributes["module"] = module

    def send(self, parameters: list[Tensor], late: Gradients) -> None:
        """Within the engine's backward pass. Each call runs the hooks of one parameter.

        It empties ``late``, so that ZeRO-2 can free each gradient that it has sent.
        """
        by_id = dict(zip(map(id, parameters), late, strict=True))
        late.clear()
        for each in self.order() or parameters:
            if (gradient := by_id.pop(id(each))) is None:  # it has been added in place
                gradient, each.grad = each.grad, None
            if gradient is not None:
                torch.autograd.backward(each, gradient)
