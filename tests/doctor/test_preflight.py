import inspect
import os
import random
import re
import socket

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader
from transformers.integrations.deepspeed import HfDeepSpeedConfig

import safestep
from safestep import Policy
from safestep.doctor import versions
from safestep.integrations.preflight import run_preflight
from tests.doctor import samples
from tests.harness import run_job
from tests.harness.cpu_shims import accelerate_deepspeed_on_cpu, deepspeed_config


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def preflight(model, silence=(), **inputs):
    run_preflight(Policy(silence=silence), model, gather=gather, **inputs)


def warnings_of(function, *args, **options):
    job = run_job(function, *args, **options)
    assert not job.timed_out and not any(job.exit_codes), job.output
    return re.findall(r"safestep: (?!guarding ).*", job.output)


class Unread(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        raise SystemExit("the loader was iterated")


def start_healthy():
    model, tokenizer = samples.gpt2(), samples.tokenizer(32, model_max_length=16)
    before = torch.get_rng_state(), random.getstate()
    preflight(model, tokenizer=tokenizer, loader=DataLoader(Unread(), shuffle=True))
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_a_healthy_start_prints_nothing_and_draws_nothing():
    assert warnings_of(start_healthy) == []


def train_in_a_task(variables):
    os.environ.update(variables)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    safestep.protect(model, optimizer)
    model(torch.ones(1)).backward()
    optimizer.step()


SRUN = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}


@pytest.mark.parametrize(
    ("world", "variables", "warnings"),
    [
        (1, SRUN, 1),
        (2, SRUN | {"GROUP_WORLD_SIZE": "1"}, 1),
        (2, SRUN, 0),
        (1, SRUN | {"SLURM_PROCID": "1"}, 0),
        (1, {"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, 0),
        (1, SRUN | {"SAFESTEP_SILENCE": "tasks-train-alone"}, 0),
    ],
)
def test_slurm_tasks_that_train_alone_get_one_warning(world, variables, warnings):
    backend = "gloo" if world > 1 else None
    said = warnings_of(train_in_a_task, variables, world=world, backend=backend)
    assert ["[tasks-train-alone]" in each for each in said] == [True] * warnings


def start_with_rank_2_apart(difference):
    apart = dist.get_rank() == 2
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 3)})
    if apart and difference == "shape":
        model["b"] = nn.Linear(2, 4)
    if apart and difference == "frozen":
        model["b"].bias.requires_grad = False
    if apart and difference == "order":
        model["a"] = model.pop("a")
    if apart and difference == "library":
        del versions.TESTED["deepspeed"]
        versions.installed_versions.cache_clear()
    for _ in range(2):
        preflight(model, loader=DataLoader(range(10 + (apart and difference == "length"))))


@pytest.mark.parametrize(
    ("difference", "expected"),
    [
        ("shape", "b.weight is [4, 2] on rank 2, and [3, 2] on ranks 0-1 [ranks-differ-shapes]"),
        ("frozen", "b.bias is frozen on rank 2, and trained on ranks 0-1 [ranks-differ-trainable]"),
        ("order", "parameter number 0 is b.weight on rank 2, and a.weight on ranks 0-1"),
        ("library", f"deepspeed is absent on rank 2, and {deepspeed.__version__} on ranks 0-1"),
        ("length", "len(loader) is 11 on rank 2, and 10 on ranks 0-1"),
    ],
)
def test_a_difference_between_ranks_is_told_once(difference, expected):
    (warning,) = warnings_of(start_with_rank_2_apart, difference, world=3)
    assert expected in warning


class Failing:
    def __getattr__(self, name):
        raise RuntimeError(name)


def start_with_broken_inputs_on(rank):
    inputs = {"loader": DataLoader(range(4))}
    if dist.get_rank() == rank:
        inputs = dict.fromkeys(["tokenizer", "loader", "deepspeed_config"], Failing())
    preflight(Failing() if dist.get_rank() == rank else samples.gpt2(), **inputs)
    assert gather("in step") == 2 * ["in step"]


@pytest.mark.parametrize("rank", [0, 1])
def test_checks_that_fail_on_one_rank_are_quiet_and_keep_ranks_in_step(rank):
    assert warnings_of(start_with_broken_inputs_on, rank, deadline_s=60) == []


def start_partitioned(silence):
    zero3 = HfDeepSpeedConfig(deepspeed_config(3))
    model = transformers.GPT2LMHeadModel._from_config(samples.gpt2_config())
    preflight(model, silence, tokenizer=samples.tokenizer(33), deepspeed_config=zero3.config)
    assert all(parameter.numel() == 0 for parameter in model.parameters())


def test_a_table_is_measured_while_partitioned_and_its_finding_can_be_silenced():
    (warning,) = warnings_of(start_partitioned, ())
    assert "ids up to 32, and the embedding table has 32 rows" in warning
    assert warnings_of(start_partitioned, ("tokenizer-past-embedding",)) == []


