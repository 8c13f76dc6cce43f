"""The frameworks' own saves, rotation and requests for the latest, in jobs of two ranks."""

import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from transformers.trainer_utils import get_last_checkpoint  # before patch_all(), as scripts do

import safestep
from safestep.checkpoints import marker
from safestep.checkpoints.flaws import flaw_of
from safestep.recovery.saving import hosts
from safestep.recovery.saving.save import Writers, saving
from safestep.runtime import runtime
from tests.harness import cpu_shims, run_job, run_ranks
from tests.recovery import saving_jobs as jobs
from tests.recovery.saving_jobs import resume_each, run_and_die


def ignore(step):
    pass


def listing(folder):
    names = (path.relative_to(folder) for path in Path(folder).rglob("*"))
    return sorted(str(name) for name in names if "safestep" not in name.name)


def stock_then_guarded(fronts):
    outcomes, runtime.timing.save_peers_s = [], 200
    for folder in ("stock", "guarded"):
        if folder == "guarded":
            safestep.patch_all()
        results = [front(f"{folder}/{number}", ignore) for number, front in enumerate(fronts)]
        dist.barrier()
        outcomes.append((results, listing(folder)))
    return outcomes


@pytest.mark.slow
def test_healthy_saves_leave_the_files_that_they_leave_without_safestep(tmp_path):
    only_model = partial(jobs.trainer, save_only_model=True)
    fronts = [jobs.trainer, only_model, jobs.accelerate_named, jobs.distributed_checkpoint]
    fronts += [jobs.lightning, jobs.engine]
    job = run_job(stock_then_guarded, fronts, cwd=tmp_path)
    assert job.exit_codes == [0, 0], job.output
    for stock, guarded in job.results:
        assert stock == guarded
    assert "passed over" not in job.output
    for name in ("0/checkpoint-6", "1/checkpoint-6", "2/step_6", "3/step_6", "5/global_step6"):
        assert marker.read_marks(tmp_path / "guarded" / name).missing == set(), name
    written = json.loads((tmp_path / "guarded/0/checkpoint-6/safestep-save-0.json").read_text())
    expected = {"version": 2, "ranks": 2, "first_rank": 0, "host_ranks": 2, "step": 6}
    assert written == {**expected, "global_step": 6, "time": written["time"], "is_ruined": None}
    folder = tmp_path / "guarded/0/checkpoint-6"
    sizes = json.loads((folder / "safestep-done-0.json").read_text())["sizes"]
    for name in ("model.safetensors", "rng_state_1.pth"):
        assert sizes[name] == (folder / name).stat().st_size


def save_on_some_ranks():
    """Ways to save in which a marker that waits for every rank would never be finished."""
    import torch.distributed.checkpoint as dcp
    from accelerate import Accelerator
    from transformers import Trainer

    class OnFirstRank(Trainer):
        def store_flos(self):
            pass

        def _save_checkpoint(self, *args, **kwargs):
            if dist.get_rank() == 0:
                super()._save_checkpoint(*args, **kwargs)

    safestep.patch_all()
    runtime.timing.save_peers_s = 200
    jobs.trainer("subclass", ignore, kind=OnFirstRank)
    jobs.trainer(f"own-{dist.get_rank()}", ignore)
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(jobs.Net())
    for step in (1, 2):
        accelerator.save_state(f"mixed/step_{step}")
        dist.barrier()
    if accelerator.is_main_process:
        accelerator.save_state("mixed/step_3")
    dcp.async_save({"x": torch.ones(2)}, checkpoint_id="thread/step_1").result()
    dist.barrier()
    if dist.get_rank() == 0:
        return [safestep.latest_checkpoint(f) for f in ("subclass", "own-0", "mixed", "thread")]


def test_saves_that_not_all_ranks_share_are_complete(tmp_path):
    found = run_ranks(save_on_some_ranks, cwd=tmp_path)[0]
    assert found == ["subclass/checkpoint-6", "own-0/checkpoint-6", "mixed/step_3", "thread/step_1"]
    assert os.listdir(tmp_path / "subclass") == os.listdir(tmp_path / "own-0") == ["checkpoint-6"]


