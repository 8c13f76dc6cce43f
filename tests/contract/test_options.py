"""Dropping, locating, spikes and memory errors, over the front ends and back ends."""

import pytest
import safetensors

import safestep
from tests.contract.runs import train
from tests.contract.setups import MAIN, over
from tests.contract.toy import Plan, Setup

DROP = {"on_invalid": "drop"}
EVERY_OPTION = DROP | {
    "locate": True,
    "save_batches": 2,
    "spike_factor": 50,
    "on_out_of_memory": "skip",
}
ZERO = [Setup("engine", f"zero{stage}") for stage in (0, 2, 3)]


def without_buffers(run):
    return [{k: v for k, v in state.items() if "norm." not in k} for state in run.states]


@over([*MAIN, Setup("plain", "ddp", "fp16", clip=False)])
def test_a_healthy_run_is_bit_identical_with_every_option_on(setup):
    plan = Plan(windows=(1, 2, 3), reseed=False, policy=EVERY_OPTION)
    stock, guarded = train(setup, plan.but(way_in=None)), train(setup, plan)
    assert guarded.states == stock.states
    assert guarded.random_states == stock.random_states
    assert guarded.logs == stock.logs
    assert guarded.incidents == []


@over([*MAIN[1:], *ZERO, Setup("engine", "zero2", "bf16", True), Setup("plain", "ddp", "fp16")])
def test_a_dropped_micro_batch_equals_one_of_zero_weight(setup):
    places = [(1, 2, 1), (3, 1, 0), (3, 2, 1)]
    plan = Plan(faults=dict.fromkeys(places, "nan_input"), policy=DROP)
    run = train(setup, plan)
    reference = train(setup, Plan(faults=dict.fromkeys(places, "zero_weight"), way_in=None))
    # The reference's BatchNorm has seen the micro-batches that ours has not.
    assert without_buffers(run) == without_buffers(reference)
    assert run.finite
    assert run.summary() == [(1, "drop", "loss"), (3, "drop", "loss")]
    assert "dropped 2 of 4 micro-batches from step 3" in run.log_lines()[1]


@over([Setup("trainer", "ddp"), Setup("engine", "zero2")])
def test_drop_skips_when_nothing_is_left_or_gradients_are_still_bad(setup):
    faults = {(2, micro, rank): "nan_input" for micro in (1, 2) for rank in (0, 1)}
    faults |= {(3, 1, 0): "nan_input", (3, 2, 1): "nan_gradient"}
    plan = Plan(faults=faults, policy=DROP)
    run = train(setup, plan)
    assert run.states == train(setup, plan.reference()).states
    assert run.summary() == [(2, "skip", "loss"), (3, "skip", "loss")]


def test_drops_are_charged_by_the_share_that_is_lost():
    faults = {(window, 1, 1): "nan_input" for window in range(1, 7)}
    plan = Plan(tuple(range(1, 7)), faults=faults, policy=DROP | {"max_skip_rate": 0.01})
    run = train(Setup("plain", "ddp"), plan, may_raise=True)
    assert [action for _, action, _ in run.summary()] == ["drop"] * 4 + ["raise"]
    assert "1.25 of the last 5 steps were lost, and max_skip_rate=0.01" in str(run.errors[1])


@over([Setup("plain", "ddp"), Setup("trainer", "ddp"), Setup("lightning", "ddp"), ZERO[1]])
def test_unsupervised_rows_and_steps_are_named(setup):
    faults = {(1, micro, rank): "no_labels" for micro in (1, 2) for rank in (0, 1)}
    run = train(setup, Plan(faults=faults | {(3, 2, 1): "no_labels"}))
    assert run.summary() == [(1, "skip", "no_supervised_token"), (3, "skip", "loss")]
    assert "rank 1, micro-batch 2 of 2, no token was supervised in rows 0-1" in run.log_lines()[1]


