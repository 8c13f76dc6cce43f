"""Checks the top level of a DeepSpeed config: its batch sizes, and keys that have no effect."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safestep.doctor.findings import Problem
from safestep.doctor.job_setup import Setup
from safestep.text import list_some

TOTAL, MICRO_BATCH = "train_batch_size", "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
_MISMATCH, _LARGEST_SIZE = "batch-size-mismatch", 2**63
# With any of these, there are fewer data-parallel ranks than ranks.
_MODEL_PARALLEL_KEYS = ("tensor_parallel", "sequence_parallel_size", "pipeline")

# Keys that people put at the top level, and where DeepSpeed looks for that setting.
_RIGHT_PLACES = {
    **dict.fromkeys(
        ("max_grad_norm", "clip_grad_norm", "gradient_clip_val", "grad_clip"), "gradient_clipping"
    ),
    **dict.fromkeys(("per_device_train_batch_size", "micro_batch_size"), MICRO_BATCH),
    **dict.fromkeys(("lr", "learning_rate"), "optimizer.params.lr"),
    **dict.fromkeys(("stage", "zero_stage"), "zero_optimization.stage"),
    **{key: f"optimizer.params.{key}" for key in ("weight_decay", "betas", "eps")},
    **{key: f"fp16.{key}" for key in ("loss_scale", "loss_scale_window", "initial_scale_power")},
    "warmup_steps": "scheduler.params.warmup_num_steps",
}
# The usual ones. Any other is looked for in the installed DeepSpeed's source.
_COMMON_KEYS = (
    *(TOTAL, MICRO_BATCH, ACCUMULATION, "gradient_clipping", "optimizer", "scheduler"),
    *("fp16", "bf16", "zero_optimization", "zero_allow_untested_optimizer"),
    *("activation_checkpointing", "steps_per_print", "wall_clock_breakdown"),
)
_MOST_KEYS_NAMED = 8
_QUOTED_WORD = re.compile(rb"""["'](\w+)["']""")


def check_batch_size(setup: Setup) -> Iterator[Problem]:
    """A running job needs no such check: DeepSpeed has refused its config before."""
    config = setup.deepspeed_config or {}
    keys = () if setup.world_size is not None else (TOTAL, MICRO_BATCH, ACCUMULATION)
    sizes = {key: config[key] for key in keys if config.get(key) not in (None, "auto")}
    for key, size in sizes.items():
        if not isinstance(size, int | float) or not 0 < size < _LARGEST_SIZE or size % 1:
            problem = f"{key} is {size!r:.60}, and DeepSpeed needs a whole number above 0"
            yield Problem(_MISMATCH, "error", problem, "Write one, without quotes.", {"key": key})
            return
    factors = {key: int(size) for key, size in sizes.items()}
    if (total := factors.pop(TOTAL, None)) is None:
        return
    if setup.stated_ranks and not any(map(config.get, _MODEL_PARALLEL_KEYS)):
        factors["ranks"] = setup.stated_ranks
    product, is_complete = math.prod(factors.values()), len(factors) == 3
    if total == product or (not is_complete and total % product == 0):
        return
    terms = " x ".join(f"{key} ({size})" for key, size in factors.items())
    fix = f'Remove {TOTAL}, or set it to "auto" under Trainer or Accelerate.'
    # A script may give DeepSpeed its own model-parallel groups, which no config shows.
    ranks = factors.get("ranks", 1)
    data_ranks, rest = divmod(total * ranks, product)
    may_be_right = is_complete and not rest and ranks % data_ranks == 0
    if may_be_right:
        fix += f" It is right only if model parallelism leaves {data_ranks} data-parallel ranks."
    yield Problem(
        _MISMATCH,
        "error",
        f"{TOTAL} is {total}, and DeepSpeed needs it to be {'a multiple of ' * (not is_complete)}"
        f"{terms} = {product}",
        fix,
        {TOTAL: total, **factors},
    )


def check_ignored_keys(setup: Setup) -> Iterator[Problem]:
    if not (config := setup.deepspeed_config):
        return
    unusual = [key for key in config if key not in _COMMON_KEYS and not _is_comment(key)]
    places = _RIGHT_PLACES | _zero_options() if unusual else {}
    moved = {key: places[key] for key in unusual if key in places}
    # A script may keep options of its own there, so a running job hears only of a lost setting.
    moved = {key: place for key, place in moved.items() if not _has(config, place)}
    is_running = setup.world_size is not None
    unknown = [] if is_running else _absent_from_source([k for k in unusual if k not in places])
    for key in unknown:
        moved.update((key, near) for near in difflib.get_close_matches(key, _COMMON_KEYS, 1, 0.8))
    if not (keys := [key for key in unusual if key in moved or key in unknown]):
        return
    advice = [f"{moved[key]} for {key!r:.60}" for key in keys if key in moved]
    yield Problem(
        "config-key-ignored",
        "warning",
        "DeepSpeed ignores these keys at the top level of its config: "
        + list_some([f"{key!r:.60}" for key in keys], _MOST_KEYS_NAMED),
        f"Use {list_some(advice, _MOST_KEYS_NAMED)}."
        if advice
        else "Remove them, unless the script itself reads them.",
        {"keys": keys},
    )


def _is_comment(key: Any) -> bool:
    """JSON has no comments, so people write them as keys."""
    return not isinstance(key, str) or key.startswith(("_", "#", "//", "$")) or "comment" in key


def _has(config: Any, place: str) -> bool:
    for key in place.split("."):
        if not isinstance(config, Mapping) or key not in config:
            return False
        config = config[key]
    return True


def _zero_options() -> dict[str, str]:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    # The name depends on pydantic's major version.
    fields = getattr(DeepSpeedZeroConfig, "model_fields", None) or DeepSpeedZeroConfig.__fields__
    names = [*fields, *(field.alias for field in fields.values() if field.alias)]
    return {name: f"zero_optimization.{name}" for name in names}


def _absent_from_source(keys: list[str]) -> list[str]:
    """DeepSpeed has no list of its keys, but it cannot read one that its source never spells."""
    import deepspeed

    paths = Path(deepspeed.__file__).parent.rglob("*.py") if keys else ()
    spelled = {word for path in paths for word in _QUOTED_WORD.findall(path.read_bytes())}
    return [key for key in keys if key.encode(errors="replace") not in spelled]
