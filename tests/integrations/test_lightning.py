"""What only Lightning has: steps that return early, several optimizers, its own launchers."""

import inspect
import os
import re
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import safestep
from tests.contract.fronts import Parts, loader_of, make_lightning
from tests.contract.runs import digest, train
from tests.contract.setups import older, over
from tests.contract.toy import Plan, Setup
from tests.harness import launch, run_job, run_ranks

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


@over(
    [Setup("lightning", back) for back in ("ddp", "zero0", "zero1", "zero2", "zero3")]
    + [
        Setup("lightning", "ddp", "fp16"),
        *(Setup("lightning", back, clip=False) for back in ("fsdp1", "fsdp2")),
    ]
)
def test_returning_none_on_some_or_all_ranks_skips_the_step(setup):
    places = [(1, 1, 1), (3, 2, 1), (4, 2, 0), (4, 2, 1)]
    plan = Plan(tuple(range(1, 7)), faults=dict.fromkeys(places, "return_none"))
    run = train(setup, plan)
    assert run.states == train(setup, plan.reference()).states
    assert run.summary() == [(step, "skip", "left_early") for step in (1, 3, 4)]
    assert run.steps == 6
    assert len(run.log_lines()) == 3
    assert {"safestep/skipped_steps": 3} in run.logs


@over([Setup("lightning", "single"), Setup("lightning", "single", "fp16")])
def test_on_one_device_returning_none_does_what_stock_does_and_costs_no_budget(setup):
    places = [(1, 1, 0), (3, 2, 0), (4, 1, 0), (4, 2, 0)]
    plan = Plan(tuple(range(1, 7)), faults=dict.fromkeys(places, "return_none"))
    run = train(setup, plan.but(policy={"max_consecutive_skips": 0}))
    assert run.states == train(setup, plan.but(way_in=None)).states
    assert run.incidents == []


@pytest.mark.skipif(older("lightning", "2.3"), reason="this Lightning lets ranks drift apart")
def test_stock_raises_when_a_step_returns_none():
    with pytest.raises(AssertionError, match="returning None in distributed training"):
        train(Setup("lightning", "ddp"), Plan(faults={(2, 1, 1): "return_none"}, way_in=None))


@over([Setup("manual", back, clip=False) for back in ("ddp", "fsdp2", "zero2", "zero3")])
def test_a_manual_step_that_is_left_early_or_invalid_is_skipped(setup):
    faults = {(1, 1, 1): "return_none", (3, 1, 0): "return_none", (4, 1, 1): "nan_input"}
    plan = Plan(tuple(range(1, 6)), accumulation=1, faults=faults)
    run = train(setup, plan)
    assert run.states == train(setup, plan.reference()).states
    assert run.summary() == [
        (1, "skip", "left_early"),
        (3, "skip", "left_early"),
        (4, "skip", "loss"),
    ]
    assert run.steps == 5


def fit_two_networks(collective, bad, guarded=True, leave_out=()):
    """Two optimizers under manual optimization. `bad` has (batch, rank) pairs with NaN input."""
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
            self.second = torch.nn.Linear(4, 1)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                loss = self.second(self.first(batch)).square().mean()
                if collective == "should_skip":
                    if safestep.should_skip(loss):
                        return None
                    dist.all_reduce(torch.ones(1))
                elif not loss.isfinite():
                    return None
                try:
                    self.communicate(loss)
                except Exception:  # must not be able to swallow the unwinding
                    raise SystemExit(3) from None
                self.manual_backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)
            return None

        def communicate(self, loss):
            if collective == "all_gather":
                self.all_gather({"frames": torch.tensor(3), "loss": loss})
            elif collective == "log":
                self.log("loss", loss, sync_dist=True, batch_size=1)
            elif collective == "broadcast":
                self.trainer.strategy.broadcast("word")
            elif collective == "barrier":
                self.trainer.strategy.barrier()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.first, self.second)]

        def on_train_batch_start(self, batch, batch_idx):
            assert list(inspect.signature(self.training_step).parameters) == ["batch", "batch_idx"]

    torch.manual_seed(dist.get_rank())
    batches = [torch.randn(3, 4) for _ in range(5)]
    for index, rank in bad:
        if rank == dist.get_rank():
            batches[index] *= torch.nan
    batches = [batch for index, batch in enumerate(batches) if index not in leave_out]
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy="ddp_find_unused_parameters_true",
        max_epochs=1,
        use_distributed_sampler=False,
        callbacks=[safestep.SafeStepCallback()] if guarded else [],
        **QUIET,
    )
    module = Module()
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    assert "training_step" not in vars(module)
    return {name: digest(value) for name, value in module.state_dict().items()}, trainer.global_step


