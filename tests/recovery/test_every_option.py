"""With every option for healing on and no fault, a run is the one that stock makes."""

import pytest
import torch
from torch import nn

import safestep
from tests import tiny_models
from tests.contract.runs import read_incidents
from tests.harm.entry_points import values_of
from tests.harness import run_job
from tests.health.support import trainer_for

HEALING = {
    "on_divergence": "rollback",
    "on_bad_sample": "skip",
    "on_out_of_memory": "split",
    "recover": True,
}
# Past the first read of the losses, and into another epoch.
STEPS = 36


def under_trainer():
    model = tiny_models.gpt2()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.1
    saves = {"save_strategy": "steps", "save_steps": 12, "save_total_limit": 1}
    trainer = trainer_for(
        model, max_steps=STEPS, gradient_accumulation_steps=2, logging_steps=1, **saves
    )
    trainer.train()
    return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def under_lightning():
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))

        def training_step(self, batch):
            loss = (self.net(batch) - batch[:, :1]).square().mean()
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    losses, model = [], Module()
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=STEPS,
        accumulate_grad_batches=2,
        callbacks=[pl.callbacks.ModelCheckpoint("out", every_n_train_steps=12)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(128, 4), 4, shuffle=True))
    return model, losses


def train(program, options):
    if options:
        safestep.patch_all(**options)
    torch.manual_seed(0)
    model, losses = program()
    return values_of(model), losses, torch.get_rng_state().tolist()


@pytest.mark.slow
@pytest.mark.parametrize("program", [under_trainer, under_lightning])
def test_healing_changes_nothing_in_a_run_without_faults(program, tmp_path):
    ends = []
    for name, options in [("stock", None), ("healing", HEALING)]:
        (folder := tmp_path / name).mkdir()
        job = run_job(train, program, options, world=2, cwd=folder, deadline_s=300)
        assert job.exit_codes == [0, 0], job.output
        assert read_incidents(folder) == []
        saved = sorted(
            path.name for each in ("checkpoint-*", "*.ckpt") for path in folder.glob(f"out/{each}")
        )
        ends.append((job.results, saved))
    assert len(ends[0][0][0][1]) >= STEPS
    assert ends[0] == ends[1]
