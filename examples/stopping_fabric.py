"""A Fabric loop that saves on SIGTERM, and goes on when it is run again.

Run: torchrun --nproc-per-node 2 examples/stopping_fabric.py
"""

import os
import sys

import torch
from lightning.fabric import Fabric

import safestep

safestep.patch_all(recover=True)

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.001))

state = {"model": model, "optimizer": optimizer, "step": 0}
if path := safestep.latest_checkpoint("checkpoints"):
    fabric.load(path, state)

for step in range(state["step"] + 1, int(os.environ.get("STEPS", 10_000)) + 1):
    torch.manual_seed(step * fabric.world_size + fabric.global_rank)  # the step fixes the data
    fabric.backward((model(torch.randn(8, 4)) - 1).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if safestep.should_stop():
        fabric.save(f"checkpoints/step-{step}.ckpt", {**state, "step": step})
        sys.exit(75)

print(f"final bias {model.bias.item()}")
