"""With recover, a start goes on from its own job's checkpoints, and from no other's."""

import os
import re
import zipfile

import pytest

from safestep.recovery.resuming.attempts import ATTEMPT_FILE
from tests.recovery.small_jobs import (
    FRONTS,
    STEPS,
    Call,
    checkpoint_files,
    checkpoint_of,
    finish,
    interrupt,
    refusal,
    start,
)

AFRESH = "starting afresh, as without safestep"
both = pytest.mark.parametrize("front", FRONTS)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """The result of a call without safestep, in an empty folder."""
    known = {}

    def result_of(call):
        if repr(call) not in known:
            known[repr(call)], _ = finish(tmp_path_factory.mktemp("stock"), call, stock=True)
        return known[repr(call)]

    return result_of


@both
def test_after_a_finished_job_only_the_very_same_takes_no_step(front, stock, tmp_path):
    call = Call(front)
    finish(tmp_path, call)
    again, output = finish(tmp_path, call)
    assert (again, again.steps_taken) == (stock(call), 0)
    assert "this job has finished before" in output
    for other, what in [(call.but(target=-1.0), "the data"), (call.but(steps=16), "max_")]:
        result, output = finish(tmp_path, other)
        assert (result, result.steps_taken) == (stock(other), other.steps)
        assert re.search(f"{AFRESH}.* finished job. What differs: .*{what}", output), output


@pytest.mark.parametrize("hides_settings", [False, True])
def test_lightnings_experiments_share_its_default_folder(hides_settings, stock, tmp_path):
    first = Call("lightning", folder=None, hides_settings=hides_settings)
    second = first.but(target=-1.0)
    finish(tmp_path, first)
    assert finish(tmp_path, second)[0] == stock(Call("lightning", target=-1.0))
    assert sorted(os.listdir(tmp_path / "lightning_logs")) == ["version_0", "version_1"]


def test_two_unfinished_experiments_in_lightnings_default_folder_both_go_on(stock, tmp_path):
    calls = [Call("lightning"), Call("lightning", target=-1.0)]
    for call in calls:
        interrupt(tmp_path, call.but(folder=None).stopped())
    for call in calls:
        result, _ = finish(tmp_path, call.but(folder=None))
        assert (result, result.steps_taken) == (stock(call), 6)


@both
def test_an_unfinished_job_with_one_change_stops_and_loses_nothing(front, stock, tmp_path):
    call = Call(front)
    interrupt(tmp_path, call.killed(), words=["--layers", "2"])
    assert "rate (was 0.1, is 0.2)" in refusal(tmp_path, call.but(rate=0.2), words=["--layers=2"])
    assert "differs: the data." in refusal(tmp_path, call.but(target=2.0), words=["--layers=2"])
    message = refusal(tmp_path, call, words=["--layers", "3"])
    assert "What differs: --layers." in message
    name = re.search(r"SAFESTEP_JOB_NAME=([\w-]+)", message)[1]
    result, _ = finish(tmp_path, call, words=["--layers", "3"], env={"SAFESTEP_JOB_NAME": name})
    assert (result, result.steps_taken) == (stock(call), 8)


@both
def test_all_ranks_stop_together_and_go_on_together(front, tmp_path):
    call = Call(front)
    interrupt(tmp_path, call.stopped(), world=2)
    assert "the data" in refusal(tmp_path, call.but(target=2.0), world=2)
    assert finish(tmp_path, call, world=2)[0].steps_taken == 6


@both
def test_a_resume_on_another_number_of_ranks_says_what_changes(front, tmp_path):
    call = Call(front, rows_for_ranks=2)
    job = start(tmp_path, call.stopped(), world=2, stop_exit_code=143, deadline=3600)
    assert job.exit_codes == [143, 143], job.output
    assert re.search(r"guarding .*\. The deadline is .*, from the option deadline=3600", job.output)
    _, output = finish(tmp_path, call)
    assert "No deadline is known" in output
    assert "the number of ranks was 2, and is 1" in output
    assert "0.5 times the samples, and an epoch 2 times the steps" in output


