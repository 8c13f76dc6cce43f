"""A loss that rises for good, a new level of the gradient norm, and a collapsing loss scale."""

import itertools
import json
import math
import random

import pytest
import torch
from torch import nn

import safestep
from safestep.events import progress
from safestep.health.divergence import Course
from safestep.health.trend import Trend
from safestep.runtime import runtime
from tests import tiny_models
from tests.harm.entry_points import NAN, Loop, X, sgd, snapshot, values_of
from tests.harness import cpu_shims
from tests.health.support import findings, mlp, on_ranks, rank, rows, trainer_for


def run_away(loop, sign=1):
    model = nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, sgd(model, 1.05 if sign > 0 else 0.05))
    for _ in range(120):
        loop.step(sign * wrapped(torch.tensor([[1.0, 0], [-1.0, 0]])).square().mean(), optimizer)


def test_a_loss_that_runs_away_is_told_of_once(entry_point):
    run_away(Loop(entry_point))
    assert "after step 7, and has stayed high (step 57)" in findings()["divergence"]


def ruin_one_ranks_loss(entry_point, ruined_rank):
    loop, model = Loop(entry_point, on_divergence="stop"), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, sgd(model, 1e-9))
    for step in range(1, 81):
        scale = 1e5 if step > 40 and rank() == ruined_rank else 1
        try:
            loop.step(scale * wrapped(X).square().mean(), optimizer)
        except safestep.DivergenceError as error:
            return step, str(error)
    return None, ""


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_all_ranks_stop_in_one_step_with_one_text(entry_point):
    job, found = on_ranks(ruin_one_ranks_loss, entry_point, 0)
    (step, text), other = job.results
    assert (step, text) == tuple(other)
    assert step == 64 and "after step 39" in text
    assert list(found) == ["divergence"]


def test_a_loop_may_catch_the_error_load_good_weights_and_go_on():
    loop, model = Loop("protect", on_divergence="rollback"), nn.Linear(2, 1)
    _, optimizer = loop.set_up(model, sgd(model, 0.01))
    good, errors = snapshot(model), []
    for step in range(1, 200):
        optimizer.param_groups[0]["lr"] = 0.06 if step > 40 and not errors else 0.01
        try:
            loop.step(model(X).square().mean() + 0.1, optimizer)
        except safestep.DivergenceError as error:
            errors.append(str(error))
            model.load_state_dict(good)
            optimizer.zero_grad()
    assert len(errors) == 1 and "rolls back only under Trainer and Lightning" in errors[0]
    assert runtime[Course].good_step() is None


def test_a_saved_state_brings_back_the_level_after_a_restart():
    before = Trend(2)
    before.add([(step, learning(step)) for step in range(1, 301)])
    after = Trend.at(300, json.loads(json.dumps(before.state())))
    assert not after.is_high()
    after.set_factor(2)
    after.add([(step, 9.0) for step in range(301, 400)])
    assert after.rise.good_step == 300
    assert Trend.at(399, after.state()).is_high() and not Trend.at(300, after.state()).is_high()


