"""Clipping, later edits, closures and loss scalers keep their own meanings."""

import pytest
import torch
from torch import nn

import safestep
from tests.contract.runs import read_incidents
from tests.harm.entry_points import NAN, Loop, X, has_moved, is_finite, sgd, snapshot, values_of


def clip_then_replace_nans(entry_point):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    model, optimizer = loop.set_up(model, sgd(model))
    loop.backward((model(X) - 1e4).square().mean() + (model.bias * 0).sqrt().sum())
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    gradients = str([parameter.grad.tolist() for parameter in model.parameters()])
    for parameter in model.parameters():
        parameter.grad.nan_to_num_()
    optimizer.step()
    return gradients, values_of(model)


def test_clipping_gives_what_stock_gives(entry_point):
    assert clip_then_replace_nans(None) == clip_then_replace_nans(entry_point)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_nan_written_through_data_after_clipping_is_not_applied(entry_point, is_scaled):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    model, optimizer = loop.set_up(model, sgd(model))
    scaler, before = torch.amp.GradScaler("cpu", enabled=is_scaled), snapshot(model)
    loop.backward(scaler.scale(model(X * 0).sum()))
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    model.weight.grad.data.div_(model.weight.grad.data.norm())
    scaler.step(optimizer)
    assert not has_moved(model, before)
    assert read_incidents(".")[0]["parameter"] == "weight"


def test_a_norm_that_was_logged_after_a_step_does_not_vouch_for_the_next(entry_point):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    model, optimizer = loop.set_up(model, sgd(model))
    for step in range(6):
        loss = model(X).sum()
        loop.backward(loss + (loss * 0).sqrt() if step == 5 else loss)
        optimizer.step()
        nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        optimizer.zero_grad()
    assert is_finite(model)


def minimize_a_root(entry_point):
    """A full first step overshoots into negative numbers, where the root is NaN."""
    loop, model = Loop(entry_point), nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 0.5)
    model, optimizer = loop.set_up(model, torch.optim.LBFGS(model.parameters()))

    def closure():
        optimizer.zero_grad()
        loop.backward(loss := model(torch.ones(1, 1)).sqrt().sum() * 4)
        return loss

    optimizer.step(closure)
    return model.weight.item(), len(optimizer.state)


def test_a_nan_in_a_closures_later_call_undoes_the_step(entry_point):
    assert minimize_a_root(entry_point) == (0.5, 0)
    assert [(each["step"], each["action"]) for each in read_incidents(".")] == [(1, "skip")]


def test_a_line_search_may_probe_where_the_loss_is_not_finite(entry_point):
    def search(entry_point):
        loop, model, probes = Loop(entry_point), nn.Linear(1, 1, bias=False), []
        nn.init.constant_(model.weight, 0.5)
        model, optimizer = loop.set_up(model, Backtracking(model.parameters(), {}))

        def closure():
            optimizer.zero_grad()
            loop.backward(loss := model(torch.ones(1, 1)).sqrt().sum() * 4)
            probes.append(bool(loss.isfinite()))
            return loss

        optimizer.step(closure)
        return model.weight.item(), probes

    expected = search(None)
    assert expected[1] == [True, False, False, False, True]
    assert search(entry_point) == expected


class Backtracking(torch.optim.Optimizer):
    def step(self, closure):
        (weight,) = self.param_groups[0]["params"]
        first = closure()
        start, direction = weight.detach().clone(), weight.grad.clone()
        for halvings in range(10):
            with torch.no_grad():
                weight.copy_(start - direction / 2**halvings)
            if closure() < first:
                break


def test_an_optimizer_that_moves_weights_before_its_closure_is_put_back():
    class Probing(torch.optim.SGD):
        def step(self, closure):
            with torch.no_grad():
                self.param_groups[0]["params"][0].add_(1.0)
            closure()
            super().step()

    loop, model = Loop("protect"), nn.Linear(2, 1)
    model, optimizer = loop.set_up(model, Probing(model.parameters(), lr=0.1))
    before = snapshot(model)
    optimizer.step(lambda: loop.backward(model(NAN).sum()))
    assert not has_moved(model, before)


def train_scaled(entry_point, target, steps):
    """A float16 backbone under a scaler, and a float32 probe with its own loss and optimizer."""
    loop = Loop(entry_point, max_consecutive_skips=0)
    parts = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 1)])
    _, main, probe = loop.set_up(parts, *(torch.optim.Adam(p.parameters()) for p in parts))
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(steps):
        main.zero_grad()
        with torch.autocast("cpu", torch.float16):
            features = parts[0](X)
        scaler.scale(loop.check((features.float() - target).square().sum())).backward()
        scaler.step(main)
        scaler.update()
        loop.step(parts[1](features.detach().float()).square().sum(), probe)
    return values_of(parts), scaler.get_scale()


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
@pytest.mark.parametrize("target", [1.0, 1e8])
def test_an_overflow_is_ordinary_at_any_scale_and_stops_no_other_optimizer(entry_point, target):
    expected = train_scaled(None, target, 40)
    assert (expected[1] < 1) == (target > 1)
    assert train_scaled(entry_point, target, 40) == expected


def test_gradients_that_no_scale_can_fix_end_the_job_after_100_steps():
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu")
    guard = safestep.protect(model, optimizer := sgd(model))
    with pytest.raises(safestep.SkipBudgetError, match="101 steps in a row made no update"):
        for _ in range(200):
            scaler.scale(guard.check((model(X) * 0).sqrt().sum())).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert is_finite(model)


@pytest.mark.parametrize("micro_batches", [[False], [False, False]])
def test_steps_without_labels_count_against_the_budget_only_in_a_row(entry_point, micro_batches):
    class Model(nn.Linear):
        def forward(self, x, labels):
            return nn.functional.cross_entropy(super().forward(x), labels)

    loop, model = Loop(entry_point), Model(2, 3)
    model, optimizer = loop.set_up(model, sgd(model))

    def train(windows):
        for window in windows:
            for has_labels in window:
                loop.backward(model(x=X, labels=torch.tensor([1, 1] if has_labels else [-100] * 2)))
            optimizer.step()
            optimizer.zero_grad()

    train([micro_batches, [True]] * 30)
    with pytest.raises(safestep.SkipBudgetError, match="11 steps in a row"):
        train([micro_batches] * 11)
