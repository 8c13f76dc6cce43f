"""One small job under Trainer or Lightning, of which a test changes one thing between starts."""

import dataclasses
import os
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

import safestep
from tests.harness import run_job

FRONTS = ["trainer", "lightning"]
STEPS, STEPS_IN_AN_EPOCH = 12, 4
# With these, the best epoch is the second.
LOSSES = (3.0, 1.0, 2.0, 4.0, 5.0)


@dataclass(frozen=True)
class Call:
    """Of train() or fit()."""

    front: str
    target: float = 1.0
    rate: float = 0.1
    steps: int = STEPS
    # None leaves the choice to Lightning and its logger.
    folder: str | None = "out"
    resume: str | bool | None = None
    # (SIGTERM, SIGKILL or "raise", in which step of this call).
    mishap: tuple | None = None
    # For TrainingArguments, or for ModelCheckpoint.
    options: dict = field(default_factory=dict)
    # Under Lightning: the module makes the loader, and does not record its rate.
    hides_settings: bool = False
    # Without a seed, the data is drawn at random.
    is_seeded: bool = True
    shuffles: bool = True
    # By default the data grows with the number of ranks.
    rows_for_ranks: int | None = None
    # Of the loss.
    power: int = 2

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def stopped(self, step=6):
        return self.but(mishap=("SIGTERM", step))

    def killed(self, step=6):
        return self.but(mishap=("SIGKILL", step))


@dataclass
class Result:
    weights: list
    steps_taken: int = field(compare=False)
    best: str | None = field(default=None, compare=False)


class Net(torch.nn.Module):
    def __init__(self, mishap, power):
        super().__init__()
        self.layer, self.mishap, self.steps = torch.nn.Linear(2, 1), mishap, 0
        self.power = power

    def forward(self, x, labels):
        self.steps += 1
        if self.mishap == ("raise", self.steps):
            raise ZeroDivisionError
        if self.mishap and self.mishap[1] == self.steps:
            os.kill(os.getpid(), signal.Signals[self.mishap[0]])
        return {"loss": (self.layer(x) - labels).pow(self.power).mean()}


def rows_for(call):
    world = call.rows_for_ranks or (dist.get_world_size() if dist.is_initialized() else 1)
    points = torch.arange(16.0 * world).sin().view(-1, 2)
    points = points if call.is_seeded else torch.randn_like(points)
    return [{"x": x, "labels": call.target * x[:1]} for x in points]


def by_trainer(call, net):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        call.folder,
        max_steps=call.steps,
        per_device_train_batch_size=2,
        learning_rate=call.rate,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **{"save_steps": STEPS_IN_AN_EPOCH} | call.options,
    )
    Trainer(net, arguments, train_dataset=rows_for(call)).train(call.resume)


def by_lightning(call, net):
    import lightning.pytorch as pl

    def loader():
        return torch.utils.data.DataLoader(rows_for(call), 2, shuffle=call.shuffles)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net
            if not call.hides_settings:
                self.rate = call.rate

        def training_step(self, batch):
            self.log("loss", LOSSES[self.current_epoch])
            return self.net(**batch)["loss"]

        def train_dataloader(self):
            return loader()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), call.rate)

    world = int(os.environ["WORLD_SIZE"])
    on_each_host = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    saves = pl.callbacks.ModelCheckpoint(call.folder, **{"save_top_k": -1} | call.options)
    trainer = pl.Trainer(
        max_epochs=call.steps // STEPS_IN_AN_EPOCH,
        accelerator="cpu",
        devices=on_each_host,
        num_nodes=world // on_each_host,
        callbacks=[saves],
        logger=call.folder is None,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), None if call.hides_settings else loader(), ckpt_path=call.resume)
    return os.path.basename(saves.best_model_path)


def script(calls, policy, words):
    sys.argv = ["train.py", *words]
    if policy is not None:
        safestep.patch_all(recover=True, **policy)
    results = []
    for call in calls:
        torch.manual_seed(0 if call.is_seeded else torch.seed())
        net = Net(call.mishap, call.power)
        best = (by_trainer if call.front == "trainer" else by_lightning)(call, net)
        results.append(Result(net.layer.weight.tolist(), net.steps, best))
    return results


def start(folder, *calls, words=(), world=1, env=None, stock=False, **policy):
    folder.mkdir(exist_ok=True)
    layout = {"world": world, "backend": "gloo" if world > 1 else None}
    job = run_job(script, calls, None if stock else policy, words, cwd=folder, env=env, **layout)
    assert not job.timed_out, job.output
    return job


def finish(folder, *calls, **options):
    """Returns the result of each call, and the output."""
    job = start(folder, *calls, **options)
    assert set(job.exit_codes) == {0}, job.output
    return *job.results[0], job.output


def interrupt(folder, *calls, **options):
    job = start(folder, *calls, **options)
    expected = {"SIGTERM": 75, "SIGKILL": -9, "raise": 1}[calls[-1].mishap[0]]
    assert set(job.exit_codes) == {expected}, job.output
    return job


def refusal(folder, *calls, **options):
    """The message with which all ranks stop, once it is clear that no checkpoint was touched."""
    before = checkpoint_files(folder)
    job = start(folder, *calls, **options)
    assert {type(error) for error in job.errors} == {safestep.SetupError}, job.output
    assert checkpoint_files(folder) == before
    return str(job.errors[0])


def checkpoint_files(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {
        path: path.read_bytes()
        for path in files
        if path.suffix == ".ckpt" or path.parent.name.startswith("checkpoint-")
    }


def checkpoint_of(front, step):
    epoch = step // STEPS_IN_AN_EPOCH - 1
    return f"out/checkpoint-{step}" if front == "trainer" else f"out/epoch={epoch}-step={step}.ckpt"
