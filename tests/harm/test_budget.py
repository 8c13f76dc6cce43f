"""What is skipped, what the budget counts, and when a script that never asked may be ended."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safestep
from safestep.integrations.patching import patch_everything
from tests.contract.runs import read_incidents
from tests.harm.entry_points import NAN, Loop, X, is_finite, sgd, values_of
from tests.harness import run_job, run_ranks


def summary():
    return [(each["step"], each["action"], each["cause"]) for each in read_incidents(".")]


def train_with_a_rare_task(entry_point, steps_without_it, left_out=(), steps=40, **options):
    loop, model = Loop(entry_point, **options), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, torch.optim.Adam(model.parameters()))
    rank = dist.get_rank() if dist.is_initialized() else 0
    for step in range(1, steps + 1):
        if step not in left_out:
            errors = wrapped(X + step).square()
            rows = 0 if step in steps_without_it and rank == 0 else 1
            loop.step(errors.mean() + errors[:rows].mean(), optimizer)
    return values_of(model)


def test_a_nan_loss_with_finite_gradients_is_applied_from_the_third_in_100(entry_point, caplog):
    expected = train_with_a_rare_task(None, range(3, 35), left_out=(3, 4))
    assert train_with_a_rare_task(entry_point, range(3, 35), max_consecutive_skips=0) == expected
    assert summary() == [(3, "skip", "loss"), (4, "skip", "loss"), (5, "warn", "non-finite-loss")]
    assert caplog.text.count("[non-finite-loss]") == 1


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_all_ranks_apply_it_when_one_of_them_has_it(entry_point):
    expected = run_ranks(train_with_a_rare_task, None, range(3, 20), (3, 4))
    assert run_ranks(train_with_a_rare_task, entry_point, range(3, 20)) == expected


def test_it_is_skipped_again_once_it_has_become_rare():
    nan_steps = (1, 2, 100, 102, 202)
    expected = train_with_a_rare_task(None, nan_steps, left_out=(1, 2, 102, 202), steps=203)
    assert train_with_a_rare_task("protect", nan_steps, steps=203) == expected


def test_on_invalid_raise_still_raises_for_it():
    with pytest.raises(safestep.InvalidStepError, match="step 3 is invalid: the loss was NaN"):
        train_with_a_rare_task("protect", [3], on_invalid="raise")


def train_two_tasks(entry_point, left_out=()):
    class Model(nn.Linear):
        def forward(self, x, labels):
            scores = super().forward(x)
            return scores.square().mean() + nn.functional.cross_entropy(scores, labels)

    loop, model = Loop(entry_point), Model(2, 3)
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.01))
    for _ in range(20 - len(left_out)):
        loop.step(wrapped(x=X, labels=torch.tensor([-100, -100])), optimizer)
    return values_of(model)


def test_a_step_without_labels_is_applied_if_another_term_has_gradients(entry_point):
    expected = train_two_tasks(None, left_out=(1, 2))
    assert train_two_tasks(entry_point) == expected


def clear_through_data(entry_point, micro_batches):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, torch.optim.Adam(model.parameters()))
    for step in range(40):
        for _ in range(micro_batches):
            loop.backward(loss := wrapped(NAN if step % 3 == 1 else X).square().mean())
        if loss.isfinite():
            optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.zero_()
    return values_of(model)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_gradients_that_were_cleared_through_data_cost_no_step(entry_point, micro_batches):
    expected = clear_through_data(None, micro_batches)
    assert clear_through_data(entry_point, micro_batches) == expected
    assert summary() == []


def train_on_huge_gradients(entry_point):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, torch.optim.Rprop(model.parameters()))
    for _ in range(15):
        loop.step(wrapped(X).square().mean() * 1e22, optimizer)
    return values_of(model)


def test_a_norm_that_overflows_is_no_fault(entry_point):
    expected = train_on_huge_gradients(None)
    assert train_on_huge_gradients(entry_point) == expected
    assert summary() == []


def train_with_a_scaler(entry_point, batches):
    loop, model, scaler = Loop(entry_point), nn.Linear(2, 1), torch.amp.GradScaler("cpu")
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.01))
    for batch in batches:
        optimizer.zero_grad()
        scaler.scale(loop.check(wrapped(batch).square().mean())).backward()
        scaler.step(optimizer)
        scaler.update()
    return values_of(model)


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_steps_that_a_scaler_leaves_out_end_a_job_only_after_100_in_a_row(entry_point):
    batches = [X, *[NAN] * 100, X, *[NAN] * 30, X]
    expected = train_with_a_scaler(None, batches)
    assert train_with_a_scaler(entry_point, batches) == expected
    with pytest.raises(safestep.SkipBudgetError, match="101 steps in a row made no update"):
        train_with_a_scaler(entry_point, [NAN] * 101)


def never_ask():
    patch_everything(safestep.Policy(), asked=False)


def train_unchanged(batches, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(nn.Linear(2, 1))
    optimizer = sgd(model, 0.01)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model


def test_a_sweep_that_never_asked_outlives_a_trial_that_diverges():
    expected = values_of(train_unchanged([X] * 5))
    never_ask()
    assert not is_finite(train_unchanged([X] + [NAN] * 30))
    assert values_of(train_unchanged([X] * 5)) == expected
    assert summary() == [
        *((step, "skip", "loss") for step in range(2, 12)),
        (12, "apply", "loss"),
        (13, "warn", "non-finite-weights"),
    ]
    assert "applied when the skip budget was spent" in read_incidents(".")[-1]["message"]


def test_steps_are_guarded_again_once_a_healthy_one_has_come():
    never_ask()
    model = nn.Linear(2, 1)
    optimizer, good = sgd(model), {k: v.clone() for k, v in model.state_dict().items()}
    for number, batch in enumerate([NAN] * 12 + [X, NAN]):
        if number == 12:
            model.load_state_dict(good)
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
    assert is_finite(model)
    assert summary()[-1] == (14, "skip", "loss")


def test_a_budget_that_the_user_has_set_counts_as_asking(monkeypatch):
    monkeypatch.setenv("SAFESTEP_MAX_CONSECUTIVE_SKIPS", "3")
    never_ask()
    with pytest.raises(safestep.SkipBudgetError, match="4 steps in a row"):
        train_unchanged([NAN] * 5)


def diverge_on_several_ranks():
    never_ask()
    train_unchanged([NAN] * 12, nn.parallel.DistributedDataParallel)


def test_on_several_ranks_a_spent_budget_ends_a_script_that_never_asked():
    errors = run_job(diverge_on_several_ranks).errors
    assert [type(error) for error in errors] == [safestep.SkipBudgetError] * 2


def test_a_script_that_never_asked_saves_weights_that_are_not_finite():
    never_ask()
    model = nn.Linear(2, 1)
    optimizer = sgd(model, math.inf)
    model(X * 0).sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), "model.pt")
    assert torch.load("model.pt")["weight"].isnan().all()
    assert summary() == [(1, "warn", "non-finite-weights")]


def prune_a_logit(entry_point):
    loop, model = Loop(entry_point), nn.Linear(2, 3)
    wrapped, optimizer = loop.set_up(model, torch.optim.Adam(model.parameters()))
    for step in range(12):
        if step in (3, 10):
            model.bias.data[step % 2] = -torch.inf
        loop.step(wrapped(X).softmax(1)[:, 0].sum(), optimizer)
    torch.save(model.state_dict(), "model.pt")
    return torch.load("model.pt")["bias"].tolist()


def test_a_model_with_a_pruned_logit_trains_and_is_saved(entry_point):
    expected = prune_a_logit(None)
    assert prune_a_logit(entry_point) == expected
    assert summary() == []


def check_for_nan_by_hand(loop, batches):
    model = nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.01))
    for batch in [*batches, X]:
        loop.backward(loss := wrapped(batch).square().mean())
        if loss.isfinite():
            optimizer.step()
        optimizer.zero_grad()
    return values_of(model)


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_the_scripts_own_check_ends_a_job_only_after_100_in_a_row(entry_point):
    batches = [X, *[NAN] * 100, X, *[NAN] * 30]
    expected = check_for_nan_by_hand(Loop(None), batches)
    assert check_for_nan_by_hand(Loop(entry_point), batches) == expected
    assert summary() == []
    with pytest.raises(safestep.SkipBudgetError, match="101 steps in a row made no update"):
        check_for_nan_by_hand(Loop(entry_point), [NAN] * 101)


def test_a_script_that_never_asked_is_only_told_of_what_its_own_check_left_out(caplog):
    never_ask()
    check_for_nan_by_hand(Loop(None), [NAN] * 210)
    assert caplog.text.count("101 steps in a row made no update") == 1
