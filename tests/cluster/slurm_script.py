"""A user's training script, which never mentions safestep: slurm_script.py trainer|lightning

It notes each step in the file `steps`, and dawdles until the file `hurry` exists.
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

STEPS = 300


def note_step(step):
    if torch.distributed.get_rank() == 0:
        with open("steps", "a") as file:
            print(step, file=file)
    if not Path("hurry").exists():
        time.sleep(1)


def with_trainer(network, rows):
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, values):
            note_step(trainer.state.global_step + 1)
            return {"loss": (self.network(values) - values[:, :1]).square().mean()}

    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEPS,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(Model(), arguments, train_dataset=[{"values": r} for r in rows])
    trainer.train()


def with_lightning(network, rows):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, values):
            note_step(self.global_step + 1)
            return (self.network(values) - values[:, :1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    nodes = int(os.environ.get("SLURM_NNODES", 1))
    lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        num_nodes=nodes,
        devices=2 // nodes,
        max_steps=STEPS,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True))


def main(framework):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    {"trainer": with_trainer, "lightning": with_lightning}[framework](network, torch.randn(2000, 4))
    if torch.distributed.get_rank() == 0:
        Path("weights").write_text(repr([each.tolist() for each in network.parameters()]))


if __name__ == "__main__":
    main(sys.argv[1])
