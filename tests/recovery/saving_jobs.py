"""Small jobs that save at steps 2 and 4 of 6 and resume from the latest, and a way to kill them.

Each takes its folder and a function to call at each step, and returns its weights.
"""

import os
import signal
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import safestep
from safestep.runtime import runtime
from tests.harness import cpu_shims

STEPS = 6
ROWS = torch.randn(4 * STEPS, 4, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x):
        # Dropout makes the weights depend on each rank's random state.
        return {"loss": self.second(nn.functional.dropout(self.first(x), 0.3)).pow(2).mean()}


def weights(model):
    return [each.detach().flatten().tolist() for each in model.parameters()]


def batch(step):
    return ROWS[4 * step + 2 * dist.get_rank() :][:2]


def make_trainer(folder, on_step, kind=None, model=None, **options):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Steps(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            on_step(state.global_step + 1)

    if "deepspeed" in options:
        cpu_shims.accelerate_deepspeed_on_cpu()
        options["use_cpu"] = False
    settings = {"max_steps": STEPS, "save_steps": 2, "per_device_train_batch_size": 2}
    settings |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "optim": "adamw_torch"}
    arguments = TrainingArguments(folder, learning_rate=0.01, **settings | options)
    # Checkpoints fall between epochs, where every release restores the random state exactly.
    rows = [{"x": row} for row in ROWS[:8]]
    return (kind or Trainer)(model or Net(), arguments, train_dataset=rows, callbacks=[Steps()])


def trainer(folder, on_step, **options):
    from transformers.trainer_utils import get_last_checkpoint

    made = make_trainer(folder, on_step, **{"save_total_limit": 1} | options)
    made.train(resume_from_checkpoint=os.path.isdir(folder) and bool(get_last_checkpoint(folder)))
    return weights(made.model)


def trainer_on_zero2(folder, on_step):
    return trainer(folder, on_step, deepspeed=cpu_shims.deepspeed_config(2))


def _accelerate(on_step, load, save, **options):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, **options), Net()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    load(accelerator)
    done = max((int(each["step"]) for each in optimizer.state.values()), default=0)
    for step in range(done + 1, STEPS + 1):
        on_step(step)
        accelerator.backward(model(batch(step - 1))["loss"])
        optimizer.step()
        optimizer.zero_grad()
        if step % 2 == 0:
            save(accelerator, step)
    return weights(model)


def accelerate_numbered(folder, on_step):
    from accelerate.utils import ProjectConfiguration

    def load(accelerator):
        if os.path.isdir(f"{folder}/checkpoints"):
            accelerator.load_state()

    def save(accelerator, step):
        accelerator.project_configuration.iteration = step
        accelerator.save_state()

    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    return _accelerate(on_step, load, save, project_config=project)


def accelerate_named(folder, on_step):
    def load(accelerator):
        if path := safestep.latest_checkpoint(folder):
            accelerator.load_state(path)

    return _accelerate(on_step, load, lambda made, step: made.save_state(f"{folder}/step_{step}"))


def make_engine(stage):
    import deepspeed

    model, config = Net(), cpu_shims.deepspeed_config(stage)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def engine(folder, on_step, tag=None):
    made = make_engine(2)
    made.load_checkpoint(folder)
    for step in range(made.global_steps + 1, STEPS + 1):
        on_step(step)
        torch.manual_seed(step)
        made.backward(made(batch(step - 1))["loss"])
        made.step()
        if step % 2 == 0:
            made.save_checkpoint(folder, tag)
    return weights(made)


