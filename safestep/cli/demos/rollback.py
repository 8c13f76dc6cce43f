"""Under ``transformers.Trainer``, a stretch of the data has targets in a wrong unit."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from safestep.cli.demos.stage import RANKS, Performance, say

STEPS, BATCH_SIZE, FIRST_BAD_STEP, LAST_BAD_STEP = 80, 8, 42, 62
TITLE = (
    f"Targets are 1,000 times too large in steps {FIRST_BAD_STEP} to {LAST_BAD_STEP} of {STEPS} "
    '(on_divergence="rollback")'
)
NEEDS = ("transformers", "accelerate")
OPTIONS = {"on_divergence": "rollback"}


class Regression(nn.Linear):
    def forward(self, x: Tensor, labels: Tensor) -> Any:  # type: ignore[override]
        return {"loss": nn.functional.mse_loss(super().forward(x), labels)}


def play() -> None:
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(rows)

    torch.manual_seed(0)
    model, rows_in_a_step = Regression(4, 1), RANKS * BATCH_SIZE
    x = torch.randn(STEPS * rows_in_a_step, 4)
    true = x.mean(1, keepdim=True) + 0.5 + 0.1 * torch.randn(len(x), 1)
    stored = true.clone()
    stored[(FIRST_BAD_STEP - 1) * rows_in_a_step : LAST_BAD_STEP * rows_in_a_step] *= 1000
    rows = [{"x": row, "labels": target} for row, target in zip(x, stored, strict=True)]
    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=0.05,
        max_grad_norm=0,
        save_steps=10,
        save_total_limit=1,
        report_to=[],
        disable_tqdm=True,
    )
    InOrder(model, arguments, train_dataset=rows).train()
    if dist.get_rank() == 0:
        say(f"final loss on the true targets: {model(x, true)['loss']:.3f}")


def summarize(performance: Performance) -> str:
    return performance.with_exit_codes(performance.messages() + performance.said())