def test_what_lightning_makes_after_loading_is_compared_before_the_first_step(stock, tmp_path):
    call = Call("lightning", hides_settings=True)
    interrupt(tmp_path, call.stopped())
    assert "optimizer.lr (was 0.1, is 0.2)" in refusal(tmp_path, call.but(rate=0.2))
    assert "the data" in refusal(tmp_path, call.but(target=2.0))
    assert finish(tmp_path, call)[0] == stock(Call("lightning"))


@both
def test_runs_with_one_name_are_one_job_and_with_two_names_two(front, stock, tmp_path):
    call = Call(front)
    interrupt(tmp_path, call.stopped(), job_name="a")
    interrupt(tmp_path, call.stopped(3), job_name="a", words=["--more"])
    result, output = finish(tmp_path, call, job_name="b")
    assert (result, result.steps_taken) == (stock(call), STEPS)
    assert AFRESH in output
    assert finish(tmp_path, call, job_name="a")[0].steps_taken == 3


def test_false_starts_afresh(stock, tmp_path):
    call = Call("trainer")
    interrupt(tmp_path, call.stopped())
    result, output = finish(tmp_path, call.but(resume=False))
    assert (result, result.steps_taken) == (stock(call), STEPS)
    assert "starting afresh, as resume_from_checkpoint is False" in output
    output = interrupt(tmp_path, call.but(resume=False).stopped()).output
    assert "To go on, pass that as resume_from_checkpoint." in output


def test_true_takes_the_latest_whosever_it_is_and_starts_afresh_without_one(tmp_path):
    call = Call("trainer", resume=True)
    interrupt(tmp_path, call.stopped())
    result, output = finish(tmp_path, call.but(target=2.0))
    assert result.steps_taken == 6
    assert "What differs: the data." in output


@both
def test_each_rollback_starts_at_the_named_checkpoint(front, tmp_path):
    rollback = Call(front, resume=checkpoint_of(front, 4), shuffles=False)
    for folder, is_stock in ((tmp_path / "stock", True), (tmp_path / "run", False)):
        finish(folder, Call(front, shuffles=False), stock=is_stock)
    interrupt(tmp_path / "run", rollback.but(target=-1.0).stopped(2))
    interrupt(tmp_path / "run", rollback.but(target=2.0).stopped(3))
    result, _ = finish(tmp_path / "run", rollback.but(target=2.0))
    assert result.steps_taken == 5
    expected, _ = finish(tmp_path / "stock", rollback.but(target=2.0), stock=True)
    assert expected.steps_taken == 8
    assert result == expected


def test_lightnings_last_gives_way_to_a_later_stop_of_the_same_job(stock, tmp_path):
    call = Call("lightning", resume="last", options={"save_last": True})
    interrupt(tmp_path, call.stopped())
    result, _ = finish(tmp_path, call)
    assert (result, result.steps_taken) == (stock(Call("lightning")), 6)


@both
@pytest.mark.parametrize("leaves_out", [False, True])
def test_each_fold_goes_on_from_its_own(front, leaves_out, stock, tmp_path):
    folds = [Call(front), Call(front, target=-1.0)]
    interrupt(tmp_path, folds[0], folds[1].killed())
    *results, _ = finish(tmp_path, *folds[leaves_out:])
    assert results == list(map(stock, folds[leaves_out:]))
    assert [each.steps_taken for each in results] == [0, 8][leaves_out:]


def test_a_fold_with_no_checkpoint_takes_no_other_folds(stock, tmp_path):
    folds = [Call("trainer", target=target) for target in (1.0, -1.0, 2.0)]
    interrupt(tmp_path, folds[0], folds[1].killed())
    result, output = finish(tmp_path, folds[2])
    assert (result, result.steps_taken) == (stock(folds[2]), STEPS)
    assert AFRESH in output
    assert "It was moved to" in output
    assert all(name.startswith("checkpoint-") for name in os.listdir(tmp_path / "out"))
    result, _ = finish(tmp_path, folds[1])
    assert (result, result.steps_taken) == (stock(folds[1]), 8)


