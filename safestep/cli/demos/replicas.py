"""The loss is computed on the unwrapped model, so DDP never averages the gradients."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import nn

from safestep.cli.demos.stage import Performance, say

TITLE = "A forward pass that bypasses DDP, so that each rank trains its own copy"
NEEDS = ()
STEPS = 20


def play() -> None:
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for _ in range(STEPS):
        inputs, targets = torch.randn(4, 8), torch.randn(4, 1)
        nn.functional.mse_loss(model.module(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    own = model.module.weight.detach()
    both = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(both, own)
    if dist.get_rank() == 0:
        say(f"largest gap between the ranks' weights: {(both[0] - both[1]).abs().max():.2f}")


def summarize(performance: Performance) -> str:
    return performance.with_exit_codes(performance.messages() + performance.said())
