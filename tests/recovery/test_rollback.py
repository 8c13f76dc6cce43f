"""on_divergence="rollback" goes back to a checkpoint, and leaves out the batches that did harm."""

import re
import types

import pytest
import torch

from tests.contract.setups import stock_cannot_run
from tests.harness import run_ranks
from tests.harness.launchers import ROOT
from tests.recovery.diverging import (
    ROLLBACK,
    Net,
    Rows,
    Spec,
    checkpoints,
    finish,
    incidents,
    left_out,
    start,
    train,
)

FRONTS = ["trainer", "lightning"]
NAME = {"trainer": "checkpoint-{}", "lightning": "step={}.ckpt"}
both = pytest.mark.parametrize("front", FRONTS)
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def check_as_if_never_seen(spec, tmp_path):
    """The weights are those of a stock run on data that lacks the stretch."""
    if why := stock_cannot_run(spec.setup):
        pytest.skip(why)
    healed = finish(spec, tmp_path / "run")
    stretch = left_out(tmp_path / "run")
    stock = finish(spec.clean(without=stretch), tmp_path / "stock")
    for ours, theirs in zip(healed.results, stock.results, strict=True):
        assert ours.weights == theirs.weights, healed.output
        assert list(ours.rows.values()) == list(theirs.rows.values())
        assert (ours.step, ours.events) == (spec.steps, ["begin", "end"])
    assert "differs from a run" not in healed.output
    return healed, stretch


@pytest.mark.parametrize(
    ("front", "back"),
    [
        ("trainer", "single"),
        ("lightning", "single"),
        pytest.param("trainer", "ddp", marks=slow),
        pytest.param("trainer", "zero3", marks=slow),
        pytest.param("lightning", "fsdp2", marks=slow),
        pytest.param("lightning", "zero2", marks=slow),
        pytest.param("manual", "ddp", marks=slow),
        pytest.param("trainer", "fsdp2", marks=pytest.mark.stand_in),
        pytest.param("lightning", "ddp", marks=pytest.mark.nccl),
        *(pytest.param("trainer", back, marks=exhaustive) for back in ("zero1", "zero2")),
        *(pytest.param("lightning", back, marks=exhaustive) for back in ("zero1", "zero3")),
    ],
)
def test_the_run_ends_as_if_it_had_never_seen_the_stretch(front, back, tmp_path):
    spec = Spec(front, back, steps=80, poisoned=(41,), accumulation=1 if front == "manual" else 2)
    healed, stretch = check_as_if_never_seen(spec, tmp_path)
    (incident,) = incidents(tmp_path / "run", kind="rollback")
    name = NAME.get(front, NAME["lightning"]).format(30)
    assert incident["checkpoint"] == str(tmp_path / "run/out" / name)
    assert (incident["checkpoint_step"], stretch[-1]) == (30, incident["step"])
    assert 31 < stretch[0] < 41
    message = (
        f"Rolling back to out/{name}, and leaving out the batches of steps {stretch[0]} to "
        f"{stretch[-1]} (rollback 1 of 3)."
    )
    assert healed.output.count(message) == 1, healed.output
    assert name not in checkpoints(tmp_path / "run")  # rotation has it again


@both
@pytest.mark.parametrize(
    ("back", "streams"),
    [
        ("single", False),
        pytest.param("single", True, marks=slow),
        pytest.param("zero1", False, marks=exhaustive),
    ],
)
def test_each_step_keeps_its_batch_and_its_learning_rate_across_epochs(
    front, back, streams, tmp_path
):
    spec = Spec(front, back, steps_per_epoch=14, poisoned=(46,), steps=120, streams=streams)
    job = finish(spec, tmp_path / "run")
    healed, stock = job.results[0], finish(spec.clean(), tmp_path / "stock").results[0]
    stretch = left_out(tmp_path / "run")
    trained = [step for step in range(1, 121) if step not in stretch]
    assert list(healed.rows) == trained
    assert [healed.rates[step] for step in trained] == [stock.rates[step] for step in trained]
    # Without the stretch's dropout, Lightning draws the order of later epochs from another state.
    same = trained if front == "trainer" or streams else range(1, stretch[0])
    assert [healed.rows[step] for step in same] == [stock.rows[step] for step in same]
    assert ("reads the data stream again" in job.output) == streams


@pytest.mark.parametrize("evaluates", [False, True], ids=["in its last batch", "after it"])
def test_lightning_goes_on_from_a_checkpoint_at_the_end_of_an_epoch(evaluates, tmp_path):
    limit = {"max_steps": -1, "max_epochs": 9}
    spec = Spec("lightning", steps_per_epoch=10, streams=True, evaluates=evaluates, options=limit)
    (healed,) = finish(spec, tmp_path).results
    trained = [step for step in range(1, 91) if step not in left_out(tmp_path)]
    assert healed.rows == {step: [(step - 1) % 10 * 2, (step - 1) % 10 * 2 + 1] for step in trained}


