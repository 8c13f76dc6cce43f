"""Ranks that are not in step are never made to vote, and replicas never part."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import safestep
from tests.contract.runs import read_incidents
from tests.contract.setups import older
from tests.harm.entry_points import NAN, Loop, X, is_finite, sgd, values_of
from tests.harness import cpu_shims, run_job, run_ranks

UNCHANGED = ["patch_all", "fabric", "accelerate"]


def on_rank_one(value, otherwise):
    return value if dist.get_rank() == 1 else otherwise


def go_on_alone(entry_point, how):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.01))
    probe = nn.Linear(2, 1)
    probes_optimizer = sgd(probe, 0.01)
    for _ in range(3):
        loss = wrapped(X * dist.get_rank()).square().sum()
        if how == "a probe in the same loss" and dist.get_rank() == 0:
            loss = loss + probe(X).square().sum()
        loop.step(loss, optimizer)
        if dist.get_rank() == 0 and how != "more steps":
            loop.step(probe(X).square().sum(), probes_optimizer)
    for _ in range(2 * (dist.get_rank() == 0 and how == "more steps")):
        loop.step(model(X).square().sum(), optimizer)
    dist.barrier()
    return values_of(model), values_of(probe)


@pytest.mark.parametrize("how", ["more steps", "a probe", "a probe in the same loss"])
@pytest.mark.parametrize("entry_point", UNCHANGED)
def test_rank_zero_may_train_by_itself(entry_point, how):
    assert run_ranks(go_on_alone, entry_point, how) == run_ranks(go_on_alone, None, how)


def read_optimizer_state_first(entry_point):
    """torch makes that state by a step() with zero gradients."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    loop, model = Loop(entry_point), nn.Linear(2, 1)
    wrapped, optimizer = loop.set_up(model, sgd(model))
    if dist.get_rank() == 0:
        get_optimizer_state_dict(wrapped, optimizer)
    for batch in (X, on_rank_one(NAN, X), X):
        loop.step(wrapped(batch).sum(), optimizer)
    dist.barrier()
    return is_finite(model), [each["step"] for each in read_incidents(".")]


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_the_step_that_makes_an_optimizers_state_gets_no_vote_and_no_number(entry_point):
    assert run_ranks(read_optimizer_state_first, entry_point)[0] == (True, [2])


def train_own_models(entry_point):
    Loop(entry_point)
    model = nn.Linear(2, 1 + dist.get_rank())
    optimizer = sgd(model)
    for batch in on_rank_one([X, NAN, X, X] if entry_point else [X, X, X], [X]):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    return values_of(model)


def test_each_rank_may_have_a_model_of_its_own():
    job = run_job(train_own_models, "patch_all")
    assert job.results == run_ranks(train_own_models, None), job.output
    assert "skipped step 2 on rank 1: the gradient of weight was not finite" in job.outputs[1]
    assert "neither DDP nor FSDP reduces the gradients of SGD over Linear" in job.outputs[0]


