"""Checks for LayerDrop where ranks that skip different layers would mismatch collectives."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING

from safestep.doctor.findings import Problem
from safestep.doctor.job_setup import Setup

if TYPE_CHECKING:
    from torch import nn

FINDING = "layerdrop-diverges"


def check_layerdrop(setup: Setup) -> Iterator[Problem]:
    if setup.model is None or setup.ranks == 1:
        return
    for name, module in setup.model.named_modules():
        # What forward() reads says more than the config, which often has a setting nobody uses.
        forward = inspect.unwrap(type(module).forward)
        names_read = getattr(getattr(forward, "__code__", None), "co_names", ())
        rate = _drop_rate(module, names_read)
        if rate > 0 and (strategy := _strategy_at_risk(setup, module, names_read)):
            yield Problem(
                FINDING,
                "warning",
                f"{name or type(module).__name__} has LayerDrop {rate:g}. Under {strategy}, ranks "
                "with different random streams skip different layers, and the job hangs",
                "Set the config's layerdrop (or encoder_layerdrop and decoder_layerdrop) to 0.0 "
                "before the model is made.",
                {"module": name, "layerdrop": rate, "strategy": strategy},
            )
            return


def _drop_rate(module: nn.Module, names_read: tuple[str, ...]) -> float:
    for setting in names_read:
        if setting.endswith(("layerdrop", "layer_drop")):
            rate = getattr(module, setting, getattr(getattr(module, "config", None), setting, None))
            if isinstance(rate, int | float):
                return rate
    return 0.0


def _strategy_at_risk(setup: Setup, module: nn.Module, names_read: tuple[str, ...]) -> str | None:
    # Some models notice ZeRO-3 or FSDP, and then run every layer on every rank.
    if setup.fsdp:
        return None if "is_fsdp_managed_module" in names_read else "FSDP"
    if setup.zero is not None and setup.zero.stage == 3:
        noticed = "is_deepspeed_zero3_enabled" in names_read and setup.transformers_knows_zero3
        return None if noticed else "ZeRO stage 3"
    # The rest exchange gradients only.
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return None
    if setup.zero is not None:
        return f"ZeRO stage {setup.zero.stage}" if setup.zero.stage else None
    if getattr(setup.model, "find_unused_parameters", None) is False:
        return "DDP without find_unused_parameters"
    return None
