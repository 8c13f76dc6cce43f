"""Small jobs that never mention safestep. Each returns its model's state and its learning rate.

With `spoiled`, one batch of the last rank has a NaN.
"""

import importlib
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.harness.cpu_shims import deepspeed_config

STEPS = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm, self.head = nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, ids, labels, scale):
        scores = self.head(self.norm(self.table(ids)))
        return {"loss": nn.functional.cross_entropy(scores, labels) * scale.mean()}


def rows(spoiled):
    """The same for every rank, so that a framework may shard them."""
    count = 2 * STEPS * int(os.environ["WORLD_SIZE"])
    scales = [torch.nan if spoiled and row == count // 2 - 1 else 1.0 for row in range(count)]
    return [{"ids": n % 5, "labels": n % 3, "scale": scale} for n, scale in enumerate(scales)]


def loader(spoiled, **options):
    own = rows(spoiled)[dist.get_rank() :: dist.get_world_size()]
    return DataLoader(own, batch_size=2, **options)


def make_world():
    if not dist.is_initialized():
        dist.init_process_group("gloo")


def optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def outcome(model, optimizer):
    values = [each.detach().flatten().double() for each in model.state_dict().values()]
    return torch.cat([*values, torch.tensor([optimizer.param_groups[0]["lr"]])]).tolist()


def plain(spoiled):
    import torch.distributed.checkpoint as dcp

    model = Model()
    optimizer, scheduler = optimizer_and_scheduler(model)  # before there is a world group
    make_world()
    ddp = nn.parallel.DistributedDataParallel(model, process_group=dist.new_group())
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for step, batch in enumerate(loader(spoiled, num_workers=1)):
        # The scaler skips a NaN by itself, so it takes only the last step.
        if step < STEPS - 1:
            ddp(**batch)["loss"].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        else:
            scaler.scale(ddp(**batch)["loss"]).backward()
            scaler.step(optimizer)
            scaler.update()
        scheduler.step()
        optimizer.zero_grad()
    with ddp.join():
        ddp(**next(iter(loader(False))))["loss"].backward()
    dcp.save(model.state_dict(), checkpoint_id=f"saved-{spoiled}")
    return outcome(model, optimizer)


def pipeline(_):
    """Two stages on two ranks. No batch is spoiled."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    make_world()
    torch.manual_seed(0)
    model, rank = nn.Linear(2, 2), dist.get_rank()
    optimizer, _ = optimizer_and_scheduler(model)
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    for _ in range(STEPS):
        schedule.step(torch.ones(4, 2)) if rank == 0 else schedule.step(target=torch.ones(4, 2))
        optimizer.step()
        optimizer.zero_grad()
    return outcome(model, optimizer)


def accelerate(spoiled):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model()
    optimizer, scheduler = optimizer_and_scheduler(model)
    data = DataLoader(rows(spoiled), batch_size=2)
    ddp, optimizer, scheduler, data = accelerator.prepare(model, optimizer, scheduler, data)
    for batch in data:
        accelerator.backward(ddp(**batch)["loss"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    accelerator.save_state(f"saved-{spoiled}")
    return outcome(model, optimizer)


def trainer(spoiled):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        f"out-{spoiled}",
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        save_steps=1,
        save_total_limit=2,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    model = Model()
    optimizers = optimizer_and_scheduler(model)  # the guard for plain loops takes these at once
    job = Trainer(model, arguments, train_dataset=rows(spoiled), optimizers=optimizers)
    job.evaluate(rows(False))
    job.train()
    return outcome(model, optimizers[0])


def lightning(spoiled, namespace="lightning.pytorch"):
    pl = importlib.import_module(namespace)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch, _):
            return self.model(**batch)["loss"]

        def validation_step(self, batch, _):
            self.log("loss", self.model(**batch)["loss"], batch_size=2, sync_dist=True)

        def configure_optimizers(self):
            optimizer, scheduler = optimizer_and_scheduler(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    module, world = Module(), int(os.environ["WORLD_SIZE"])
    job = pl.Trainer(
        default_root_dir=tempfile.mkdtemp(dir="."),
        accelerator="cpu",
        devices=world,
        strategy="ddp" if world > 1 else "auto",
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = DataLoader(rows(spoiled), batch_size=2, num_workers=1)
    job.fit(module, data, DataLoader(rows(False), batch_size=2))
    return outcome(module, job.optimizers[0])


def pytorch_lightning(spoiled):
    return lightning(spoiled, "pytorch_lightning")


def deepspeed(spoiled, stage=0):
    """Without ZeRO it applies a NaN, in every release."""
    import deepspeed

    make_world()
    model = Model()
    optimizer, _ = optimizer_and_scheduler(model)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=deepspeed_config(stage)
    )
    for batch in loader(spoiled):
        engine.backward(engine(**batch)["loss"])
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return outcome(model, optimizer)


def zero2(spoiled):
    return deepspeed(spoiled, stage=2)


def fabric(spoiled):
    from lightning.fabric import Fabric

    launcher, model = Fabric(accelerator="cpu", devices=int(os.environ["WORLD_SIZE"])), Model()
    launcher.launch()
    wrapped, optimizer = launcher.setup(model, optimizer_and_scheduler(model)[0])
    for batch in launcher.setup_dataloaders(DataLoader(rows(spoiled), batch_size=2)):
        launcher.backward(wrapped(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
    return outcome(model, optimizer)


def pretrained(spoiled):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    weights = GPT2LMHeadModel(config).state_dict()
    GPT2LMHeadModel.from_pretrained(None, config=config, state_dict=weights)
    return plain(spoiled)
