"""The jobs that release 597e035 stopped. Each returns its weights, unless it is stopped."""

import os
import signal

import torch


class Net(torch.nn.Module):
    def __init__(self, stop_in):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.stop_in, self.steps = torch.nn.Linear(2, 1), stop_in, 0

    def forward(self, x, labels):
        self.steps += 1
        if self.steps == self.stop_in:
            os.kill(os.getpid(), signal.SIGTERM)
        hidden = torch.nn.functional.dropout(x, 0.2)
        return {"loss": (self.layer(hidden) - labels).square().mean()}


def rows(target=1.0):
    points = torch.arange(32.0).sin().view(16, 2)
    return [{"x": x, "labels": target * x[:1]} for x in points]


def trainer(stop_in=None, target=1.0):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        max_steps=8,
        save_steps=8,
        per_device_train_batch_size=2,
        learning_rate=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    net = Net(stop_in)
    Trainer(net, arguments, train_dataset=rows(target)).train()
    return net.layer.weight.tolist(), net.steps


def folds(stop_in=None):
    """Two calls of train() into one folder. The second is the one that is stopped."""
    return trainer(), trainer(stop_in, target=-1.0)


def lightning(stop_in=None):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(stop_in)

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.1)

    module, loader = Module(), torch.utils.data.DataLoader(rows(), 4, shuffle=True)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    pl.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(module, loader)
    return module.net.layer.weight.tolist(), module.net.steps
