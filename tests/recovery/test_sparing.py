"""The last checkpoint from before a rise outlives rotation, and a stop makes it the newest."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import safestep
from safestep.recovery.healing.stretches import MOST_TRIES, Stretches
from tests.recovery.diverging import STOP, Spec, checkpoints, finish, incidents, start, train
from tests.recovery.preempted import has_save_on_exception
from tests.recovery.test_rollback import NAME, both, slow


def with_stocks(spec, tmp_path, **options):
    job = finish(spec, tmp_path / "run", **options)
    stock = finish(spec.but(policy=None), tmp_path / "stock")
    assert repr(job.results[0].weights) == repr(stock.results[0].weights)
    return job, set(checkpoints(tmp_path / "run")), set(checkpoints(tmp_path / "stock"))


@both
def test_by_default_it_is_kept_and_the_warning_names_it(front, tmp_path):
    job, ours, stocks = with_stocks(Spec(front, policy={}), tmp_path)
    name = NAME[front].format(30)
    assert ours == stocks | {name}
    assert f"The last checkpoint from before that is out/{name}." in job.output


@both
@pytest.mark.parametrize("steps", [80, pytest.param(50, marks=slow)])
def test_it_is_released_when_the_loss_comes_back(front, steps, tmp_path):
    limit = {"save_total_limit": 1} if front == "trainer" else {}
    spikes = range(36, 44) if steps == 80 else (50,)
    spec = Spec(front, policy={}, poisoned=(), spikes=spikes, steps=steps, options=limit)
    job, ours, stocks = with_stocks(spec, tmp_path)
    assert ours == stocks
    assert "[divergence]" not in job.output


@both
def test_a_rise_too_late_for_a_verdict_keeps_it_too(front, tmp_path):
    limit = {"save_total_limit": 1} if front == "trainer" else {}
    spec = Spec(front, policy={}, poisoned=(), spikes=range(43, 51), steps=50, options=limit)
    job, ours, stocks = with_stocks(spec, tmp_path)
    assert ours == stocks | {NAME[front].format(40)}
    assert "training has ended with a loss that has been high since step 41" in job.output


def test_a_last_ckpt_is_copied_before_it_is_saved_over(tmp_path):
    spec = Spec("lightning", policy={}, saves={"save_top_k": 0, "save_last": True})
    job, ours, stocks = with_stocks(spec, tmp_path)
    assert ours == stocks | {"before-rise-step=30.ckpt"}
    assert "is out/before-rise-step=30.ckpt." in job.output
    again = spec.clean().but(resume="out/before-rise-step=30.ckpt", steps=32)
    assert list(finish(again, tmp_path / "run").results[0].rows) == [31, 32]


def train_on_a_full_disk(spec):
    usage = shutil.disk_usage(".")._replace(free=100)
    shutil.disk_usage = lambda _: usage
    return train(spec)


def test_nothing_is_kept_if_the_next_save_would_not_fit(tmp_path):
    job, ours, stocks = with_stocks(
        Spec("trainer", policy={}), tmp_path, function=train_on_a_full_disk
    )
    assert ours == stocks
    assert "the disk has no room to keep" in job.output
    assert "This run has no checkpoint from before that." in job.output


@both
@slow
def test_a_stop_ends_all_ranks_and_a_restart_does_not_resume_the_ruined_state(front, tmp_path):
    saves = {"save_last": True} | ({"save_on_exception": True} if has_save_on_exception() else {})
    spec = Spec(front, "ddp", policy=STOP | {"recover": True}, saves=saves)
    job, name = start(spec, tmp_path), NAME[front].format(30)
    for error in job.errors:
        assert isinstance(error, safestep.DivergenceError), job.output
        assert f"The last checkpoint from before that is out/{name}." in str(error)
    (incident,) = incidents(tmp_path, cause="divergence")
    assert (incident["action"], incident["checkpoint"]) == ("raise", str(tmp_path / "out" / name))
    assert set(checkpoints(tmp_path)) - {"last.ckpt"} == {"_diverged", name}
    assert (tmp_path / "out/_diverged" / NAME[front].format(60)).exists()
    assert "_diverged" not in safestep.latest_checkpoint(tmp_path / "out")
    again = finish(spec.but(poisoned=()), tmp_path)
    assert "resuming after step 30" in again.output


@given(st.lists(st.tuples(*[st.integers(0, 300)] * 3), min_size=1, max_size=6))
def test_stretches_cover_each_rise_and_never_reach_back_past_the_checkpoint(rises):
    stretches, saved, last_step = Stretches(), 0, 5000
    for to_save, to_rise, to_verdict in rises:
        saved += to_save
        good, step = saved + to_rise, saved + to_rise + 1 + to_verdict
        if stretches.next_try(good) > MOST_TRIES:
            break
        before, stretches = stretches, stretches.after(good, step, saved, last_step)
        assert all(each in stretches for each in range(good + 1, step + 1))
        assert all((each in before) == (each in stretches) for each in range(saved + 1))
        assert all(each in stretches for stretch in before.left_out for each in stretch)
        assert last_step not in stretches
        assert Stretches.from_state(stretches.state()) == stretches