@both
def test_with_no_fault_the_run_and_its_checkpoints_are_stocks(front, tmp_path):
    limit = {"save_total_limit": 1} if front == "trainer" else {}
    spec = Spec(
        front, poisoned=(), steps=40, steps_per_epoch=14, options=limit, evaluates=bool(limit)
    )
    ours, stock = finish(spec, tmp_path / "run"), finish(spec.clean(), tmp_path / "stock")
    assert ours.results[0][:6] == stock.results[0][:6]
    assert checkpoints(tmp_path / "run") == checkpoints(tmp_path / "stock")
    assert not (tmp_path / "run/safestep-logs").exists()
    assert ours.output.count("until the first, a divergence stops the job") == 1


@both
@slow
def test_a_second_rise_gets_a_longer_stretch(front, tmp_path):
    check_as_if_never_seen(Spec(front, steps=200, poisoned=range(36, 80)), tmp_path)
    first, second = incidents(tmp_path / "run", kind="rollback")
    assert (first["tries"], second["tries"]) == (1, 2)
    assert second["left_out"][0] <= first["left_out"][0] < 36 < 80 <= second["left_out"][1]


@pytest.mark.parametrize("front", ["trainer", pytest.param("lightning", marks=exhaustive)])
@slow
def test_three_rollbacks_without_progress_end_the_job(front, tmp_path):
    job = start(Spec(front, steps=900, poisoned=range(36, 901)), tmp_path)
    (error,) = job.errors
    assert type(error).__name__ == "DivergenceError", job.output
    assert "3 rollbacks in a row have not cured it" in str(error)
    assert f"before that is out/{NAME[front].format(30)}." in str(error)
    assert [each["tries"] for each in incidents(tmp_path, kind="rollback")] == [1, 2, 3]
    assert checkpoints(tmp_path) == ["_diverged", NAME[front].format(30)]
    # Leaving the steps out was no cure, so the mended job trains on them.
    mended = Spec(front, steps=40, poisoned=(), resume=f"out/{NAME[front].format(30)}")
    assert list(finish(mended, tmp_path).results[0].rows) == list(range(31, 41))


@both
def test_a_run_that_ends_in_a_second_rise_is_no_success(front, tmp_path):
    (error,) = start(Spec(front, steps=76, poisoned=range(36, 77)), tmp_path).errors
    assert "No steps are left for another rollback" in str(error)
    assert error.good_step == 30
    assert checkpoints(tmp_path) == ["_diverged", NAME[front].format(30)]


@both
@pytest.mark.parametrize("step", [36, 39], ids=["found in a vote", "found at a save"])
def test_weights_that_are_not_finite_are_rolled_back(front, step, tmp_path):
    spec = Spec(front, steps=60, poisoned=(), nan_after=step)
    healed, stretch = check_as_if_never_seen(spec, tmp_path)
    assert step in stretch and "weights are not finite" in healed.output


@both
@slow
@pytest.mark.parametrize(
    "signal", [("SIGKILL", 31, 2), pytest.param(("SIGTERM", 31, 2), marks=exhaustive)]
)
def test_what_was_left_out_survives_a_restart(front, signal, tmp_path):
    """The job ends right after the rollback, before a new checkpoint."""
    spec = Spec(front, policy=ROLLBACK | {"recover": True}, poisoned=(41,))
    assert start(spec.but(signal=signal), tmp_path / "run").exit_codes in ([-9], [75])
    again, stretch = check_restart(spec, tmp_path)
    assert f"leaving out steps {stretch[0]} to {stretch[-1]}, as an earlier" in again.output
    assert len(incidents(tmp_path / "run", kind="rollback")) == 1


def check_restart(spec, tmp_path):
    again = finish(spec, tmp_path / "run")
    stretch = left_out(tmp_path / "run")
    stock = finish(spec.clean(without=stretch), tmp_path / "stock")
    assert again.results[0].weights == stock.results[0].weights, again.output
    return again, stretch


@both
@slow
def test_a_restart_between_the_rise_and_the_verdict_still_goes_back(front, tmp_path):
    spec = Spec(front, policy=ROLLBACK | {"recover": True}, steps=140)
    assert start(spec.but(signal=("SIGTERM", 52, 1)), tmp_path / "run").exit_codes == [75]
    again, _ = check_restart(spec, tmp_path)
    assert "resuming after step 52" in again.output
    assert incidents(tmp_path / "run", kind="rollback")[0]["checkpoint_step"] == 30


