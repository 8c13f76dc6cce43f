"""An Accelerate loop that saves on SIGTERM, and goes on when it is run again.

Run: torchrun --nproc-per-node 2 examples/stopping_accelerate.py
"""

import os
import sys

import torch
from accelerate import Accelerator

import safestep

safestep.patch_all(recover=True)

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.001))

done = 0
if path := safestep.latest_checkpoint("checkpoints"):
    accelerator.load_state(path)
    done = int(path.rpartition("-")[2])

for step in range(done + 1, int(os.environ.get("STEPS", 10_000)) + 1):
    # The step fixes the data.
    torch.manual_seed(step * accelerator.num_processes + accelerator.process_index)
    accelerator.backward((model(torch.randn(8, 4)) - 1).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if safestep.should_stop():
        accelerator.save_state(f"checkpoints/step-{step}")
        accelerator.wait_for_everyone()  # a launcher ends all ranks once one has exited
        sys.exit(75)

print(f"final bias {accelerator.unwrap_model(model).bias.item()}")
