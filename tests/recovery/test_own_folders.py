"""Scripts that change, copy, list and delete their own checkpoints."""

import glob
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import safestep
from safestep.checkpoints import marker
from safestep.checkpoints.flaws import flaw_of
from safestep.checkpoints.listing import checkpoints_in
from safestep.integrations import patching
from safestep.recovery.saving.save import Writers, saving
from safestep.runtime import runtime
from tests.harness import run_job, run_ranks
from tests.recovery import saving_jobs as jobs
from tests.recovery.test_framework_saves import ignore
from tests.recovery.test_latest import TRAINERS, die_in_save, latest, save, write

pytestmark = pytest.mark.usefixtures("in_this_process")

RELEASED = Path(__file__).parents[1] / "released" / "597e035"


def add_empty_files(folder):
    for name in ("hard_ids.bin", "flag.pt", "notes.json"):
        (folder / name).touch()


def add_a_file_that_is_cut_short(folder):
    write(folder, "ema.pt")
    os.truncate(folder / "ema.pt", 99)


def halve_the_weights(folder):
    safetensors.torch.save_file({"weight": torch.ones(9).half()}, folder / "model.safetensors")


def keep_only_an_adapter(folder):
    write(folder, "adapter/adapter_model.bin")
    (folder / "model.safetensors").unlink()


def prune(folder):
    for path in (folder / "optimizer.pt", *folder.glob("rng_state*")):
        path.unlink()


def add_a_file_for_this_step_only(folder):
    write(folder.with_name("checkpoint-2"), "extra.pt")


@pytest.mark.parametrize("make", [save, lambda path: write(path, TRAINERS)], ids=["marked", "not"])
@pytest.mark.parametrize("steps", [[4], [2, 4]], ids=["the newest", "each"])
@pytest.mark.parametrize(
    "change",
    [
        add_empty_files,
        add_a_file_that_is_cut_short,
        halve_the_weights,
        keep_only_an_adapter,
        prune,
        add_a_file_for_this_step_only,
    ],
)
def test_a_checkpoint_that_the_script_has_changed_stays_complete(change, steps, make, caplog):
    for step in (2, 4):
        make(folder := Path(f"out/checkpoint-{step}"))
        if step in steps:
            change(folder)
    assert (latest(), caplog.text) == ("checkpoint-4", "")


@pytest.mark.parametrize("flag", ["ids.bin", "flag.pt"])
def test_a_loops_own_folders_may_each_hold_an_empty_file(flag):
    for step in (2, 4):
        write(f"out/{step}", "weights.pt")
        Path(f"out/{step}", flag).touch()
    assert latest() == "4"


@pytest.mark.parametrize(
    ("name", "size", "why"),
    [
        ("model.safetensors", None, "it lacks model.safetensors"),
        ("rng_state_1.pth", None, "it lacks rng_state_1.pth"),
        ("model.safetensors", 90, "model.safetensors is cut short"),
        ("trainer_state.json", 1, "trainer_state.json is cut short"),
        ("__0_0.distcp", 1, "__0_0.distcp has 1 of its 2 bytes"),
    ],
)
def test_a_copy_that_does_not_match_its_marker_is_passed_over(name, size, why, caplog):
    for step in (2, 4):
        save(f"first/checkpoint-{step}", f"{TRAINERS} __0_0.distcp")
    shutil.copytree("first", "out")
    path = Path("out/checkpoint-4", name)
    path.unlink() if size is None else os.truncate(path, size)
    assert latest() == "checkpoint-2"
    assert f"checkpoint-4 ({why})" in caplog.text


def test_what_the_script_deletes_from_every_checkpoint_never_makes_it_start_afresh():
    for step in (2, 4):
        save(f"out/{step}", "model.pt teacher.pt")
        os.remove(f"out/{step}/teacher.pt")
    assert latest() == "4"


def set_times(*oldest_first):
    for age, name in enumerate(oldest_first):
        for path in (Path("out", name), *Path("out", name).rglob("*")):
            os.utime(path, (1e9 + age, 1e9 + age))


def test_the_recorded_step_goes_before_time_and_name():
    for name, step in [("a_1", 200), ("a_2", 100)]:
        with saving(f"out/{name}", Writers.THIS_RANK, global_step=step):
            write(f"out/{name}", "model.pt")
    Path("out/a_3.pt").touch()
    assert latest() == "a_1"


def test_the_guards_step_is_no_order_as_it_starts_again_after_a_resume(monkeypatch):
    for name, step in [("b", 200), ("a", 100)]:
        monkeypatch.setattr(runtime.status, "step", step)
        save(f"out/{name}", "model.pt")
    set_times("a", "b")  # as a copy may
    assert latest() == "a"