def test_a_stage_that_must_train_again_spares_the_unfinished_stage_after_it(stock, tmp_path):
    first = Call("trainer", steps=4, options={"save_total_limit": 1})
    second = first.but(target=-1.0, steps=STEPS)
    interrupt(tmp_path, first, second.killed())
    assert "learning_rate" in refusal(tmp_path, first.but(rate=0.2), second)
    *results, _ = finish(tmp_path, first, second)
    assert results == [stock(first), stock(second)]
    assert [each.steps_taken for each in results] == [4, 8]


def test_a_job_that_was_killed_in_a_save_is_protected_like_any_other(tmp_path):
    interrupt(tmp_path, Call("trainer").killed(10))
    (tmp_path / "out/checkpoint-8/safestep-done-0.json").unlink()
    assert "checkpoint-4 is from an unfinished" in refusal(tmp_path, Call("trainer", rate=0.2))


def test_an_attribute_of_a_submodule_counts_once_the_job_is_over_or_edited(stock, tmp_path):
    call, config, words = Call("lightning"), tmp_path / "a.yaml", ["a.yaml"]
    config.write_text("power: 2")
    interrupt(tmp_path, call.stopped(), words=words)
    config.write_text("power: 4")
    assert "an attribute of a submodule" in refusal(tmp_path, call.but(power=4), words=words)
    assert finish(tmp_path, call, words=words)[0].steps_taken == 6
    assert finish(tmp_path, call.but(power=4), words=words)[0] == stock(call.but(power=4))


def test_equal_trials_of_one_script_are_told_apart_by_their_order(tmp_path):
    trial = Call("lightning")
    interrupt(tmp_path, trial, trial.stopped())
    *results, _ = finish(tmp_path, trial, trial, trial)
    assert [each.steps_taken for each in results] == [0, 6, STEPS]


@both
def test_times_ports_hosts_and_ids_do_not_make_another_job(front, stock, tmp_path):
    def at(stamp, number):
        words = [f"--local_rank={number}", "--port", f"2950{number}", f"--note=run-{stamp}"]
        words += [f"+tracker=http://me:pw{number}@tracker:800{number}/x", f"/tmp/8123{number}/a"]
        return {"words": words, "env": {"SLURM_JOB_ID": f"8123{number}"}}

    early, late = (f"outputs/2031-0{n}-01/1{n}-00-00/8123{n}" for n in (1, 2))
    interrupt(tmp_path, Call(front, folder=early).killed(), **at("20310101-110000", 1))
    result, _ = finish(tmp_path, Call(front, folder=late), **at("20310201-120000", 2))
    assert (result, result.steps_taken) == (stock(Call(front)), 8)
    # Once it has finished, a new folder is a new run, as in stock.
    again = Call(front, folder="outputs/2031-03-01/13-00-00/81233")
    assert finish(tmp_path, again, **at("20310301-130000", 3))[0].steps_taken == STEPS


@pytest.mark.parametrize("hides_settings", [False, True])
def test_without_a_seed_other_values_count_only_if_the_code_has_changed(hides_settings, tmp_path):
    call, config = (
        Call("lightning", is_seeded=False, hides_settings=hides_settings),
        tmp_path / "a.yaml",
    )
    config.write_text("fold: 1")
    interrupt(tmp_path, call.stopped(), words=["a.yaml"])
    config.write_text("fold: 2")
    assert "What differs: the data." in refusal(tmp_path, call, words=["a.yaml"])
    config.write_text("fold: 1")
    assert finish(tmp_path, call, words=["a.yaml"])[0].steps_taken == 6


def test_a_folder_that_the_user_has_named_otherwise_starts_afresh(tmp_path):
    interrupt(tmp_path, Call("trainer", folder="run-1").stopped())
    assert finish(tmp_path, Call("trainer", folder="run-20310101-110000"))[0].steps_taken == STEPS


def test_lightnings_best_checkpoint_is_still_known(stock, tmp_path):
    call = Call("lightning", steps=20, folder=None, options={"monitor": "loss", "save_top_k": 1})
    interrupt(tmp_path, call.stopped(14))
    result, _ = finish(tmp_path, call)
    assert (result, result.steps_taken) == (stock(call), 6)
    assert result.best == stock(call).best == "epoch=1-step=8.ckpt"


