"""A job that signals itself at a chosen point. All of it is random: order, transforms, dropout.

It also runs as a script, for real launchers: python -m tests.recovery.preempted '<Spec as JSON>'.
"""

import dataclasses
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import safestep
from safestep.runtime import runtime
from safestep.step.stop_requests import StopRequests
from tests.contract import fronts
from tests.contract.toy import Plan, Setup
from tests.harness import run_job
from tests.harness.devices import lightning_layout

WIDTH, ROWS_PER_RANK = 6, 16
PHASES = ("loading", "forward", "backward", "evaluation", "saving")
LAUNCHERS_VARIABLES = re.compile(r"RANK|WORLD_SIZE|MASTER_PORT|(LOCAL|GROUP|TORCHELASTIC)_.*")


@dataclass(frozen=True)
class Spec:
    front: str
    back: str = "ddp"
    guarded: bool = True
    policy: dict = field(default_factory=lambda: {"recover": True})
    accumulation: int = 2
    epochs: int = 3
    workers: int = 0
    persistent: bool = False
    random_transforms: bool = True
    streams: bool = False
    plateau: bool = True
    # For TrainingArguments, or for Lightning's Trainer.
    options: dict = field(default_factory=dict)
    named_checkpoint: str | None = None
    # Each is (signal, rank or "all" or "launcher", phase, which time in this start that it comes).
    signals: tuple = ()
    cuts_evaluation: bool = False
    jumps: bool = False
    # Trainer's enable_jit_checkpoint, or Lightning's save on an exception.
    own_save: bool = False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def stock(self):
        return self.but(guarded=False, signals=())

    @property
    def setup(self):
        return Setup(self.front, self.back)


class Alarm:
    """Sends the signals. A scheduler's reach the loader's workers too."""

    def __init__(self, spec):
        self.spec, self.counts = spec, dict.fromkeys(PHASES, 0)
        self.after = lambda: None

    def at(self, phase):
        self.counts[phase] += 1
        rank = dist.get_rank() if dist.is_initialized() else 0
        for name, target, when, count in self.spec.signals:
            if (when, count) != (phase, self.counts[phase]):
                continue
            if target == "launcher" and rank == 0:
                os.kill(os.getppid(), signal.Signals[name])
                while name not in runtime[StopRequests].own:
                    time.sleep(0.05)
            elif target in ("all", rank):
                workers = [child.pid for child in multiprocessing.active_children()]
                for pid in [*workers, os.getpid()]:
                    os.kill(pid, signal.Signals[name])
                self.after()


alarm = None


class Rows(torch.utils.data.Dataset):
    def __init__(self, count, is_random, is_training=True):
        self.count, self.is_random, self.is_training = count, is_random, is_training

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        if self.is_training:
            alarm.at("loading")
        features = torch.arange(WIDTH).add(row).sin()
        if self.is_random:
            features = features + (torch.rand(WIDTH) + random.random() + np.random.rand()) / 10
        return {"features": features, "labels": torch.tensor(float(row % 3))}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[row] for row in range(self.rows.count))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, features, labels):
        alarm.at("forward" if self.training else "evaluation")
        hidden = self.table(features)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: alarm.at("backward"))
        hidden = nn.functional.dropout(hidden.tanh(), 0.2, self.training)
        return {"loss": (self.head(hidden).mean(1) - labels).square().mean()}


def training_rows(spec, world):
    rows = Rows(ROWS_PER_RANK * world, spec.random_transforms)
    return Stream(rows) if spec.streams else rows


def evaluation_rows(spec):
    return Rows(48 if spec.cuts_evaluation else 16, is_random=True, is_training=False)


def by_trainer(spec):
    import transformers

    class Saves(transformers.Trainer):
        def save_model(self, *args, **kwargs):
            alarm.at("saving")
            super().save_model(*args, **kwargs)

    options = {
        "output_dir": "out",
        "use_cpu": fronts.prepare_accelerate(spec.setup),
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": spec.accumulation,
        "num_train_epochs": spec.epochs,
        "learning_rate": 0.01,
        "optim": "adamw_torch",
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 5,
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "dataloader_num_workers": spec.workers,
        "dataloader_persistent_workers": spec.persistent,
    }
    if spec.own_save:
        options["enable_jit_checkpoint"] = True
    if spec.setup.zero_stage is not None:
        options["deepspeed"] = fronts.deepspeed_config(
            spec.setup, Plan(accumulation=spec.accumulation)
        )
        options["max_grad_norm"] = fronts.CLIP
    if spec.back == "fsdp2":
        options |= {"fsdp": True, "fsdp_config": {"version": 2, "sync_module_states": False}}
    arguments = transformers.TrainingArguments(**options | spec.options)
    model = Net()
    trainer = Saves(
        model,
        arguments,
        train_dataset=training_rows(spec, arguments.world_size),
        eval_dataset=evaluation_rows(spec),
    )
    if spec.own_save and not spec.policy.get("recover"):
        expire_timer_at_once(trainer)
    seed_each_rank()
    trainer.train(resume_from_checkpoint=spec.named_checkpoint)
    history = trainer.state.log_history
    return model, trainer.state.global_step, [e["eval_loss"] for e in history if "eval_loss" in e]