def tear_a_stock_run_and_resume():
    from transformers import Trainer

    class Safe(safestep.SafeTrainerMixin, Trainer):
        pass

    runtime.timing.save_peers_s = 200
    expected, steps = jobs.trainer("out", ignore, save_total_limit=None), []
    dist.barrier()
    if dist.get_rank() == 0:
        os.truncate("out/checkpoint-4/optimizer.pt", 500)
        os.remove("out/checkpoint-6/trainer_state.json")
        os.makedirs("out/checkpoint-8")
    dist.barrier()
    trainer = jobs.make_trainer("out", steps.append, Safe, save_total_limit=1)
    assert get_last_checkpoint("out") == "out/checkpoint-2"
    trainer.train(resume_from_checkpoint=True)
    dist.barrier()
    assert (jobs.weights(trainer.model), steps) == (expected, [3, 4, 5, 6])
    assert get_last_checkpoint("out") == "out/checkpoint-6"
    safestep.unpatch_all()
    os.makedirs("out/checkpoint-8", exist_ok=True)
    assert get_last_checkpoint("out") == "out/checkpoint-8"


def test_trainer_passes_over_what_a_run_without_safestep_tore_and_rotation_spares_the_complete():
    job = run_job(tear_a_stock_run_and_resume)
    assert job.exit_codes == [0, 0], job.output
    assert "out/checkpoint-4 (optimizer.pt is cut short)" in job.outputs[0]
    assert "passed over" not in job.outputs[1]


def ask_in_on_save():
    from transformers import Trainer, TrainerCallback

    class SlowFirstRank(Trainer):
        def _save_optimizer_and_scheduler(self, folder):
            if dist.get_rank() == 0:
                dist.barrier()  # until rank 1 has asked
            super()._save_optimizer_and_scheduler(folder)

    class Asks(TrainerCallback):
        def on_save(self, *args, **kwargs):
            answers.append(get_last_checkpoint("out"))
            if dist.get_rank() == 1:
                dist.barrier()

    safestep.patch_all()
    answers, trainer = [], jobs.make_trainer("out", ignore, SlowFirstRank, max_steps=4)
    trainer.add_callback(Asks)
    trainer.train()
    return answers


def test_a_callback_finds_the_checkpoint_that_other_ranks_still_write():
    assert run_ranks(ask_in_on_save) == [["out/checkpoint-2", "out/checkpoint-4"]] * 2


def weights_only_folder():
    safestep.patch_all()
    jobs.make_trainer("out", ignore).save_model("out/checkpoint-5")
    return get_last_checkpoint("out")


def test_a_mere_doubt_about_the_only_checkpoint_changes_nothing():
    assert run_ranks(weights_only_folder, world=1) == ["out/checkpoint-5"]


def tear_the_last(front, name):
    front("out", ignore)
    dist.barrier()
    if dist.get_rank() == 0 and name == "link":
        os.remove("out/last.ckpt")
        os.symlink("gone.ckpt", "out/last.ckpt")
    elif dist.get_rank() == 0:
        os.truncate(f"out/{name}", 0)
    dist.barrier()
    safestep.patch_all()
    steps = []
    front("out", steps.append)
    return steps


@pytest.mark.parametrize(
    ("front", "name", "steps"),
    [
        (jobs.lightning, "last.ckpt", []),
        (jobs.lightning, "link", []),
        (jobs.engine, "latest", []),
        (jobs.engine, "global_step6/zero_pp_rank_1_mp_rank_00_optim_states.pt", [5, 6]),
    ],
)
def test_an_incomplete_last_checkpoint_of_a_run_without_safestep(front, name, steps):
    assert run_ranks(tear_the_last, front, name) == [steps, steps]


def test_an_engine_refuses_its_only_checkpoint_if_a_save_over_it_was_cut_short(tmp_path):
    front, folder = partial(jobs.engine, tag="last"), str(tmp_path / "out")
    run_job(run_and_die, front, folder, 1, "open zero_pp_rank_1_mp_rank_00_optim_states.pt")
    for error in run_job(resume_each, front, [folder]).errors:
        assert isinstance(error, safestep.SafeStepError)
        assert "pass tag='last'" in str(error)


