"""should_skip() goes by the guard's policy, budget and folder, and ends the guard's step."""

from pathlib import Path

import pytest
import torch
from torch import nn

import safestep
from tests.harm.entry_points import NAN, Loop, X, has_moved, sgd, snapshot


def test_the_guards_budget_and_folder_are_used(entry_point):
    loop = Loop(entry_point, max_skip_rate=1, log_dir="mine")
    model, optimizer = loop.set_up(model := nn.Linear(2, 1), sgd(model, 1e-3))
    for step in range(100):
        if not safestep.should_skip(step % 10 < 4):
            loop.step(model(X).sum(), optimizer)
    assert [path.name for path in Path().iterdir()] == ["mine"]
    if loop.guards:
        assert (loop.guards[0].state_dict()["steps"], loop.guards[0].state_dict()["skipped"]) == (
            100,
            40,
        )


def test_the_guards_choice_to_raise_is_used(entry_point):
    model, _kept = Loop(entry_point, on_invalid="raise").set_up(m := nn.Linear(2, 1), sgd(m))
    with pytest.raises(safestep.InvalidStepError, match="step 1 is invalid"):
        safestep.should_skip(model(NAN).sum())


@pytest.mark.parametrize("then_steps", [False, True])
def test_nothing_of_the_step_is_left(entry_point, then_steps):
    loop, model = Loop(entry_point), nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    model, optimizer = loop.set_up(model, torch.optim.AdamW(model.parameters()))
    before = snapshot(model)
    loop.backward(model(X).sum())
    loop.check(model(X * 1000).sum() + torch.inf)
    assert safestep.should_skip(True)
    if then_steps:
        optimizer.step()
    assert not has_moved(model, before)
    assert not any(parameter.grad.any() for parameter in model.parameters())
    loop.step(model(X).sum(), optimizer)
    assert has_moved(model, before)


def test_a_loss_ends_the_step_of_the_model_that_it_would_train(entry_point):
    loop = Loop(entry_point)
    (first, optimizer), (second, _kept) = (
        loop.set_up(model, sgd(model)) for model in (nn.Linear(2, 1), nn.Linear(2, 1))
    )
    before = snapshot(first)
    loop.backward(first(X).sum(), 0)
    assert safestep.should_skip(second(NAN).sum())
    optimizer.step()
    assert has_moved(first, before)


def test_unpatch_all_forgets_the_budget_of_a_process_without_guards():
    for _ in range(2):
        assert all(safestep.should_skip(True) for _ in range(10))
        safestep.unpatch_all()


def test_switched_off_every_entry_point_is_inert(monkeypatch):
    from safestep.patches import applied_patches

    monkeypatch.setenv("SAFESTEP_ENABLE", "0")
    safestep.patch_all()
    model = nn.Linear(2, 1)
    guard = safestep.protect(model, optimizer := sgd(model))
    guard.load_state_dict(state := guard.state_dict() | {"skipped": 3})
    guard.check(model(NAN).sum()).backward()
    optimizer.step()
    assert model.weight.isnan().all()
    assert guard.state_dict() == state
    assert [safestep.should_skip(each) for each in (False, torch.nan)] == [False, True]
    assert (applied_patches(), list(Path().iterdir())) == ([], [])
