"""Hand-written DDP loops. Each piece of advice is applied, and kept from scenes that look alike."""

import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import safestep
from tests.watch.advice.support import finishes, hang
from tests.watch.support import needs_recorder, place

X = torch.ones(2, 4)


def ddp(*layers, **options):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), *layers), **options)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def train_on(model, optimizer):
    model(X).sum().backward()  # backward
    optimizer.step()
    optimizer.zero_grad()


def skips_a_batch(fixed=False):
    model, optimizer = ddp()
    for epoch in range(2):
        for batch in [0, 1, 2]:
            is_bad = (epoch, batch, dist.get_rank()) == (0, 1, 1)
            if safestep.should_skip(is_bad) if fixed else is_bad:
                continue
            train_on(model, optimizer)
        dist.barrier()  # barrier


def test_a_rank_that_skips_a_batch(tmp_path):
    found = hang(skips_a_batch, cwd=tmp_path)
    assert f"{place(train_on, 'backward')}train_on (DDP's gradient bucket" in found.row("rank 0")
    assert "(the script's own call" in found.row("rank 1")
    assert "Rank 1 ran fewer backward passes than rank 0: 2, not 3." in found.advice
    assert "safestep.should_skip" in found.advice
    assert found.suspects == [1]
    finishes(skips_a_batch, True, cwd=tmp_path)


def has_batches(counts):
    model, optimizer = ddp()
    for _ in range(counts[dist.get_rank()]):
        train_on(model, optimizer)


def test_a_rank_with_fewer_batches(tmp_path):
    found = hang(has_batches, [3, 2], cwd=tmp_path)
    assert "Rank 1 ran fewer backward passes than rank 0: it has finished" in found.advice
    assert "the same number of batches" in found.advice
    assert not found.allows_for_a_lone_collective
    finishes(has_batches, [2, 2], cwd=tmp_path)


def waits_after_an_epoch(has_improved):
    """The two ranks are at the same lines as in skips_a_batch."""
    model, optimizer = ddp()
    for epoch in range(2):
        for _ in range(3):
            train_on(model, optimizer)
        if has_improved[dist.get_rank()] and epoch == 0:
            dist.barrier()


def test_a_collective_too_many_is_given_as_a_cause_beside_a_skipped_batch(tmp_path):
    found = hang(waits_after_an_epoch, [False, True], cwd=tmp_path)
    assert "Rank 1 ran fewer backward passes than rank 0: 3, not 4." in found.advice
    assert found.allows_for_a_lone_collective


def logs_on_rank_zero(fixed=False):
    model, optimizer = ddp()
    for _ in range(3):
        train_on(model, optimizer)
        if fixed:
            dist.barrier()
        else:
            log_alone()


def log_alone():
    if dist.get_rank() == 0:  # test
        dist.barrier()  # alone


@needs_recorder
def test_a_collective_behind_a_test_of_the_rank(tmp_path):
    found = hang(logs_on_rank_zero, cwd=tmp_path)
    assert place(log_alone, "alone") in found.row("rank 0")
    test = place(log_alone, "test").removesuffix(" in ")
    assert (
        f"Rank 0 calls a collective alone, because of `if dist.get_rank() == 0` at {test}"
        in found.advice
    )
    assert found.suspects == [0]
    finishes(logs_on_rank_zero, True, cwd=tmp_path)


def reduces_one_number_before_the_vote(alone):
    model, optimizer = ddp()
    safestep.protect(model, optimizer)
    for step in range(3):
        model(X).sum().backward()
        if step == 1:
            alone()
        optimizer.step()
        optimizer.zero_grad()


def on_rank_zero():
    if dist.get_rank() == 0:
        dist.all_reduce(torch.zeros(1))  # lone


def on_even_ranks():
    for _ in range(1 - dist.get_rank() % 2):
        dist.all_reduce(torch.zeros(1))