@pytest.fixture(scope="module")
def never_saw_them():
    return run_ranks(fit_two_networks, None, [], False, (1, 3), world=3)


@pytest.mark.parametrize(
    "collective", [None, "all_gather", "log", "broadcast", "barrier", "should_skip"]
)
def test_a_rank_may_leave_before_any_collective(collective, never_saw_them):
    job = run_job(fit_two_networks, collective, [(1, 2), (3, 0), (3, 1)], world=3)
    assert job.exit_codes == [0] * 3, job.output
    assert job.results == [(state, 10) for state, _ in never_saw_them]
    assert job.output.count("safestep: skipped") == 2
    assert re.search(r"on rank 2, .*not finite in rows 0-2 \(1 in a row, 1 in all\)", job.output)
    assert re.search(r"on ranks 0-1; on rank 0, .* \(1 in a row, 2 in all\)", job.output)


@pytest.mark.skipif(older("lightning", "2.3"), reason="this Lightning fails in another way")
def test_stock_hangs_when_a_rank_leaves_early():
    job = run_job(fit_two_networks, "all_gather", [(1, 1)], False, deadline_s=8)
    assert job.timed_out
    assert "in all_gather" in job.outputs[0]  # the stack at the deadline


def test_buffers_are_mended_when_every_rank_leaves_early():
    results = run_ranks(fit_two_networks, "all_gather", [(1, 0), (1, 1)])
    reference = run_ranks(fit_two_networks, "all_gather", [], False, (1,))
    for (state, _), (expected, _) in zip(results, reference, strict=True):
        del state["first.1.num_batches_tracked"], expected["first.1.num_batches_tracked"]
        assert state == expected


def leave_before_the_update(update, guarded=True, leave_out=()):
    """In batch 1, rank 1 returns between its backward pass and its update."""
    import lightning.pytorch as pl

    scaler = torch.amp.GradScaler("cpu", enabled="scaled" in update)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(2, 1)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers(use_pl_optimizer="raw" not in update)
            optimizer.zero_grad()
            self.manual_backward(scaler.scale(self.layer(batch).square().sum()))
            if batch[0] == 1 and self.global_rank == 1:
                return
            scaler.step(optimizer)
            scaler.update()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    batches = [torch.tensor([n, 1.0 + dist.get_rank()]) for n in range(4) if n not in leave_out]
    module, options = Module(), {"max_epochs": 1, "use_distributed_sampler": False, **QUIET}
    callbacks = [safestep.SafeStepCallback()] if guarded else []
    trainer = pl.Trainer(accelerator="cpu", devices=2, callbacks=callbacks, **options)
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    return digest(module.layer.weight), scaler.state_dict(), trainer.global_step


@pytest.mark.parametrize("update", ["Lightning's", "raw", "scaled", "scaled raw"])
def test_a_rank_may_leave_before_any_kind_of_update(update):
    job = run_job(leave_before_the_update, update, deadline_s=60)
    ((weight, scaler, _), _) = run_ranks(leave_before_the_update, update, False, [1])
    # Lightning does not count a raw optimizer's steps.
    assert job.results == [(weight, scaler, 0 if "raw" in update else 4)] * 2, job.output
    assert job.output.count("training_step returned early on rank 1") == 1


def fit_automatically(collective, leaves_with, leave_out=()):
    """In batch 1, rank 1 returns before or after a collective. In batch 3, rank 0 asks to stop."""
    import lightning.pytorch as pl
    from torch.distributed.nn.functional import all_reduce

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch, batch_idx):
            if batch[0] == 3 and self.global_rank == 0:
                self.trainer.should_stop = True
            loss = self.layer(batch).square().sum()
            if collective == "differentiable":
                loss = all_reduce(loss)
            elif collective == "in backward":
                loss.register_hook(lambda _: dist.barrier())
            if batch[0] == 1 and self.global_rank == 1:
                return loss if leaves_with == "a loss" else None
            if collective == "log":
                self.log("loss", loss, sync_dist=True, batch_size=1)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    batches = [torch.tensor([n, 1.0 + dist.get_rank()]) for n in range(6) if n not in leave_out]
    module, options = Module(), {"max_epochs": 1, "use_distributed_sampler": False, **QUIET}
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, callbacks=[safestep.SafeStepCallback()], **options
    )
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    return digest(module.layer.weight), trainer.global_step


