"""A split gives the update of a device that is large enough, or else the step is skipped."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from tests.contract.setups import older
from tests.harness import run_job, run_ranks
from tests.memory.jobs import LONG, ROWS, SHORT, Job, train, train_each

PHASES = ("forward", "backward")
LOSSES = ("rows", "sum", "masked", "classes", "smoothed", "penalty", "some rows unlabelled")
LIGHTNING = Job("lightning")
# Each gradient is sent as soon as it is there, so some have been when the backward pass fails.
SMALL_BUCKETS = {"bucket_cap_mb": 1e-5}


def in_each_phase(*jobs):
    return [job.but(phase=phase) for job in jobs for phase in PHASES]


EXACT = {
    1: [
        *in_each_phase(Job(), Job(layer="llama"), Job(layer="llama", room=LONG), LIGHTNING),
        *in_each_phase(Job(layer="checkpoint"), Job(layer="clipping hook"), Job(room=LONG)),
        *(
            LIGHTNING.but(loss=loss, room=LONG, phase=PHASES[n % 2])
            for n, loss in enumerate(LOSSES)
        ),
        LIGHTNING.but(layer="shared checkpoint"),
        Job(long=(0,)),
    ],
    2: in_each_phase(
        Job(layer="llama", room=LONG),
        Job(ddp={"find_unused_parameters": True}),
        LIGHTNING.but(ddp=SMALL_BUCKETS, long=(1, 3, 4), room=LONG),
        LIGHTNING.but(ddp=SMALL_BUCKETS | {"gradient_as_bucket_view": True}, long=(2, 3)),
        LIGHTNING.but(ddp=SMALL_BUCKETS | {"find_unused_parameters": True}, accumulation=1),
    ),
}


def name_of(job):
    changed = (f"{k}={v}" for k, v in vars(job).items() if v != getattr(Job(), k))
    return ",".join(changed) or "default"


def results_of(jobs, world):
    """By job, and then by rank. One start of the ranks serves all jobs."""
    return list(zip(*run_ranks(train_each, jobs, world=world, backend=backend(world)), strict=True))


def backend(world):
    return "gloo" if world > 1 else None


def difference(first, second):
    pairs = (
        (torch.tensor(first.weights[k]), torch.tensor(second.weights[k])) for k in first.weights
    )
    return max(float((a - b).abs().max()) for a, b in pairs)


def beside(jobs, others, world):
    results = results_of([*jobs, *others], world)
    return list(zip(results[: len(jobs)], results[len(jobs) :], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("world", EXACT)
def test_a_split_gives_the_update_of_a_device_that_is_large_enough(world):
    jobs = EXACT[world]
    runs = beside(jobs, [job.reference() for job in jobs], world)
    for job, ((ours, *others), (reference, *_)) in zip(jobs, runs, strict=True):
        name = name_of(job)
        found = [(each["cause"], each.get("phase"), each["ranks"]) for each in ours.incidents]
        assert found == [("split", job.phase, [world - 1])] * len(job.long), (name, ours.incidents)
        if job.loss != "some rows unlabelled":
            assert {each["parts"] for each in ours.incidents} == {ROWS * LONG // job.room}, name
        assert difference(ours, reference) < 2e-6, name
        assert ours.losses == pytest.approx(reference.losses, rel=1e-3), name
        assert all(each.weights == ours.weights for each in others), name


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 2])
def test_with_the_option_and_enough_memory_a_run_is_that_of_stock(world):
    jobs = [Job(front, room=None, layer="dropout") for front in ("trainer", "lightning")]
    results = results_of([each for job in jobs for each in (job, job.reference())], world)
    assert results[::2] == results[1::2]


REFUSED = {
    1: [
        (Job(layer="batch norm"), "norm is a BatchNorm"),
        (Job(layer="centred", phase="backward"), "not the sum or the mean"),
        (Job(layer="counter"), "changes the buffer passes"),
        (Job(loss="contrastive", room=LONG), "not the sum or the mean"),
        (Job(loss="root"), "not the sum or the mean"),
        (Job(loss="tokens and rows"), "divided by different counts"),
        (LIGHTNING.but(layer="shared checkpoint", phase="backward"), "shared parameter"),
        (Job(room=LONG - 1), "one row alone does not fit"),
        (LIGHTNING.but(room=LONG - 1, phase="backward"), "one row alone does not fit"),
    ],
    2: [
        (Job(layer="batch norm", phase="backward"), "is a BatchNorm"),
        (Job(room=LONG - 1, phase="backward"), "one row alone does not fit"),
        (Job(layer="collective", phase="backward"), "has a collective"),
        (LIGHTNING.but(loss="contrastive", phase="backward", ddp=SMALL_BUCKETS), "not the sum"),
        (LIGHTNING.but(layer="gather"), "training_step has a collective"),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("world", REFUSED)
def test_what_cannot_be_exact_is_skipped_on_all_ranks_with_the_reason(world):
    jobs = [job.but(long=(3,)) for job, _ in REFUSED[world]]
    # The plain skip, in the forward pass unless the other rank waits in it.
    phases = ["backward" if job.layer == "collective" else "forward" for job in jobs]
    skips = [job.but(option="skip", phase=each) for job, each in zip(jobs, phases, strict=True)]
    runs = beside(jobs, skips, world)
    for (job, why), ((ours, *_), (skipped, *_)) in zip(REFUSED[world], runs, strict=True):
        name = name_of(job)
        assert [each["cause"] for each in ours.incidents] == ["not_split", "out_of_memory"], name
        told, step = ours.incidents
        assert why in told["message"], name
        assert f"row 2 was the longest, at {LONG}" in told["message"], name
        assert (step["step"], step["action"], step["ranks"]) == (2, "skip", [world - 1]), name
        assert ours.weights == skipped.weights, name


def test_noise_and_half_precision_do_not_prevent_a_split():
    jobs = [Job(layer="dropout"), LIGHTNING.but(precision="bf16-mixed", phase="backward")]
    (noisy,), (half,), (reference,) = results_of([*jobs, jobs[1].reference()], 1)
    assert [each["cause"] for each in noisy.incidents + half.incidents] == ["split"] * 4
    assert difference(half, reference) < 0.02


def test_if_no_two_rows_ever_fit_only_a_loss_that_takes_the_steps_count_is_split():
    unknown = LIGHTNING.but(room=SHORT, long=(), accumulation=1)
    counted = unknown.but(front="trainer", layer="llama")
    assert "no two rows have fitted" in run_job(train, unknown, world=1, backend=None).output
    if not older("transformers", "4.46"):
        (second,), (reference,) = results_of([counted, counted.reference()], 1)
        assert [each["parts"] for each in second.incidents] == [ROWS] * 3
        assert difference(second, reference) < 2e-6


@pytest.mark.parametrize(
    ("job", "why"),
    [
        (Job(layer="collective"), "the forward pass has a collective"),
        (LIGHTNING.but(phase="backward", ddp={"static_graph": True}, accumulation=1), "static_gr"),
    ],
    ids=["collective", "static graph"],
)
def test_where_even_a_skip_would_leave_ranks_waiting_the_error_says_why(job, why):
    ended = run_job(train, job)
    assert not ended.timed_out
    assert all(ended.exit_codes)
    assert "can be neither split nor skipped" in ended.output
    assert why in ended.output


@pytest.mark.nccl
def test_a_split_on_a_gpu_has_the_loss_scale_and_runs_on_autograds_thread():
    jobs = in_each_phase(LIGHTNING.but(device="cuda", precision="16-mixed", room=LONG))
    ((*ours, reference),) = run_ranks(
        train_each, [*jobs, jobs[0].reference()], world=1, backend="nccl"
    )
    for each in ours:
        assert [found["cause"] for found in each.incidents] == ["split"] * 2, each.incidents
        assert difference(each, reference) < 2e-3


def activations_alive_in_parts(front):
    alive, first = [], []

    def note(module, inputs, output):
        # The pass fails in this layer's backward, so the input that it has saved is not freed.
        if isinstance(module, nn.Linear) and output.shape[:2] == (ROWS, LONG) and not first:
            first.append(StorageWeakRef(inputs[0].untyped_storage()))
        elif isinstance(module, nn.Linear) and first and len(output) < ROWS:
            alive.append(not first[0].expired())

    with nn.modules.module.register_module_forward_hook(note):
        train(Job(front, phase="backward", long=(1,)))
    return set(alive)


@pytest.mark.parametrize("front", ["trainer", "lightning"])
def test_the_activations_of_a_failed_backward_pass_are_freed_before_the_parts(front):
    assert run_ranks(activations_alive_in_parts, front, world=1, backend=None) == [{False}]
