"""Hand-written loops that stay in evaluation mode, or that never ask whether to stop."""

import pytest
import torch
from torch import nn

import safestep
from tests import tiny_models
from tests.harm.entry_points import Loop, sgd
from tests.health.support import findings, fit, mlp, rows, trainer_for


def regularized(dropout=0.3):
    backbone = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(dropout))
    return nn.Sequential(backbone, nn.Linear(4, 1))


def test_a_model_that_stays_in_evaluation_mode_is_told(entry_point):
    loop, model = Loop(entry_point), regularized()
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.01))
    fit(loop, wrapped, optimizer, 10)
    wrapped.eval()
    fit(loop, wrapped, optimizer, 24)
    assert list(findings()) == ["evaluation-mode"]
    assert (
        "in evaluation mode from step 17 to 33, so BatchNorm's statistics are frozen and dropout "
        "is off, in the layers 0.1, 0.2."
    ) in findings()["evaluation-mode"]
    assert not model.training


@pytest.mark.parametrize(
    "how",
    [
        "frozen BatchNorm",
        "frozen backbone",
        "linear probe",
        "only dropout is on",
        "nothing depends on it",
        "evaluates before each update",
        "every other step",
    ],
)
def test_evaluation_mode_by_design_is_left_alone(how):
    loop, model = Loop("patch_all"), regularized()
    if how == "nothing depends on it":
        model = nn.Sequential(mlp(), nn.Dropout(0.0))
    model[0].requires_grad_(how not in ("frozen backbone", "linear probe"))
    _, optimizer = loop.set_up(model, sgd(model, 0.01))
    for step in range(34):
        model.train(how in ("frozen BatchNorm", "frozen backbone", "evaluates before each update"))
        if how == "every other step":
            model.train(step % 2 == 1)
        elif how == "only dropout is on":
            model[0][2].train()
        elif how.startswith("frozen"):
            (model[0] if how == "frozen backbone" else model[0][1]).eval()
        loop.backward(model(rows(step)).square().mean())
        if how == "evaluates before each update":
            with torch.no_grad():
                model.eval()(rows(step))
        optimizer.step()
        optimizer.zero_grad()
    assert findings() == {}


@pytest.mark.parametrize(("recover", "asks"), [(True, False), (True, True), (False, False)])
def test_recover_without_should_stop_is_told_early(entry_point, recover, asks):
    loop, model = Loop(entry_point, recover=recover), mlp()
    wrapped, optimizer = loop.set_up(model, sgd(model))
    for step in range(8):
        loop.step(wrapped(rows(step)).square().mean(), optimizer)
        assert not (asks and safestep.should_stop())
    assert list(findings()) == ["no-should-stop"] * (recover and not asks)
    assert all("should_stop() in 8 steps" in text for text in findings().values())


def test_trainer_needs_neither_call():
    safestep.patch_all(recover=True)
    model = tiny_models.gpt2()
    model.transformer.drop.p = 0.1
    trainer_for(model.eval(), max_steps=18).train()
    assert findings() == {}
