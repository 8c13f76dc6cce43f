"""Trains a small model on data with corrupt batches, three ways, and plots the held-out loss.

Run: python examples/corrupt_batches.py [PLOT.png]      (needs matplotlib)
"""

import logging
import random
import sys

import matplotlib.pyplot as plt
import torch
from torch import nn

import safestep

STEPS, MICRO_BATCHES, ROWS, FEATURES = 300, 8, 8, 16
NAN_SHARE, SPIKE_SHARE, CLEAN_STEPS = 0.06, 0.002, 30

torch.manual_seed(0)
teacher = nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, 1)).requires_grad_(False)
held_out = torch.randn(1024, FEATURES)


def micro_batch(dice, step):
    inputs = torch.randn(ROWS, FEATURES)
    targets = 5 * teacher(inputs)
    roll = dice.random()
    if step >= CLEAN_STEPS and roll < SPIKE_SHARE:
        targets *= 1000  # in the wrong unit
    elif step >= 2 * CLEAN_STEPS and roll < NAN_SHARE:
        inputs[0] = torch.nan
    return inputs, targets


def train(policy):
    torch.manual_seed(1)
    dice = random.Random(1)
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    guard = safestep.protect(model, optimizer, policy=policy) if policy else None
    curve = []
    for step in range(STEPS):
        for _ in range(MICRO_BATCHES):
            inputs, targets = micro_batch(dice, step)
            loss = nn.functional.mse_loss(model(inputs), targets) / MICRO_BATCHES
            (guard.check(loss) if guard else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            curve.append(nn.functional.mse_loss(model(held_out), 5 * teacher(held_out)).item())
    return curve


logging.getLogger("safestep").setLevel(logging.ERROR)  # this many skips would fill the screen
lenient = {"spike_factor": 10, "max_skip_rate": 1, "max_consecutive_skips": 20}
policies = {
    "stock": None,
    "skip": safestep.Policy(on_invalid="skip", **lenient),
    "drop": safestep.Policy(on_invalid="drop", **lenient),
}
figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
for order, (name, policy) in enumerate(policies.items()):
    curve = train(policy)
    print(f"{name}: final loss {curve[-1]:.4f}")
    finite = [loss for loss in curve if loss == loss]
    label = name if len(finite) == STEPS else f"{name} (NaN from step {len(finite) + 1})"
    axes.plot(range(1, len(finite) + 1), finite, label=label, zorder=-order + 3)
axes.set(xlabel="step", ylabel="held-out loss", yscale="log")
axes.legend(frameon=False)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "corrupt-batches.png", dpi=110)
