"""torch.compile around a whole training step, and so around safestep's own calls."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safestep
from safestep import should_skip
from safestep.patches import disable_dynamo
from tests.contract.runs import digest
from tests.harness import cpu_shims, run_job, run_ranks

BAD = 3


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))


def batches(guarded):
    """Rank 1's batch number BAD is NaN. The stock run leaves that batch out."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    data = [torch.randn(3, 2, generator=generator) for _ in range(6)]
    if not guarded:
        del data[BAD]
    elif dist.get_rank() == 1:
        data[BAD] *= torch.nan
    return data


def state_of(model):
    return {name: digest(value) for name, value in model.state_dict().items()}


def hand_written(way_in, guarded):
    if guarded and way_in in ("accelerate", "patch_all"):
        safestep.patch_all()
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler("cpu", enabled=way_in == "scaler")
    backward = torch.Tensor.backward
    if way_in == "accelerate":
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        wrapped, optimizer = accelerator.prepare(model, optimizer)
        backward = accelerator.backward
    else:
        wrapped = nn.parallel.DistributedDataParallel(model)
    guard = (
        safestep.protect(wrapped, optimizer, scheduler)
        if guarded and way_in not in ("accelerate", "patch_all")
        else None
    )

    @torch.compile(backend="eager")
    def step(batch):
        loss = wrapped(batch).square().sum()
        if guard and way_in == "should_skip" and should_skip(loss):
            return
        backward(scaler.scale(guard.check(loss) if guard else loss))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()

    for batch in batches(guarded):
        step(batch)
    return state_of(model), scaler.state_dict(), scheduler.last_epoch


def engine(stage, guarded):
    import deepspeed

    model = network()
    model[1] = nn.Identity()
    made, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        config=cpu_shims.deepspeed_config(stage),
    )
    if guarded:
        safestep.wrap_engine(made)

    @torch.compile(backend="eager")
    def step(batch):
        made.backward(made(batch).square().sum())
        made.step()

    for batch in batches(guarded):
        step(batch)
    return state_of(model)


def lightning(way_in, guarded):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()
            self.automatic_optimization = way_in == "automatic"

        def training_step(self, batch, batch_idx):
            loss = self.network(batch).square().sum()
            if not loss.isfinite():
                return None
            self.all_gather(torch.ones(1))
            if self.automatic_optimization:
                return loss
            optimizer = self.optimizers(use_pl_optimizer=way_in == "manual")
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            return None

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    module = Module()
    pl.Trainer(
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[safestep.SafeStepCallback()] if guarded else [],
    ).fit(
        torch.compile(module, backend="eager"),
        torch.utils.data.DataLoader(batches(guarded), batch_size=None),
    )
    return state_of(module)


def frames_compiled_around_host_code():
    compiled = []

    def backend(graph, _):
        compiled.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    def helper(values):
        return values.tan()

    @disable_dynamo
    def host_code(values):
        return helper(values.cos())

    @torch.compile(backend=backend)
    def step(values):
        return host_code(values.sin()).exp()

    for _ in range(2):
        torch.compiler.reset()
        step(torch.ones(2))
    return compiled


@pytest.mark.slow
def test_dynamo_compiles_neither_host_code_nor_what_that_calls():
    (compiled,) = run_ranks(frames_compiled_around_host_code, world=1, backend=None)
    assert compiled == ["sin", "exp"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "way_in"),
    [
        *(
            (hand_written, way_in)
            for way_in in ("protect", "scaler", "should_skip", "accelerate", "patch_all")
        ),
        *((lightning, way_in) for way_in in ("automatic", "manual", "raw")),
        (engine, 0),
        (engine, 2),
    ],
)
def test_a_skip_in_a_compiled_step_equals_leaving_the_batch_out(loop, way_in):
    # Compiled too: on torch 2.3, compiling changes the last bits of an update.
    expected = run_ranks(loop, way_in, False, deadline_s=120)
    job = run_job(loop, way_in, True, deadline_s=300)
    assert job.results == expected, job.output
    assert job.output.count("safestep: skipped") == 1, job.output
