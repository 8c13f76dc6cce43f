"""Lightning's automatic optimization. Run: python examples/with_lightning.py"""

import lightning.pytorch as pl
import torch

from safestep import SafeStepCallback


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        if batch_idx == 2 and self.global_rank == 1:
            batch[5] = torch.nan
        loss = (self.layer(batch) - 1).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


trainer = pl.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    callbacks=[SafeStepCallback()],
)
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(160, 4), batch_size=8))
print(f"final loss {trainer.callback_metrics['loss']:.3f}")
