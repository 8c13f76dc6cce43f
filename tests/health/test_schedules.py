"""Resumes that lose the optimizer or the schedule, and learning rates that stay at 0."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler

import safestep
from tests import tiny_models
from tests.harm.entry_points import NAN, Loop, sgd
from tests.health.support import findings, fit, mlp, on_ranks, rows, trainer_for


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def falling(optimizer, steps=100):
    return lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / steps))


def in_two_phases(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer, total_iters=16), falling(optimizer)]
    return lr_scheduler.SequentialLR(optimizer, phases, [16])


def train(loop, model, optimizer, scheduler, steps, period=1):
    for step in steps:
        loop.step(model(rows(step)).square().mean(), optimizer)
        if (step + 1) % period == 0:
            scheduler.step()


def resume(restores, make_optimizer=adam, make_scheduler=falling, period=1, done=20, more=17):
    saved = {}
    for steps in (range(done), range(done, done + more)):
        safestep.unpatch_all()
        loop, model = Loop("patch_all"), mlp()
        optimizer = make_optimizer(model)
        parts = {"optimizer": optimizer, "scheduler": make_scheduler(optimizer)}
        for name in restores if saved else ():
            parts[name].load_state_dict(saved[name])
        train(loop, model, optimizer, parts["scheduler"], steps, period)
        saved = copy.deepcopy({name: each.state_dict() for name, each in parts.items()})
    return findings()


def test_a_schedule_that_goes_on_with_an_empty_optimizer_is_told():
    text = resume(["scheduler"])["partial-resume"]
    assert "resumed at its step 20, but the state of Adam was not restored" in text


def test_a_schedule_that_begins_again_is_told_with_both_rates():
    text = resume(["optimizer"])["partial-resume"]
    assert "resumed after step 20, but the scheduler was not restored" in text
    assert "was 0.008 in the first update since then, and is 0.0097 in update 4" in text


def test_so_is_one_that_steps_once_an_epoch():
    assert "scheduler was not restored" in resume(["optimizer"], period=4)["partial-resume"]


BOTH = ["optimizer", "scheduler"]
HEALTHY_RESUMES = {
    "whole": {"restores": BOTH},
    "only weights": {"restores": []},
    "no state to lose": {"restores": ["scheduler"], "make_optimizer": sgd},
    "in the first epoch": {"restores": BOTH, "period": 8, "done": 7, "more": 65},
    "in a later phase": {"restores": BOTH, "make_scheduler": in_two_phases},
    "a constant rate": {
        "restores": ["optimizer"],
        "make_scheduler": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda _: 1.0),
    },
    "exponential": {
        "restores": ["optimizer"],
        "make_scheduler": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.99),
    },
}


@pytest.mark.parametrize("case", HEALTHY_RESUMES)
def test_a_healthy_resume_is_left_alone(case):
    assert resume(**HEALTHY_RESUMES[case]) == {}


@pytest.mark.parametrize("how", ["told its step", "starts late"])
def test_a_scheduler_that_needs_no_state_is_left_alone(how):
    earlier = mlp()
    fit(Loop(None), earlier, saved := adam(earlier), 20)
    loop, model = Loop("patch_all"), mlp()
    optimizer = adam(model)
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)
    optimizer.load_state_dict(saved.state_dict())
    optimizer.param_groups[0]["initial_lr"] = 0.01
    for step in range(20, 53):
        loop.step(model(rows(step)).square().mean(), optimizer)
        if how == "told its step":
            scheduler.step(step + 1)
        elif step >= 30:
            scheduler.step()
    assert findings() == {}


def test_a_scheduler_that_steps_with_each_micro_batch_is_left_alone():
    safestep.patch_all()
    model = mlp()
    scheduler = falling(optimizer := adam(model))
    for batch in range(12):
        model(rows(batch)).square().mean().backward()
        scheduler.step()
        if batch % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
    assert findings() == {}


def test_optimizers_that_are_new_by_design_are_left_alone(entry_point):
    loop, model, critic = Loop(entry_point), mlp(), mlp()
    wrapped, optimizer = loop.set_up(model, adam(model))
    late = adam(critic)
    schedule = falling(late)
    for _ in range(3):
        loop.step(wrapped(NAN).mean(), optimizer)
    train(loop, wrapped, optimizer, schedule, range(9))
    fit(loop, *loop.set_up(model, adam(model)), 4)
    fit(loop, *loop.set_up(critic, late), 4)
    assert findings() == {}


@pytest.mark.parametrize("only_model", [False, True])
def test_trainer_is_told_if_its_checkpoint_has_only_the_model(only_model):
    safestep.patch_all()
    options = {"max_steps": 10, "warmup_steps": 2, "learning_rate": 0.008, "logging_steps": 1}
    saves = {"save_strategy": "steps", "save_steps": 6, "save_only_model": only_model}
    first = trainer_for(tiny_models.gpt2(), **options, **saves)
    first.train()
    second = trainer_for(tiny_models.gpt2(), **options)
    second.train(resume_from_checkpoint="out/checkpoint-6")
    assert list(findings()) == ["partial-resume"] * only_model
    logged = first.state.log_history[5]["learning_rate"]
    for text in findings().values():
        assert "resumed after step 6, but the state of AdamW was not restored" in text
        assert f"learning rate of 0. The last one that was logged is {logged:g}." in text
        assert "save_only_model=True" in text


def test_a_rate_that_has_run_out_is_told(entry_point):
    loop, model = Loop(entry_point), mlp()
    scheduler = falling(optimizer := sgd(model), 20)
    train(loop, *loop.set_up(model, optimizer, schedulers=[scheduler]), scheduler, range(42))
    assert list(findings()) == ["zero-learning-rate"]
    text = findings()["zero-learning-rate"]
    assert "has been 0 from step 25 to 41, and training goes on. It was 0.02 in step 17" in text
    assert "Make the schedule as long as the run" in text


def step_a_prepared_scheduler(length):
    loop, model = Loop("accelerate"), mlp()
    optimizer = sgd(model)
    train(loop, *loop.framework.prepare(model, optimizer, falling(optimizer, length)), range(48))


def test_accelerates_steps_for_each_rank_are_named():
    text = on_ranks(step_a_prepared_scheduler, 48)[1]["zero-learning-rate"]
    assert "takes 2 steps for each update" in text
    assert "make it 2 times as long" in text
    assert on_ranks(step_a_prepared_scheduler, 96)[1] == {}


RATES = {
    "ends with the run": lambda step: [max(0, 60 - step), 0],
    "touches 0 in each cycle": lambda step: [step % 8, 0],
    "one group is held": lambda step: [1, step < 10],
    "groups take turns": lambda step: [step < 30, step >= 30],
}


@pytest.mark.parametrize("optimizers", [1, 2])
@pytest.mark.parametrize("case", RATES)
def test_a_rate_of_0_by_design_is_left_alone(case, optimizers):
    safestep.patch_all()
    model = mlp()
    groups = [{"params": model[place].parameters()} for place in (0, 2)]
    parts = [groups] if optimizers == 1 else [[each] for each in groups]
    stepped = [torch.optim.SGD(each, 0.1) for each in parts]
    for step in range(65):
        held = [group for each in stepped for group in each.param_groups]
        for group, rate in zip(held, RATES[case](step), strict=True):
            group["lr"] = 1e-3 * rate
        model(rows(step)).square().mean().backward()
        for each in stepped:
            each.step()
            each.zero_grad()
    assert findings() == {}


def test_two_optimizers_that_both_run_out_are_told():
    loop, models = Loop("patch_all"), [mlp(), mlp()]
    optimizers = list(map(sgd, models))
    schedulers = [falling(each, 10) for each in optimizers]
    for step in range(50):
        for each in zip(models, optimizers, schedulers, strict=True):
            train(loop, *each, [step])
    assert list(findings()) == ["zero-learning-rate"]