@over(
    [Setup(front, back) for front in ("trainer", "lightning") for back in ("ddp", "zero2", "zero3")]
    + [Setup("trainer", "fsdp2"), Setup("lightning", "fsdp1", clip=False)]
)
def test_a_replay_names_the_module_and_the_rank_and_changes_nothing(setup):
    faults = {(2, 2, 1): "nan_input", (3, 1, 1): "nan_gradient"}
    plan = Plan(faults=faults, reseed=False)
    run, unlocated = train(setup, plan.but(policy={"locate": True})), train(setup, plan)
    assert run.states == unlocated.states
    assert run.random_states == unlocated.random_states
    forward, backward = run.incidents
    assert forward["located"]["rank"] == 1
    assert forward["located"]["source"].endswith("mix (Linear), whose input was not finite either")
    if setup.back in ("ddp", "zero2"):
        assert backward["ranks"] == [1]
        assert "gate (Gate), in SqrtBackward0" in backward["located"]["source"]
    else:
        assert "replays the forward pass only" in run.log_lines()[0]


@over([Setup("plain", "ddp"), Setup("trainer", "ddp"), Setup("lightning", "ddp")])
def test_bad_batches_are_saved_up_to_the_limit(setup, tmp_path):
    faults = {(window, 1, 1): "nan_input" for window in (1, 2, 4)}
    train(setup, Plan(faults=faults, policy={"save_batches": 2}), cwd=tmp_path)
    files = sorted(tmp_path.rglob("*.safetensors"), key=lambda file: file.name)
    assert [file.name for file in files] == [f"batch-step{n}-rank1-1.safetensors" for n in (1, 2)]
    with safetensors.safe_open(files[0], "pt") as saved:
        assert saved.metadata()["version"] == "1"
        assert saved.get_tensor("features").isnan().nonzero().tolist() == [[1, 0, 0]]


@over([setup for setup in MAIN if setup.back != "single"])
def test_a_spike_is_skipped_without_a_trace(setup):
    faults = {(3, 1, 0): "nan_input", (23, 1, 1): "spike"}
    plan = Plan(tuple(range(1, 25)), 1, faults=faults, policy={"spike_factor": 10})
    run = train(setup, plan)
    assert run.states == train(setup, plan.reference()).states
    assert run.summary() == [(3, "skip", "loss"), (23, "skip", "spike")]


def test_a_lasting_change_of_level_is_accepted_and_the_history_is_checkpointed(tmp_path):
    faults = {(window, 1, 1): "spike" for window in range(22, 32)}
    setup = Setup("trainer", "ddp")
    plan = Plan(tuple(range(1, 32)), 1, faults=faults, policy={"spike_factor": 10})
    train(setup, plan.but(windows=plan.windows[:21], save_to=str(tmp_path)))
    resumed = train(setup, plan.but(resume_from=str(tmp_path), done_windows=21))
    skips = [(step, "skip", "spike") for step in (22, 23, 24)]
    assert resumed.summary() == [*skips, (25, "warn", "new-level")]


@over([Setup("trainer", "ddp"), Setup("lightning", "ddp"), Setup("trainer", "single")])
def test_running_out_of_memory_in_a_forward_pass_skips_the_step(setup):
    rank = 0 if setup.back == "single" else 1
    faults = {(1, 1, rank): "out_of_memory", (3, 2, rank): "out_of_memory"}
    plan = Plan(faults=faults, policy={"on_out_of_memory": "skip"})
    run = train(setup, plan)
    assert run.states == train(setup, plan.reference()).states
    assert run.summary() == [(1, "skip", "out_of_memory"), (3, "skip", "out_of_memory")]
    assert run.incidents[0]["ranks"] == [rank]


@over([Setup("trainer", "zero3"), Setup("plain", "ddp")])
def test_where_running_out_of_memory_is_fatal_the_start_says_so(setup):
    plan = Plan(faults={(2, 1, 1): "out_of_memory"}, policy={"on_out_of_memory": "skip"})
    with pytest.raises(AssertionError, match=r"(?s)^exit codes.*has no effect here.*CUDA out of"):
        train(setup, plan)


def test_the_memory_error_is_raised_by_default():
    with pytest.raises(AssertionError, match="CUDA out of memory"):
        train(Setup("trainer", "single"), Plan(faults={(2, 1, 0): "out_of_memory"}))
    assert safestep.Policy().on_out_of_memory == "raise"