def expire_timer_at_once(trainer):
    def wait():
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()

    (callback,) = (c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
    callback.jit_manager.kill_wait, alarm.after = 0, wait


def by_lightning(spec):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = Net(), []

        def configure_model(self):
            if spec.back == "fsdp2":
                fronts.shard(self.net, spec.back)

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            if spec.cuts_evaluation:  # or one rank might finish before the other has begun
                self.trainer.strategy.barrier()
            self.log("loss", self.net(**batch)["loss"], sync_dist=True, batch_size=2)

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                self.losses.append(float(self.trainer.callback_metrics["loss"]))

        def on_train_epoch_start(self):
            torch.rand(1)

        def on_save_checkpoint(self, checkpoint):
            alarm.at("saving")
            checkpoint["losses"] = self.losses

        def on_load_checkpoint(self, checkpoint):
            self.losses = checkpoint["losses"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.trainer.model.parameters(), lr=0.01)
            if spec.setup.zero_stage is not None or not spec.plateau:
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
            # With this threshold it takes every epoch for a plateau.
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=1)
            return [optimizer], [{"scheduler": plateau, "monitor": "loss"}]

    saves = {"save_on_exception": True} if spec.own_save and has_save_on_exception() else {}
    options = {
        **(lightning_layout() if dist.is_initialized() else {"accelerator": "cpu"}),
        "strategy": fronts.lightning_strategy(pl, spec.setup, Plan()),
        "accumulate_grad_batches": spec.accumulation,
        "max_epochs": spec.epochs,
        "callbacks": [pl.callbacks.ModelCheckpoint("out", **saves)],
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    } | spec.options
    if options.pop("requeues", False):
        options["plugins"] = [slurm_plugin()]
    if "start_method" in options:
        options["strategy"] = pl.strategies.DDPStrategy(start_method=options.pop("start_method"))
        for name in list(filter(LAUNCHERS_VARIABLES.fullmatch, os.environ)):
            del os.environ[name]
    if options["logger"]:
        del options["callbacks"]
    if spec.setup.zero_stage is not None:
        options["gradient_clip_val"] = fronts.CLIP
    trainer, module = pl.Trainer(**options), Module()
    loader = torch.utils.data.DataLoader(
        training_rows(spec, 1 if spec.streams else trainer.world_size),
        batch_size=2,
        shuffle=not spec.streams,
        num_workers=spec.workers,
        persistent_workers=spec.persistent,
    )
    validation = torch.utils.data.DataLoader(evaluation_rows(spec), batch_size=2)
    seed_each_rank()
    try:
        trainer.fit(module, loader, validation, ckpt_path=spec.named_checkpoint)
    except SystemExit as stop:
        print(f"{type(stop).__name__} after step {trainer.global_step}", flush=True)
        raise
    return module.net, trainer.global_step, module.losses


def has_save_on_exception():
    import lightning.pytorch as pl

    return hasattr(pl.callbacks.ModelCheckpoint(), "save_on_exception")


def slurm_plugin():
    """Lightning's real Slurm plugin, with the variables that srun would set."""
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    rank, world = os.environ["RANK"], os.environ["WORLD_SIZE"]
    os.environ.update(SLURM_JOB_ID="77", SLURM_JOB_NAME="job", SLURM_NODEID="0")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank)
    os.environ.update(SLURM_NTASKS=world, SLURM_NTASKS_PER_NODE=world)
    return SLURMEnvironment()


def seed_each_rank():
    """A resume must bring back each rank's own streams."""
    seed = 1 + int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def whole(parameter):
    if hasattr(parameter, "ds_tensor"):
        return parameter.ds_tensor.tolist()
    return (parameter.to_local() if hasattr(parameter, "to_local") else parameter).tolist()


def train(spec):
    """Returns the weights, the step and the evaluations' losses, unless it is stopped."""
    global alarm
    alarm = Alarm(spec)
    if spec.guarded:
        safestep.patch_all(**spec.policy)
    # None of these may depend on how loaded the machine is.
    runtime.timing.short_evaluation_s = 0 if spec.cuts_evaluation else 1e9
    runtime.timing.reload_batches_s = 0 if spec.jumps else 1e9
    runtime.timing.evaluation_poll_s, runtime.timing.hung_rank_s = 0, 600
    torch.manual_seed(0)
    model, step, losses = (by_trainer if spec.front == "trainer" else by_lightning)(spec)
    print("the rest of the script", flush=True)
    return [whole(parameter) for parameter in model.parameters()], step, losses


def start(spec, folder, world=None, function=train, **options):
    folder.mkdir(exist_ok=True)
    world = world or (1 if spec.back == "single" else 2)
    backend = None if spec.back == "single" else fronts.BACKEND
    job = run_job(function, spec, cwd=folder, world=world, backend=backend, **options)
    assert not job.timed_out, job.output
    return job


def finish(spec, folder, **options):
    job = start(spec, folder, **options)
    assert set(job.exit_codes) == {0}, job.output
    return job


if __name__ == "__main__":
    from tests.harness import cpu_shims

    given = Spec(**json.loads(sys.argv[-1]))
    if given.setup.zero_stage is not None:
        cpu_shims.deepspeed_on_cpu()
    cpu_shims.load_to_indexed_cpu()
    if "WORLD_SIZE" in os.environ and "devices" not in given.options:
        dist.init_process_group("gloo")
    result = train(given)
    Path(f"result-{dist.get_rank()}.json").write_text(json.dumps(result))
