"""Replicas that part, ranks that get the same batches, and a rank that is slow."""

import contextlib
import socket
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import safestep
from safestep.health.slow_rank import find_slow_rank
from safestep.runtime import runtime
from safestep.step.guard import Guards
from tests import tiny_models
from tests.harm.entry_points import Loop, sgd
from tests.health.support import engine_for, fit, fit_engine, mlp, on_ranks, rank, rows, trainer_for


def bypass_in_trainer():
    import transformers

    class Unwrapping(transformers.Trainer):
        def compute_loss(self, model, inputs, *_, **__):
            return self.accelerator.unwrap_model(model)(**inputs).loss

    safestep.patch_all()
    trainer_for(tiny_models.gpt2(), kind=Unwrapping, max_steps=17, ddp_backend="gloo").train()


def test_a_forward_pass_that_bypasses_ddp_is_named_once():
    job, found = on_ranks(bypass_in_trainer)
    assert list(found) == ["parted-replicas"]
    assert "step 8: rank 0 differs from rank 1 in transformer.wte.weight" in job.outputs[0]
    assert "DDP reduced no gradients in 8 of 8 steps" in found["parted-replicas"]
    assert job.output.count("have parted") == 1


def bypass(entry_point, reduces_by_hand):
    loop, model = Loop(entry_point), mlp()
    wrapped, optimizer = loop.set_up(model, sgd(model))
    for step in range(17):
        loop.backward(wrapped.module(rows(step)).square().mean())
        for parameter in model.parameters() if reduces_by_hand else ():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_a_bypass_is_told_from_a_reduction_by_hand(entry_point):
    found = on_ranks(bypass, entry_point, False)[1]
    assert "goes past the wrapper" in found["parted-replicas"]
    assert on_ranks(bypass, entry_point, True)[1] == {}


def one_rank_differs(how):
    loop, model = Loop("patch_all"), mlp()
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.05 if how == "rate" and rank() else 0.1))
    fit(loop, wrapped, optimizer, 9)
    if how != "rate" and rank() == 0:
        model[2].bias.data *= {"write": 1.5, "rounding": 1 + 2e-7}[how]
    fit(loop, wrapped, optimizer, 8)


def test_the_odd_rank_and_its_parameter_are_named():
    text = on_ranks(one_rank_differs, "write", world=3)[1]["parted-replicas"]
    assert "by step 16: rank 1 differs from rank 0 in" in text
    assert "2.bias" in text
    assert "\n" not in text  # no cause is known


def test_unlike_learning_rates_are_named():
    text = on_ranks(one_rank_differs, "rate")[1]["parted-replicas"]
    assert "[0.1] on rank 0 and [0.05] on rank 1" in text


def test_a_gap_of_rounding_is_left_alone():
    assert on_ranks(one_rank_differs, "rounding")[1] == {}


def flip(bits, dtype=torch.float32):
    """`bits` has the bit to flip on rank 1, by element. Returns those elements."""
    loop = Loop("patch_all")
    model = nn.Sequential(nn.Linear(2, 2500), nn.Tanh(), nn.Linear(2500, 1)).to(dtype)
    # The other layer learns, so these values are the same at the checkup and at the end.
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}]
    wrapped, optimizer = loop.set_up(model, torch.optim.SGD(groups, 1e-4))
    weights = model[0].weight.data.view(-1)
    for step in range(16):
        for place, bit in bits.items() if step == 11 and rank() == 1 else ():
            weights.view(torch.int32 if dtype is torch.float32 else torch.int16)[place] ^= 1 << bit
        loop.step(wrapped(rows(step).to(dtype)).square().mean(), optimizer)
    return weights[list(bits)].tolist()


@pytest.mark.parametrize(
    ("place", "bit", "dtype"),
    [(777, 22, torch.float32), (4999, 0, torch.float32), (1, 0, torch.bfloat16)],
)
def test_one_flipped_bit_is_found(place, bit, dtype):
    job, found = on_ranks(flip, {place: bit}, dtype)
    (first,), (second,) = job.results
    assert "by step 16: rank 0 differs from rank 1 in 0.weight." in found["parted-replicas"]
    values = f"{first} on rank 0, {second} on rank 1"
    assert f"Only its element {place} differs: {values}." in found["parted-replicas"]


def test_a_few_elements_count_if_they_differ_by_more_than_rounding():
    text = on_ranks(flip, {777: 22, 3001: 21})[1]["parted-replicas"]
    assert text.endswith("rank 0 differs from rank 1 in 0.weight.")
    assert on_ranks(flip, {777: 0, 3001: 1})[1] == {}