def test_a_save_that_never_wrote_does_not_make_an_old_checkpoint_the_newest():
    for name in "ab":
        save(f"out/{name}", "model.pt")
    set_times("a", "b")
    die_in_save("out/a", "")
    assert latest() == "b"


@pytest.mark.parametrize(
    ("folder", "newest_first"),
    [
        ("trainer/out", ["checkpoint-5", "checkpoint-3"]),
        ("lightning/lightning_logs/checkpoints", ["recover-step=5.ckpt", "recover-step=3.ckpt"]),
    ],
)
def test_what_release_0_2_wrote_is_complete_and_in_the_order_of_its_steps(folder, newest_first):
    shutil.copytree(RELEASED / folder, "out")
    set_times(*newest_first)
    found = checkpoints_in(Path("out"))
    assert [(path.name, flaw_of(path)) for path in found] == [(name, None) for name in newest_first]


def test_a_marker_of_release_0_2_still_tells_of_an_incomplete_save_until_a_new_one_replaces_it():
    shutil.copytree(RELEASED / "trainer/out", "out")
    folder = Path("out/checkpoint-5")
    add_empty_files(folder)
    assert flaw_of(folder) is None
    (folder / ".safestep-done-1.json").unlink()
    assert flaw_of(folder).text == "its save did not finish on rank 1"
    with saving(folder, Writers.THIS_RANK):
        assert flaw_of(folder).text == "its save did not finish"
    assert flaw_of(folder) is None


def rotate_by_hand():
    from accelerate import Accelerator
    from transformers import TrainerCallback

    def remove(folder):
        for path in glob.glob(f"{folder}/*"):
            os.remove(path)
        os.rmdir(folder)

    def steps_in(folder):
        return sorted(int(name.split("-")[-1]) for name in os.listdir(folder))

    class Rotates(TrainerCallback):
        def on_save(self, args, state, control, **_):
            for step in steps_in(args.output_dir)[:-1]:
                remove(f"{args.output_dir}/checkpoint-{step}")

    safestep.patch_all()
    trainer = jobs.make_trainer("trainer", ignore)
    trainer.add_callback(Rotates)
    trainer.train()
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(jobs.Net())
    for step in (1, 1, 2):
        accelerator.save_state(f"accelerate/step-{step}")
    remove("accelerate/step-1")
    return steps_in("trainer"), steps_in("accelerate")


def test_a_script_rotates_with_glob_and_rmdir_and_finds_only_checkpoints_in_its_folder():
    assert run_ranks(rotate_by_hand, world=1) == [([6], [2])]


def resume_beside_an_exported_model():
    from transformers.trainer_utils import get_last_checkpoint

    safestep.patch_all()
    jobs.trainer("out", ignore, max_steps=2)
    steps = []
    trainer = jobs.make_trainer("out", steps.append)
    trainer.save_model("out/checkpoint-3")
    asked = get_last_checkpoint("out")
    trainer.train(resume_from_checkpoint=True)
    return asked, steps


def test_a_folder_from_save_model_is_the_last_checkpoint_as_in_stock_but_not_for_a_resume():
    found = run_ranks(resume_beside_an_exported_model, world=1)
    assert found == [("out/checkpoint-3", [3, 4, 5, 6])]


def test_a_save_does_not_list_the_folder_that_it_writes_to(monkeypatch):
    model = torch.nn.Linear(2, 1)
    safestep.protect(model, torch.optim.SGD(model.parameters(), 0.1))
    os.mkdir("out")
    listed = []
    for name in ("listdir", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: listed.append(path) or real(path))
    for step in (1, 2):
        torch.save(model.state_dict(), f"out/step_{step}.pt")
        save(f"out/step_{step}")
    assert listed
    assert os.path.abspath("out") not in map(os.path.abspath, listed)


def note_failed_lookups(missed):
    """Stands in for an NFS client, which would remember each of these for up to a minute.

    A name that the last listing showed does not count. When two hosts remove the same file, the
    one that comes second finds it gone, and knows no more than the one that came first.
    """
    listings = {}

    def watched(real):
        def call(path, *args, **kwargs):
            try:
                result = real(path, *args, **kwargs)
            except FileNotFoundError:
                frame = sys._getframe(1)
                while frame.f_globals["__name__"].startswith(("pathlib", "genericpath", "posixp")):
                    frame = frame.f_back
                folder, name = os.path.split(os.path.abspath(path))
                is_ours = frame.f_globals["__name__"].startswith("safestep.")
                if is_ours and name not in listings.get(folder, ()):
                    missed.append(os.path.join(folder, name))
                raise
            if isinstance(result, list) and not isinstance(path, int):
                listings[os.path.abspath(path)] = list(result)
            return result

        return call

    for name in ("stat", "lstat", "listdir", "scandir", "unlink"):
        setattr(os, name, watched(getattr(os, name)))
    Path.open = watched(Path.open)
    if hasattr(Path, "_accessor"):  # up to Python 3.10
        for name in ("stat", "listdir", "unlink"):
            setattr(Path._accessor, name, getattr(os, name))