@needs_recorder
def test_a_lone_collective_that_met_the_vote_is_found_behind_the_hang(tmp_path):
    found = hang(reduces_one_number_before_the_vote, on_rank_zero, cwd=tmp_path)
    assert f"Rank 0 calls a collective alone at {place(on_rank_zero, 'lone')}" in found.advice


@needs_recorder
def test_and_is_never_taken_for_a_step_that_the_other_rank_left_out(tmp_path):
    found = hang(reduces_one_number_before_the_vote, on_even_ranks, cwd=tmp_path)
    assert "the script's own call on rank 0" in found.advice
    assert found.names_no_cause


def evaluates_on_rank_zero(fixed=False):
    model, optimizer = ddp(nn.BatchNorm1d(4))
    train_on(model, optimizer)
    if dist.get_rank() == 0:
        with torch.no_grad():
            (model.module if fixed else model).eval()(X)
    dist.barrier()


@needs_recorder
def test_a_forward_pass_on_rank_zero_names_the_buffers(tmp_path):
    found = hang(evaluates_on_rank_zero, cwd=tmp_path)
    assert "DDP's" in found.row("rank 0")
    assert "Rank 0 runs a forward pass alone" in found.advice
    assert "Call model.module there" in found.advice
    finishes(evaluates_on_rank_zero, True, cwd=tmp_path)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("cos_cached", torch.ones(8))

    def forward(self, x):
        return x


def grows_a_buffer(broadcast_buffers):
    model, optimizer = ddp(Cached(), broadcast_buffers=broadcast_buffers)
    for step in range(4):
        train_on(model, optimizer)
        if step == 1:
            model.module[1].cos_cached = torch.ones(16 - 8 * dist.get_rank())


@needs_recorder
def test_a_buffer_that_grows_on_one_rank(tmp_path):
    found = hang(grows_a_buffer, True, cwd=tmp_path)
    assert "DDP's broadcast of buffers: 1.scale, 1.cos_cached" in found.row("rank 1")
    assert "The size of the buffer `1.cos_cached` differs" in found.advice
    finishes(grows_a_buffer, False, cwd=tmp_path)


def checks_for_nan_itself(left_out):
    model, optimizer = ddp()
    guard = safestep.protect(model, optimizer)
    for step in range(4):
        loss = guard.check(model(X).sum() * (torch.nan if (step, dist.get_rank()) == (2, 1) else 1))
        if loss.isfinite() or left_out != "backward":
            loss.backward()
        if loss.isfinite() or left_out != "step":
            optimizer.step()
        optimizer.zero_grad()


@needs_recorder
@pytest.mark.parametrize(
    ("left_out", "cause"),
    [
        ("backward", "Rank 1 reached the optimizer step with no gradient"),
        ("step", "Rank 1 left out an optimizer step that rank 0 takes"),
    ],
)
def test_a_rank_that_keeps_its_nan_from_the_vote(tmp_path, left_out, cause):
    found = hang(checks_for_nan_itself, left_out, cwd=tmp_path)
    assert "safestep's vote in the optimizer step" in found.report
    assert cause in found.advice
    assert "Call backward and step on all ranks" in found.advice
    finishes(checks_for_nan_itself, None, cwd=tmp_path)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = nn.Linear(4, 1), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        self.has_image = True

    def forward(self, x):
        return self.text(x) + self.image(x) if self.has_image else self.text(x)


def leaves_a_head_unused(find_unused_parameters, accumulates=False):
    model, optimizer = ddp(TwoHeads(), find_unused_parameters=find_unused_parameters)
    safestep.protect(model, optimizer)
    for step in range(3):
        if accumulates:
            model.module[1].has_image = True
            model(X).sum().backward()
        model.module[1].has_image = (step, dist.get_rank()) != (2, 1)
        train_on(model, optimizer)


