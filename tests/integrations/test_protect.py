"""Hand-written loops: protect(), should_skip(), and the corners of optimizers and schedulers."""

import copy
import gc
import json
import math
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import safestep
from safestep.runtime import runtime
from safestep.step.guard import Guards
from tests.contract.runs import read_incidents
from tests.harness import run_job, run_ranks

pytestmark = pytest.mark.usefixtures("in_this_process")

GOOD, BAD = torch.tensor([[1.0, 2.0], [3.0, 5.0]]), torch.full((2, 2), torch.nan)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))


def guarded(model=None, **options):
    model = model or network()
    optimizer = torch.optim.Adam(model.parameters())
    return model, optimizer, safestep.protect(model, optimizer, policy=safestep.Policy(**options))


def train(model, optimizer, guard, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch).square().sum()
        (guard.check(loss) if guard else loss).backward()
        optimizer.step()


def same(model, other):
    expected = other.state_dict() if isinstance(other, nn.Module) else other
    return all(torch.equal(value, expected[name]) for name, value in model.state_dict().items())


def test_the_log_line_and_the_incident(caplog):
    train(*guarded(), [GOOD, BAD])
    assert caplog.messages == [
        "safestep: guarding Sequential in one process (PyTorch, Adam).",
        "safestep: skipped step 2: the loss was NaN on rank 0, "
        "input was not finite in rows 0-1 (1 in a row, 1 in all).",
    ]
    (incident,) = read_incidents(".")
    assert incident.pop("time") > 0
    for name in ("run", "script", "command", "job_id", "host"):
        del incident[name]
    assert incident == {
        "version": 1,
        "kind": "step",
        "step": 2,
        "action": "skip",
        "cause": "loss",
        "ranks": [0],
        "world_size": 1,
        "message": caplog.messages[1].removeprefix("safestep: "),
        "losses": [
            {
                "rank": 0,
                "micro_batch": 1,
                "value": "NaN",
                "non_finite_rows": {"input": [0, 1]},
                "unsupervised_rows": [],
            }
        ],
    }


def test_rows_are_still_named_when_a_window_is_too_large_to_keep():
    model, optimizer, guard = guarded(nn.Linear(2**22, 1))
    batches = [torch.ones(2, 2**22) for _ in range(3)]  # 32 MiB each
    batches[1][1, 0] = torch.inf
    for batch in batches:
        guard.check(model(batch).sum()).backward()
    assert runtime[Guards].by_optimizer.get(optimizer).step.losses[1].batch.value is None
    optimizer.step()
    assert read_incidents(".")[0]["losses"][0]["non_finite_rows"] == {"input": [1]}


def test_version_1_of_the_saved_state_loads():
    text = """{"version": 1, "steps": 40, "skipped": 3, "dropped": 2, "in_a_row": 1,
               "lost_shares": [0.0, 0.5, 1.0], "norms": [0.25], "spikes_in_a_row": 0}"""
    *_, guard = guarded()
    guard.load_state_dict(json.loads(text))
    assert guard.state_dict().items() >= json.loads(text).items()


def test_ten_skips_in_a_row_pass_and_the_next_raises():
    parts = guarded()
    train(*parts, [BAD] * 10 + [GOOD] + [BAD] * 10)
    with pytest.raises(safestep.SkipBudgetError, match="max_consecutive_skips is 10"):
        train(*parts, [BAD])


def test_skipping_every_other_step_runs_into_the_rate_budget():
    parts = guarded()
    train(*parts, [BAD, GOOD] * 25)
    with pytest.raises(safestep.SkipBudgetError, match=r"26 of the last 51 .* max_skip_rate=0.25"):
        train(*parts, [BAD])


def test_old_skips_leave_the_rate_budget():
    *_, guard = parts = guarded(max_skip_rate=0.02)
    train(*parts, ([BAD] + [GOOD] * 49) * 3)
    assert guard.state_dict()["skipped"] == 3


def test_an_unwritable_log_dir_does_not_stop_training(tmp_path):
    (tmp_path / "file").touch()
    model, *_ = parts = guarded(log_dir=tmp_path / "file" / "logs")
    train(*parts, [BAD, BAD, GOOD])
    assert model[1].num_batches_tracked == 1


