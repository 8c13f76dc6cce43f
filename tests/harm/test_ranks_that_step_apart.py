"""Without protect(), no rank waits in optimizer.step() for one that does not call it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safestep.runtime import runtime
from tests.contract.runs import read_incidents
from tests.contract.setups import older
from tests.harm.entry_points import NAN, Loop, X, sgd, values_of
from tests.harness import run_job, run_ranks

needs_fsdp2 = pytest.mark.skipif(older("torch", "2.6"), reason="this torch has no FSDP2")


def start(entry_point):
    runtime.timing.step_arrival_s = 0.5
    return Loop(entry_point)


def step_on_rank_zero(entry_point, others_have_an_optimizer):
    start(entry_point)
    model = DistributedDataParallel(nn.Linear(2, 1))
    has_optimizer = dist.get_rank() == 0 or others_have_an_optimizer
    optimizer = torch.optim.Adam(model.parameters()) if has_optimizer else None
    for step in range(20):
        if step == 5 and not entry_point:
            continue
        model.zero_grad()
        model(NAN if (step, dist.get_rank()) == (5, 1) else X + dist.get_rank()).mean().backward()
        if dist.get_rank() == 0:
            optimizer.step()
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)
    return values_of(model)


@pytest.mark.parametrize("others_have_an_optimizer", [False, True])
def test_only_rank_zero_steps_and_it_still_skips_a_nan(others_have_an_optimizer):
    job = run_job(step_on_rank_zero, "patch_all", others_have_an_optimizer)
    assert job.results == run_ranks(step_on_rank_zero, None, others_have_an_optimizer), job.output
    assert job.output.count("not every rank has called Adam.step()") == 1


def decide_on_each_rank(entry_point, is_sharded):
    loop, model = start(entry_point), nn.Linear(2, 2)
    if is_sharded:
        from torch.distributed.fsdp import fully_shard

        wrapped, optimizer = fully_shard(model), sgd(model, 0.01)
    else:
        wrapped, optimizer = loop.set_up(model, sgd(model, 0.01))
    for step in range(12):
        errors = wrapped(X + dist.get_rank()).square()
        is_empty = dist.get_rank() == 1 and step in (0, 4, 7)
        loss = errors.mean() + errors[: 0 if is_empty else 1].mean()
        optimizer.zero_grad()
        loop.backward(loss)
        if loss.isfinite():
            optimizer.step()
        dist.all_reduce(loss.detach().nan_to_num(0))
    return [getattr(each, "_local_tensor", each).tolist() for each in model.parameters()]


@pytest.mark.parametrize(
    ("entry_point", "is_sharded"),
    [
        ("patch_all", False),
        ("fabric", False),
        ("accelerate", False),
        pytest.param("patch_all", True, marks=needs_fsdp2),
    ],
)
def test_each_rank_decides_for_itself_and_ends_as_in_stock(entry_point, is_sharded):
    expected = run_ranks(decide_on_each_rank, None, is_sharded)
    assert run_ranks(decide_on_each_rank, entry_point, is_sharded) == expected


def order_collectives_differently(entry_point):
    loop, model = start(entry_point), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.01))
    for _ in range(10):
        loop.backward(loss := wrapped(X + dist.get_rank()).square().mean())
        calls = [optimizer.step, lambda loss=loss: dist.all_reduce(loss.detach())]
        for call in calls[:: 1 if dist.get_rank() else -1]:
            call()
        optimizer.zero_grad()
    return values_of(model)


def test_ranks_may_step_before_or_after_a_collective_of_their_own():
    expected = run_ranks(order_collectives_differently, None)
    assert run_ranks(order_collectives_differently, "patch_all") == expected


def count_keys_after_alarms():
    loop, model = Loop("patch_all"), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.01))
    store, counts = dist.distributed_c10d._get_default_store(), []
    for _ in range(2):
        for _ in range(20):
            loop.step(wrapped(X).sum() + torch.inf, optimizer)
        counts.append(store.num_keys())
    return counts[1] - counts[0]


def test_alarms_do_not_fill_the_store():
    assert max(run_ranks(count_keys_after_alarms)) < 20


def train_a_multiplier_from_zero(entry_point, updated):
    """As soft actor-critic trains its temperature, between the actor's forward and backward."""
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    actor, optimizer = loop.set_up(model, sgd(model, 0.01))
    multiplier = torch.zeros(1, requires_grad=True)
    own_optimizer = torch.optim.SGD([multiplier], 0.01) if updated != "by hand" else None
    for _ in range(3):
        actions = actor(X + dist.get_rank())
        factor = actions.sum().item() if updated == "from a number" else actions.detach()
        (multiplier * factor).mean().backward()
        if own_optimizer is None:
            multiplier.data -= 0.01 * multiplier.grad
        else:
            own_optimizer.step()
        multiplier.grad = None
        loop.step(actions.square().mean() * multiplier.exp().item(), optimizer)
    return values_of(model), multiplier.item()


