"""The last save of a job that fails, and the run that goes on from it."""

import errno
import functools
import random
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import safestep
from safestep.events.run_log import read_runs
from safestep.recovery.resuming.attempts import ATTEMPT_FILE
from safestep.watch.restarts import join_restarts
from tests.contract import fronts
from tests.harness import launch
from tests.harness.launchers import launcher_command
from tests.recovery.rescue_jobs import PLAN, STEPS, Mishap, checkpoints, rescues, run
from tests.watch.support import needs_recorder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="deaths are explained on Linux")
exhaustive = pytest.mark.exhaustive
FRONTS = ["trainer", "lightning"]
needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs FSDP2")


def row(*values, marks=()):
    return pytest.param(*values, marks=marks, id="-".join(map(str, values)))


@functools.cache
def unbroken(setup, world=2):
    """Without `recover`, so that it also shows that the marks change nothing."""
    with tempfile.TemporaryDirectory() as folder:
        job = run(Path(folder), setup, plan=PLAN.but(policy={}), world=world)
    assert job.exit_codes == [0] * world, job.output
    return job.results[0]


def assert_goes_on(folder, setup, saved_step, but=(), world=2, **options):
    """It begins just after the saved step, and ends as the unbroken run does."""
    job = run(folder, setup, world=world, **options)
    assert job.exit_codes == [0] * world, job.output
    expected = unbroken(setup, world) | {"first step": saved_step + 1}
    assert expected["steps"] == STEPS
    assert {name for name in expected if job.results[0][name] != expected[name]} <= set(but)
    assert not list(folder.rglob(".rescue-*"))
    return job


def only_save(folder, job):
    saves = [each for each in rescues(folder) if each["cause"] == "saved"]
    assert len(saves) == 1, job.output
    assert saves[0]["message"] in job.output
    return saves[0]


# Each rank has statistics of its own, and a checkpoint holds its writer's.
STATISTICS = ("norm.running_mean", "norm.running_var")
USUAL = [("trainer", 5, "forward", 0), ("trainer", 3, "update", 1)]
USUAL += [("lightning", 3, "forward", 1), ("lightning", 3, "update", 0)]
DEATHS = [
    row(*case, marks=() if case in USUAL else exhaustive)
    for front in (*FRONTS, "manual")
    for step in range(2, STEPS)
    for phase in ("forward", "update")[: 1 if front == "manual" else 2]
    for rank in (0, 1)
    if (case := (front, step, phase, rank)) in USUAL or (step + rank) % 2
]


@pytest.mark.parametrize(("front", "step", "phase", "rank"), DEATHS)
def test_a_survivor_saves_the_last_completed_step(tmp_path, front, step, phase, rank):
    job = run(tmp_path, f"{front}-ddp", Mishap(step, phase, rank))
    assert job.exit_codes[1 - rank] == 1, job.output
    save = only_save(tmp_path, job)
    # A peer that dies right after the vote may take its last message with it.
    assert save["step"] in ([step - 1] if phase == "forward" else [step - 1, step])
    assert save["ranks"] == [1 - rank]
    assert_goes_on(tmp_path, f"{front}-ddp", save["step"], but=() if rank else STATISTICS)
    (history,) = join_restarts(read_runs(tmp_path / "safestep-logs"))
    assert history.attempts[1].resumed_from == save["step"]
    assert history.steps_lost <= 1


@needs_recorder
@pytest.mark.parametrize("front", FRONTS)
def test_after_a_deadlock_one_of_the_blocked_ranks_saves(tmp_path, front):
    job = run(tmp_path, f"{front}-ddp", Mishap(3, what="deadlock"), world=3)
    assert job.exit_codes == [1, 1, 1]
    assert "safestep: deadlock" in job.output
    assert only_save(tmp_path, job)["step"] == 2
    assert len(checkpoints(tmp_path)) == 1
    if front == "trainer":
        assert len(list(tmp_path.glob("out/checkpoint-2/rng_state_*"))) == 3