def save_on_two_hosts():
    import lightning
    import torch.distributed.checkpoint as dcp
    from accelerate import Accelerator

    safestep.patch_all()
    trainer, engine = jobs.make_trainer("out/trainer", ignore), jobs.make_engine(2)
    fitted = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
    fitted.strategy.connect(lightning.LightningModule())
    fitted.strategy.setup_environment()
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    missed, runtime.timing.save_peers_s = [], 200
    note_failed_lookups(missed)
    trainer.train()
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(jobs.Net())
    for step in [1] * 20 + [2]:  # the hosts race in a save over an earlier one
        fitted.save_checkpoint(f"out/lightning/{step}.ckpt")
        accelerator.save_state(f"out/accelerate/{step}")
        engine.save_checkpoint("out/deepspeed", tag=step)
        dcp.save({"x": torch.ones(2)}, checkpoint_id=f"out/dcp/{step}")
    dist.barrier()
    there = {str(path.absolute()) for path in (Path("out"), *Path("out").rglob("*"))}
    return sorted(os.path.relpath(path) for path in there.intersection(missed))


@pytest.mark.slow
def test_no_rank_looks_up_a_path_that_another_host_is_about_to_write(tmp_path):
    first, second = run_ranks(save_on_two_hosts, cwd=tmp_path)
    assert second == []
    assert [name for name in first if not name.startswith("out/lightning")] == []  # it writes those
    for name in ("trainer/checkpoint-6", "accelerate/2", "deepspeed/2", "dcp/2"):
        folder = tmp_path / "out" / name
        assert marker.read_sizes(folder, marker.read_marks(folder)), name


def stop_without_writing(front):
    from lightning.pytorch.plugins import TorchCheckpointIO
    from transformers import Trainer

    class SavesNothing(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            pass

    def signal_in_step_3(step):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
            # As Lightning's save does when it meets a PermissionError.
            TorchCheckpointIO.save_checkpoint = lambda *_, **__: None
            if front == "over an earlier file":
                shutil.copy("out/last.ckpt", "out/recover-step=3.ckpt")

    safestep.patch_all(recover=True)
    if front == "trainer":
        jobs.trainer("out", signal_in_step_3, kind=SavesNothing)
    else:
        jobs.lightning("out", signal_in_step_3)


@pytest.mark.parametrize(
    ("front", "why"),
    [
        ("trainer", "it does not exist"),
        ("lightning", "it does not exist"),
        ("over an earlier file", "recover-step=03.ckpt: it does not exist"),
    ],
)
def test_a_stop_whose_save_has_written_nothing_is_an_error(front, why, tmp_path):
    job = run_job(stop_without_writing, front, cwd=tmp_path)
    assert job.exit_codes == [1, 1], job.output
    for error in job.errors:
        assert isinstance(error, safestep.SafeStepError), job.output
        assert "but step 3 was not saved to" in str(error)
        assert why in str(error)
    assert "saved step" not in job.output.lower()
    lines = [line for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines()]
    assert "stop" not in [json.loads(line)["kind"] for line in lines]


def save_beside_higher_numbers():
    for step in (8, 9):
        write(f"out/checkpoint-{step}", TRAINERS)
    os.utime("out/checkpoint-9", (4e9, 4e9))  # some releases rotate by time
    safestep.patch_all()
    jobs.make_trainer("out", ignore, max_steps=2, save_total_limit=1).train()
    return os.listdir("out")


def test_rotation_keeps_the_new_checkpoint_beside_higher_numbers():
    assert "checkpoint-2" in run_ranks(save_beside_higher_numbers, world=1)[0]


def save_ruined_weights(front):
    def ruin_in_step_3(optimizer, *_):
        if next(steps) == 3:
            optimizer.param_groups[0]["params"][0].data.fill_(torch.nan)

    steps = itertools.count(1)
    register_optimizer_step_post_hook(ruin_in_step_3)
    patching.patch_everything(safestep.Policy(), asked=False)
    front("out", ignore)
    return sorted(os.listdir("out/checkpoints" if front is jobs.accelerate_numbered else "out"))


@pytest.mark.parametrize(
    ("front", "left"),
    [
        (jobs.trainer, ["checkpoint-2", "checkpoint-6"]),
        (jobs.accelerate_numbered, ["checkpoint_2", "checkpoint_6"]),
        (jobs.lightning, ["epoch=0-step=2.ckpt", "epoch=2-step=6.ckpt", "last.ckpt"]),
    ],
    ids=["trainer", "accelerate", "lightning"],
)
def test_rotation_spares_the_last_checkpoint_from_before_the_weights_were_ruined(front, left):
    assert run_ranks(save_ruined_weights, front, world=1) == [left]
