"""In a plain DDP loop, one rank skips a batch on its own."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from safestep.cli.demos.stage import Performance, describe_hang, hang_after

STEPS, FAULTY_STEP, PATIENCE_S = 8, 3, 15
TITLE = f"A plain DDP loop: rank 1 does `continue` at step {FAULTY_STEP} of {STEPS}"
NEEDS = ()


def play() -> None:
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    for step in range(1, STEPS + 1):
        hang_after(PATIENCE_S)
        loss = model(torch.randn(2, 4)).square().sum()
        if step == FAULTY_STEP and dist.get_rank() == 1:
            continue
        loss.backward()
    dist.barrier()


def summarize(performance: Performance) -> str:
    if None in performance.exit_codes and not performance.messages():
        return describe_hang(PATIENCE_S)
    return performance.with_exit_codes(performance.messages())
