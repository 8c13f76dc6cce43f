"""A DeepSpeed ZeRO-2 loop that saves on SIGTERM, and goes on when it is run again.

Run: deepspeed --num_gpus 2 examples/stopping_deepspeed.py
"""

import os
import sys

import deepspeed
import torch

import safestep

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.001),
    config={
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 4096},
    },
)
engine = safestep.wrap_engine(engine, policy=safestep.Policy(recover=True))

if path := safestep.latest_checkpoint("checkpoints"):
    engine.load_checkpoint(*os.path.split(path))

while engine.global_steps < int(os.environ.get("STEPS", 10_000)):
    # The step fixes the data.
    torch.manual_seed(engine.global_steps * engine.world_size + engine.global_rank)
    engine.backward((engine(torch.randn(8, 4, device=engine.device)) - 1).square().mean())
    engine.step()
    if safestep.should_stop():
        engine.save_checkpoint("checkpoints")
        sys.exit(75)

print(f"final bias {model.bias.item()}")
