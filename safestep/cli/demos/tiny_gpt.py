"""A small GPT-2 that learns to count, under an unchanged ``transformers.Trainer``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from safestep.cli.demos.stage import say

VOCABULARY, LENGTH, STEPS, FAULTY_STEP = 64, 16, 30, 12


def train(spoil: Callable[[Any, dict[str, Any]], None]) -> tuple[torch.nn.Module, int]:
    """Train, with ``spoil(model, batch)`` applied to one batch of rank 1. Counts the steps run."""
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    class Spoiling(Trainer):
        steps_run = 0

        def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            self.steps_run += 1
            if self.state.global_step + 1 == FAULTY_STEP and dist.get_rank() == 1:
                spoil(self.model, inputs)
            return super().training_step(model, inputs, *args, **kwargs)

    torch.manual_seed(0)
    size = {"n_positions": LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **size)
    )
    rows = [(torch.arange(LENGTH) + start) % VOCABULARY for start in range(16 * STEPS)]
    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        max_steps=STEPS,
        learning_rate=0.01,
        logging_steps=STEPS // 2,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Spoiling(
        model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows]
    )
    trainer.train()
    if dist.get_rank() == 0:
        losses = [f"{entry['loss']:.2f}" for entry in trainer.state.log_history if "loss" in entry]
        weights = torch.cat([parameter.flatten() for parameter in model.parameters()])
        say(f"logged losses: {', '.join(losses)}")
        say(f"NaN weights: {int(weights.isnan().sum())} of {len(weights)}")
    return model, trainer.steps_run
