"""A plain DDP loop. Run: torchrun --nproc-per-node 2 examples/with_pytorch.py"""

import torch
import torch.distributed as dist

import safestep

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
guard = safestep.protect(model, optimizer, scheduler)

batches = torch.randn(10, 8, 4)
if dist.get_rank() == 1:
    batches[2, 5] = torch.nan

for batch in batches:
    loss = (model(batch) - 1).square().mean()
    guard.check(loss).backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()

print(f"final loss {loss.item():.3f}")
dist.destroy_process_group()
