"""Hooks and optimizers that deal with non-finite gradients themselves keep doing so."""

import pytest
import torch
from torch import nn

from tests.contract.runs import read_incidents
from tests.harm.entry_points import NAN, Loop, X, has_moved, sgd, snapshot, values_of
from tests.harness import run_ranks

ENTRY_POINTS = ["protect", "patch_all"]


def gradients_of(optimizer):
    return [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]


def replace_nans(optimizer, *_):
    for gradient in gradients_of(optimizer):
        gradient.nan_to_num_(0.0)


def with_a_nan_gradient(model):
    return model(X).square().mean() + (next(model.parameters())[0, 0] * 0).sqrt()


def train_with_a_hook(entry_point, is_global):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, own := sgd(model, 0.01))
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    with (register_optimizer_step_pre_hook if is_global else own.register_step_pre_hook)(
        replace_nans
    ):
        for _ in range(15):
            loop.step(with_a_nan_gradient(wrapped), optimizer)
    return values_of(model)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_may_mend_the_gradients(entry_point, is_global):
    expected = train_with_a_hook(None, is_global)
    assert train_with_a_hook(entry_point, is_global) == expected
    assert read_incidents(".") == []


def test_a_nan_that_a_hook_makes_is_not_applied(entry_point):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, own := sgd(model))
    before, later_hooks = snapshot(model), []
    own.register_step_pre_hook(lambda *_: model.weight.grad.div_(0).sum().item() and None)
    own.register_step_post_hook(lambda *_: later_hooks.append("ran"))
    loop.step(wrapped(X * 0).sum(), optimizer)
    assert not has_moved(model, before)
    assert later_hooks == []


class OwnLossScale:
    scale = 2.0**140

    def has_overflowed(self):
        if not all(gradient.isfinite().all() for gradient in gradients_of(self)):
            self.scale /= 2
            return True
        for gradient in gradients_of(self):
            gradient.copy_(gradient.double() / self.scale)
        return False


class ScaledAdam(OwnLossScale, torch.optim.Adam):
    def step(self):
        if not self.has_overflowed():
            super().step()


class SignDescent(torch.optim.Optimizer):
    """It keeps its state in all the places that other libraries' optimizers do."""

    class Average:
        def __init__(self, parameter):
            self.value = torch.zeros_like(parameter)

    def __init__(self, parameters):
        super().__init__(parameters, {"steps": 0})
        self.norms = []

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                average = self.state[parameter].setdefault("average", self.Average(parameter))
                average.value.lerp_(parameter.grad, 0.1)
                self.norms.append(float(parameter.grad.norm()))
                change = average.value / max(self.norms) / group["steps"] / len(self.norms)
                parameter.data = parameter.data - change


class ScaledSignDescent(OwnLossScale, SignDescent):
    def step(self):
        if not self.has_overflowed():
            super().step()


class Mending(torch.optim.Adam):
    def step(self):
        replace_nans(self)
        super().step()


def train_with_own_scale(entry_point, kind):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, kind(model.parameters()))
    for _ in range(30):
        loop.step(wrapped(X).square().mean().double() * optimizer.scale, optimizer)
    return values_of(model), optimizer.scale


@pytest.mark.parametrize("kind", [ScaledAdam, ScaledSignDescent])
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_an_optimizer_with_a_loss_scale_of_its_own_sees_each_overflow(entry_point, kind):
    expected = train_with_own_scale(None, kind)
    assert 2.0**112 < expected[1] < 2.0**129
    assert train_with_own_scale(entry_point, kind) == expected
    assert read_incidents(".") == []


def test_it_does_on_several_ranks_too():
    expected = run_ranks(train_with_own_scale, None, ScaledAdam)
    assert run_ranks(train_with_own_scale, "patch_all", ScaledAdam) == expected


def train_while_mending(entry_point):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, Mending(model.parameters()))
    for _ in range(110):
        loop.step(with_a_nan_gradient(wrapped), optimizer)
    return values_of(model)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_an_optimizer_may_mend_the_gradients(entry_point):
    expected = train_while_mending(None)
    assert train_while_mending(entry_point) == expected


def train_with_an_average(entry_point, kind, batches):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    average = torch.zeros(1, 2)

    def update_average(*_):
        average.lerp_(model.weight.detach(), 0.5)

    class Averaging(torch.optim.Adam):
        def step(self):
            super().step()
            update_average()

    optimizer = (kind or Averaging)(model.parameters())
    if kind is not None:
        optimizer.register_step_post_hook(update_average)
    wrapped, optimizer = loop.set_up(model, optimizer)
    for batch in batches:
        loop.step(wrapped(batch).square().mean(), optimizer)
    return values_of(model), average.tolist()


@pytest.mark.parametrize("batches", [[NAN, X, X], [X, X, NAN, NAN]], ids=["first", "later"])
@pytest.mark.parametrize("kind", [None, SignDescent])
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_failed_trial_leaves_no_trace(entry_point, kind, batches):
    expected = train_with_an_average(None, kind, [X] * 3)
    assert train_with_an_average(entry_point, kind, [*batches, X]) == expected
    assert [each["action"] for each in read_incidents(".")] == ["skip"] * (len(batches) - 2)
