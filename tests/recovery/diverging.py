"""A job whose state is ruined by the batches of chosen steps, under Trainer or Lightning."""

import dataclasses
import functools
import json
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import safestep
from tests.contract import fronts
from tests.contract.toy import Plan, Setup
from tests.harness.devices import lightning_layout
from tests.recovery import preempted
from tests.recovery.preempted import seed_each_rank, whole

WIDTH, BATCH, SAVE_EVERY = 6, 2, 10
ROLLBACK, STOP = {"on_divergence": "rollback"}, {"on_divergence": "stop"}


@dataclass(frozen=True)
class Spec:
    # "trainer", "lightning", or "manual" for Lightning's manual optimization.
    front: str
    back: str = "single"
    # None for stock.
    policy: dict | None = field(default_factory=lambda: ROLLBACK)
    steps: int = 90
    accumulation: int = 1
    # These steps ruin the model for good, and these have a high loss that does no harm.
    poisoned: tuple | range = (36,)
    spikes: tuple | range = ()
    # The weights become NaN after the update of this step.
    nan_after: int | None = None
    # Without it there is one epoch, in order and at a constant rate.
    steps_per_epoch: int | None = None
    # The steps whose rows are taken out of that one epoch.
    without: tuple | range = ()
    streams: bool = False
    # (signal, step, which time that step begins)
    signal: tuple | None = None
    # For TrainingArguments or Lightning's Trainer, and for ModelCheckpoint.
    options: dict = field(default_factory=dict)
    saves: dict = field(default_factory=dict)
    resume: object = None
    evaluates: bool = False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def clean(self, without=()):
        return self.but(policy=None, poisoned=(), nan_after=None, without=without)

    @property
    def setup(self):
        return Setup(self.front, self.back)


class Result(NamedTuple):
    weights: list
    step: int
    # By step, from its last time: the rows that the model saw, and the learning rate.
    rows: dict
    rates: dict
    # How often the callbacks heard that training begins, and that it ends.
    events: list
    best: str | None
    logged: list


class Rows(torch.utils.data.Dataset):
    def __init__(self, numbers):
        self.numbers = list(numbers)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, place):
        row = self.numbers[place]
        features = torch.arange(WIDTH).add(row).sin()
        return {"row": torch.tensor(row), "features": features, "labels": features[0] + 2}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[place] for place in range(len(self.rows)))