@needs_recorder
def test_an_unused_module_is_named_and_not_taken_for_a_missing_backward_pass(tmp_path):
    found = hang(leaves_a_head_unused, False, cwd=tmp_path)
    assert "Rank 1 left out `1.image`, which rank 0 ran." in found.advice
    assert "find_unused_parameters=True" in found.advice
    finishes(leaves_a_head_unused, True, cwd=tmp_path)


@needs_recorder
def test_earlier_gradients_hide_an_unused_module_and_nothing_is_guessed(tmp_path):
    assert hang(leaves_a_head_unused, False, True, cwd=tmp_path).names_no_cause


def gathers(how):
    rank = dist.get_rank()
    values = torch.ones(3, dtype=torch.float64 if (how, rank) == ("dtypes", 1) else torch.float32)
    if how in ("lengths", "objects", "padded"):
        values = torch.ones(3 + rank)
    if how == "padded":
        values = nn.functional.pad(values, (0, 4 - len(values)))
    if how == "objects":
        return dist.all_gather_object([None, None], values)
    dist.all_gather([values.clone(), values.clone()], values)
    dist.barrier()


@needs_recorder
@pytest.mark.parametrize(
    ("how", "fix", "fixes"),
    [("lengths", "Pad to one length", ["padded", "objects"]), ("dtypes", "Cast them", ["cast"])],
)
def test_one_gather_of_different_tensors(tmp_path, how, fix, fixes):
    assert fix in hang(gathers, how, cwd=tmp_path).advice
    for each in fixes:
        finishes(gathers, each, cwd=tmp_path)


def gathers_what_it_has():
    for index, size in enumerate([3, 5]):
        if (index, dist.get_rank()) != (0, 1):
            dist.all_gather([torch.ones(size), torch.ones(size)], torch.ones(size))
    dist.barrier()


@needs_recorder
def test_different_passes_of_one_gather_are_given_as_a_cause_beside_the_sizes(tmp_path):
    assert "no rank leaves a turn of it out" in hang(gathers_what_it_has, cwd=tmp_path).advice


def uses_two_groups(fixed=False):
    groups = [None, dist.new_group()]
    for group in groups[:: 1 if fixed or dist.get_rank() else -1]:
        dist.all_reduce(torch.ones(1), group=group)


def test_groups_in_another_order(tmp_path):
    assert "in the same order, with the same group=" in hang(uses_two_groups, cwd=tmp_path).advice
    finishes(uses_two_groups, True, cwd=tmp_path)


def save_and_exit(*_):
    dist.barrier()
    sys.exit(0)


def just_exit(number, frame):
    sys.exit(0)


def gets_a_signal(handler):
    flag = torch.zeros(2)
    signal.signal(signal.SIGUSR1, handler or (lambda *_: flag.fill_(1)))
    model, optimizer = ddp()
    for step in range(5):
        if (step, dist.get_rank()) == (2, 1):
            os.kill(os.getpid(), signal.SIGUSR1)
        train_on(model, optimizer)
        if not handler:
            dist.all_reduce(shared := flag.clone())
            if shared.any():
                return step


@pytest.mark.parametrize("handler", [save_and_exit, just_exit])
def test_a_signal_that_reached_one_rank(tmp_path, handler):
    found = hang(gets_a_signal, handler, cwd=tmp_path)
    assert "Rank 1 acted on SIGUSR1, and rank 0 did not" in found.advice
    assert "only sets a flag" in found.advice
    assert finishes(gets_a_signal, None, cwd=tmp_path) == [2, 2]


def calls_its_handler_itself():
    signal.signal(signal.SIGUSR1, save_and_exit)
    model, optimizer = ddp()
    while True:
        train_on(model, optimizer)
        [model, save_and_exit][dist.get_rank()](X)


@needs_recorder
def test_a_handler_that_the_script_calls_is_no_signal(tmp_path):
    assert "SIGUSR1" not in hang(calls_its_handler_itself, cwd=tmp_path).advice
