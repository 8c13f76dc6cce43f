"""Steps that reach no vote, and optimizers that nobody pointed out."""

import copy

import pytest
import torch
from torch import nn

import safestep
from tests.contract.runs import read_incidents
from tests.harm.entry_points import (
    NAN,
    Loop,
    X,
    has_moved,
    is_finite,
    sgd,
    snapshot,
    updates_of,
    values_of,
)
from tests.harness import run_ranks

CLEARERS = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "in place": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "module": lambda model, optimizer: model.zero_grad(),
}


@pytest.mark.parametrize("clears", ["at the end", "before backward"])
@pytest.mark.parametrize("clearer", CLEARERS)
@pytest.mark.parametrize("looks_at", ["the loss", "the norm"])
def test_the_scripts_own_check_costs_no_healthy_step(entry_point, looks_at, clearer, clears):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    model, optimizer = loop.set_up(model, torch.optim.Adam(model.parameters()))
    for batch in (X, X, NAN, X, X):
        loss = loop.check(model(batch).sum())
        if looks_at == "the loss" and not loss.isfinite():
            continue
        if clears == "before backward":
            CLEARERS[clearer](model, optimizer)
        loop.backward(loss)
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        if clears == "at the end":
            CLEARERS[clearer](model, optimizer)
    assert updates_of(optimizer) == 4
    assert read_incidents(".") == []


def test_clipping_between_micro_batches_does_not_lose_an_earlier_fault(entry_point):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    model, optimizer = loop.set_up(model, sgd(model))
    before = snapshot(model)
    loop.backward(model(X).sum() + torch.inf)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    loop.step(model(X).sum(), optimizer)
    assert not has_moved(model, before)


