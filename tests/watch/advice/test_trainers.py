"""Hangs in loops that Trainer and Lightning run."""

import contextlib
import os
import signal

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import PartialState
from torch import nn
from torch.utils.data import DataLoader
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from tests.contract.setups import older
from tests.harness.cpu_shims import accelerate_deepspeed_on_cpu, deepspeed_config
from tests.watch.advice.support import finishes, hang
from tests.watch.support import needs_recorder, place, wait_until


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra, self.head = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 1)

    def forward(self, x, has_extra=True):
        x = self.body(x)
        return self.head(self.extra(x) if has_extra else x).sum()


class Picky(transformers.Trainer):
    odd_batch = None

    def compute_loss(self, model, inputs, *_, **__):
        odd = self.odd_batch if (self.state.global_step, dist.get_rank()) == (2, 1) else None
        if odd == "dummy loss":
            return torch.ones((), requires_grad=True) * 1  # the guard may take a zero for a skip
        return model(inputs["x"], has_extra=odd != "unused") * (odd != "zero weight")


def trainer_of(stage=None, callbacks=None, **options):
    if stage is not None:
        accelerate_deepspeed_on_cpu()
        options["deepspeed"] = deepspeed_config(stage, gradient_clipping="auto")
        # Otherwise recent releases raise an IndexError on a rank with no gradient.
        options["deepspeed"]["zero_optimization"]["contiguous_gradients"] = stage == 3
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=5,
        per_device_train_batch_size=2,
        optim="adamw_torch",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"ddp_find_unused_parameters": False, **options},
    )
    rows = [{"x": torch.ones(4)}] * 32
    return Picky(Regressor(), arguments, train_dataset=rows, callbacks=callbacks)


def has_an_odd_batch(stage, odd_batch, options=None):
    trainer = trainer_of(stage, **(options or {}))
    trainer.odd_batch = odd_batch
    trainer.train()


@needs_recorder
@pytest.mark.parametrize(
    ("stage", "cause"),
    [(None, "with no gradient"), (2, "with no gradient"), (3, "without the forward pass")],
)
def test_a_dummy_loss(tmp_path, stage, cause):
    if stage == 2 and older("deepspeed", "0.17"):
        pytest.skip("this DeepSpeed does not hang on it, with or without safestep")
    found = hang(has_an_odd_batch, stage, "dummy loss", cwd=tmp_path)
    assert f"Rank 1 reached the optimizer step {cause}" in found.advice
    assert "multiply that loss by 0" in found.advice
    finishes(has_an_odd_batch, stage, "zero weight", cwd=tmp_path)


@needs_recorder
def test_an_unused_module_gets_the_trainers_option(tmp_path):
    found = hang(has_an_odd_batch, None, "unused", cwd=tmp_path)
    assert "Rank 1 left out `extra`" in found.advice
    assert "ddp_find_unused_parameters=True" in found.advice
    assert "      in Transformers: trainer.py:" in found.row("rank 0")
    finishes(has_an_odd_batch, None, "unused", {"ddp_find_unused_parameters": True}, cwd=tmp_path)


def loads_under_zero3(folder, in_turns):
    accelerate_deepspeed_on_cpu()
    state = PartialState()
    _zero3 = HfDeepSpeedConfig(deepspeed_config(3))
    with state.main_process_first() if in_turns else contextlib.nullcontext():  # turn
        transformers.GPT2Model.from_pretrained(folder)  # load


def test_a_zero3_load_inside_main_process_first(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    transformers.GPT2Model(config).save_pretrained(folder := tmp_path / "model")
    found = hang(loads_under_zero3, folder, True, cwd=tmp_path)
    assert place(loads_under_zero3, "load") in found.row("rank 0")
    assert place(loads_under_zero3, "turn") in found.row("rank 1")
    assert "Rank 0 tried to load a sharded model" in found.advice
    finishes(loads_under_zero3, folder, False, cwd=tmp_path)


class Preempted(transformers.TrainerCallback):
    def __init__(self, shares):
        self.shares, self.flag = shares, torch.zeros(1)

    def on_step_begin(self, args, state, control, **_):
        if (state.global_step, dist.get_rank()) == (2, 1):
            handler = signal.getsignal(signal.SIGTERM)
            manager = getattr(handler, "__self__", None)
            if manager:
                manager.kill_wait = 0
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: self.shares or manager.is_checkpoint_requested)

    def on_step_end(self, args, state, control, **_):
        if self.shares:
            dist.all_reduce(shared := self.flag.clone())
            control.should_save = control.should_training_stop = bool(shared)