def test_a_per_epoch_scheduler_keeps_an_epoch_that_ends_in_a_skip():
    model, optimizer, guard = guarded()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)  # made after protect()
    safestep.protect(model, optimizer, scheduler)
    for batches, epochs in [([GOOD, BAD], 1), ([BAD, GOOD], 2), ([BAD, BAD], 2), ([GOOD], 3)]:
        train(model, optimizer, guard, batches)
        scheduler.step()
        assert scheduler.last_epoch == epochs
    assert "step" not in scheduler.state_dict()


@pytest.mark.parametrize("fault", ["loss", "gradient of the second"])
def test_two_optimizers_on_one_loss_skip_together_and_count_once(fault):
    model = network()
    optimizers = [torch.optim.AdamW(part.parameters()) for part in (model[:2], model[2])]
    guard, before = safestep.protect(model, optimizers), copy.deepcopy(model)
    guard.check(model(GOOD).sum() + (torch.inf if fault == "loss" else 0)).backward()
    if fault != "loss":
        model[2].bias.grad.fill_(torch.nan)
    for optimizer in optimizers:
        optimizer.step()
    assert same(model, before)
    guard.check(model(GOOD).sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert all(optimizer.state for optimizer in optimizers)
    assert (guard.state_dict()["steps"], guard.state_dict()["skipped"]) == (2, 1)


def test_a_closure_is_called_as_often_as_in_the_stock_run():
    def fit(batches, is_guarded):
        model = network()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        check = safestep.protect(model, optimizer).check if is_guarded else lambda loss: loss
        for batch in batches:

            def closure(batch=batch):
                optimizer.zero_grad()
                loss = check(model(batch).square().sum())
                loss.backward()
                return loss

            optimizer.step(closure)
        return model

    assert same(fit([GOOD, BAD, GOOD], True), fit([GOOD, GOOD], False))


class Wrapper:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


@pytest.mark.parametrize("fault", [None, "loss", "overflow"])
@pytest.mark.parametrize("kind", ["fused", "wrapped"])
def test_a_fused_or_wrapped_optimizer_under_a_scaler(kind, fault):
    def fit(is_guarded):
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=12.0)
        try:
            optimizer = torch.optim.AdamW(model.parameters(), fused=kind == "fused")
        except RuntimeError:
            pytest.skip("this torch has no fused optimizer for CPUs")
        check = safestep.protect(model, optimizer).check if is_guarded else lambda loss: loss
        if kind == "wrapped":
            optimizer = Wrapper(optimizer)
        for step in range(3):
            if (step, fault, is_guarded) == (1, "loss", False):
                continue
            optimizer.zero_grad()
            scaler.scale(
                check(model(BAD if (step, fault) == (1, "loss") else GOOD).sum())
            ).backward()
            if (step, fault) == (1, "overflow"):
                model[0].bias.grad.fill_(torch.inf)
            scaler.step(optimizer)
            scaler.update()
        return model, scaler.state_dict()

    (model, scale), (stock, stock_scale) = fit(True), fit(False)
    assert same(model, stock)
    assert scale == stock_scale


@pytest.mark.parametrize("spike_factor", [None, 10])
@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("loss", [0.0, -2.0, 3e38, torch.inf, torch.nan])
@pytest.mark.parametrize("gradient", [0.0, 1e18, torch.inf, torch.nan])
def test_no_size_of_loss_or_gradient_hides_the_other(gradient, loss, has_labels, spike_factor):
    class Model(nn.Linear):
        def forward(self, labels):
            return torch.tensor(loss)

    model, optimizer, guard = guarded(Model(1, 1), spike_factor=spike_factor)
    guard.check(model(labels=torch.tensor([1]) if has_labels else None))
    model.bias.grad = torch.tensor([gradient])
    optimizer.step()
    assert bool(optimizer.state) == (math.isfinite(loss) and math.isfinite(gradient))


