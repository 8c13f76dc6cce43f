"""The contract of the guarded step, over every front end and back end."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import safestep
from tests.contract.runs import train
from tests.contract.setups import ALL, FP16, MAIN, RARER, older, over
from tests.contract.toy import CAUSES, Plan, Setup
from tests.harness.devices import ON_CUDA

SKIP_INDICES = {"on_bad_index": "skip"}
FRONT_NAMES = {
    **dict.fromkeys(["plain", "unchanged"], "PyTorch"),
    **dict.fromkeys(["lightning", "pytorch_lightning", "manual"], "Lightning"),
    "fabric": "Fabric",
    "accelerate": "Accelerate",
    "trainer": "Trainer",
    "engine": "DeepSpeed",
}
# The others write no checkpoint that safestep could keep its counters in.
CHECKPOINTED = [setup for setup in MAIN if setup.front not in ("unchanged", "fabric")]


def last_rank(setup):
    return 0 if setup.back == "single" else 1


@over(ALL, slow=RARER)
def test_a_healthy_run_is_bit_identical_to_stock(setup):
    plan = Plan(reseed=False)
    stock, guarded = train(setup, plan.but(way_in=None)), train(setup, plan)
    assert stock.finite
    assert guarded.states == stock.states
    assert guarded.random_states == stock.random_states
    assert guarded.logs == stock.logs
    assert guarded.incidents == []
    assert guarded.log_lines() == []
    (line,) = guarded.start_lines()
    assert ("in one process" if setup.back == "single" else "on 2 ranks") in line
    assert f"({FRONT_NAMES[setup.front]}, " in line
    assert line.endswith(", AdamW).")


@over(ALL, slow=RARER)
def test_each_kind_of_fault_is_skipped_without_a_trace(setup):
    rank = last_rank(setup)
    faults = {
        (1, 1, rank): "nan_input",
        (3, 2, rank): "inf_loss",
        (4, 1, rank): "bad_index",
        (6, 2, rank): "bad_label",
        (7, 2, 0): "nan_input",
        (8, 1, rank): "nan_gradient",
    }
    if setup.precision == "fp16":
        del faults[8, 1, rank]  # the loss scaler's business
    plan = Plan(windows=tuple(range(1, 11)), faults=faults, policy=SKIP_INDICES)
    run = train(setup, plan)
    assert run.states == train(setup, plan.reference()).states
    assert run.finite
    assert run.steps == 10
    assert run.summary() == [(key[0], "skip", CAUSES[kind]) for key, kind in faults.items()]
    assert [each["ranks"] for each in run.incidents[:5]] == [[rank]] * 4 + [[0]]
    assert len(run.log_lines()) == len(faults)
    assert f"the loss was NaN on rank {rank}, micro-batch 1 of 2" in run.log_lines()[0]
    assert "features was not finite in row 1" in run.log_lines()[0]
    if setup.precision != "fp16":
        assert run.incidents[-1]["parameter"].endswith("gate.weight")


@over([Setup("trainer", "ddp"), Setup("lightning", "ddp"), Setup("engine", "zero0")])
def test_stock_ruins_the_weights_and_exits_cleanly(setup):
    assert not train(setup, Plan(faults={(2, 1, 1): "nan_input"}, way_in=None)).finite


@over(MAIN)
def test_a_bad_index_raises_on_all_ranks_before_any_weight_changes(setup):
    rank = last_rank(setup)
    plan = Plan(faults={(3, 2, rank): "bad_index"})
    run = train(setup, plan, may_raise=True)
    expected = train(setup, plan.reference().but(windows=(1, 2)))
    if setup.back == "single" and not ON_CUDA:
        # It raises at the lookup, as stock does, so the first micro-batch's statistics stay.
        expected.states[0] |= {k: v for k, v in run.states[0].items() if k.startswith("norm.")}
    assert run.states == expected.states
    assert {(type(error), str(error)) for error in run.errors} == {
        (safestep.BadIndexError, str(run.errors[0]))
    }
    assert "table, which has 11 rows" in str(run.errors[0])
    assert "index 15 is out of range" in str(run.errors[0])
    assert f"rank {rank}, step 3, at [1, 2] of the input" in str(run.errors[0])


@over(CHECKPOINTED)
def test_the_budget_outlasts_a_checkpoint_and_raises_on_all_ranks(setup, tmp_path):
    # DeepSpeed may leave a NaN step out by itself, and that is not charged.
    kind = "nan_input" if setup.zero_stage is None else "bad_index"
    faults = {(window, 1, last_rank(setup)): kind for window in (2, 3, 4)}
    plan = Plan(faults=faults, policy={"max_consecutive_skips": 2, **SKIP_INDICES})
    first = train(setup, plan.but(windows=(1, 2, 3), save_to=str(tmp_path)))
    assert "(2 in a row, 2 in all)" in first.log_lines()[-1]
    resumed = train(setup, plan.but(resume_from=str(tmp_path), done_windows=3), may_raise=True)
    assert resumed.summary() == [(4, "raise", CAUSES[kind])]
    for error in resumed.errors:
        assert type(error) is safestep.SkipBudgetError
        assert "3 steps in a row were skipped, and max_consecutive_skips is 2" in str(error)


@over([Setup("engine", f"zero{stage}", kind) for stage in (0, 2, 3) for kind in ("fp32", "bf16")])
def test_a_nan_step_is_charged_only_where_stock_deepspeed_would_apply_it(setup):
    plan = Plan(faults={(window, 1, 1): "nan_input" for window in (2, 3)})
    try:
        stock_survives = train(setup, plan.but(way_in=None)).has_finite_weights
    except AssertionError as failure:
        if "assert all_groups_norm > 0" not in str(failure):  # DeepSpeed 0.16's bf16 optimizer
            raise
        stock_survives = False
    run = train(setup, plan.but(policy={"max_consecutive_skips": 1}), may_raise=True)
    assert run.finite
    assert run.summary() == [
        (2, "skip", "loss"),
        (3, "skip" if stock_survives else "raise", "loss"),
    ]


@over(MAIN)
def test_a_frequent_non_finite_loss_with_finite_gradients_is_applied(setup):
    faults = {(window, 1, last_rank(setup)): "inf_loss" for window in range(2, 7)}
    plan = Plan(tuple(range(1, 7)), faults=faults, policy={"max_consecutive_skips": 0})
    run = train(setup, plan)
    assert run.states == train(setup, plan.but(windows=(1, 4, 5, 6), way_in=None)).states
    skips = [(2, "skip", "loss"), (3, "skip", "loss")]
    assert run.summary() == [*skips, (4, "warn", "non-finite-loss")]


@over([setup for setup in CHECKPOINTED if setup.front not in ("plain", "manual")])
def test_checkpoints_load_with_and_without_safestep(setup, tmp_path):
    finals = []
    for saver, loader in [(None, "explicit"), ("explicit", None)]:
        folder = tmp_path / str(saver)
        train(setup, Plan(windows=(1, 2), way_in=saver, save_to=str(folder)))
        finals.append(train(setup, Plan(way_in=loader, resume_from=str(folder), done_windows=2)))
        assert b"safestep." not in b"".join(
            p.read_bytes() for p in folder.rglob("*") if p.is_file()
        )
    assert finals[0].states == finals[1].states
    assert finals[0].steps == 4
    assert finals[0].log_lines() == []


@over(FP16)
def test_an_ordinary_overflow_lowers_the_scale_and_is_not_charged(setup):
    plan = Plan(windows=(1, 2, 3), faults={(2, 1, last_rank(setup)): "overflow"})
    run = train(setup, plan.but(policy={"max_consecutive_skips": 0}))
    assert run.states == train(setup, plan.but(way_in=None)).states
    assert run.scale == 8
    assert run.incidents == []


@over([Setup("engine", "zero2", "fp16")])
def test_gradients_that_the_smallest_scale_cannot_fix_end_the_job_after_100_steps(setup):
    windows = tuple(range(1, 103))
    faults = {(window, 1, 1): "nan_gradient" for window in windows}
    run = train(setup, Plan(windows, 1, faults, policy={"max_consecutive_skips": 1}), 2, True)
    skips = [(step, "skip", "gradient") for step in range(5, 101)]
    assert run.summary() == [(5, "warn", "loss-scale"), *skips, (101, "raise", "gradient")]


@over([setup for setup in MAIN if setup.front in ("plain", "trainer", "lightning")][1:])
def test_a_fault_in_a_last_short_window_is_skipped(setup):
    if (setup.front == "trainer" and older("transformers", "4.46")) or setup.zero_stage == 2:
        pytest.skip("this stack takes no step for a short window")
    plan = Plan(windows=(1, 2), faults={(2, 1, 1): "nan_input"}, short_last_window=True)
    run = train(setup, plan)
    assert run.states == train(setup, plan.reference()).states
    assert run.summary() == [(2, "skip", "loss")]


@over([setup for setup in CHECKPOINTED if setup.front != "plain"])
@pytest.mark.parametrize("way_in", ["patch_all", "both"])
def test_patch_all_guards_and_two_ways_in_guard_once(setup, way_in):
    run = train(setup, Plan(faults={(2, 2, 1): "nan_input"}, way_in=way_in))
    assert run.finite
    assert run.summary() == [(2, "skip", "loss")]


@over([Setup("trainer", "ddp"), Setup("lightning", "ddp"), Setup("engine", "zero2")])
def test_on_invalid_raise_stops_all_ranks_with_clean_weights(setup):
    plan = Plan(faults={(2, 1, 1): "nan_input"}, policy={"on_invalid": "raise"})
    run = train(setup, plan, may_raise=True)
    assert run.finite
    assert [type(error) for error in run.errors] == [safestep.InvalidStepError] * 2
    assert "step 2 is invalid: the loss was NaN on rank 1" in str(run.errors[0])


@pytest.mark.slow
@over([Setup("plain", "ddp"), Setup("trainer", "ddp"), Setup("engine", "zero3")])
@settings(max_examples=3, phases=[Phase.generate])
@given(
    faults=st.dictionaries(
        st.tuples(st.integers(3, 8), st.integers(1, 3), st.integers(0, 2)),
        st.sampled_from(sorted(CAUSES.keys() - {"inf_loss"})),  # which is skipped only while rare
        min_size=2,
        max_size=5,
    )
)
def test_any_schedule_of_faults_on_three_ranks_equals_leaving_those_windows_out(setup, faults):
    plan = Plan(tuple(range(1, 10)), accumulation=3, faults=faults, policy=SKIP_INDICES)
    run = train(setup, plan, world=3)
    assert run.states == train(setup, plan.reference(), world=3).states
    assert [each["step"] for each in run.incidents] == sorted({key[0] for key in faults})


@over(
    [setup for setup in MAIN if setup.back in ("ddp", "zero1", "zero2")]
    + [Setup("engine", "zero0"), Setup("lightning", "zero3"), Setup("unchanged", "ddp", "fp16")]
)
def test_a_zero_in_place_of_the_loss_is_a_skip_on_all_ranks(setup):
    faults = {(2, 2, 1): "fresh_zero", (4, 2, 0): "detached_zero"}
    plan = Plan(tuple(range(1, 6)), faults=faults)
    run = train(setup, plan)
    assert run.states == train(setup, plan.reference()).states
    assert run.summary() == [(2, "skip", "zero_loss"), (4, "skip", "zero_loss")]
    assert [each["ranks"] for each in run.incidents] == [[1], [0]]


@over([Setup("unchanged", "ddp"), Setup("lightning", "ddp"), Setup("unchanged", "single")])
def test_a_zero_that_no_rank_waits_for_trains_as_stock(setup):
    plan = Plan(faults={(2, 1, last_rank(setup)): "fresh_zero"})
    run = train(setup, plan)
    assert run.states == train(setup, plan.but(way_in=None)).states
    assert run.incidents == []