@pytest.mark.parametrize("front", FRONTS)
def test_a_survivor_saves_the_loss_scale_too(tmp_path, front):
    setup = f"{front}-ddp-fp16"
    assert only_save(tmp_path, run(tmp_path, setup, Mishap(5)))["step"] == 4
    assert_goes_on(tmp_path, setup, 4)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this gloo keeps its first timeout")
@pytest.mark.parametrize("front", FRONTS)
def test_a_rank_whose_collective_times_out_saves(tmp_path, front):
    job = run(tmp_path, f"{front}-ddp", Mishap(3, what="outlast the timeout"))
    assert "Timed out" in job.outputs[0] or "Application timeout" in job.outputs[0]
    save = only_save(tmp_path, job)
    assert (save["step"], save["ranks"]) == (2, [0])
    assert_goes_on(tmp_path, f"{front}-ddp", 2)


def loads_in_a_worker(trainer, parts):
    without_workers = fronts.loader_of

    def loader_of(plan):
        loader = without_workers(plan)
        loader.num_workers, loader.prefetch_factor = 1, 2
        return loader

    fronts.loader_of = loader_of


@pytest.mark.parametrize("front", FRONTS)
def test_a_job_whose_loader_worker_is_killed_saves(tmp_path, front):
    mishap = Mishap(2, rank=0, what="kill its worker")
    job = run(tmp_path, f"{front}-ddp", mishap, prepare=loads_in_a_worker)
    assert "DataLoader worker" in job.outputs[0]
    assert only_save(tmp_path, job)["step"] == 1
    assert_goes_on(tmp_path, f"{front}-ddp", 1, but=STATISTICS, prepare=loads_in_a_worker)


def test_an_incomplete_checkpoint_of_the_same_step_is_left_as_it_is(tmp_path):
    job = run(tmp_path, "trainer-ddp", Mishap(2, "save", 0), save_strategy="steps", save_steps=2)
    only_save(tmp_path, job)
    assert checkpoints(tmp_path) == ["checkpoint-02", "checkpoint-2"]
    assert_goes_on(tmp_path, "trainer-ddp", 2, but=STATISTICS)


def rank_0_is_killed_while_it_saves(trainer, parts):
    mishap = Mishap(2, "save", 0)
    parts.model.norm._register_state_dict_hook(lambda *_: mishap.strike(2, "save"))


def test_the_next_survivor_takes_over_from_one_that_dies(tmp_path):
    job = run(tmp_path, "trainer-ddp", Mishap(3), prepare=rank_0_is_killed_while_it_saves, world=3)
    assert only_save(tmp_path, job)["ranks"] == [2]
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def cannot_rename_in(folder, trainer, parts):
    """Simulates a bucket's mount: every rename within the folder fails."""

    def refuse(event, args):
        if event == "os.rename" and Path(args[0]).absolute().is_relative_to(folder):
            raise OSError(errno.ENOSYS, "Function not implemented")

    sys.addaudithook(refuse)


@pytest.mark.parametrize(("front", "folder"), [("trainer", "out"), ("lightning", "checkpoints")])
def test_a_survivor_keeps_its_save_on_a_simulated_mount_that_cannot_rename(tmp_path, front, folder):
    prepare = functools.partial(cannot_rename_in, tmp_path / folder)
    job = run(tmp_path, f"{front}-ddp", Mishap(3), prepare=prepare)
    assert (tmp_path / only_save(tmp_path, job)["checkpoint"]).parent == tmp_path / folder
    assert "cannot mark" not in job.output
    assert_goes_on(tmp_path, f"{front}-ddp", 2, prepare=prepare)


def seeds_each_rank_differently(trainer, parts):
    torch.manual_seed(dist.get_rank())


def seeds_only_torch_alike(trainer, parts):
    def check(*_):
        assert random.random() in draws, "this rank has got another's stream"

    transformers.set_seed(dist.get_rank())
    torch.manual_seed(7)
    own = random.Random(dist.get_rank())
    draws = {own.random() for _ in range(1000)}
    getattr(parts.model, "toy", parts.model).norm.register_forward_hook(check)