@pytest.mark.parametrize("updated", ["by an optimizer", "from a number", "by hand"])
@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_a_real_loss_of_zero_trains_as_in_stock(entry_point, updated):
    expected = run_ranks(train_a_multiplier_from_zero, None, updated)
    assert all(multiplier != 0 for _, multiplier in expected)
    assert run_ranks(train_a_multiplier_from_zero, entry_point, updated) == expected


def scale_a_loose_scalar_by_a_number():
    """Its first loss cannot be told from a zero that means "skip this"."""
    loop, model = Loop("patch_all"), nn.Linear(2, 1)
    actor, optimizer = loop.set_up(model, sgd(model, 0.01))
    multiplier, gradients = torch.zeros((), requires_grad=True), []
    for _ in range(4):
        actions = actor(X + dist.get_rank())
        (multiplier * 3.0).backward()
        gradients.append(multiplier.grad.item())
        multiplier.grad = None  # it stays at 0, as a clamped multiplier does
        loop.step(actions.square().mean(), optimizer)
    return values_of(model), gradients, [each["step"] for each in read_incidents(".")]


def test_a_scalar_that_is_updated_by_hand_costs_one_step_at_most():
    (first, gradients, skipped), (second, *_) = run_ranks(scale_a_loose_scalar_by_a_number)
    assert (first, gradients, skipped) == (second, [3.0] * 4, [1])


def give_a_fresh_zero():
    loop, model = Loop("patch_all"), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, sgd(model))
    loss, zero = wrapped(X).sum(), torch.zeros((), requires_grad=True)
    loop.step(zero / 4 if dist.get_rank() else loss, optimizer)
    return zero.grad, [each["cause"] for each in read_incidents(".")]


def test_the_backward_pass_of_a_zero_that_is_a_skip_runs_too():
    (_, causes), (gradient, _) = run_ranks(give_a_fresh_zero)
    assert (causes, gradient) == (["zero_loss"], 0.25)


class Root(nn.Linear):
    """Its gradient is NaN for a row of zeros, and no later stage can tell."""

    def forward(self, x):
        return super().forward(x).square().sum(1, keepdim=True).sqrt().repeat(1, 2)


def train_a_pipeline(entry_point, stages_of_a_rank, replicas, steps):
    from torch.distributed import pipelining
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    Loop(entry_point)
    mesh = init_device_mesh("cpu", (2, replicas), mesh_dim_names=("pp", "dp"))
    group, count = mesh.get_group("pp"), 2 * stages_of_a_rank
    parts = [Root(2, 2, bias=False), *(nn.Linear(2, 2) for _ in range(count - 1))]
    numbers = range(group.rank(), count, 2)
    parts = [fully_shard(parts[n], mesh=mesh["dp"]) if replicas > 1 else parts[n] for n in numbers]
    stages = [
        pipelining.PipelineStage(part, number, count, torch.device("cpu"), group=group)
        for part, number in zip(parts, numbers, strict=True)
    ]
    kind = pipelining.ScheduleGPipe if len(stages) == 1 else pipelining.ScheduleInterleaved1F1B
    schedule = kind(stages if stages[1:] else stages[0], 2, loss_fn=nn.functional.mse_loss)
    optimizers = [torch.optim.AdamW(part.parameters()) for part in parts]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
    is_last_replica = mesh.get_local_rank("dp") == replicas - 1
    for fault in steps:
        inputs = X * 0 if fault == "first stage" and is_last_replica else X
        target = NAN if fault == "last stage" and is_last_replica else X
        schedule.step(inputs) if group.rank() == 0 else schedule.step(target=target)
        for each in (*optimizers, *schedulers):
            each.step()
        for each in optimizers:
            each.zero_grad()
    dist.barrier()
    weights = [getattr(p, "_local_tensor", p) for part in parts for p in part.parameters()]
    assert all(each.isfinite().all() for each in weights)
    return [each.tolist() for each in weights], [each.last_epoch for each in schedulers]


@needs_fsdp2
@pytest.mark.parametrize(("stages_of_a_rank", "replicas"), [(1, 1), (2, 1), (1, 2)])
def test_all_stages_of_a_pipeline_skip_together(stages_of_a_rank, replicas):
    shape, world = (stages_of_a_rank, replicas), 2 * replicas
    faults = [None, "first stage", None, "last stage", *[None] * 8]
    job = run_job(train_a_pipeline, "patch_all", *shape, faults, world=world)
    expected = run_ranks(train_a_pipeline, None, *shape, [None] * 10, world=world)
    assert job.results == expected, job.output
    said = [line for line in job.output.splitlines() if line.startswith("safestep: ")]
    assert [line.split()[1:4] for line in said if "guarding" not in line] == [
        ["skipped", "step", "2"],
        ["skipped", "step", "4"],
    ]
