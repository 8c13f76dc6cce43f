"""What only DeepSpeed has: cloned groups, its launcher, and its other kinds of parallelism."""

import importlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safestep
from tests import tiny_models
from tests.contract.runs import digest
from tests.contract.setups import older
from tests.harness import cpu_shims, launch, launcher_command, run_job, run_ranks


def initialize(model, config, **options):
    import deepspeed

    optimizer = options.pop("optimizer", None) or torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, **options)[0]


def set_up_in_order(order, way_in):
    import deepspeed
    import transformers

    cpu_shims.accelerate_deepspeed_on_cpu()
    if way_in == "patch_all":
        safestep.patch_all()
    config = cpu_shims.deepspeed_config(3)
    model = tiny_models.gpt2()
    for part in order:
        if part == "zero.Init":
            with deepspeed.zero.Init(config_dict_or_path=config):
                nn.Linear(2, 2)
        elif part == "initialize":
            initialize(nn.Linear(2, 2), config)
        else:
            arguments = transformers.TrainingArguments(
                "out", ddp_timeout=3600, deepspeed=config, report_to=[]
            )
    if way_in == "SafeTrainer":
        safestep.SafeTrainer(model=model, args=arguments)
    group = deepspeed.utils.groups._get_data_parallel_group()
    return group is not dist.group.WORLD, set(safestep.group_timeouts().values())


ORDERS = [
    ("arguments", "zero.Init", "initialize"),
    ("zero.Init", "arguments", "initialize"),
    ("initialize", "zero.Init", "arguments"),
]


def test_stock_drops_ddp_timeout_for_deepspeeds_groups():
    assert run_ranks(set_up_in_order, ORDERS[0], None, backend=None)[0] == (True, {3600, 1800})


@pytest.mark.parametrize("way_in", ["patch_all", "SafeTrainer"])
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_every_group_gets_ddp_timeout_whatever_came_first(order, way_in):
    assert run_ranks(set_up_in_order, order, way_in, backend=None) == [(True, {3600})] * 2


def look_up_in_partitioned_table():
    import deepspeed

    config = cpu_shims.deepspeed_config(3)
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = nn.Sequential(nn.Embedding(10, 4))
    engine = safestep.wrap_engine(initialize(model, config))
    assert model[0].weight.numel() == 0
    for ids in ([0, 9], [0, 9 + dist.get_rank()]):
        engine.backward(engine(torch.tensor(ids)).sum())
        engine.step()


def test_indices_are_checked_against_the_whole_of_a_partitioned_table():
    for error in run_job(look_up_in_partitioned_table).errors:
        assert "index 10 is out of range for 0, which has 10 rows\n  rank 1, step 2" in str(error)


def leave_out_a_layer_after_a_skip():
    model = nn.ModuleDict({"always": nn.Linear(2, 2), "sometimes": nn.Linear(2, 2)})
    model.forward = lambda x, both: model["always"](model["sometimes"](x) if both else x).sum()
    engine = safestep.wrap_engine(initialize(model, cpu_shims.deepspeed_config(3)))
    for value, both in [(torch.nan, True), (1.0, False)]:
        engine.backward(engine(torch.full((2, 2), value), both))
        engine.step()
    return engine.skipped_steps


@pytest.mark.skipif(older("deepspeed", "0.20"), reason="this ZeRO-3 applies stale gradients")
def test_a_skipped_steps_nan_does_not_linger_in_a_layer_that_the_next_step_leaves_out():
    assert run_ranks(leave_out_a_layer_after_a_skip) == [1, 1]


def train_pipeline():
    import deepspeed
    from deepspeed.pipe import PipelineModule

    safestep.patch_all()
    deepspeed.init_distributed("gloo")
    model = PipelineModule([nn.Linear(2, 2), nn.Linear(2, 2)], 2, loss_fn=nn.MSELoss())
    engine = safestep.wrap_engine(initialize(model, cpu_shims.deepspeed_config(0)))
    return float(engine.train_batch(iter([(torch.ones(2, 2), torch.ones(2, 2))])))


def test_the_pipeline_engine_runs_and_says_that_it_is_not_guarded():
    job = run_job(train_pipeline)
    assert job.exit_codes == [0, 0], job.output
    assert job.output.count("pipeline engine are not guarded against NaNs") == 1


