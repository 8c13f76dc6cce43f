"""Under Lightning's manual optimization, the rank with a NaN loss returns early."""

from __future__ import annotations

from typing import Any

import torch

from safestep.cli.demos.stage import RANKS, Performance, describe_hang, hang_after, say

STEPS, FAULTY_STEP, PATIENCE_S = 8, 3, 8
TITLE = f"Lightning: rank 1 returns early from step {FAULTY_STEP} of {STEPS}"
NEEDS = ("lightning",)


def play() -> None:
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
            self.automatic_optimization = False

        def training_step(self, batch: torch.Tensor, batch_idx: int) -> None:
            hang_after(PATIENCE_S)
            if batch_idx + 1 == FAULTY_STEP and self.global_rank == 1:
                batch = batch * torch.nan
            loss = self.layer(batch).square().sum()
            if not loss.isfinite():
                return
            frames = self.all_gather(torch.tensor(len(batch))).sum()
            self.optimizers().zero_grad()
            self.manual_backward(loss / frames)
            self.optimizers().step()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", devices=RANKS, strategy="ddp", max_epochs=1, **quiet)
    rows: Any = torch.randn(2 * RANKS * STEPS, 4)
    trainer.fit(Module(), torch.utils.data.DataLoader(rows, batch_size=2))
    if trainer.is_global_zero:
        say(f"finished {trainer.global_step} steps")


def summarize(performance: Performance) -> str:
    if None in performance.exit_codes:
        return describe_hang(PATIENCE_S)
    return performance.with_exit_codes(performance.messages() + performance.said())
