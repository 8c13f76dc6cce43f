"""Under ZeRO 0, 1 and 2, a rank whose forward pass runs out sends what the other ranks expect."""

import pytest

from tests.contract.setups import older
from tests.harness import run_job
from tests.memory.jobs import LONG, Job, train
from tests.memory.test_splitting import beside, difference, name_of

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.slow

TRAINER, LIGHTNING = (Job(front, zero={"stage": 2}) for front in ("trainer", "lightning"))
# Such a parameter must not get a gradient on one rank alone.
UNUSED = {"find_unused_parameters": True}
EXACT = [
    TRAINER.but(layer="llama", room=LONG),
    TRAINER.but(zero={"stage": 1}, ddp=UNUSED),
    TRAINER.but(zero={"stage": 0}, long=(0, 3)),
    LIGHTNING.but(layer="checkpoint", ddp=UNUSED),
    LIGHTNING.but(zero={"stage": 1, "overlap_comm": True}),
]
OFFLOAD = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
MORE = [
    TRAINER.but(zero=OFFLOAD),
    TRAINER.but(layer="clipping hook", zero={"stage": 2, "contiguous_gradients": False}),
    LIGHTNING.but(zero={"stage": 0}),
    LIGHTNING.but(accumulation=1, loss="rows"),
    LIGHTNING.but(precision="bf16-true"),
]
if not older("deepspeed", "0.15"):  # that stack cannot run these on a CPU
    MORE.append(LIGHTNING.but(precision="16-true"))
    FLOAT32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
    MORE.append(LIGHTNING.but(precision="bf16-true", zero={"stage": 1}, config=FLOAT32_SUMS))
TOLERANCES = {"32-true": 2e-6, "16-true": 4e-3, "bf16-true": 2e-2}


@pytest.mark.parametrize(
    ("jobs", "world"),
    [
        pytest.param(EXACT, 2, id="stages"),
        pytest.param(MORE, 2, id="more", marks=pytest.mark.exhaustive),
        pytest.param([LIGHTNING.but(long=(0, 3))], 1, id="alone", marks=pytest.mark.exhaustive),
    ],
)
def test_a_split_on_one_rank_gives_the_update_of_a_device_that_is_large_enough(jobs, world):
    runs = beside(jobs, [job.reference() for job in jobs], world)
    for job, ((ours, *others), (reference, *_)) in zip(jobs, runs, strict=True):
        name = name_of(job)
        found = [(each.get("cause"), each["ranks"]) for each in ours.incidents]
        assert found == [("split", [world - 1])] * len(job.long), (name, ours.incidents)
        assert difference(ours, reference) < TOLERANCES[job.precision], name
        assert ours.losses == pytest.approx(reference.losses, rel=0.02), name
        assert all(each.weights == ours.weights for each in others), name


def test_a_healthy_run_is_that_of_stock_and_what_cannot_be_split_is_skipped():
    healthy = [job.but(room=None, layer="dropout") for job in (TRAINER, LIGHTNING)]
    refused = [
        # One row fits only while no activations are kept, so that shows in the backward pass.
        TRAINER.but(phase="activations", room=LONG - 1, long=(3,), ddp=UNUSED),
        LIGHTNING.but(loss="root", long=(3,), ddp=UNUSED),
    ]
    # Without ZeRO the order of gradients is of no account.
    skips = [job.but(option="skip", zero={"stage": 0}) for job in refused]
    runs = beside(healthy + refused, [job.reference() for job in healthy] + skips, 2)
    for ours, stock in runs[:2]:
        assert ours == stock
    for ((ours, other), (skipped, _)), why in zip(runs[2:], ("one row", "the sum"), strict=True):
        told, step = ours.incidents
        assert why in told["message"]
        assert (step["step"], step["action"], step["ranks"]) == (2, "skip", [1])
        assert ours.weights == other.weights
        assert difference(ours, skipped) < 2e-6


def rarely(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("job", "why"),
    [
        (LIGHTNING.but(layer="other order"), "do not come in the order that ZeRO has had so far"),
        rarely(TRAINER.but(long=(0,)), "which no pass has shown yet"),
        rarely(TRAINER.but(phase="backward"), "DeepSpeed may have taken or sent some"),
        rarely(LIGHTNING.but(zero={"stage": 3}), "ZeRO-3 has collectives throughout"),
        rarely(LIGHTNING.but(config={"wall_clock_breakdown": True}), '"wall_clock_breakdown" in'),
    ],
    ids=["other order", "first batch", "backward", "stage 3", "timers"],
)
def test_where_the_ranks_might_send_different_buckets_the_error_says_why(job, why):
    ended = run_job(train, job)
    assert not ended.timed_out
    assert all(ended.exit_codes)
    assert why in ended.output