@slow
def test_a_job_that_starts_from_anothers_checkpoint_leaves_that_folder_alone(tmp_path):
    finish(Spec("trainer", policy={}, steps=50), tmp_path)
    before = checkpoints(tmp_path)
    assert before == ["checkpoint-30", "checkpoint-40", "checkpoint-50"]
    fork = Spec("trainer", steps=140, resume="out/checkpoint-50", options={"output_dir": "fork"})
    assert "Rolling back to out/checkpoint-30" in finish(fork, tmp_path).output
    assert checkpoints(tmp_path) == before


def train_with_a_load_that_fails(spec):
    def refuse(_, state):
        if state["state"]:  # Accelerate loads an empty one at the start
            raise KeyError("the script's own")

    torch.optim.AdamW.load_state_dict = refuse
    return train(spec)


@both
def test_a_load_that_fails_ends_the_job_and_loses_nothing(front, tmp_path):
    spec, name = Spec(front, policy=ROLLBACK | {"recover": True}), NAME[front].format(30)
    (error,) = start(spec, tmp_path, function=train_with_a_load_that_fails).errors
    assert "the rollback has failed, as loading raised KeyError" in str(error)
    assert str(error).endswith(f"out/{name}.")
    assert checkpoints(tmp_path) == ["_diverged", name]


@both
def test_the_best_checkpoint_and_early_stopping_forget_the_ruined_steps(front, tmp_path):
    spec = Spec(front, evaluates=True, steps_per_epoch=10, steps=90)
    job = finish(spec, tmp_path)
    (healed,) = job.results
    assert healed.step == 90, job.output
    assert (tmp_path / healed.best).exists()
    assert len([name for name in checkpoints(tmp_path) if name != "_diverged"]) == 2
    if front == "trainer":
        stretch = left_out(tmp_path)
        steps = [entry["step"] for entry in healed.logged if "eval_loss" in entry]
        assert steps == [0, 10, 20, 30, stretch[-1], 70, 80, 90]
        assert max(entry.get("loss", 0) for entry in healed.logged) < 10
        assert min(entry["loss"] for entry in healed.logged if "loss" in entry) >= 1
        assert healed.logged[-1]["safestep/rollbacks"] == 1


@pytest.mark.parametrize(
    "saves",
    [
        {"save_top_k": 0, "save_last": True},
        pytest.param({"save_last": "link"}, marks=slow),
        pytest.param({"filename": "model"}, marks=slow),
        pytest.param({"monitor": "step", "mode": "max", "save_top_k": 2}, marks=slow),
    ],
    ids=str,
)
def test_lightnings_own_names_end_as_stocks(saves, tmp_path):
    spec = Spec("lightning", saves=saves)
    check_as_if_never_seen(spec, tmp_path)
    finish(spec.clean(), tmp_path / "whole")
    assert checkpoints(tmp_path / "run") == ["_diverged", *checkpoints(tmp_path / "whole")]


@pytest.mark.parametrize(
    ("front", "changes", "at_the_start"),
    [
        ("trainer", {"options": {"save_strategy": "no"}}, 'save_strategy is "no"'),
        ("trainer", {"options": {"save_only_model": True}}, "save_only_model leaves out"),
        ("trainer", {"options": {"ignore_data_skip": True}}, "cannot replay the data"),
        ("lightning", {"saves": {"save_weights_only": True}}, "save_weights_only leaves out"),
    ],
)
def test_what_keeps_a_rollback_from_working_is_said_at_the_start(
    front, changes, at_the_start, tmp_path
):
    job = start(Spec(front, **changes), tmp_path)
    (error,) = job.errors
    assert type(error).__name__ == "DivergenceError", job.output
    assert "There is no rollback, as" in str(error)
    assert job.output.index(at_the_start) < job.output.index("the loss rose")


def follow_the_recipe():
    page = (ROOT / "docs/divergence.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    torch.manual_seed(0)
    net = Net(Spec("plain", poisoned=(130, 330)))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, **batch):
            net.step += 1
            return types.SimpleNamespace(**net(**batch))

    model = torch.nn.parallel.DistributedDataParallel(Model())
    loader = torch.utils.data.DataLoader(Rows(range(840)), batch_size=2)
    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "loader": loader}
    exec(code, names)
    return net.step, float(net.gain), sorted(names["saved"])


@pytest.mark.tooling
def test_the_manuals_recipe_heals_a_hand_written_loop_twice(tmp_path):
    assert run_ranks(follow_the_recipe, cwd=tmp_path) == [(420, 1.0, [0, 100, 200, 300, 400])] * 2
    assert len(incidents(tmp_path, cause="divergence", action="raise")) == 2