def start_with_a_silenced_job():
    safestep.patch_all(silence=["tokenizer-past-embedding"])
    start_partitioned(())


def test_a_guards_own_policy_does_not_undo_the_jobs_silence():
    assert warnings_of(start_with_a_silenced_job) == []


def start_under_fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(samples.gpt2(vocab_size=33), mesh=init_device_mesh("cpu", (2,)))
    preflight(model, tokenizer=samples.tokenizer(33), sharded=True)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs FSDP2")
def test_uneven_fsdp_shards_raise_no_alarm():
    assert warnings_of(start_under_fsdp) == []


def start_tensor_parallel():
    config = deepspeed_config(0, tensor_parallel={"autotp_size": 2})
    preflight(nn.Linear(2, 2 + dist.get_rank()), deepspeed_config=config)


def test_uneven_tensor_parallel_parts_raise_no_alarm():
    assert warnings_of(start_tensor_parallel) == []


def start_with_layerdrop(same_seed, strategy):
    torch.manual_seed(0 if same_seed else dist.get_rank())
    model = transformers.BartModel(samples.bart_config(encoder_layerdrop=0.5))
    if strategy == "zero":
        preflight(model, deepspeed_config=deepspeed_config(2))
    else:
        preflight(nn.parallel.DistributedDataParallel(model))


@pytest.mark.parametrize("strategy", ["zero", "ddp"])
def test_layerdrop_is_flagged_only_if_random_streams_differ(strategy):
    (warning,) = warnings_of(start_with_layerdrop, False, strategy)
    assert "encoder has LayerDrop 0.5" in warning
    assert warnings_of(start_with_layerdrop, True, strategy) == []


def start_on_two_nodes():
    socket.gethostname = lambda: f"node{dist.get_rank() // 2}"
    loader = DataLoader(range(4), num_workers=1, prefetch_factor=10**9 if dist.get_rank() else 1)
    preflight(nn.Linear(2, 2), loader=loader)


def test_a_finding_on_another_node_is_told_with_its_name():
    (warning,) = warnings_of(start_on_two_nodes, world=3)
    assert "on node1 (1 of 2 nodes), /dev/shm has" in warning


def start_with_a_dataset_on_lustre(folder):
    from types import SimpleNamespace

    import datasets
    import psutil

    psutil.disk_partitions = lambda all: [SimpleNamespace(mountpoint=folder, fstype="lustre")]
    datasets.Dataset.from_dict({"x": [1, 2]}).save_to_disk(folder)
    preflight(nn.Linear(2, 2), loader=DataLoader(datasets.load_from_disk(folder)))


def test_the_loaders_own_dataset_files_are_located(tmp_path):
    pytest.importorskip("datasets")
    (warning,) = warnings_of(start_with_a_dataset_on_lustre, str(tmp_path.resolve()), world=1)
    assert "on a network filesystem (lustre)" in warning


def train_with_trainer(tokens, stage):
    safestep.patch_all(watchdog="off")
    options = {"use_cpu": True, "ddp_backend": "gloo"}
    if stage:
        accelerate_deepspeed_on_cpu()
        options = {"deepspeed": deepspeed_config(stage)}
    arguments = transformers.TrainingArguments(
        "out", max_steps=2, per_device_train_batch_size=2, report_to=[], **options
    )
    model = transformers.GPT2LMHeadModel._from_config(samples.gpt2_config())
    accepted = inspect.signature(transformers.Trainer).parameters
    keyword = "processing_class" if "processing_class" in accepted else "tokenizer"
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=8 * [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}],
        data_collator=transformers.default_data_collator,
        **{keyword: samples.tokenizer(tokens)},
    )
    assert trainer.train().global_step == 2


@pytest.mark.parametrize("stage", [0, 3])
def test_under_trainer_a_finding_shows_once_and_training_goes_on(stage):
    (warning,) = warnings_of(train_with_trainer, 33, stage, backend=None)
    assert warning.endswith("[tokenizer-past-embedding]")
    assert warnings_of(train_with_trainer, 32, stage, backend=None) == []


class WithTwoLoaders(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def train_dataloader(self):
        lengths = {"audio": 4, "text": 4 + self.global_rank}
        return {name: DataLoader(torch.ones(length, 1)) for name, length in lengths.items()}

    def training_step(self, batch):
        return self.layer(batch["audio"]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train_with_lightning():
    safestep.patch_all(watchdog="off")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", devices=2, max_steps=2, use_distributed_sampler=False, **quiet).fit(
        WithTwoLoaders()
    )


def test_under_lightning_each_loader_is_compared():
    (warning,) = warnings_of(train_with_lightning, backend=None)
    assert "len(loader['text']) is 5 on rank 1, and 4 on rank 0" in warning