@pytest.mark.parametrize(
    ("collective", "leaves_with"),
    [
        (None, None),
        ("log", None),
        ("log", "a loss"),
        ("differentiable", None),
        ("in backward", None),
    ],
)
def test_a_rank_may_leave_an_automatic_step_around_a_collective(collective, leaves_with):
    job = run_job(fit_automatically, collective, leaves_with, deadline_s=60)
    ((weight, _), _) = run_ranks(fit_automatically, collective, leaves_with, [1])
    assert job.results == [(weight, 4)] * 2, job.output
    how = "early" if leaves_with else "None"
    assert job.output.count(f"step 2 on all 2 ranks: training_step returned {how} on rank 1") == 1


def fit_with_timeout():
    import lightning.pytorch as pl

    parts, setup = Parts(), Setup("lightning", "ddp")
    strategy = pl.strategies.DDPStrategy(timeout=timedelta(seconds=3600))
    make_lightning(setup, Plan(), parts, strategy=strategy, devices=2).fit(
        parts.model, loader_of(Plan())
    )
    dist.new_group()
    return list(safestep.group_timeouts().values())


def test_groups_inherit_the_strategys_timeout():
    # The world group and the user's.
    assert run_ranks(fit_with_timeout, backend=None) == [[3600] * 2] * 2


def fit_toy(plan, change):
    parts = Parts()
    trainer = make_lightning(Setup("lightning", "ddp"), plan, parts, num_sanity_val_steps=0)
    module, validation = parts.model, None
    if change == "no gloo":
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    elif change == "compiled":
        module.toy.table = torch.compile(module.toy.table, backend="aot_eager")
    elif change == "validated":
        type(module).validation_step = lambda self, batch: self.toy(**batch)
        validation = loader_of(Plan((9,), faults={(9, 2, rank): "bad_index" for rank in (0, 1)}))
    trainer.fit(module, loader_of(plan), validation)
    return all(value.isfinite().all() for value in module.state_dict().values())


@pytest.mark.parametrize("change", ["no gloo", "compiled"])
def test_skips_work_without_a_side_group_and_in_compiled_code(change):
    faults = {(2, 1, 1): "return_none", (3, 1, 0): "nan_input"}
    job = run_job(fit_toy, Plan(faults=faults), change)
    assert job.results == [True, True], job.output
    assert job.output.count("safestep: skipped") == 2
    assert ("gloo could not connect the ranks" in job.output) == (change == "no gloo")


def test_a_bad_index_in_validation_raises():
    for error in run_job(fit_toy, Plan(), "validated").errors:
        assert "index 15 is out of range for toy.table" in str(error)


def replay_with_a_collective_in_backward():
    parts = Parts()
    plan = Plan(faults={(2, 1, 1): "inf_loss"}, policy={"locate": True})
    trainer = make_lightning(Setup("lightning", "ddp"), plan, parts)

    def gather(module, args, output):
        return parts.model.all_gather(output, sync_grads=True).mean(0)

    parts.model.toy.head.register_forward_hook(gather)
    trainer.fit(parts.model, loader_of(plan))


def test_a_replay_keeps_ranks_in_step_when_only_one_finds_something():
    job = run_job(replay_with_a_collective_in_backward)
    assert job.exit_codes == [0, 0], job.output
    assert "first not finite on rank 1: the output of toy (Toy)" in job.output


SCRIPT = """
import sys, torch, lightning.pytorch as pl

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        spoiled = batch_idx == 1 and self.global_rank == 1
        return self.layer(batch * (torch.nan if spoiled else 1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

if __name__ == "__main__":
    module = Module()
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=1)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(8, 2)))
    print("finite:", bool(module.layer.weight.isfinite().all()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_ranks_that_lightning_starts_itself_are_guarded(strategy, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = launch([sys.executable, "-m", "safestep", "run", "train.py", strategy], tmp_path)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("skipped step 2 on all 2 ranks: the loss was NaN on rank 1") == 1
    assert "finite: True" in done.stdout