def differ_by_design(how):
    torch.manual_seed(0)
    model = mlp()
    if how == "experts":
        ignored = ["2.weight", "2.bias"]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    wrapped, optimizer = DistributedDataParallel(model), sgd(model)
    guard = safestep.protect(wrapped, optimizer)
    for step in range(17):
        with wrapped.no_sync() if how == "local SGD" else contextlib.nullcontext():
            guard.check(wrapped(rows(step)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model[2].bias.item()


@pytest.mark.parametrize("how", ["experts", "local SGD"])
def test_what_differs_by_design_is_left_alone(how):
    job, found = on_ranks(differ_by_design, how)
    assert job.results[0] != job.results[1]
    assert found == {}


def part_under_zero(stage, how):
    torch.manual_seed(0)
    model = mlp()
    engine = engine_for(model, sgd(model, 0.05 if how == "rate" and rank() else 0.1), stage)

    def write(*_):
        model[2].bias.data += rank()

    if how == "write":
        model.register_forward_pre_hook(write)
    fit_engine(engine, 9)


@pytest.mark.parametrize(
    ("stage", "how", "words"),
    [
        (0, "rate", "[0.1] on rank 0 and [0.05] on rank 1"),
        (1, "write", "by step 8: rank 0 differs from rank 1 in 2.bias."),
        (2, "write", "by step 8: rank 0 differs from rank 1 in 2.bias."),
    ],
)
def test_deepspeeds_replicas_are_compared(stage, how, words):
    assert words in on_ranks(part_under_zero, stage, how)[1]["parted-replicas"]


def train_deepspeeds_experts(stage):
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    class Mixture(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.moe = MoE(2, torch.nn.Linear(2, 2), num_experts=2, ep_size=2, min_capacity=2)

        def forward(self, x):
            return self.moe(x)[0]

    torch.manual_seed(rank())
    model = Mixture()
    groups = split({"params": list(model.parameters()), "name": "all"})
    fit_engine(engine_for(model, torch.optim.SGD(groups, 0.1), stage), 9)
    return [each.tolist() for each in model.moe.deepspeed_moe.experts.parameters()]


def test_deepspeeds_experts_are_left_alone():
    job, found = on_ranks(train_deepspeeds_experts, 0)
    assert job.results[0] != job.results[1]
    assert found == {}


def count_differently():

    loop, model = Loop("protect"), mlp()
    wrapped, optimizer = loop.set_up(model, sgd(model))
    runtime[Guards].by_optimizer.get(optimizer).observer._updates.count = 3 * rank()
    fit(loop, wrapped, optimizer, 20)
    return model[2].bias.item()


def test_ranks_whose_counts_differ_still_hold_each_checkup_together():
    job, found = on_ranks(count_differently)
    assert job.results[0] == job.results[1]
    assert found == {}


def feed(what):
    loop, model = Loop("patch_all"), mlp()
    wrapped, optimizer = loop.set_up(model, sgd(model))
    for step in range(17):
        inputs = rows(0 if what == "one batch" else step, seed=0)
        target = rank() if what == "own targets" else 0
        loop.step((wrapped(inputs) - target).square().mean(), optimizer)


def test_ranks_with_the_same_batches_are_named():
    assert "all 2 ranks got the same batch" in on_ranks(feed, "the same")[1]["same-batches"]


@pytest.mark.parametrize("what", ["one batch", "own targets"])
def test_a_benchmark_and_shared_inputs_are_left_alone(what):
    assert on_ranks(feed, what)[1] == {}


def dawdle(steps):
    loop, model = Loop("patch_all"), mlp()
    wrapped, optimizer = loop.set_up(model, sgd(model))
    for step in range(32):
        if rank() == 1 and step in steps:
            time.sleep(0.25)
        loop.step(wrapped(rows(step)).square().mean(), optimizer)


@pytest.mark.slow
def test_a_rank_that_is_always_slow_is_named_and_one_slow_step_is_not():
    text = on_ranks(dawdle, range(32))[1]["slow-rank"]
    assert f"rank 1 on {socket.gethostname()} is slow between steps" in text
    assert on_ranks(dawdle, [5, 20])[1] == {}


def dawdle_in_backward():
    loop, model = Loop("patch_all"), mlp()
    wrapped, optimizer = loop.set_up(model, sgd(model))
    model[0].weight.register_hook(lambda _: time.sleep(0.25 * rank()))
    fit(loop, wrapped, optimizer, 32)


@pytest.mark.slow
def test_a_slow_backward_pass_is_named_though_ddp_makes_all_ranks_wait():
    text = on_ranks(dawdle_in_backward)[1]["slow-rank"]
    assert f"rank 1 on {socket.gethostname()} is slow in the backward pass" in text


def timed(forward, backward, end=1.0):
    times = {"forward": forward, "backward": backward, "vote": end, "end": end}
    return {"host": "node", "steps": 16, "times": {k: [v] * 3 for k, v in times.items()}}


def test_the_first_late_point_gives_the_phase_and_the_share():
    usual = timed(0.1, 0.3)
    finding = find_slow_rank({0: usual, 1: usual, 2: timed(0.1, 0.7)})
    assert finding.ranks == [2]
    assert "in the forward pass: it was about 400 ms late" in finding.text
    assert "costs 40% of the job's time" in finding.text
    assert find_slow_rank({0: usual, 1: timed(0.1, 0.35)}) is None
    assert find_slow_rank({0: timed(0.001, 0.002, 0.01), 1: timed(0.008, 0.009, 0.01)}) is None