def test_a_gradient_spoiled_after_clipping_is_still_seen():
    model, optimizer, guard = guarded()
    guard.check(model(GOOD).sum()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    model[2].bias.grad.div_(0).mul_(0)
    optimizer.step()
    assert read_incidents(".")[0]["parameter"] == "2.bias"


def test_finite_half_gradients_with_a_norm_past_their_range_are_healthy():
    model = nn.Linear(2, 2).half()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    safestep.protect(model, optimizer)
    model.weight.grad = torch.full_like(model.weight, 60000)
    optimizer.step()
    assert model.weight.max() < -4


def test_a_skip_keeps_what_the_user_did_to_a_buffer_between_steps():
    model, *_ = parts = guarded()
    train(*parts, [GOOD])
    model[1].running_mean.fill_(7)
    train(*parts, [BAD])
    assert model[1].running_mean.tolist() == [7, 7]


def test_buffers_that_are_replaced_or_written_through_data_are_put_back():
    class Averages(nn.Linear):
        def __init__(self):
            super().__init__(2, 1)
            self.register_buffer("replaced", torch.zeros(2))
            self.register_buffer("written", torch.zeros(2), persistent=False)

        def forward(self, batch):
            self.replaced = self.replaced + batch.mean(0)
            self.written.data.add_(batch.mean(0))
            return super().forward(batch)

    model, *_ = parts = guarded(Averages())
    train(*parts, [GOOD, BAD, GOOD])
    assert model.replaced.tolist() == model.written.tolist() == [4, 7]


def test_buffers_of_a_model_that_was_compiled_after_protect_are_put_back():
    model, optimizer, guard = guarded()
    train(torch.compile(model, backend="aot_eager"), optimizer, guard, [GOOD, BAD, GOOD])
    assert model[1].num_batches_tracked == 2
    assert model[1].running_var.isfinite().all()


def test_safestep_keeps_no_model_alive():
    parts = guarded()
    train(*parts, [GOOD, BAD])
    alive = [weakref.ref(part) for part in parts]
    del parts
    gc.collect()
    assert [reference() for reference in alive] == [None] * 3


def test_wrong_arguments_are_named():
    model, optimizer, guard = guarded()
    with pytest.raises(safestep.SetupError, match="optimizer as its second argument"):
        safestep.protect(optimizer, model)
    with pytest.raises(safestep.SetupError, match="Pass several optimizers as a list"):
        safestep.protect(model, optimizer, optimizer)
    with pytest.raises(safestep.PolicyError, match=r"Pass a safestep\.Policy"):
        safestep.protect(model, optimizer, policy={"on_invalid": "skip"})
    with pytest.raises(TypeError, match="takes the loss tensor, not a float"):
        guard.check(1.0)
    with pytest.raises(TypeError, match="floating-point loss or a bool"):
        safestep.should_skip("nan")


def ask_all():
    mine = dist.get_rank() == 2
    values = [torch.tensor(1.0), torch.tensor([1.0, torch.inf if mine else 0]), mine, False]
    values += [float("nan") if mine else 0.5, torch.tensor(mine) if mine else False]
    return [safestep.should_skip(value) for value in values]


def test_should_skip_gives_every_rank_the_same_answer():
    job = run_job(ask_all, world=4)
    assert job.results == [[False, True, True, False, True, True]] * 4, job.output
    assert job.output.count("on all 4 ranks: the loss was not finite on rank 2") == 2
    assert job.output.count("should_skip(True) was called on rank 2") == 2


def test_a_checked_loss_that_should_skip_turns_down_costs_no_second_step():
    (model, optimizer, guard), reference = guarded(nn.Linear(2, 1)), nn.Linear(2, 1)
    reference.load_state_dict(model.state_dict())
    for batch in (BAD, GOOD):
        loss = guard.check(model(batch).square().sum())
        if not safestep.should_skip(loss):
            loss.backward()
            optimizer.step()
    train(reference, torch.optim.Adam(reference.parameters()), None, [GOOD])
    assert same(model, reference)


def ask_again_after_unpatch_all():
    safestep.should_skip(False)
    safestep.unpatch_all()
    safestep.should_skip(False)
    dist.new_group()
    return list(safestep.group_timeouts().values())


def test_should_skip_is_a_way_in_also_after_unpatch_all():
    assert run_ranks(ask_again_after_unpatch_all) == [[613, 613]] * 2


def ask_in_a_group_of_rank_zero():
    return safestep.should_skip(False, group=dist.new_group([0]))


def test_a_rank_outside_the_group_is_told_so():
    job = run_job(ask_in_a_group_of_rank_zero)
    assert job.results[0] is False
    assert "rank 1 is not a member of the given group" in str(job.errors[1])


def skip_for_ever():
    while True:
        safestep.should_skip(dist.get_rank() == 0)


def test_should_skip_is_budgeted():
    assert [type(error) for error in run_job(skip_for_ever).errors] == [
        safestep.SkipBudgetError
    ] * 2


def protect_with_own_environment():
    os.environ["SAFESTEP_MAX_CONSECUTIVE_SKIPS"] = str(3 + dist.get_rank())
    guarded()


def test_ranks_with_different_policies_are_told_at_the_start():
    for error in run_job(protect_with_own_environment).errors:
        assert type(error) is safestep.PolicyError
        assert "max_consecutive_skips is 3 on rank 0 and 4 on rank 1" in str(error)


def resume_on_rank_zero_only():
    model, optimizer, guard = guarded(DistributedDataParallel(network()))
    if dist.get_rank() == 0:
        guard.load_state_dict(guard.state_dict() | {"in_a_row": 10, "charged_in_a_row": 10})
    train(model, optimizer, guard, [BAD])


def test_counters_loaded_on_the_first_rank_bind_all():
    errors = run_job(resume_on_rank_zero_only).errors
    assert [type(error) for error in errors] == [safestep.SkipBudgetError] * 2


def train_uneven():
    model, *_ = parts = guarded(DistributedDataParallel(nn.Linear(2, 1)))
    with Join([model]):
        train(*parts, [GOOD, BAD, GOOD, GOOD] if dist.get_rank() else [GOOD, GOOD])
    return model.module.weight.tolist()


def test_ranks_under_join_do_not_wait_for_a_vote():
    job = run_job(train_uneven)
    assert job.exit_codes == [0, 0], job.output
    assert job.results[0] == job.results[1]  # a NaN would differ from itself
    assert "under DDP's Join, ranks cannot vote" in job.output


def train_on_two_of_three(pass_group):
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return None
    model = DistributedDataParallel(network(), process_group=group)
    optimizer = torch.optim.Adam(model.parameters())
    guard = safestep.protect(model, optimizer, group=group if pass_group else None)
    train(model, optimizer, guard, [BAD if dist.get_rank() == 2 else GOOD, GOOD])
    return guard.state_dict()["skipped"]


def test_a_subgroup_votes_alone_and_must_be_named():
    assert run_ranks(train_on_two_of_three, True, world=3) == [None, 1, 1]
    assert "Pass group=" in str(run_job(train_on_two_of_three, False, world=3).errors[1])


def spoil_one_shard():
    from torch.distributed.fsdp import fully_shard

    model, optimizer, guard = guarded(fully_shard(nn.Sequential(nn.Linear(2, 2))))
    guard.check(model(GOOD).sum()).backward()
    if dist.get_rank() == 1:
        model[0].bias.grad.to_local().fill_(torch.nan)
    optimizer.step()
    return len(optimizer.state)


@pytest.mark.skipif(not hasattr(torch.nn.utils, "get_total_norm"), reason="needs torch 2.6")
def test_a_nan_in_one_ranks_shard_skips_on_all():
    job = run_job(spoil_one_shard)
    assert job.results == [0, 0], job.output
    assert "the gradient of 0.bias was not finite" in job.output


def loop_with_unprepared_scheduler():
    from accelerate import Accelerator

    safestep.patch_all()
    accelerator, model = Accelerator(cpu=True), network()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model, optimizer = accelerator.prepare(model), accelerator.prepare(optimizer)
    skipped = []
    for batch in [GOOD, BAD if dist.get_rank() else GOOD, GOOD]:
        accelerator.backward(model(batch).sum())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        skipped.append(accelerator.optimizer_step_was_skipped)
    return scheduler.last_epoch, skipped


def test_accelerate_reports_the_skip_and_holds_a_scheduler_that_it_never_saw():
    assert run_ranks(loop_with_unprepared_scheduler) == [(2, [False, True, False])] * 2


def optimize_own_latents():
    from accelerate import Accelerator

    safestep.patch_all()
    accelerator, latent = Accelerator(cpu=True), GOOD.clone().requires_grad_()
    model = accelerator.prepare_model(network(), evaluation_mode=True)
    optimizer = accelerator.prepare(torch.optim.Adam([latent]))
    for _ in range(1 + dist.get_rank()):
        accelerator.backward(model(latent).sum())
        optimizer.step()
    accelerator.wait_for_everyone()
    return int(optimizer.state[latent]["step"])


def test_ranks_that_train_no_shared_model_are_not_made_to_vote():
    assert run_ranks(optimize_own_latents) == [1, 2]