def reduce_by_hand(faults):
    Loop("patch_all", on_bad_index="skip")
    model = nn.Embedding(5, 2)
    optimizer = sgd(model)
    for id, factor, offset in faults:
        loss = model(torch.tensor([on_rank_one(id, 1)])).sum()
        (loss * on_rank_one(factor, 1) + on_rank_one(offset, 0)).backward()
        dist.all_reduce(model.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
    return values_of(model)


def test_ranks_that_reduce_by_hand_go_by_their_gradients_and_stay_equal():
    faulty = [(2, 1, torch.inf), (2, torch.nan, 0), (3, 1, 0)]
    assert run_ranks(reduce_by_hand, faulty) == run_ranks(reduce_by_hand, [(2, 1, 0), (3, 1, 0)])
    assert isinstance(run_job(reduce_by_hand, [(99, 1, 0)]).errors[1], IndexError)


def reduce_within_the_update():
    class Reducing(torch.optim.SGD):
        def step(self):
            dist.all_reduce(self.param_groups[0]["params"][0].grad)
            super().step()

    Loop("patch_all")
    model = nn.Linear(2, 1, bias=False)
    optimizer = Reducing(model.parameters(), lr=0.1)
    for batch in (X, on_rank_one(NAN, X)):
        model(batch).sum().backward()
        optimizer.step()
    return is_finite(model)


def test_an_optimizer_with_collectives_of_its_own_is_left_as_stock_and_does_not_hang():
    job = run_job(reduce_within_the_update)
    assert job.results == [False, False], job.output
    assert "steps of Reducing are not guarded, as it runs collectives of its own" in job.output


def train_in_pairs():
    Loop("patch_all")
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2])]
    model = DistributedDataParallel(nn.Linear(2, 1), process_group=groups[dist.get_rank() // 2])
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3 + dist.get_rank() // 2):
        (model(X).sum() + on_rank_one(torch.inf if step == 1 else 0, 0)).backward()
        optimizer.step()
    return int(optimizer.state[model.module.weight]["step"])


def test_only_the_ranks_of_ddps_own_group_vote():
    job = run_job(train_in_pairs, world=3)
    assert job.results == [2, 2, 4], job.output
    assert "skipped step 2 on ranks 0-1: the loss was infinite on rank 1" in job.output


def protect_again_with_a_group(is_same_optimizer):
    alone, loop = dist.new_group([0]), Loop("protect")
    wrapped, optimizer = loop.set_up(model := nn.Linear(2, 1), sgd(model))
    loop.step(wrapped(X).sum(), optimizer)
    if dist.get_rank() == 0:
        optimizer = optimizer if is_same_optimizer else torch.optim.Adam(model.parameters())
        loop.guards.append(safestep.protect(model, optimizer, group=alone))
        for batch in (NAN, X):
            loop.step(model(batch).sum(), optimizer)
    dist.barrier()
    return is_finite(model), loop.guards[-1].state_dict()["skipped"]


@pytest.mark.parametrize("is_same_optimizer", [False, True])
def test_a_second_protect_votes_in_the_group_that_it_is_given(is_same_optimizer):
    assert run_ranks(protect_again_with_a_group, is_same_optimizer) == [(True, 1), (True, 0)]


def train_after_join(entry_point, ids):
    loop = Loop(entry_point, on_bad_index="skip")
    model, optimizer = loop.set_up(model := nn.Embedding(5, 1), sgd(model))
    with Join([model]):
        for _ in range(1 + dist.get_rank()):
            loop.step(model(torch.tensor([1])).sum(), optimizer)
    for id in ids:
        loop.step(model(torch.tensor([on_rank_one(id, 0)])).sum(), optimizer)
    return values_of(model)


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_ranks_vote_again_after_a_join_block(entry_point):
    expected = run_ranks(train_after_join, None, [2])
    assert run_ranks(train_after_join, entry_point, [99, 2]) == expected


def wrap_again(entry_point, labels):
    loop, model = Loop(entry_point, on_bad_index="skip"), nn.Linear(2, 3)
    optimizer = sgd(model)
    for _ in range(2):
        wrapped, _ = loop.set_up(model, optimizer)
        for label in labels:
            target = torch.tensor([0, on_rank_one(label, 0)])
            loop.step(nn.functional.cross_entropy(wrapped(X), target), optimizer)
    return values_of(model)


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_a_new_ddp_wrapper_is_guarded_like_the_first(entry_point):
    assert run_ranks(wrap_again, entry_point, [1, 7]) == run_ranks(wrap_again, None, [1])


def train_with_power_sgd(entry_point):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    loop = Loop(entry_point)
    model, optimizer = loop.set_up(model := nn.Linear(32, 32), sgd(model))
    model.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=3), power.powerSGD_hook)
    for step in range(9):
        batch = torch.randn(4, 32) + dist.get_rank()
        if step not in (2, 6):
            loop.step(model(batch).square().mean(), optimizer)
        elif entry_point:
            loop.step(model(batch * on_rank_one(torch.nan, 1)).square().mean(), optimizer)
    return values_of(model)


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_a_skip_leaves_no_trace_in_a_communication_hook(entry_point):
    assert run_ranks(train_with_power_sgd, entry_point) == run_ranks(train_with_power_sgd, None)


def train_with_a_large_hook_state(entry_point):
    """The hook edits its residual in place. Its table and its log are past the bounds."""
    from safestep.backends import comm_hooks

    comm_hooks._MOST_COPIED_BYTES, comm_hooks._MOST_NODES = 2**12, 100
    table, log = torch.zeros(2**11), list(range(200))
    state = {"table": table, "log": log, "residual": [torch.zeros(20)]}

    def with_feedback(state, bucket):
        gradients = bucket.buffer().add_(state["residual"][0])
        state["residual"][0].copy_(gradients / 8)
        return dist.all_reduce(gradients, async_op=True).get_future().then(lambda f: f.value()[0])

    loop = Loop(entry_point)
    model, optimizer = loop.set_up(model := nn.Linear(4, 4), sgd(model))
    model.register_comm_hook(state, with_feedback)
    for step in range(6):
        batch = torch.randn(4, 4) + dist.get_rank()
        if step != 3:
            loop.step(model(batch).square().mean(), optimizer)
        elif entry_point:
            loop.step(model(batch * on_rank_one(torch.nan, 1)).square().mean(), optimizer)
    assert state["table"] is table
    assert state["log"] is log
    return values_of(model)


