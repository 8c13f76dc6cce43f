"""Runs in which nothing, or not everything, is learnt."""

import pytest
import torch
from torch import nn

import safestep
from tests import tiny_models
from tests.harm.entry_points import NAN, Loop, X, sgd
from tests.health.support import findings, fit, fit_with_lightning, mlp, on_ranks, rows, trainer_for


class Cut(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(2, 2), nn.Linear(2, 1)

    def forward(self, x):
        return self.head(self.encoder(x).detach())


def test_parameters_without_a_gradient_are_named_once(entry_point, caplog):
    loop, model = Loop(entry_point), Cut()
    fit(loop, *loop.set_up(model, sgd(model)), 65)
    assert list(findings()) == ["no-gradient"]
    assert caplog.text.count("no gradient has reached encoder.weight, encoder.bias in 32") == 1


@pytest.mark.parametrize("how", ["frozen", "silenced"])
def test_unless_they_are_frozen_or_it_is_silenced(how):
    loop, model = Loop("patch_all", silence=["no-gradient"] * (how == "silenced")), Cut()
    model.encoder.requires_grad_(how != "frozen")
    fit(loop, *loop.set_up(model, sgd(model)), 33)
    assert findings() == {}


def test_a_head_that_was_replaced_after_the_optimizer_was_made_is_named(entry_point):
    loop, model = Loop(entry_point), mlp()
    optimizer = sgd(model)
    model[2] = nn.Linear(4, 1)
    fit(loop, *loop.set_up(model, optimizer), 33)
    assert list(findings()) == ["no-optimizer"]
    assert "no optimizer holds 2.weight, 2.bias" in findings()["no-optimizer"]


def test_a_parameter_that_is_updated_by_hand_is_left_alone():
    loop, model = Loop("patch_all"), mlp()
    _, optimizer = loop.set_up(model, sgd(model[0]))
    for step in range(17):
        loop.step(model(rows(step)).square().mean(), optimizer)
        for parameter in model[2].parameters():
            parameter.data -= 0.01 * parameter.grad
    assert findings() == {}


@pytest.mark.parametrize(
    ("rate", "weight", "cause"), [(0, 1, "The learning rate is 0"), (0.1, 0, "are all zero")]
)
def test_weights_that_never_move_are_told_of_with_the_cause(entry_point, rate, weight, cause):
    loop, model = Loop(entry_point), mlp()
    wrapped, optimizer = loop.set_up(model, sgd(model, rate))
    for step in range(17):
        loop.step(weight * wrapped(rows(step)).square().mean(), optimizer)
    assert list(findings()) == ["still-weights"]
    assert cause in findings()["still-weights"]


@pytest.mark.parametrize("warms_up", [False, True])
def test_steps_that_round_to_nothing_are_named_but_not_in_a_warm_up(warms_up):
    loop, model = Loop("patch_all"), mlp().bfloat16()
    _, optimizer = loop.set_up(model, sgd(model, 1e-9))
    for step in range(33):
        optimizer.param_groups[0]["lr"] = 1e-9 * (step if warms_up else 1)
        loop.step(model(rows(step).bfloat16()).square().mean(), optimizer)
    assert ["round to nothing" in text for text in findings().values()] == [True] * (not warms_up)


def test_a_trainer_that_skipped_every_step_fails():
    safestep.patch_all()
    ids = torch.arange(8)
    data = [{"input_ids": ids, "labels": torch.full_like(ids, -100)}] * 8
    with pytest.raises(safestep.SkipBudgetError, match="all 4 steps were skipped") as error:
        trainer_for(tiny_models.gpt2(), data, num_train_epochs=1).train()
    assert "every label was -100" in str(error.value)
    assert list(findings()) == ["all-skipped"]


def test_lightning_fails_only_if_no_step_was_taken():
    fit_with_lightning(mlp(), sgd, [NAN, NAN, X, NAN], enable_checkpointing=False)
    with pytest.raises(safestep.SkipBudgetError, match="all 3 steps were skipped"):
        fit_with_lightning(mlp(), sgd, [NAN] * 3, enable_checkpointing=False)


def skip_every_step():
    loop, model = Loop("patch_all"), mlp()
    wrapped, optimizer = loop.set_up(model, sgd(model))
    for _ in range(3):
        loop.step(wrapped(NAN).sum(), optimizer)


def test_a_plain_loop_hears_at_exit_that_every_step_was_skipped():
    assert "all 3 steps were skipped" in on_ranks(skip_every_step)[1]["all-skipped"]
