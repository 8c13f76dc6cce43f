"""Hangs inside DeepSpeed, transformers, FSDP and Lightning."""

import importlib.util
import re
from pathlib import Path

import deepspeed
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import PartialState
from torch import nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from safestep.watch import frameworks
from tests.harness.cpu_shims import accelerate_deepspeed_on_cpu, deepspeed_config
from tests.watch.support import (
    incidents,
    needs_recorder,
    place,
    reports,
    row,
    run_watched,
)


def verdict_of(job):
    assert any(job.exit_codes)
    (report,) = [each for each in reports(job.output) if re.search("deadlock|is gone", each)]
    return report


class Multimodal(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision_tower = nn.Linear(4, 4)
        self.layers = nn.ModuleList([nn.Linear(4, 96), nn.Linear(96, 96), nn.Linear(96, 1)])

    def forward(self, x, has_image=True, dropped=None):
        if has_image:
            x = self.vision_tower(x)  # vision
        for index, layer in enumerate(self.layers):
            if index != dropped:
                x = layer(x)  # layer
        return x.sum()


def engine_of(model, stage):
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=deepspeed_config(stage))[0]


def odd_batch_on_rank_two(odd):
    engine = engine_of(Multimodal(), 3)
    engine.backward(engine(torch.ones(2, 4), **(odd if dist.get_rank() == 2 else {})))
    engine.step()
    dist.barrier()


@needs_recorder
def test_a_text_only_batch_leaves_out_the_vision_tower(tmp_path):
    job = run_watched(odd_batch_on_rank_two, {"has_image": False}, world=3, cwd=tmp_path)
    report = verdict_of(job)
    assert f"{place(Multimodal.forward, 'vision')}forward (gathering vision_tower" in report
    assert f"{place(Multimodal.forward, 'layer')}forward (gathering layers.0" in row(
        report, "rank 2"
    )
    assert "Feed a dummy input" in report
    assert incidents(tmp_path)[0]["ranks"] == [2]


@needs_recorder
def test_layerdrop(tmp_path):
    report = verdict_of(run_watched(odd_batch_on_rank_two, {"dropped": 1}, world=3, cwd=tmp_path))
    assert "gathering layers.1" in row(report, "ranks 0-1")
    assert f"{place(Multimodal.forward, 'layer')}forward (gathering layers.2" in row(
        report, "rank 2"
    )
    assert "LayerDrop" in report
    assert incidents(tmp_path)[0]["ranks"] == [2]


def save_on_rank_zero(method):
    engine = engine_of(Multimodal(), 3)
    if dist.get_rank() == 0:
        getattr(engine, method)()  # save
    dist.barrier()  # barrier


@needs_recorder
def test_a_zero3_save_on_rank_zero_only(tmp_path):
    job = run_watched(save_on_rank_zero, "_zero3_consolidated_16bit_state_dict", cwd=tmp_path)
    report = verdict_of(job)
    assert place(save_on_rank_zero, "save") in row(report, "rank 0")
    assert "gathering vision_tower.weight" in row(report, "rank 0")
    assert place(save_on_rank_zero, "barrier") in row(report, "rank 1")
    assert "Rank 0 tried to save alone" in report


def load_main_process_first(folder):
    accelerate_deepspeed_on_cpu()
    state = PartialState()
    _zero3 = HfDeepSpeedConfig(deepspeed_config(3))
    with state.main_process_first():  # turn
        transformers.GPT2Model.from_pretrained(folder)  # load


def test_a_zero3_load_inside_main_process_first(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    transformers.GPT2Model(config).save_pretrained(tmp_path / "model")
    report = verdict_of(run_watched(load_main_process_first, tmp_path / "model", cwd=tmp_path))
    assert place(load_main_process_first, "load") in row(report, "rank 0")
    assert place(load_main_process_first, "turn") in row(report, "rank 1")
    assert "Rank 0 tried to load a sharded model" in report


def fsdp_without_the_tower():
    from torch.distributed.fsdp import fully_shard

    model = Multimodal()
    for module in (model.vision_tower, *model.layers, model):
        fully_shard(module)
    model(torch.ones(2, 4), has_image=dist.get_rank() == 0).backward()


@needs_recorder
def test_fsdp_names_the_module_that_it_gathers(tmp_path):
    report = verdict_of(run_watched(fsdp_without_the_tower, cwd=tmp_path))
    assert "gathering vision_tower" in row(report, "rank 0")
    assert re.search(r"gathering layers.0|has gone on to", row(report, "rank 1"))


class LogsUnevenly(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def validation_step(self, batch):
        if self.global_rank == 1:
            self.log("rare_class_f1", 1.0, sync_dist=True)


def validate():
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", logger=False, enable_progress_bar=False
    )
    trainer.validate(LogsUnevenly(), torch.utils.data.DataLoader(range(2)))  # validate
    dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))


def test_lightning_metric_keys_that_one_rank_logs(tmp_path):
    report = verdict_of(run_watched(validate, cwd=tmp_path))
    assert place(validate, "validate") in row(report, "rank 1")
    assert "log the same keys" in report


PLACES = [
    *(place for places in frameworks.ACTIVITIES.values() for place in places),
    *frameworks.GATHERS,
    *frameworks.NATIVE_WAITS,
    frameworks.DEVICE_SYNC,
    frameworks.PASS_THROUGH,
    frameworks.ELASTIC_RECORD,
]


@pytest.fixture(scope="module")
def framework_files():
    packages = [
        "torch",
        "deepspeed",
        "transformers",
        "accelerate",
        "lightning",
        "pytorch_lightning",
    ]
    roots = [Path(importlib.util.find_spec(name).origin).parent for name in packages]
    return [str(path) for root in roots for path in root.rglob("*.py")]


@pytest.mark.parametrize("known", PLACES, ids=lambda known: ":".join(known[:2]))
def test_each_frame_that_is_looked_for_exists(framework_files, known):
    path, function, *local = known
    sources = [Path(file).read_text() for file in framework_files if file.endswith(path)]
    signature = rf"def {function}\([^)]*{''.join(local)}"
    assert any(re.search(signature, source) for source in sources)