@pytest.mark.parametrize("front", FRONTS)
def test_a_dead_rank_gets_the_random_state_that_it_shared(tmp_path, front):
    options = {"plan": PLAN.but(reseed=False), "prepare": seeds_only_torch_alike}
    run(tmp_path / "broken", f"{front}-ddp", Mishap(3), **options)
    resumed = run(tmp_path / "broken", f"{front}-ddp", **options)
    assert "On rank 1: it got the RNG state of the rank that saved" in resumed.output
    expected = run(tmp_path / "complete", f"{front}-ddp", **options).results[0]
    assert resumed.results[0] == expected | {"first step": 3}


def test_a_dead_rank_that_had_a_seed_of_its_own_gets_no_copy(tmp_path):
    options = {"plan": PLAN.but(reseed=False), "prepare": seeds_each_rank_differently}
    run(tmp_path, "trainer-ddp", Mishap(3), **options)
    assert "On rank 1: random numbers, as" in run(tmp_path, "trainer-ddp", **options).output


def pretrained_model_and_a_callback_that_saves(trainer, parts):
    class Extra(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.is_world_process_zero:
                torch.save(1, f"{args.output_dir}/checkpoint-{state.global_step}/extra.pt")
            dist.barrier()

    class Pretrained(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.toy = parts.model

        def forward(self, ids, features, labels, script):
            return self.toy(ids, features, labels, script)

    trainer.model = trainer.model_wrapped = Pretrained()
    trainer.add_callback(Extra())


def test_without_rank_0_the_checkpoint_has_the_files_of_a_usual_one(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    prepare = pretrained_model_and_a_callback_that_saves
    job = run(tmp_path, "trainer-ddp", Mishap(4, rank=0), prepare=prepare, **options)
    only_save(tmp_path, job)
    usual, last = ({p.name for p in tmp_path.glob(f"out/checkpoint-{n}/[!.]*")} for n in (2, 3))
    assert {"extra.pt", "config.json", "model.safetensors"} <= usual
    assert usual - last <= {"rng_state_0.pth", "safestep-resume-0.json", "safestep-done-1.json"}
    arguments = torch.load(tmp_path / "out/checkpoint-3/training_args.bin", weights_only=False)
    assert arguments.output_dir == "out"


def swaps_weights(trainer, parts):
    def swap(*_):
        if parts.steps() == 2:
            parts.model.head.weight.data.mul_(0.5)

    parts.model.mix.register_forward_pre_hook(swap)


def needs_its_peer_within_the_update(trainer, parts):
    register_optimizer_step_post_hook(lambda *_: dist.barrier())


def gathers_when_it_saves(trainer, parts):
    parts.model.on_save_checkpoint = lambda checkpoint: dist.all_reduce(torch.ones(1))


def ruins_the_weights_in_step_2(trainer, parts):
    def ruin(*_):
        if parts.steps() == 1:
            getattr(parts.model, "toy", parts.model).head.bias.data.fill_(torch.nan)

    register_optimizer_step_post_hook(ruin)


def has_a_full_disk(trainer, parts):
    def write(checkpoint, path):
        Path(path).write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer.strategy.checkpoint_io.save_checkpoint = write


@pytest.mark.parametrize(
    ("setup", "mishap", "prepare", "reason"),
    [
        ("trainer-ddp", Mishap(3), swaps_weights, "head.weight has been changed"),
        ("trainer-ddp", Mishap(3, "update"), needs_its_peer_within_the_update, "half applied"),
        ("trainer-ddp", Mishap(3), ruins_the_weights_in_step_2, "are not finite"),
        ("lightning-ddp", Mishap(3), gathers_when_it_saves, "calls torch.distributed.all_reduce"),
        ("lightning-ddp", Mishap(3), has_a_full_disk, "No space left on device"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_state_that_may_not_be_complete_is_not_saved(tmp_path, setup, mishap, prepare, reason):
    job = run(tmp_path, setup, mishap, prepare=prepare)
    if prepare is needs_its_peer_within_the_update and checkpoints(tmp_path):
        assert checkpoints(tmp_path) == ["checkpoint-2"]  # the death came within the vote
        return
    assert checkpoints(tmp_path) == [], job.output
    assert reason in rescues(tmp_path)[0]["message"]
    assert "rank 0 saved nothing" in job.outputs[0]
    assert not [path for path in tmp_path.rglob(".rescue-*") if path.is_dir()]


@pytest.mark.parametrize(
    "setup", ["trainer-zero2", row("lightning-fsdp2", marks=[exhaustive, needs_fsdp2])]
)
def test_under_sharding_it_names_the_checkpoint_to_use(tmp_path, setup):
    saves = {"save_strategy": "steps", "save_steps": 3}
    options = saves if setup.startswith("trainer") else {"enable_checkpointing": True}
    job = run(tmp_path, setup, Mishap(5), **options)
    assert "safestep: no rank can save alone" in job.outputs[0]
    (name,) = checkpoints(tmp_path)
    assert re.search(
        rf"The newest complete checkpoint is \S*{name}\.$", job.outputs[0], re.MULTILINE
    )


def test_without_recover_nothing_is_saved(tmp_path):
    run(tmp_path, "trainer-ddp", Mishap(3), plan=PLAN.but(policy={}))
    assert (checkpoints(tmp_path), rescues(tmp_path)) == ([], [])


USUAL_STOPS = [("trainer-ddp", "bad_index"), ("lightning-ddp", "nan_input")]
USUAL_STOPS += [("trainer-zero3", "nan_input"), ("lightning-fsdp2", "bad_index")]
STOPS = [
    row(*case, marks=[exhaustive] * (case not in USUAL_STOPS) + [needs_fsdp2] * (back == "fsdp2"))
    for front in FRONTS
    for back in ("ddp", "fsdp2", "zero1", "zero2", "zero3")
    for fault in ("bad_index", "nan_input")
    if (case := (f"{front}-{back}", fault))[0] != "trainer-fsdp2"  # see tests/nccl
]


@pytest.mark.parametrize(("setup", "fault"), STOPS)
def test_before_we_stop_a_job_all_ranks_save_the_last_good_state(tmp_path, setup, fault):
    strict = PLAN.but(policy={"recover": True, "max_consecutive_skips": 0})
    expected = safestep.BadIndexError if fault == "bad_index" else safestep.SkipBudgetError
    if fault == "nan_input" and "zero" in setup:  # ZeRO's own skips are outside the budget
        strict = PLAN.but(policy={"recover": True, "on_invalid": "raise"})
        expected = safestep.InvalidStepError
    job = run(tmp_path, setup, plan=strict.but(faults={(3, 2, 1): fault}))
    assert list(map(type, job.errors)) == [expected] * 2, job.output
    assert only_save(tmp_path, job)["step"] == 2
    assert_goes_on(tmp_path, setup, 2, plan=strict)


def test_ruined_weights_are_not_saved_by_all_ranks_either(tmp_path):
    job = run(tmp_path, "trainer-ddp", prepare=ruins_the_weights_in_step_2)
    assert list(map(type, job.errors)) == [safestep.InvalidStepError] * 2
    assert checkpoints(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("front", "keeps_logs"), [("trainer", False), row("lightning", True, marks=exhaustive)]
)
def test_a_job_that_keeps_failing_at_one_step_stops(tmp_path, front, keeps_logs):
    for _ in range(3):
        job = run(tmp_path, f"{front}-ddp", Mishap(3, what="raise"))
        assert isinstance(job.errors[1], ZeroDivisionError), job.output
        if not keeps_logs:
            shutil.rmtree(tmp_path / "safestep-logs")
    job = run(tmp_path, f"{front}-ddp", Mishap(3, what="raise"))
    for error in job.errors:
        assert "has failed in step 3 in each of its last 3 runs" in str(error)
    (count,) = tmp_path.rglob(ATTEMPT_FILE)
    count.unlink()
    assert_goes_on(tmp_path, f"{front}-ddp", 2)
    assert not list(tmp_path.rglob(ATTEMPT_FILE))


def validates_for_a_plateau_scheduler(trainer, parts):
    kind, configure = type(parts.model), parts.model.configure_optimizers

    def validation_step(module, batch, index):
        parts.validates()
        module.log("flat", 1.0, sync_dist=True, batch_size=1)

    def configure_optimizers(module):
        (optimizer,), _ = configure()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, mode="max")
        plateau.best = 2.0  # so that each of its steps lowers the rate
        return [optimizer], [{"scheduler": plateau, "monitor": "flat"}]

    kind.validation_step, kind.configure_optimizers = validation_step, configure_optimizers
    kind.val_dataloader = lambda module: torch.utils.data.DataLoader([0.0])


@exhaustive
def test_a_validation_that_was_cut_short_is_held_again_but_not_for_ever(tmp_path):
    options = {"prepare": validates_for_a_plateau_scheduler, "num_sanity_val_steps": 0}
    broken, mishap = tmp_path / "broken", Mishap(3, "validation")
    jobs = [run(broken, "lightning-ddp", mishap, **options) for _ in range(4)]
    assert only_save(broken, jobs[0])["step"] == 3
    assert "has failed in step 3 in each of its last 3 runs" in str(jobs[-1].errors[0])
    next(broken.rglob(ATTEMPT_FILE)).unlink()
    expected = run(tmp_path / "complete", "lightning-ddp", **options).results[0]
    assert run(broken, "lightning-ddp", **options).results[0] == expected | {"first step": 4}
    (history,) = join_restarts(read_runs(broken / "safestep-logs"))
    assert (len(history.attempts), history.steps_lost) == (5, 0)


def test_a_run_that_skipped_every_step_leaves_no_checkpoint_that_looks_finished(tmp_path):
    faults = {(window, 1, 0): "nan_input" for window in PLAN.windows}
    job = run(tmp_path, "trainer-ddp", plan=PLAN.but(faults=faults))
    assert list(map(type, job.errors)) == [safestep.SkipBudgetError] * 2
    assert checkpoints(tmp_path) == []


SLOW_SAVE = """
import os, signal, time
import lightning.pytorch as pl, torch, safestep

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        if (self.global_step, self.global_rank) == (2, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return self.layer(batch).sum()

    def on_save_checkpoint(self, checkpoint):
        time.sleep(7)  # the launcher looks every 5 s

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

callbacks = [safestep.SafeStepCallback(safestep.Policy(recover=True))]
trainer = pl.Trainer(accelerator="cpu", devices=2, callbacks=callbacks, logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 1)))
"""


@exhaustive
def test_lightnings_own_launcher_waits_for_the_save(tmp_path):
    (tmp_path / "train.py").write_text(SLOW_SAVE)
    job = launch([sys.executable, "train.py"], tmp_path)
    assert job.returncode != 0
    assert checkpoints(tmp_path) == ["recover-step=2.ckpt"], job.stdout


KILLED_TRAINER = """
import os, signal
import torch, transformers, safestep

class Model(torch.nn.Linear):
    def forward(self, features):
        if (trainer.state.global_step, trainer.args.process_index) == (2, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": super().forward(features).sum()}

args = transformers.TrainingArguments("out", use_cpu=True, report_to=[])
rows, policy = [{"features": torch.ones(1)}] * 64, safestep.Policy(recover=True)
trainer = safestep.SafeTrainer(Model(1, 1), args, train_dataset=rows, policy=policy)
trainer.train()
"""


@exhaustive
@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_a_launcher_that_ends_the_survivors_leaves_them_time_to_save(tmp_path, launcher):
    (tmp_path / "train.py").write_text(KILLED_TRAINER)
    job = launch([*launcher_command(launcher), "train.py"], tmp_path)
    assert job.returncode != 0
    assert checkpoints(tmp_path) == ["checkpoint-2"], job.stdout