def test_only_so_much_of_a_communication_hooks_state_is_copied():
    job = run_job(train_with_a_large_hook_state, "protect")
    assert job.results == run_ranks(train_with_a_large_hook_state, None)
    assert "does not put back all of dict, the state of a communication hook" in job.output


def look_up_in_parallel(entry_point, style):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, parallel

    loop, model = Loop(entry_point), nn.Sequential(nn.Embedding(20, 4))
    plan = {"0": getattr(parallel, style)(input_layouts=Replicate())}
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    optimizer = sgd(model)
    if entry_point == "protect":
        loop.guards.append(safestep.protect(model, optimizer))
    for id in (19, 99):
        loop.step(model(torch.tensor([1, id])).square().mean(), optimizer)


@pytest.mark.skipif(older("torch", "2.6"), reason="this torch has no public DTensor")
@pytest.mark.parametrize("style", ["RowwiseParallel", "ColwiseParallel"])
@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_a_tensor_parallel_tables_indices_are_checked(entry_point, style):
    for error in run_job(look_up_in_parallel, entry_point, style).errors:
        assert "index 99 is out of range for 0, which has 20 rows" in str(error)
        assert "step 2" in str(error)


def fit_with_a_probe_on_rank_zero(way_in):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.automatic_optimization = nn.Linear(2, 1), False

        def configure_optimizers(self):
            return [sgd(self, 0.01), sgd(probe, 0.01)]

        def training_step(self, batch):
            main, own = self.optimizers()
            main.zero_grad()
            self.manual_backward(self.layer(batch).square().mean())
            main.step()
            if self.global_rank == 0:
                own.zero_grad()
                probe(batch).square().mean().backward()
                own.step()

    Loop("patch_all" if way_in == "patch_all" else None)
    probe, module = nn.Linear(2, 1), Module()
    callbacks = [safestep.SafeStepCallback()] if way_in == "callback" else []
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(accelerator="cpu", devices=2, max_epochs=1, callbacks=callbacks, **quiet).fit(
        module, DataLoader([X] * 3, None)
    )
    return values_of(module), values_of(probe)


@pytest.mark.parametrize("way_in", ["patch_all", "callback"])
def test_a_lightning_optimizer_may_step_on_rank_zero_alone(way_in):
    expected = run_ranks(fit_with_a_probe_on_rank_zero, None)
    assert run_ranks(fit_with_a_probe_on_rank_zero, way_in) == expected


def run_backward_past_the_engine():
    import deepspeed

    model, config = nn.Linear(2, 2), cpu_shims.deepspeed_config(2)
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )[0]
    safestep.wrap_engine(engine)
    applied = []
    for offset in (on_rank_one(torch.inf, 0), 0):
        (engine(X).sum() + offset).backward()
        engine.step()
        applied.append(engine.was_step_applied())
    return applied


@pytest.mark.skipif(older("deepspeed", "0.20"), reason="this DeepSpeed needs engine.backward()")
def test_a_plain_backward_on_an_engine_is_recorded():
    assert run_ranks(run_backward_past_the_engine) == [[False, True]] * 2


class Shuffled(nn.Module):
    """Runs its layers in another order than it lists them, and leaves one out."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear(*size) for size in [(64, 96), (2, 64), (96, 1), (2, 2)]
        )

    def forward(self, x):
        return self.layers[2](self.layers[0](self.layers[1](x))).sum()


def replace_a_loss_with_zero(back_end, steps):
    import deepspeed

    safestep.patch_all()
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW((model := Shuffled()).parameters())
    if back_end == "ddp":
        run, backward = (
            DistributedDataParallel(model, find_unused_parameters=True),
            torch.Tensor.backward,
        )
    else:
        config = cpu_shims.deepspeed_config(int(back_end[-1]))
        if back_end.startswith("overlapping"):
            config["zero_optimization"]["overlap_comm"] = True
        run = optimizer = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        backward = run.backward
    for is_zero in steps:
        loss = run(X)
        backward(torch.zeros((), requires_grad=True) * 1.0 if on_rank_one(is_zero, False) else loss)
        optimizer.step()
        model.zero_grad()
    return values_of(model)


@pytest.mark.parametrize("back_end", ["ddp", "zero1", "overlapping zero1", "zero2"])
def test_a_zero_loss_is_skipped_whatever_order_gradients_come_in(back_end):
    expected = run_ranks(replace_a_loss_with_zero, back_end, [False, False])
    assert run_ranks(replace_a_loss_with_zero, back_end, [False, True, False]) == expected


def test_under_zero3_a_zero_loss_is_named_as_what_cannot_be_skipped():
    job = run_job(replace_a_loss_with_zero, "zero3", [False, True, False], deadline_s=90)
    assert "the loss was a zero that came from no parameter. This ZeRO-3" in job.outputs[1]
    assert not job.timed_out