class Net(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.table, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("gain", torch.ones(()))
        self.spec, self.step, self.begun = spec, 0, []
        self.rows, self.rates, self.events = {}, {}, []

    def step_begins(self, step, rate):
        if step != self.step:
            self.step, self.rates[step] = step, rate
            self.forget_after(step - 1)
            self.begun.append(step)
            if self.spec.signal and self.spec.signal[1:] == (step, self.begun.count(step)):
                os.kill(os.getpid(), signal.Signals[self.spec.signal[0]])

    def forget_after(self, step):
        self.rows = {each: rows for each, rows in self.rows.items() if each <= step}

    def step_ends(self):
        if self.step == self.spec.nan_after and self.step in self.rows:
            self.head.weight.data.fill_(torch.nan)

    def forward(self, row, features, labels):
        if self.training:
            self.rows.setdefault(self.step, []).extend(row.tolist())
            if self.step in self.spec.poisoned:
                self.gain.fill_(1e5)
        hidden = nn.functional.dropout(self.table(features).tanh(), 0.1, self.training)
        loss = (self.head(hidden).mean(1) - labels).square().mean() + 1
        is_spike = self.training and self.step in self.spec.spikes
        return {"loss": loss * self.gain.clone() * (30 if is_spike else 1)}

    def result(self, step, best, logged):
        weights = [whole(parameter) for parameter in self.parameters()]
        best = best and os.path.relpath(best)
        return Result(weights, step, self.rows, self.rates, self.events, best, logged)


def training_rows(spec, world):
    size = BATCH * spec.accumulation * world
    numbers = range(size * (spec.steps_per_epoch or spec.steps))
    rows = Rows(row for row in numbers if row // size + 1 not in spec.without)
    return Stream(rows) if spec.streams else rows


def by_trainer(spec, model):
    import transformers

    class Follows(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            model.events.append("begin")

        def on_step_begin(self, args, state, control, optimizer, **_):
            model.step_begins(state.global_step + 1, optimizer.param_groups[0]["lr"])

        def on_step_end(self, *_, **__):
            model.step_ends()

        def on_train_end(self, *_, **__):
            model.events.append("end")

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    options = {
        "output_dir": "out",
        "use_cpu": fronts.prepare_accelerate(spec.setup),
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": spec.accumulation,
        "max_steps": spec.steps - len(spec.without),
        "learning_rate": 0.01,
        "lr_scheduler_type": "linear" if spec.steps_per_epoch else "constant",
        "optim": "adamw_torch",
        "save_steps": SAVE_EVERY,
        "save_total_limit": 2,
        "logging_steps": 5,
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    callbacks = [Follows()]
    if spec.evaluates:
        options |= {"eval_strategy": "steps", "eval_steps": SAVE_EVERY, "eval_on_start": True}
        options |= {"load_best_model_at_end": True}
        callbacks.append(transformers.EarlyStoppingCallback(early_stopping_patience=4))
    if spec.setup.zero_stage is not None:
        plan = Plan(accumulation=spec.accumulation)
        options["deepspeed"] = fronts.deepspeed_config(spec.setup, plan)
        options["max_grad_norm"] = fronts.CLIP
    if spec.back == "fsdp2":
        options |= {"fsdp": True, "fsdp_config": {"version": 2, "sync_module_states": False}}
    arguments = transformers.TrainingArguments(**options | spec.options)
    trainer = (transformers.Trainer if spec.steps_per_epoch else InOrder)(
        model,
        arguments,
        train_dataset=training_rows(spec, arguments.world_size),
        eval_dataset=Rows(range(4)),
        callbacks=callbacks,
    )
    seed_each_rank()
    trainer.train(resume_from_checkpoint=spec.resume)
    state = trainer.state
    return model.result(state.global_step, state.best_model_checkpoint, state.log_history)


def by_lightning(spec, model):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = model, []
            self.automatic_optimization = spec.front != "manual"

        def configure_model(self):
            if spec.back == "fsdp2":
                fronts.shard(model, spec.back)

        def on_train_start(self):
            model.events.append("begin")

        def on_load_checkpoint(self, checkpoint):
            model.forget_after(checkpoint["global_step"])

        def on_train_batch_start(self, *_):
            rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            model.step_begins(self.global_step + 1, rate)

        def training_step(self, batch):
            loss = model(**batch)["loss"]
            if not self.automatic_optimization:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def on_train_batch_end(self, outputs, *_):
            self.losses.append(outputs["loss"])  # as many scripts do
            model.step_ends()

        def on_train_epoch_end(self):
            if self.losses or (spec.resume is None and "recover" not in (spec.policy or {})):
                torch.stack(self.losses)
            self.losses.clear()

        def validation_step(self, batch):
            self.log("loss", model(**batch)["loss"], sync_dist=True, batch_size=BATCH)

        def on_train_end(self):
            model.events.append("end")

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.trainer.model.parameters(), lr=0.01)
            if not spec.steps_per_epoch or not self.automatic_optimization:
                return optimizer
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, spec.steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    saves = {"every_n_train_steps": SAVE_EVERY, "filename": "{step}"}
    callbacks = []
    if spec.evaluates:
        saves = {"filename": "{step}", "monitor": "loss", "save_top_k": 2}
        callbacks.append(pl.callbacks.EarlyStopping("loss", patience=4))
    saver = pl.callbacks.ModelCheckpoint("out", **saves | spec.saves)
    options = {
        **(lightning_layout() if dist.is_initialized() else {"accelerator": "cpu"}),
        "strategy": fronts.lightning_strategy(pl, spec.setup, Plan()),
        "accumulate_grad_batches": spec.accumulation,
        "max_steps": spec.steps - len(spec.without),
        "callbacks": [saver, *callbacks],
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if spec.setup.zero_stage is not None:
        options["gradient_clip_val"] = fronts.CLIP
    trainer = pl.Trainer(**options | spec.options)
    rows = training_rows(spec, 1 if spec.streams else trainer.world_size)
    shuffles = bool(spec.steps_per_epoch) and not spec.streams
    order = {"shuffle": shuffles}
    if dist.is_initialized() and not shuffles and not spec.streams:  # Lightning's own would shuffle
        order = {"sampler": torch.utils.data.DistributedSampler(rows, shuffle=False)}
    loader = torch.utils.data.DataLoader(rows, batch_size=BATCH, **order)
    validation = torch.utils.data.DataLoader(Rows(range(4)), BATCH) if spec.evaluates else None
    seed_each_rank()
    trainer.fit(Module(), loader, validation, ckpt_path=spec.resume)
    return model.result(trainer.global_step, saver.best_model_path, [])


def train(spec):
    if spec.policy is not None:
        safestep.patch_all(**spec.policy)
    torch.manual_seed(0)
    return (by_trainer if spec.front == "trainer" else by_lightning)(spec, Net(spec))


start = functools.partial(preempted.start, function=train)
finish = functools.partial(preempted.finish, function=train)


def checkpoints(folder):
    return sorted(name for name in os.listdir(folder / "out") if name != "runs")


def incidents(folder, **wanted):
    files = sorted(Path(folder, "safestep-logs").glob("*/incidents.jsonl"))
    found = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [each for each in found if wanted.items() <= each.items()]


def left_out(folder):
    """The steps of the last rollback's stretch."""
    first, last = max(incidents(folder, kind="rollback"), key=lambda e: e["tries"])["left_out"]
    return range(first, last + 1)
