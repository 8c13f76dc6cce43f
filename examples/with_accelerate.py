"""An Accelerate loop. Run: torchrun --nproc-per-node 2 examples/with_accelerate.py"""

import torch
from accelerate import Accelerator

import safestep

safestep.patch_all()

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
model, optimizer = accelerator.prepare(model, optimizer)

batches = torch.randn(20, 8, 4)
if accelerator.process_index == 1:
    batches[4, 5] = torch.nan

for batch in batches:
    with accelerator.accumulate(model):
        loss = (model(batch) - 1).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

print(f"final loss {loss.item():.3f}")
