"""Runs in which nothing, or not everything, is learnt."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModel

import safestep
from tests import tiny_models
from tests.harm.entry_points import NAN, Loop, X, sgd
from tests.health.support import (
    engine_for,
    findings,
    fit,
    fit_engine,
    fit_with_lightning,
    mlp,
    on_ranks,
    rows,
    trainer_for,
)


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


def test_a_parameter_that_a_loss_module_holds_too_is_named_once():
    model = Cut()
    holder, optimizer = nn.Sequential(model), sgd(model)
    guards = [safestep.protect(each, optimizer) for each in (holder, model)]
    for step in range(33):
        guards[-1].check(holder(rows(step)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert "has reached encoder.weight, encoder.bias in 32" in findings()["no-gradient"]


@pytest.mark.parametrize("how", ["frozen", "silenced"])
def test_unless_they_are_frozen_or_it_is_silenced(how):
    loop, model = Loop("patch_all", silence=["no-gradient"] * (how == "silenced")), Cut()
    model.encoder.requires_grad_(how != "frozen")
    fit(loop, *loop.set_up(model, sgd(model)), 33)
    assert findings() == {}


class Encoder(nn.Module):
    """It uses a backbone's hidden states, and not its pooler."""

    def __init__(self, family, cuts):
        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
        config = AutoConfig.for_model(family, vocab_size=16, num_hidden_layers=1, **sizes)
        self.backbone, self.head, self.cuts = AutoModel.from_config(config), nn.Linear(8, 1), cuts

    def forward(self, x):
        hidden = self.backbone((x > 0).long() + 5).last_hidden_state
        return self.head(hidden.detach() if self.cuts else hidden)


@pytest.mark.parametrize(
    ("family", "how"), [("bert", "whole"), ("roberta", "frozen"), ("bert", "cut")]
)
def test_a_backbones_unused_head_is_left_alone_but_a_cut_is_not(family, how):
    loop, model = Loop("patch_all"), Encoder(family, cuts=how == "cut")
    for part in (model.backbone.embeddings, model.backbone.encoder):
        part.requires_grad_(how != "frozen")
    fit(loop, *loop.set_up(model, sgd(model, 0.01)), 33)
    assert model.backbone.pooler.dense.weight.grad is None
    assert list(findings()) == ["no-gradient"] * (how == "cut")


@pytest.mark.parametrize(("width", "is_named"), [(1, False), (64, True)])
def test_an_unused_last_layer_is_named_if_it_is_too_large_for_a_head(width, is_named):
    class Spare(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.spare = mlp(), nn.Linear(2, width)

        def forward(self, x):
            return self.body(x)

    loop, model = Loop("patch_all"), Spare()
    fit(loop, *loop.set_up(model, sgd(model)), 33)
    assert ["spare.weight" in text for text in findings().values()] == [True] * is_named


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


class Recomputed(Cut):
    """The graph of its loss does not show that `middle` is used."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.forgotten = (nn.Linear(2, 2) for _ in range(3))

    def forward(self, x):
        hidden = self.first(self.encoder(x).detach())
        return self.head(self.forgotten(checkpoint(self.middle, hidden, use_reentrant=True)))


def train_a_part_under_zero(stage, precision):
    model = Recomputed()
    trained = [each for name, each in model.named_parameters() if "forgotten" not in name]
    fit_engine(engine_for(model, torch.optim.SGD(trained, 0.1), stage, precision), 33)
    return [name for name, each in model.named_parameters() if each._backward_hooks]


@pytest.mark.parametrize(
    ("stage", "precision"), [(0, "fp32"), (1, "bf16"), (2, "fp32"), (3, "fp32")]
)
def test_under_deepspeed_what_does_not_learn_is_named(stage, precision):
    job, found = on_ranks(train_a_part_under_zero, stage, precision)
    assert "reached encoder.weight, encoder.bias in 31 steps" in found["no-gradient"]
    assert "no optimizer holds forgotten.weight, forgotten.bias, which" in found["no-optimizer"]
    assert job.results[0] == ["encoder.weight", "encoder.bias"]
