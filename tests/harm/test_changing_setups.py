"""A guard plans once. Whatever the script changes between two steps must still be noticed."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import safestep
from tests.contract.runs import read_incidents
from tests.harm.entry_points import NAN, Loop, X, has_moved, is_finite, sgd, snapshot, values_of
from tests.harness import run_ranks

both_ways = pytest.mark.parametrize("entry_point", ["protect", "patch_all"])


def unfreeze(model, optimizer):
    model.bias.requires_grad_(True)


def add_a_group(model, optimizer):
    model.bias = nn.Parameter(torch.ones(1))
    optimizer.add_param_group({"params": [model.bias]})


def swap_a_parameter(model, optimizer):
    model.bias = optimizer.param_groups[0]["params"][1] = nn.Parameter(torch.ones(1))


@both_ways
@pytest.mark.parametrize("change", [unfreeze, add_a_group, swap_a_parameter])
def test_a_parameter_that_joins_later_is_checked(entry_point, change):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    model.bias.requires_grad_(False)
    model, optimizer = loop.set_up(model, sgd(model))
    loop.step(model(X).sum(), optimizer)
    change(model, optimizer)
    before = snapshot(model)
    loop.step(model(X).sum() + (model.bias * 0).sqrt().sum(), optimizer)
    assert not has_moved(model, before)
    assert [each["parameter"] for each in read_incidents(".")] == ["bias"]


@both_ways
def test_a_parameter_that_was_swapped_out_is_freed(entry_point):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    model, optimizer = loop.set_up(model, sgd(model))
    for _ in range(2):
        loop.step(model(X).sum(), optimizer)
    old = weakref.ref(model.bias)
    swap_a_parameter(model, optimizer)
    optimizer.state.clear()
    gc.collect()
    assert old() is None


def test_a_model_that_leaves_the_meta_device_is_guarded():
    loop, model = Loop("patch_all"), nn.Linear(2, 1, device="meta")
    optimizer = sgd(model)
    loop.step(model(X.to("meta")).sum(), optimizer)
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.ones(parameter.shape)))
    loop.step(model(NAN).sum(), optimizer)
    assert is_finite(model)


def test_a_second_policy_holds_from_the_next_step():
    loop, model = Loop("patch_all"), nn.Linear(2, 1)
    optimizer = sgd(model)
    loop.step(model(NAN).sum(), optimizer)
    safestep.patch_all(on_invalid="raise")
    with pytest.raises(safestep.InvalidStepError):
        loop.step(model(NAN).sum(), optimizer)


def wrap_later(how):
    """An infinite loss with finite gradients, on one rank, is skipped only by a vote."""
    loop, model = Loop("patch_all"), nn.Linear(2, 1)
    optimizer = sgd(model)
    wrapped = model if how == "at last" else DistributedDataParallel(model)
    loop.step(wrapped(X).sum(), optimizer)
    if how == "after Join":
        with wrapped.join():
            for _ in range(1 + dist.get_rank()):
                loop.step(wrapped(X).sum(), optimizer)
    else:
        del wrapped
        gc.collect()
        wrapped = DistributedDataParallel(model, process_group=dist.new_group())
    before = snapshot(model)
    loop.step(wrapped(X).sum() + (torch.inf if dist.get_rank() else 0), optimizer)
    return has_moved(model, before)


@pytest.mark.parametrize("how", ["at last", "again", "after Join"])
def test_ranks_vote_under_the_wrapper_that_is_there_now(how):
    assert run_ranks(wrap_later, how) == [False, False]


def train_with_unequal_optimizers(entry_point):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD([model.weight] if dist.get_rank() else model.parameters(), 0.01)
    for _ in range(4):
        loop.step(wrapped(X).sum(), optimizer)
        dist.barrier()
    return values_of(model)


def test_ranks_meet_whatever_part_of_the_model_each_one_optimizes():
    expected = run_ranks(train_with_unequal_optimizers, None)
    assert run_ranks(train_with_unequal_optimizers, "patch_all") == expected


@pytest.mark.parametrize("way", ["a call", "its weight", "a checkpoint", "a new group"])
def test_a_loss_finds_its_optimizer_among_many(way):
    loop, models = Loop("patch_all"), [nn.Linear(2, 2) for _ in range(12)]
    optimizers = list(map(sgd, models))
    for model, optimizer in zip(models * 2, optimizers * 2, strict=True):
        loop.step(model(X).sum(), optimizer)
    model, optimizer = models[5], optimizers[5]
    if way == "a new group":
        model.extra = nn.Parameter(torch.ones(2))
        optimizer.add_param_group({"params": [model.extra]})
    before = snapshot(model)
    output = {
        "a call": lambda: model(X),
        "its weight": lambda: model.weight,
        "a checkpoint": lambda: checkpoint(model, models[0](X), use_reentrant=True),
        "a new group": lambda: model.extra,
    }[way]()
    loop.step(output.sum() + torch.inf, optimizer)
    assert not has_moved(model, before)


@pytest.mark.parametrize("change", ["replaced", "resized", "cast", "filled in"])
def test_a_buffer_that_has_changed_between_steps_is_put_back(change):
    loop, model = Loop("protect"), nn.Linear(2, 1)
    model.register_buffer("total", None if change == "filled in" else torch.zeros(2))
    model, optimizer = loop.set_up(model, sgd(model))
    loop.step(model(X).sum(), optimizer)
    if change in ("replaced", "filled in"):
        model.total = torch.ones(2)
    else:
        model.total.data = torch.ones(3) if change == "resized" else torch.ones(2).double()
    loss = model(NAN).sum()
    model.total += loss.detach()
    loop.step(loss, optimizer)
    assert set(model.total.tolist()) == {1}