class TwoPhases(torch.optim.Optimizer):
    """Sharpness-aware minimization, whose own step() is never called."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.1)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def climb(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["before"] = parameter.clone()
            parameter.add_(parameter.grad, alpha=0.05)
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_(self.state[parameter]["before"])
        self.inner.step()
        self.zero_grad()


def train_in_two_phases(entry_point, steps):
    loop, model = Loop(entry_point), nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1))
    model, optimizer = loop.set_up(model, TwoPhases(model.parameters()))
    for id, factor in steps:
        for phase in (optimizer.climb, optimizer.descend):
            loop.backward(model(torch.tensor([id])).square().sum() * factor)
            phase()
    return values_of(model)


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_a_two_phase_optimizer_is_guarded(entry_point, caplog):
    expected = train_in_two_phases(None, [(1, 1), (2, 1), (3, 1)])
    assert train_in_two_phases(entry_point, [(1, 1), (4, torch.nan), (2, 1), (3, 1)]) == expected
    assert "not guarded" not in caplog.text
    with pytest.raises(safestep.BadIndexError, match="index 99"):
        train_in_two_phases(entry_point, [(1, 1), (99, 1)])


@pytest.mark.parametrize("made", ["later", "again at each step", "as a copy"])
def test_an_optimizer_that_nobody_pointed_out_is_guarded(entry_point, made):
    loop, model = Loop(entry_point, max_consecutive_skips=2), nn.Linear(2, 1)
    wrapped, first = loop.set_up(model, sgd(model))
    optimizer = (
        copy.copy(sgd(model)) if made == "as a copy" else torch.optim.Adam(model.parameters())
    )
    del first
    with pytest.raises(safestep.SkipBudgetError, match="3 steps in a row"):
        for batch in (X, NAN, X, NAN, NAN, NAN):
            optimizer = sgd(model) if made == "again at each step" else optimizer
            loop.step(wrapped(batch).sum(), optimizer)
    assert is_finite(model)


def test_patch_all_finds_what_was_made_before_it():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer, before = sgd(model), snapshot(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    Loop("patch_all").step(model(NAN).sum(), optimizer)
    scheduler.step()
    assert (has_moved(model, before), scheduler.last_epoch) == (False, 0)


def test_patch_all_guards_a_copied_model():
    loop = Loop("patch_all")
    model = copy.deepcopy(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    optimizer, before = sgd(model[0]), snapshot(model)
    loop.step(model(NAN).sum(), optimizer)
    assert not has_moved(model, before)


def test_updates_by_hand_are_said_to_be_unguarded_and_a_bad_index_still_raises(entry_point, caplog):
    loop, model = Loop(entry_point), nn.Embedding(5, 2)
    model, optimizer = loop.set_up(model, sgd(model))
    with pytest.raises(safestep.BadIndexError, match="index 99"):
        for id in (1, 2, 3, 99, 1):
            loop.backward(model(torch.tensor([id])).sum())
            with torch.no_grad():
                model.weight -= model.weight.grad
            optimizer.zero_grad()
    assert "Embedding gets gradients, and SGD.step() is not called" in caplog.text


def adam_then_lbfgs(entry_point):
    loop, model = Loop(entry_point), nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    model, adam = loop.set_up(model, torch.optim.Adam(model.parameters()))
    loop.step(model(X).square().sum(), adam)
    lbfgs = torch.optim.LBFGS(model.parameters(), lr=0.01)

    def closure():
        lbfgs.zero_grad()
        loop.backward(loss := model(X).square().sum())
        return loss

    for _ in range(3):
        lbfgs.step(closure)
    return values_of(model)


def test_an_optimizer_that_lbfgs_has_taken_over_from_gets_no_warning(entry_point, caplog):
    assert adam_then_lbfgs(None) == adam_then_lbfgs(entry_point)
    assert "not guarded" not in caplog.text


def look_up_in_a_model_that_never_steps():
    idle, model = nn.Embedding(5, 2), nn.Linear(2, 1)
    _kept = safestep.protect(idle, idle_optimizer := sgd(idle)), idle_optimizer
    guard = safestep.protect(model, optimizer := sgd(model))
    guard.check(model(idle(torch.tensor([99])).detach()).sum()).backward()
    optimizer.step()
    with pytest.raises(safestep.BadIndexError, match=r"(?s)index 99.*no optimizer step followed"):
        idle(torch.tensor([1]))


def test_a_clamped_index_of_a_model_that_never_steps_is_raised_after_the_next_update():
    run_ranks(look_up_in_a_model_that_never_steps)


def test_a_script_that_makes_an_optimizer_and_never_trains_raises_as_stock():
    Loop("patch_all")
    model = nn.Embedding(5, 2)
    _kept = sgd(model)
    with pytest.raises(IndexError, match="index 99"):
        model(torch.tensor([99]))


def test_an_inner_solver_over_loose_tensors_is_left_alone(entry_point, caplog):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    model, optimizer = loop.set_up(model, sgd(model))
    before, point = snapshot(model), nn.Parameter(torch.ones(2))
    loop.backward(model(X).sum())
    solver = torch.optim.SGD([point], lr=1.0)
    (point.sum() + torch.inf).backward()
    solver.step()
    optimizer.step()
    assert point.tolist() == [0, 0]
    assert has_moved(model, before)
    assert ("it optimizes tensors that are in no model" in caplog.text) == (
        entry_point != "protect"
    )


def test_an_optimizer_that_steps_in_backward_trains_as_stock_and_is_said_to_be_unguarded(caplog):
    def train(entry_point):
        Loop(entry_point)
        model = nn.Linear(2, 1)
        optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(update)
        for _ in range(3):
            model(X).square().sum().backward()
        return values_of(model)

    assert train(None) == train("patch_all")
    assert "steps of Adam are not guarded, as it steps during the backward pass" in caplog.text


def test_both_notices_can_be_silenced(caplog):
    loop, model = Loop("patch_all", silence="guarding,unguarded"), nn.Linear(2, 1)
    loop.step(model(X).sum(), sgd(model))
    torch.optim.SGD([torch.ones(1)], lr=1.0).step()
    assert caplog.messages == []


def test_a_model_that_is_built_around_a_guarded_one_is_guarded_whole():
    loop, encoder = Loop("patch_all"), nn.Linear(2, 2)
    loop.step(encoder(X).sum(), sgd(encoder))
    model = nn.Sequential(encoder, nn.BatchNorm1d(2))
    optimizer, before = sgd(model), snapshot(model)
    loop.step(model(NAN).sum(), optimizer)
    assert not has_moved(model, before)