def test_a_job_has_finished_though_its_last_checkpoint_is_from_before_its_end(stock, tmp_path):
    call = Call("lightning", options={"monitor": "loss", "save_top_k": 1})
    finish(tmp_path, call)
    assert os.listdir(tmp_path / "out") == ["epoch=1-step=8.ckpt"]
    assert finish(tmp_path, call.but(target=-1.0))[0] == stock(Call("lightning", target=-1.0))


@both
def test_nothing_of_ours_lies_beside_the_checkpoints_or_is_hidden_in_them(front, tmp_path):
    interrupt(tmp_path, Call(front).killed(2))
    assert not list(tmp_path.glob("out/*"))
    interrupt(tmp_path, Call(front).killed())
    assert [f"out/{name}" for name in os.listdir(tmp_path / "out")] == [checkpoint_of(front, 4)]
    assert not list(tmp_path.glob("out/**/.*"))


def test_a_job_that_keeps_failing_starts_again_once_it_is_mended(stock, tmp_path):
    call, config = Call("trainer"), tmp_path / "config.yaml"
    failing, words = call.but(mishap=("raise", 1)), ["--config", "config.yaml"]
    config.write_text("batch: 64")
    for _ in range(3):
        interrupt(tmp_path, failing, words=words)
    assert "in each of its last 3 runs" in str(start(tmp_path, call, words=words).errors[0])
    assert not list(tmp_path.glob("out/*"))
    assert list(tmp_path.rglob(ATTEMPT_FILE))
    config.write_text("batch: 4")
    assert finish(tmp_path, call, words=words)[0] == stock(call)


@both
def test_no_secret_is_stored_or_shown(front, tmp_path):
    secrets = ["hf_SECRET1", "SECRET2", "SECRET3", "SECRET4", "90210777"]
    words = ["--api-key", secrets[1], f"--data=https://me:{secrets[2]}@host/x?sig={secrets[2]}"]
    words += [secrets[3], "--pin", secrets[4]]
    call = Call(front, options={"hub_token": secrets[0]} if front == "trainer" else {})
    output = interrupt(tmp_path, call.stopped(), words=words).output
    output += refusal(tmp_path, call, words=[*words[:-1], "1234"])
    assert "What differs: --pin." in output
    output = re.sub(r".*`srun`.*", "", output)  # Lightning's hint for Slurm shows the command
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    ours = [path for path in files if "safestep" in str(path.relative_to(tmp_path))]
    stored = b"".join(path.read_bytes() for path in ours)
    for path in (path for path in files if path.suffix == ".ckpt"):
        with zipfile.ZipFile(path) as archive:
            stored += b"".join(map(archive.read, archive.namelist()))
    assert b"--pin" in stored
    assert not [each for each in secrets if each.encode() in stored or each in output]


def test_checkpoints_of_stock_are_never_taken_unasked(stock, tmp_path):
    call, other = Call("trainer"), Call("trainer", target=-1.0)
    interrupt(tmp_path, other.killed(), stock=True)
    assert "It does not record which." in refusal(tmp_path, call)
    finish(tmp_path, other, stock=True)
    assert finish(tmp_path, call)[0] == stock(call)


def test_a_record_does_not_speak_for_what_stock_has_saved_over_it(stock, tmp_path):
    call = Call("trainer")
    interrupt(tmp_path, call.killed())
    finish(tmp_path, call.but(target=-1.0), stock=True)
    assert finish(tmp_path, call)[0] == stock(call)


def test_a_damaged_record_stops_the_job_and_loses_nothing(tmp_path):
    interrupt(tmp_path, Call("trainer").killed())
    for path in checkpoint_files(tmp_path):
        if path.name.startswith("safestep-resume"):
            path.write_text('{"version": 2, "files": {}, "job": "{\\"safestep_job\\": 1}"}')
    assert "It does not record which." in refusal(tmp_path, Call("trainer"))
