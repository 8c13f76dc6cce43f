"""Checks what DeepSpeed's ZeRO will allocate: optimizer buffers, and host memory for offload."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safestep.doctor.findings import Problem, Severity
from safestep.doctor.host import memory_limit
from safestep.doctor.job_setup import Setup, ZeroSettings
from safestep.text import describe_bytes

if TYPE_CHECKING:
    from torch import nn

_INT32_OVERFLOW = 2**31
# An optimizer's name in a config, and the CUDA op that DeepSpeed runs for it.
_FUSED_OPS = {"adam": "adam", "adamw": "adam", "lion": "lion"}
_HALF_PRECISION_BYTES = 2


def zero_settings(config: Mapping[str, Any]) -> ZeroSettings:
    """Interpret a config with DeepSpeed's own parser, whose errors pass through."""
    from deepspeed.runtime.zero.config import get_zero_config
    from deepspeed.utils import logger

    config = _without_auto(config)
    # It would repeat its warnings about deprecated keys.
    was_disabled, logger.disabled = logger.disabled, True
    try:
        zero = get_zero_config(config)
    finally:
        logger.disabled = was_disabled
    section = config.get("optimizer") or {}
    optimizer = section["type"].lower() if "type" in section else None
    if (section.get("params") or {}).get("torch_adam"):
        optimizer = "torch_adam"
    return ZeroSettings(
        stage=int(zero.stage),
        sub_group_size=int(zero.sub_group_size),
        fp16=bool((config.get("fp16") or {}).get("enabled")),
        optimizer_device=_device(zero.offload_optimizer) if zero.stage else "none",
        offload_ratio=getattr(zero.offload_optimizer, "ratio", 1.0) if zero.stage == 3 else 1.0,
        parameter_device=_device(zero.offload_param) if zero.stage == 3 else "none",
        optimizer=optimizer,
    )


def _without_auto(section: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, Mapping) else value
        for key, value in section.items()
        if value != "auto"
    }


def _device(offload: Any) -> str:
    return "none" if offload is None else getattr(offload.device, "value", offload.device)


def parameter_sizes(model: nn.Module, *, trainable: bool) -> list[int]:
    """Whole sizes, also of parameters that ZeRO-3 has partitioned."""
    return [
        getattr(parameter, "ds_numel", parameter.numel())
        for parameter in model.parameters()
        if parameter.requires_grad == trainable
    ]


def largest_buffer(sizes: list[int], ranks: int, zero: ZeroSettings) -> int:
    """Elements in the longest tensor that one rank's optimizer gets, with one parameter group."""
    if zero.stage == 0:
        return sum(sizes) if zero.fp16 else max(sizes, default=0)
    if zero.stage < 3:
        return math.ceil(sum(sizes) / ranks)
    # A sub-group is closed by the parameter that takes it to sub_group_size, or past it.
    largest = current = 0
    for size in sizes:
        current += math.ceil(size / ranks)
        largest = max(largest, current)
        if current >= zero.sub_group_size:
            current = 0
    return largest


def kernel_overflows(op: str) -> bool | None:
    """Whether the installed DeepSpeed's CUDA op holds sizes in 32 bits. None: no source found."""
    import deepspeed

    header = Path(deepspeed.__file__).parent / "ops" / "csrc" / op / "multi_tensor_apply.cuh"
    if not header.is_file():
        return None
    return re.search(r"\bint\s+sizes\[", header.read_text(encoding="utf-8")) is not None


def check_optimizer_buffer(setup: Setup) -> Iterator[Problem]:
    zero, ranks = setup.zero, setup.ranks
    if zero is None or ranks is None or setup.model is None:
        return
    sizes = parameter_sizes(setup.model, trainable=True)
    elements = largest_buffer(sizes, ranks, zero)
    if elements < _INT32_OVERFLOW or (verdict := _judge_long_buffer(zero)) is None:
        return
    severity, consequence = verdict
    fix = "Use more ranks, ZeRO stage 3, or one of torch's optimizers."
    if zero.stage == 3 and zero.sub_group_size > 1e9:
        fix = f"Set sub_group_size to 1e9; it is {zero.sub_group_size:.3g}."
    elif zero.stage == 3:
        fix = "Use a smaller sub_group_size, or more ranks."
    yield Problem(
        "optimizer-buffer-too-large",
        severity,
        f"each rank's optimizer gets a buffer of {elements:,} elements, which is 2^31 or more "
        f"({sum(sizes):,} trained parameters, ZeRO stage {zero.stage}, world size {ranks}). "
        + consequence,
        fix,
        {"elements": elements, "parameters": sum(sizes), "ranks": ranks, "stage": zero.stage},
    )


def _judge_long_buffer(zero: ZeroSettings) -> tuple[Severity, str] | None:
    import deepspeed

    release = f"DeepSpeed {deepspeed.__version__}"
    op = _FUSED_OPS.get(zero.optimizer or "adam")
    if op and zero.optimizer_device == "none":
        overflows = kernel_overflows(op)
        harm = "overflows there: an illegal memory access, or weights that never change"
        kernel = f"Fused{op.title()} in {release}"
        if overflows and zero.optimizer:
            return "error", f"{kernel} {harm}"
        if overflows is not False:
            return "warning", f"If the job uses {kernel}, that probably {harm}"
    if zero.stage == 3:
        return "warning", (
            f"No overflow is known for this optimizer in {release}, but it then needs "
            "temporary memory of that size, and any kernel with 32-bit sizes fails on it"
        )
    return None


def offload_bytes(model: nn.Module, zero: ZeroSettings, nodes: int) -> int:
    """Host memory on one node, by DeepSpeed's estimators and without their safety margin."""
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs

    trained = sum(parameter_sizes(model, trainable=True)) / nodes
    frozen = sum(parameter_sizes(model, trainable=False)) / nodes
    needed = 0.0
    if zero.optimizer_device == "cpu" and zero.stage == 3:
        needed, *_ = estimate_zero3_model_states_mem_needs(
            trained * zero.offload_ratio, 0, cpu_offload_params=False, additional_buffer_factor=1
        )
    elif zero.optimizer_device == "cpu":
        needed, _ = estimate_zero2_model_states_mem_needs(trained, additional_buffer_factor=1)
    if zero.parameter_device == "cpu":
        # The estimator counts these as well, but knows no frozen parameters.
        needed += (trained + frozen) * _HALF_PRECISION_BYTES
    return int(needed)


def check_offload_memory(setup: Setup) -> Iterator[Problem]:
    zero = setup.zero
    if zero is None or setup.ranks is None or setup.model is None:
        return
    if "cpu" not in (zero.optimizer_device, zero.parameter_device):
        return
    nodes = math.ceil(setup.ranks / setup.local_ranks)
    needed = offload_bytes(setup.model, zero, nodes)
    limit, source = memory_limit()
    if needed > limit:
        trained = sum(parameter_sizes(setup.model, trainable=True))
        yield Problem(
            "offload-exceeds-memory",
            "error",
            f"CPU offload needs about {describe_bytes(needed)} on each node ({trained:,} trained "
            f"parameters, node count {nodes}), and {source} is {describe_bytes(limit)}",
            f"Give each node {describe_bytes(1.5 * needed)}, which includes DeepSpeed's margin, "
            "use more nodes, or offload to NVMe.",
            {"needed_bytes": needed, "limit_bytes": limit, "nodes": nodes},
        )
