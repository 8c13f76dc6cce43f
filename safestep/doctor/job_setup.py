"""What is known about a job. A check whose input is missing finds nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

MAX_RANKS = 10**7


@dataclass(frozen=True)
class ZeroSettings:
    stage: int
    sub_group_size: int
    fp16: bool
    optimizer_device: str
    # The share of the optimizer's state that goes to that device.
    offload_ratio: float
    parameter_device: str
    # None when the script brings its own optimizer.
    optimizer: str | None


@dataclass(frozen=True, kw_only=True)
class Setup:
    model: nn.Module | None = None
    tokenizer: Any = None
    zero: ZeroSettings | None = None
    deepspeed_config: Mapping[str, Any] | None = None
    transformers_knows_zero3: bool = True
    fsdp: bool = False
    ranks: int | None = None
    # The same, if the user or a config has said so, and it is not just this machine's GPUs.
    stated_ranks: int | None = None
    local_ranks: int = 1
    # The size of the world group, in a job that is running.
    world_size: int | None = None
    # Whether ranks talk through NCCL, which needs shared memory, unlike gloo.
    nccl: bool = False
    # How many batches one rank's loader workers hold at a time.
    batches_in_flight: int = 0
    dataset_folders: tuple[str, ...] = ()
    silence: tuple[str, ...] = ()