@pytest.mark.parametrize(
    ("option", "checks", "notices"), [("stop", False, 1), ("stop", True, 0), ("warn", False, 0)]
)
def test_a_loop_that_shows_no_loss_is_told_that_it_cannot_stop(option, checks, notices, caplog):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    guard = safestep.protect(model, optimizer, policy=safestep.Policy(on_divergence=option))
    for _ in range(20):
        loss = model(torch.randn(4, 2)).square().mean()
        (guard.check(loss) if checks else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert caplog.text.count("pass each loss through guard.check()") == notices


def test_a_negative_loss_may_grow():
    run_away(Loop("patch_all"), sign=-1)
    assert findings() == {}


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize(
    ("factor", "size"), [(1e3, None), (1e18, "e+18"), (1e30, "too large to compute")]
)
def test_a_huge_gradient_is_told_of_and_applied_as_in_stock(factor, size, clips):
    def train(entry_point):
        loop, model = Loop(entry_point), nn.Linear(2, 1)
        _, optimizer = loop.set_up(model, torch.optim.Adam(model.parameters()))
        for step in range(1, 33):
            loop.backward(model(rows(step)).square().mean())
            model.weight.grad *= factor if step == 20 else 1
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return values_of(model)

    assert train(None) == train("patch_all")
    assert list(findings()) == ["huge-gradient"] * bool(size)
    if size:
        text = findings()["huge-gradient"]
        assert f"{size} in step 20" in text and ("It was clipped" in text) == clips


def test_a_huge_gradient_in_the_last_steps_is_told_of_at_the_end():
    model, factors = tiny_models.gpt2(), iter([1, 1, 1, 1e18, 1, 1])
    next(model.parameters()).register_hook(lambda gradient: gradient * next(factors))
    safestep.patch_all()
    trainer_for(model, max_steps=6).train()
    assert "in step 4" in findings()["huge-gradient"]
    for name in (progress.LOSS, progress.NORM):
        curve = runtime[progress.Progress].curves[name, "GPT2LMHeadModel"]
        assert [point[0] for point in curve.points] == [1, 2, 3, 4, 5, 6]


def test_a_rollback_gets_its_verdict_before_the_skip_budget_ends_the_job():
    loop, model = Loop("protect", on_divergence="rollback"), nn.Linear(2, 1)
    _, optimizer = loop.set_up(model, sgd(model, 0.01))
    runtime[Course].is_handled = True
    for step in range(1, 31):
        loop.step(model(X if step <= 20 else NAN).square().mean(), optimizer)
    assert runtime[Course].verdict[:3] == (19, 30, "9 steps in a row were not finite")


def learning(step):
    return 2.5 + 8 * math.exp(-step / 50)


CURVES = {
    "learns": (learning, False),
    "jumps for good": (lambda step: learning(step) if step < 500 else 7.5, True),
    "spikes and recovers": (
        lambda step: learning(step) + (step > 500) * 9 * math.exp(-abs(step - 500) / 60),
        False,
    ),
    "meets harder data": (lambda step: learning(step) + (step > 500), False),
    "is noisy near 0": (lambda step: learning(step) - 2.5 + 0.1 * (step // 200 % 2), False),
    "starts at 0, as a KL term": (lambda step: 1e-7 * step**2, False),
}


@pytest.mark.parametrize("name", CURVES)
def test_only_a_lasting_departure_counts(name):
    (curve, departs), noise, trend, verdicts = CURVES[name], random.Random(0), Trend(2), []
    for step in range(1, 1025):
        trend.add([(step, curve(step) * noise.lognormvariate(0, 0.1))])
        verdicts.append(trend.rise)
    assert any(verdicts) == trend.is_off == departs
    assert not departs or trend.good_step == 498


HEALTHY_RATES = {
    "constant": lambda step: 3e-3,
    "restarts": lambda step: 1e-2 * (1 + math.cos(math.pi * (step % 192) / 192)),
    "cyclic": lambda step: 1e-3 + 3e-2 * (1 - abs(step % 256 / 128 - 1)),
}
RUINOUS_RATES = {
    "jump": lambda step: 3e-3 if step < 384 else 1.0,
    "ramp": lambda step: 3e-3 * 1000 ** max(0, (step - 256) / 512),
}
QUICK_RUNS = [("classifier", 4, "restarts"), ("classifier", 16, "ramp")]
RUNS = [
    pytest.param(*run, marks=() if run in QUICK_RUNS else pytest.mark.exhaustive)
    for run in itertools.product(
        ["classifier", "regressor"], [1, 4, 16], HEALTHY_RATES | RUINOUS_RATES
    )
    # The median of single samples' cross-entropies can stay at 0.
    if not (run[:2] == ("classifier", 1) and run[2] in RUINOUS_RATES)
]


@pytest.mark.parametrize(("task", "batch_size", "schedule"), RUNS)
def test_real_runs_are_told_apart(task, batch_size, schedule):
    class Network(nn.Sequential):
        def forward(self, x, labels):
            loss = nn.functional.cross_entropy if task == "classifier" else nn.functional.mse_loss
            return loss(super().forward(x), labels)

    loop, model = Loop("patch_all"), Network(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    inputs, optimizer = torch.randn(256, 8), torch.optim.Adam(model.parameters())
    targets = torch.tanh(inputs @ torch.randn(8, 4))
    targets = targets.argmax(1) if task == "classifier" else targets
    for step, chosen in enumerate(torch.randint(256, (768, batch_size))):
        optimizer.param_groups[0]["lr"] = (HEALTHY_RATES | RUINOUS_RATES)[schedule](step)
        loop.step(model(inputs[chosen], labels=targets[chosen]), optimizer)
    ruined = (["divergence"], ["huge-gradient", "divergence"])
    assert list(findings()) in (ruined if schedule in RUINOUS_RATES else ([],))


@pytest.mark.parametrize(
    ("high", "expected"), [(range(24, 26), []), (range(24, 31), ["new-level"])]
)
def test_a_new_level_is_told_from_a_spike(high, expected):
    loop, model = Loop("protect", spike_factor=10), nn.Linear(2, 1)
    _, optimizer = loop.set_up(model, sgd(model, 1e-3))
    for step in range(31):
        loop.step(model(X).sum() * (100 if step in high else 1), optimizer)
    assert list(findings()) == expected


@pytest.mark.parametrize("overflows", [20, 30])
def test_a_grad_scaler_may_back_off_but_not_collapse(overflows):
    loop, model, scaler = Loop("patch_all"), mlp(), torch.amp.GradScaler("cpu")
    _, optimizer = loop.set_up(model, sgd(model))
    for step in range(31):
        scaler.scale(model(rows(step)).square().mean()).backward()
        model[0].bias.grad *= torch.inf if step < overflows else 1
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    collapses = ["has collapsed" in text for text in findings().values()]
    assert collapses == [True] * (overflows == 30)


def overflow_under_zero(where):
    import deepspeed

    class Wide(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x) + 4
            return (
                (hidden * 6e4 if where == "activations" else hidden.float() * 3e3).square().mean()
            )

    safestep.patch_all()
    model, config = Wide(2, 2), cpu_shims.deepspeed_config(2, "fp16")
    engine = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)[0]
    with pytest.raises(safestep.SkipBudgetError):
        for step in range(120):  # steps that DeepSpeed skips itself end a job after 100
            engine.backward(engine(rows(step).half()))
            engine.step()


@pytest.mark.parametrize(
    ("where", "words"),
    [("activations", "activations that overflow"), ("gradients", "only gradients overflow")],
)
def test_it_says_what_overflows(where, words):
    found = on_ranks(overflow_under_zero, where)[1]
    assert list(found) == ["loss-scale"]
    assert words in found["loss-scale"]