def is_preempted(fixed):
    callback = Preempted(shares=fixed)
    if fixed:
        signal.signal(signal.SIGTERM, lambda *_: callback.flag.fill_(1))
    trainer = trainer_of(2, [callback], enable_jit_checkpoint=not fixed)
    trainer.train()
    return trainer.state.global_step


@pytest.mark.skipif(
    not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"), reason="came later"
)
@pytest.mark.parametrize("by_hand", [False, True])
def test_trainers_save_on_a_signal_that_reached_one_rank_is_no_hang(tmp_path, by_hand):
    assert finishes(is_preempted, by_hand, cwd=tmp_path) == [3, 3]


class Scored(pl.LightningModule):
    def __init__(self, how):
        super().__init__()
        self.layer, self.how = nn.Linear(4, 1), how

    def training_step(self, batch):
        if self.how.endswith("signal") and (self.global_step, self.global_rank) == (1, 1):
            os.kill(os.getpid(), signal.SIGTERM)
        if self.how.startswith("in training") and (self.global_rank == 0 or "all" in self.how):
            self.log("score", 1.0, sync_dist="all" in self.how)
        return self.layer(batch).sum()

    def validation_step(self, batch):
        score = [[5.0, 4.0, 3.0, 2.0], [4.0, 5.0, 3.0, 2.0]][self.global_rank][self.current_epoch]
        self.log("score", score, sync_dist=self.how not in ("local", "barrier"))
        if self.how == "all keys" or (self.how == "rare key" and self.global_rank == 1):
            self.log("rare", 1.0, sync_dist=True)

    def on_train_start(self):
        if self.how == "shared signal":
            self.flag = torch.zeros(1)
            signal.signal(signal.SIGTERM, lambda *_: self.flag.fill_(1))

    def on_train_batch_end(self, *_):
        if self.how == "shared signal":
            dist.all_reduce(shared := self.flag.clone())
            self.trainer.should_stop = bool(shared)

    def on_validation_epoch_end(self):
        if self.how == "barrier" and self.current_epoch == 2 + self.global_rank:
            dist.barrier()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(how):
    keep = pl.callbacks.ModelCheckpoint("kept", "best", "score", save_top_k=2, save_last=True)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=4,
        callbacks=[keep],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    rows = torch.ones(4, 4)
    validation = None if how.startswith("in training") else DataLoader(rows)
    trainer.fit(Scored(how), DataLoader(rows), validation)  # fit
    return trainer.global_step


@needs_recorder
@pytest.mark.parametrize(
    ("how", "fixed"), [("local", "synced"), ("in training on rank 0", "in training on all")]
)
def test_a_checkpoint_monitor_that_the_ranks_do_not_share(tmp_path, how, fixed):
    found = hang(fit, how, cwd=tmp_path)
    assert "waits in ModelCheckpoint" in found.advice
    assert "sync_dist=True" in found.advice
    assert place(fit, "fit") in found.row("rank 0")
    assert "      in Lightning: " in found.row("rank 0")
    finishes(fit, fixed, cwd=tmp_path)


@needs_recorder
def test_an_unshared_monitor_is_not_blamed_for_another_fault(tmp_path):
    assert hang(fit, "barrier", cwd=tmp_path).names_no_cause


@needs_recorder
def test_a_key_that_one_rank_logs(tmp_path):
    found = hang(fit, "rare key", cwd=tmp_path)
    assert "Rank 1 reduces a value that was logged with sync_dist=True, and rank 0" in found.advice
    finishes(fit, "all keys", cwd=tmp_path)


@needs_recorder
def test_lightnings_handler_on_one_rank_is_no_hang(tmp_path):
    assert finishes(fit, "signal", cwd=tmp_path) == [None, None]  # both leave by SystemExit
    assert finishes(fit, "shared signal", cwd=tmp_path) == [2, 2]
