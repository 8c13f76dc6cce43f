"""A DeepSpeed ZeRO-2 loop. Run: deepspeed --num_gpus 2 examples/with_deepspeed.py"""

import deepspeed
import torch

import safestep

model = torch.nn.Linear(4, 1)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.1),
    config={
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 4096},
    },
)
engine = safestep.wrap_engine(engine)

batches = torch.randn(10, 8, 4, device=engine.device)
if engine.global_rank == 1:
    batches[2, 5] = torch.nan

for batch in batches:
    loss = (engine(batch) - 1).square().mean()
    engine.backward(loss)
    engine.step()

print(f"final loss {loss.item():.3f}")
