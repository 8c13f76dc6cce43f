import tempfile

import torch
import torch.distributed as dist
from torch import nn

import safestep
from tests import tiny_models
from tests.contract.runs import read_incidents
from tests.harness import cpu_shims, run_job


def findings(folder="."):
    """The health checks' messages, by name. Each may be there only once."""
    found = [each for each in read_incidents(folder) if each["kind"] == "health"]
    assert len({each["cause"] for each in found}) == len(found)
    return {each["cause"]: each["message"] for each in found}


def on_ranks(function, *args, world=2, deadline_s=300, **options):
    """The job, and its findings."""
    with tempfile.TemporaryDirectory() as folder:
        job = run_job(function, *args, world=world, cwd=folder, deadline_s=deadline_s, **options)
        assert not job.timed_out, job.output
        assert not any(job.exit_codes), job.output
        return job, findings(folder)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def rows(step, seed=None):
    seed = rank() if seed is None else seed
    return torch.randn(4, 2, generator=torch.Generator().manual_seed(1000 * seed + step))


def mlp():
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))


def fit(loop, model, optimizer, steps):
    for step in range(steps):
        loop.step(model(rows(step)).square().mean(), optimizer)


def engine_for(model, optimizer, stage, precision="fp32"):
    import deepspeed

    safestep.patch_all()
    config = cpu_shims.deepspeed_config(stage, precision)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def fit_engine(engine, steps):
    dtype = next(engine.parameters()).dtype
    for step in range(steps):
        engine.backward(engine(rows(step).to(dtype)).square().mean())
        engine.step()


def trainer_for(model, data=None, kind=None, **arguments):
    import transformers

    arguments = {"save_strategy": "no", "per_device_train_batch_size": 2, **arguments}
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, report_to="none", disable_tqdm=True, optim="adamw_torch", **arguments
    )
    data = data or [tiny_models.example("gpt2", n) for n in range(64)]
    return (kind or transformers.Trainer)(model, arguments, train_dataset=data)


def fit_with_lightning(model, make_optimizer, batches, **options):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return make_optimizer(self.model)

    safestep.patch_all()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    pl.Trainer(accelerator="cpu", max_epochs=1, **quiet, **options).fit(Module(), loader)