def lightning(folder, on_step, sharded=False, save_last=True, callbacks=()):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, _):
            on_step(self.global_step + 1)
            torch.manual_seed(self.global_step)
            return self.net(batch(self.global_step))["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    strategy = "ddp"
    if sharded:
        config = cpu_shims.deepspeed_config(2)
        del config["gradient_accumulation_steps"]
        devices = [torch.device("cpu", 0)] * dist.get_world_size()
        strategy = cpu_shims.lightning_deepspeed_on_cpu(pl)(config=config, parallel_devices=devices)
    made = pl.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        max_epochs=STEPS // 2,
        limit_train_batches=2,
        callbacks=[pl.callbacks.ModelCheckpoint(folder, save_last=save_last), *callbacks],
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    module = Module()
    made.fit(module, torch.utils.data.DataLoader(ROWS, batch_size=2), ckpt_path="last")
    return weights(module)


def lightning_on_zero2(folder, on_step):
    return lightning(folder, on_step, sharded=True)


def _plain(folder, on_step, load, save):
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = {"model": model.state_dict(), "step": torch.tensor(0)}
    if path := safestep.latest_checkpoint(folder):
        state = load(state, path)
        model.load_state_dict(state["model"])
    for step in range(int(state["step"]) + 1, STEPS + 1):
        on_step(step)
        torch.manual_seed(step)
        model(batch(step - 1))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 2 == 0:
            save({"model": model.state_dict(), "step": torch.tensor(step)}, step)
    return weights(model)


def torch_save(folder, on_step):
    def save(state, step):
        if dist.get_rank() == 0:
            os.makedirs(folder, exist_ok=True)
            torch.save(state, f"{folder}/step_{step}.pt")

    return _plain(folder, on_step, lambda _, path: torch.load(path), save)


def distributed_checkpoint(folder, on_step, name="step_{}"):
    import torch.distributed.checkpoint as dcp

    def load(state, path):
        dcp.load(state, checkpoint_id=path)
        return state

    def save(state, step):
        dcp.save(state, checkpoint_id=f"{folder}/{name.format(step)}")

    return _plain(folder, on_step, load, save)


def distributed_checkpoint_in_place(folder, on_step):
    return distributed_checkpoint(folder, on_step, name="last")


class FileOperations:
    """Lists this rank's changes under a folder while it is armed, and can die at one of them.

    Writing a file counts twice: before it, and when a part of it is written.
    """

    def __init__(self, folder, die_at=None, how=signal.SIGKILL):
        self.folder, self.die_at, self.how = os.path.abspath(folder), die_at, how
        self.seen, self.is_armed = [], False
        sys.addaudithook(self._audit)
        # These two write from native code, which raises no audit event.
        torch.save = self._in_two_parts(torch.save)
        safetensors.torch.serialize_file = self._in_two_parts(safetensors.torch.serialize_file)

    def _reach(self, what, path, leave_behind=lambda: None):
        if self.is_armed:
            self.seen.append(f"{what} {os.path.basename(path)}")
            if self.seen[-1] == self.die_at or len(self.seen) - 1 == self.die_at:
                self.is_armed = False
                leave_behind()
                os.kill(os.getpid(), self.how)

    def _is_watched(self, path):
        return isinstance(path, str | Path) and os.path.abspath(path).startswith(self.folder)

    def _audit(self, event, args):
        if event == "open" and self._is_watched(args[0]) and args[2] & (os.O_WRONLY | os.O_RDWR):
            self._reach("open", args[0])
            self._reach("write", args[0], lambda: Path(args[0]).write_bytes(b""))
        elif event == "os.mkdir" and self._is_watched(args[0]):
            if not os.path.exists(args[0]):
                self._reach("mkdir", args[0])
        elif event in ("os.rename", "os.symlink") and self._is_watched(args[1]):
            self._reach(event[3:], args[1])
        elif event in ("os.remove", "os.rmdir"):
            is_within_rmtree = args[1] not in (None, -1)
            if is_within_rmtree or (self._is_watched(args[0]) and os.path.lexists(args[0])):
                self._reach(event[3:], args[0])

    def _in_two_parts(self, write):
        def counted(content, path, *args, **kwargs):
            def write_half():
                write(content, path, *args, **kwargs)
                os.truncate(path, os.path.getsize(path) // 2)

            if self._is_watched(path):
                self._reach("open", path)
                self._reach("write", path, write_half)
            return write(content, path, *args, **kwargs)

        return counted


def run_and_die(front, folder, victim=None, die_at=None, step=4, how=signal.SIGKILL, **policy):
    """Returns the weights, and this rank's file operations in the save after `step`."""
    operations = FileOperations(folder, die_at if dist.get_rank() == victim else None, how)
    safestep.patch_all(**policy)
    # Waiting for a dead rank only takes time. For a slow one, it decides what rotation deletes.
    runtime.timing.save_peers_s = 0.5 if victim == 1 else 200

    def on_step(number):
        operations.is_armed = number == step

    return front(folder, on_step), operations.seen


def resume_each(front, folders):
    """Returns for each folder the weights at the end, and the first step that ran."""
    safestep.patch_all(watchdog="off")
    outcomes = []
    for folder in folders:
        steps = []
        outcomes.append((front(folder, steps.append), next(iter(steps), None)))
    return outcomes
