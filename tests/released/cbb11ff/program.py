"""A program written against release cbb11ff, which uses each of that release's ways to guard.

`python program.py` under that release wrote `program.json`, and the files in `states/`.
"""

import json
import shutil
from pathlib import Path

import lightning.pytorch as pl
import torch
import transformers
from accelerate import Accelerator

import safestep

POLICY = {
    "on_invalid": "skip",
    "on_bad_index": "skip",
    "on_out_of_memory": "raise",
    "max_consecutive_skips": 3,
    "max_skip_rate": 0.5,
    "spike_factor": 10,
    "locate": False,
    "save_batches": 0,
    "timeout": 900,
    "log_dir": "logs",
    "watchdog": "warn",
    "silence": ["shm-too-small"],
}
FACTORS = [1.0, torch.nan, 1.0, torch.nan, torch.nan]
ROWS = [{"factor": torch.tensor(factor)} for factor in FACTORS]


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, factor):
        return {"loss": (self.weight * factor).sum()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def plain(resume_from=None, optimizers=1):
    model = Model()
    model.other = torch.nn.Parameter(torch.zeros(1))
    parts = [torch.optim.SGD([each], lr=0.5) for each in list(model.parameters())[:optimizers]]
    scheduler = torch.optim.lr_scheduler.StepLR(parts[0], 100)
    guard = safestep.protect(model, parts, scheduler, policy=safestep.Policy(**POLICY), group=None)
    if resume_from:
        guard.load_state_dict(json.loads(Path(resume_from).read_text()))
        return guard.state_dict()
    for row in ROWS:
        guard.check(model(**row)["loss"] + model.other.sum() * 0).backward()
        for optimizer in parts:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
    Path(f"states/protect-{optimizers}.json").write_text(json.dumps(guard.state_dict()))
    counts = [guard.state_dict()[key] for key in ("steps", "skipped", "in_a_row")]
    return model.weight.item(), scheduler.last_epoch, counts, safestep.should_skip(torch.nan)


def with_trainer():
    class InOrder(safestep.SafeTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(ROWS)

    model = torch.nn.Module()
    model.inner, model.forward = Model(), lambda factor: model.inner(factor)
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, max_steps=5, save_steps=5, report_to=[], disable_tqdm=True
    )
    trainer = InOrder(model, arguments, train_dataset=ROWS, policy=safestep.Policy(**POLICY))
    trainer.train()
    shutil.copy("out/checkpoint-5/safestep_state.json", "states/trainer.json")
    return trainer.state.log_history[-1]["safestep/skipped_steps"]


def with_lightning():
    callbacks, model = [safestep.SafeStepCallback(safestep.Policy(**POLICY))], Model()
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=callbacks)
    trainer.fit(model, torch.utils.data.DataLoader(ROWS))
    checkpoint = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)
    Path("states/lightning.json").write_text(json.dumps(checkpoint["safestep"]))
    return model.weight.item(), int(trainer.callback_metrics["safestep/skipped_steps"])


def with_accelerate():
    safestep.patch_all(**POLICY | {"max_consecutive_skips": 1})
    accelerator, model, skipped = Accelerator(cpu=True), Model(), []
    model, optimizer = accelerator.prepare(model, model.configure_optimizers())
    try:
        for row in ROWS:
            accelerator.backward(model(**row)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            skipped.append(accelerator.optimizer_step_was_skipped)
    except safestep.SkipBudgetError as error:
        skipped.append(isinstance(error, safestep.SafeStepError))
    accelerator.save_state("saved")
    shutil.copy("saved/safestep_state.json", "states/accelerate.json")
    safestep.unpatch_all()
    return model.weight.item(), skipped


def main():
    Path("states").mkdir(exist_ok=True)
    safestep.set_timeout(900)
    results = {"timeouts": safestep.group_timeouts()}
    for name, run in {
        "protect": plain,
        "two optimizers": lambda: plain(optimizers=2),
        "Trainer": with_trainer,
        "Lightning": with_lightning,
        "Accelerate": with_accelerate,
    }.items():
        results[name] = run()
    return json.loads(json.dumps(results))


if __name__ == "__main__":
    Path("program.json").write_text(json.dumps({"names": safestep.__all__, "results": main()}))
