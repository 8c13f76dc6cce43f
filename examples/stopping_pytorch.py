"""A plain DDP loop that saves on SIGTERM, and goes on when it is run again.

Run: torchrun --nproc-per-node 2 examples/stopping_pytorch.py
"""

import os
import sys

import torch
import torch.distributed as dist

import safestep

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
guard = safestep.protect(model, optimizer, policy=safestep.Policy(recover=True))

done = 0
if path := safestep.latest_checkpoint("checkpoints"):
    saved = torch.load(path, weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]

for step in range(done + 1, int(os.environ.get("STEPS", 10_000)) + 1):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())  # the step fixes the data
    loss = (model(torch.randn(8, 4)) - 1).square().mean()
    guard.check(loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    if safestep.should_stop():
        if dist.get_rank() == 0:
            os.makedirs("checkpoints", exist_ok=True)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "step": step}, f"checkpoints/step-{step}.pt")
        dist.barrier()  # a launcher ends all ranks once one has exited
        sys.exit(75)

print(f"final bias {model.module.bias.item()}")
dist.destroy_process_group()
