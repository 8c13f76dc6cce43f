"""Data with one bad sample, and the programs that train on it."""

import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset

from tests.harm.entry_points import sgd

BAD = 21


class Clips(Dataset):
    def __init__(self, size=4, bad=(BAD,), unreadable=(), with_paths=True):
        self.audio = torch.randn(32, size, generator=torch.Generator().manual_seed(0))
        self.audio[list(bad), 1] = torch.nan
        self.unreadable, self.with_paths = unreadable, with_paths

    def __len__(self):
        return len(self.audio)

    def __getitem__(self, row):
        if row in self.unreadable:
            raise OSError("image file is truncated")
        sample = {"audio": self.audio[row], "number": row}
        return sample | ({"path": f"clip{row}.wav"} if self.with_paths else {})


class Listener(nn.Module):
    def __init__(self, size=4):
        super().__init__()
        self.linear = nn.Linear(size, 1)

    def forward(self, audio):
        return self.linear(audio.float()).square().mean()


def train(loop, loader, prepare=lambda batch: batch["audio"].clone(), size=4, epochs=1):
    """The copy stands for the one to a device. Returns the model and the rows of each batch."""
    model = Listener(size)
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.001))
    if loop.entry_point == "accelerate":
        loader = loop.framework.prepare(loader)
    seen = []
    for _ in range(epochs):
        for batch in loader:
            seen.append(torch.as_tensor(batch["number"]).tolist())
            loop.step(wrapped(prepare(batch)), optimizer)
    return model, seen


def incidents(folder="."):
    files = Path(folder).glob("safestep-logs/*/incidents.jsonl")
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def lightning_trainer(world=1, **options):
    import lightning.pytorch as pl

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    strategy = "ddp" if world > 1 else "auto"
    options = dict.fromkeys(quiet, False) | {"max_epochs": 1} | options
    return pl.Trainer(accelerator="cpu", devices=world, strategy=strategy, **options)


def lightning_module(returns_early=False):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.listener = Listener()
            self.automatic_optimization = not returns_early

        def training_step(self, batch):
            loss = self.listener(batch["audio"])
            if not returns_early:
                return loss
            if loss.isfinite():
                self.all_gather(1)
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()

        def validation_step(self, batch):
            self.log("val_loss", self.listener(batch["audio"]), batch_size=1)

        def configure_optimizers(self):
            return sgd(self, 0.001)

    return Module()


def token_rows(count):
    ids = torch.randint(3, 30, (count, 6), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": r, "labels": list(r), "id": f"doc-{n}"} for n, r in enumerate(ids)]


def hf_trainer(rows, held_out=None, **options):
    import transformers

    import safestep
    from tests import tiny_models

    options = {"per_device_train_batch_size": 2, "num_train_epochs": 1} | options
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, **options
    )
    return safestep.SafeTrainer(
        model=tiny_models.gpt2(), args=arguments, train_dataset=rows, eval_dataset=held_out
    )