def on_own_disk(function, *args):
    """Each rank is a host, whose disk is its working directory."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.makedirs(f"host-{dist.get_rank()}", exist_ok=True)
    os.chdir(f"host-{dist.get_rank()}")
    return function(*args)


def test_hosts_with_their_own_disks_resume_from_one_checkpoint(tmp_path):
    front = partial(jobs.trainer, save_on_each_node=True)
    expected = run_ranks(on_own_disk, run_and_die, front, "unbroken", cwd=tmp_path)
    assert os.listdir(tmp_path / "host-1/unbroken") == ["checkpoint-6"]
    run_job(on_own_disk, run_and_die, front, "out", 1, "open rng_state_1.pth", cwd=tmp_path)
    assert flaw_of(tmp_path / "host-0/out/checkpoint-4") is None
    job = run_job(on_own_disk, resume_each, front, ["out"], cwd=tmp_path)
    assert job.results == [[(weights, 3)] for weights, _ in expected], job.output
    assert "on the disk of rank 1, its save did not finish on rank 1" in job.outputs[0]


def ask_on_each_host():
    rank, runtime.timing.other_hosts_s = dist.get_rank(), 600
    for folder, steps in {"uneven": [(1, 2), (1,)], "replaced": [(1,), ()]}.items():
        os.mkdir(folder)
        for step in steps[rank]:
            torch.save(step, f"{folder}/step_{step}.pt")
    assert safestep.latest_checkpoint("uneven") == "uneven/step_1.pt"
    with pytest.raises(safestep.SafeStepError, match="on the disk of rank 1, it is missing"):
        safestep.latest_checkpoint("replaced")
    assert safestep.latest_checkpoint("new") is None
    if rank == 1:  # as if it mounted the folder that rank 0 serves
        hosts.decline(Path("served"))
    else:
        assert safestep.latest_checkpoint("served") is None
    dist.barrier()
    torch.save(2, "uneven/step_2.pt")  # the job comes by again
    assert safestep.latest_checkpoint("uneven") == "uneven/step_2.pt"
    if rank == 0:  # alone, it gets its own disk's answer
        runtime.timing.other_hosts_s = 0.1
        assert safestep.latest_checkpoint("replaced") == "replaced/step_1.pt"


def test_latest_checkpoint_on_hosts_with_their_own_disks():
    run_ranks(on_own_disk, ask_on_each_host)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_a_death_during_a_save_is_reported_with_the_checkpoint_to_use(how, tmp_path):
    out = tmp_path / "out"
    job = run_job(run_and_die, jobs.trainer, str(out), 0, "write optimizer.pt", 4, how)
    advice = (
        f"It was saving {out}/checkpoint-4. The newest complete checkpoint is {out}/checkpoint-2."
    )
    assert job.exit_codes[0] == -how
    assert how.name in job.outputs[0]
    assert advice in job.outputs[0]


def fail_in_a_save():
    safestep.patch_all()
    for step in (1, 2):
        with saving(f"out/step_{step}", Writers.THIS_RANK):
            torch.save(step, f"out/step_{step}/a.pt")
            if step == 2:
                raise OSError("No space left on device")


def raise_to_the_top():
    try:
        fail_in_a_save()
    except OSError as error:
        sys.last_value = error  # as Python leaves it, which the test's rank would not
        raise


def test_an_error_during_a_save_is_reported_as_that(tmp_path):
    run_job(raise_to_the_top, world=1, cwd=tmp_path)
    (record,) = (json.loads(path.read_text()) for path in tmp_path.rglob("failure-rank-0.json"))
    assert f"The newest complete checkpoint is {tmp_path}/out/step_1." in record["message"]
    assert record["saving"] == str(tmp_path / "out/step_2")


def save_under_zero3():
    import deepspeed

    safestep.patch_all()
    engine = jobs.make_engine(3)
    engine.save_checkpoint("own")
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        torch.save(engine.module.state_dict(), f"gathered-{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        torch.save({"model": engine.module.state_dict()}, "empty.pt")
        safetensors.torch.save_file(engine.module.state_dict(), "empty.safetensors")
    jobs.trainer("out", ignore, deepspeed=cpu_shims.deepspeed_config(3), max_steps=2)
    dist.barrier()
    assert safestep.latest_checkpoint("out") == "out/checkpoint-2"


def test_placeholders_of_zero3_get_a_warning():
    job = run_job(save_under_zero3)
    assert job.exit_codes == [0, 0], job.output
    warnings = [line for line in job.output.splitlines() if "are empty" in line]
    assert [line.partition(" are empty")[0] for line in warnings] == [
        f"safestep: 4 of the 4 weights being saved to empty.{suffix}"
        for suffix in ("pt", "safetensors")
    ]


def rotate_with_little_room():
    safestep.patch_all()
    shutil.disk_usage = lambda _: shutil._ntuple_diskusage(10**9, 0, 100)
    jobs.accelerate_numbered("out", ignore)
    return os.listdir("out/checkpoints")


def test_accelerate_deletes_first_where_two_checkpoints_do_not_fit():
    job = run_job(rotate_with_little_room, world=1)
    assert job.results == [["checkpoint_6"]], job.output
    assert "beside out/checkpoints/checkpoint_2, which goes first" in job.output
