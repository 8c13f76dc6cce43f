"""A model loaded in float16, whose first AdamW update makes its weights NaN."""

from __future__ import annotations

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from safestep.cli.demos.stage import Performance, say

TITLE = "An update that makes float16 weights NaN, from finite gradients"
NEEDS = ()
STEPS, CHECKPOINT = 5, Path("last.pt")


def play() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 64)).half()
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    is_first = dist.get_rank() == 0
    if is_first:
        torch.save(model.state_dict(), CHECKPOINT)
    try:
        for step in range(STEPS):
            tokens = torch.arange(8) + 8 * step + dist.get_rank()
            nn.functional.cross_entropy(wrapped(tokens).float(), tokens + 1).backward()
            optimizer.step()
            optimizer.zero_grad()
        if is_first:
            torch.save(model.state_dict(), CHECKPOINT)
    finally:
        if is_first:
            saved = torch.cat([each.flatten() for each in torch.load(CHECKPOINT).values()])
            say(f"NaN weights in {CHECKPOINT}: {int(saved.isnan().sum())} of {len(saved)}")


def summarize(performance: Performance) -> str:
    return performance.with_exit_codes(performance.messages() + performance.said())