def train_steps(engine, loss_of, steps, bad_step):
    for step in steps:
        torch.manual_seed(step)
        loss = loss_of(engine)
        engine.backward(loss * torch.nan if (step, dist.get_rank()) == (bad_step, 1) else loss)
        engine.step()
    return [digest(parameter) for parameter in engine.module.parameters()]


def train_experts(steps, bad_step):
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    if bad_step:
        safestep.patch_all()
    torch.manual_seed(0)
    model = MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2, use_rts=False)
    optimizer = torch.optim.AdamW(split({"params": list(model.parameters()), "name": "all"}))
    engine = initialize(model, cpu_shims.deepspeed_config(2), optimizer=optimizer)
    return train_steps(engine, lambda run: run(torch.randn(2, 4, 4))[0].sum(), steps, bad_step)


def train_tensor_parallel(steps, bad_step):
    if bad_step:
        safestep.patch_all()
    config = cpu_shims.deepspeed_config(1, tensor_parallel={"autotp_size": 2})
    engine = initialize(tiny_models.llama(), config)
    ids = torch.arange(3, 11).view(2, 4)
    return train_steps(engine, lambda run: run(input_ids=ids, labels=ids).loss, steps, bad_step)


@pytest.mark.parametrize("train", [train_experts, train_tensor_parallel])
def test_experts_and_tensor_parallelism_skip_without_a_trace(train):
    if train is train_tensor_parallel and older("deepspeed", "0.18"):
        pytest.skip("this DeepSpeed has no tensor parallelism on a CPU")
    job = run_job(train, (1, 2, 3), 2)
    assert job.results == run_ranks(train, (1, 3), None), job.output
    assert job.output.count("safestep: skipped step 2") == 1


def test_wrap_engine_wants_an_engine():
    with pytest.raises(safestep.SetupError, match=r"deepspeed.initialize\(\) returns, and not a"):
        safestep.wrap_engine((nn.Linear(2, 2), None))


@pytest.mark.slow
def test_an_unchanged_script_under_the_real_launcher(tmp_path):
    (tmp_path / "train.py").write_text(
        """
import argparse, datetime, deepspeed, torch
from tests.harness import cpu_shims

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--steps", type=int)
arguments = parser.parse_args()
cpu_shims.deepspeed_on_cpu()
deepspeed.init_distributed("gloo", timeout=datetime.timedelta(seconds=3600))
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(
    model=model, optimizer=optimizer, config=cpu_shims.deepspeed_config(2)
)
for step in range(arguments.steps):
    bad = step == 1 and arguments.local_rank == 1
    engine.backward(engine(torch.ones(2, 2)).sum() + (torch.inf if bad else 0))
    engine.step()
print("timeouts:", list(__import__("safestep").group_timeouts().values()), engine.skipped_steps)
"""
    )
    command = [*launcher_command("deepspeed", module=True), "safestep", "run", "train.py"]
    done = launch([*command, "--steps", "3"], tmp_path, env={"LOCAL_SIZE": "2"})
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("skipped step 2 on all 2 ranks: the loss was infinite on rank 1") == 1
    assert "timeouts: [3600.0, 3600.0] 1" in done.stdout


def pose_as(module, name):
    """Their own set-up needs DeepSpeed's compiled CPU Adam, so a ZeRO-3 engine takes the class."""
    engine = initialize(nn.Linear(2, 2), cpu_shims.deepspeed_config(3))
    engine.optimizer.__class__ = getattr(
        importlib.import_module(f"deepspeed.runtime.{module}"), name
    )
    safestep.wrap_engine(engine)
    engine.optimizer.__class__ = type(engine.optimizer).__base__
    return "backward" in vars(engine)


@pytest.mark.skipif(older("deepspeed", "0.20"), reason="this DeepSpeed has neither")
@pytest.mark.parametrize("name", ["Reflow", "SuperOffload"])
def test_optimizers_that_update_early_are_said_to_be_unguarded(name):
    module = f"{name.lower()}.{name.lower()}_stage3"
    job = run_job(pose_as, module, f"{name}Optimizer_Stage3", world=1)
    assert job.results == [False], job.output
    assert f"steps of {name}, which starts to update before all gradients are known" in job.output
