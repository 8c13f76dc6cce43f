"""A DeepSpeed config's batch sizes, and its keys that have no effect."""

import itertools
import json

import pytest

from safestep.doctor.deepspeed_keys import (
    ACCUMULATION,
    MICRO_BATCH,
    TOTAL,
    check_batch_size,
    check_ignored_keys,
)
from safestep.doctor.job_setup import Setup


@pytest.fixture
def findings(doctor, tmp_path):
    def run(config, *words):
        (tmp_path / "ds.json").write_text(json.dumps(config))
        return doctor(*words or ["ds.json"])["findings"]

    return run


def deepspeed_accepts(config, ranks):
    from deepspeed.runtime.config import DeepSpeedConfig

    parsed = DeepSpeedConfig({TOTAL: 1})
    vars(parsed).update(dict.fromkeys((MICRO_BATCH, ACCUMULATION)), **config, world_size=ranks)
    try:
        parsed._configure_train_batch_size()
    except AssertionError:
        return False
    return True


def test_a_batch_size_is_an_error_exactly_if_deepspeed_refuses_it():
    for *sizes, ranks in itertools.product((6, 16, 32), (None, 4), (None, 2), (1, 4)):
        config = {k: v for k, v in zip((TOTAL, MICRO_BATCH, ACCUMULATION), sizes, strict=True) if v}
        found = list(check_batch_size(Setup(deepspeed_config=config, stated_ranks=ranks)))
        assert (not found) == deepspeed_accepts(config, ranks), (config, ranks)


def test_the_factors_are_shown(findings, doctor):
    config = {TOTAL: 64, MICRO_BATCH: 4, ACCUMULATION: 8}
    finding = findings(config, "ds.json", "--ranks", 8)["batch-size-mismatch"]
    assert finding["problem"].endswith(f"(4) x {ACCUMULATION} (8) x ranks (8) = 256")
    assert "leaves 2 data-parallel ranks" in finding["fix"]
    assert findings(config) == {}
    assert f"{TOTAL}: needs --ranks" in doctor("ds.json")["not_checked"]
    assert "a multiple of" in findings(config | {TOTAL: 48})["batch-size-mismatch"]["problem"]
    split = config | {"tensor_parallel": {"autotp_size": 4}}
    assert "batch-size-mismatch" not in findings(split, "ds.json", "--ranks", 8)
    assert findings(config | {TOTAL: "auto"}, "ds.json", "--ranks", 8) == {}


@pytest.mark.parametrize("size", ["32", 0, -8, 1.5, [32], float("nan")])
def test_a_size_that_is_no_whole_number_is_an_error(size):
    (finding,) = check_batch_size(Setup(deepspeed_config={TOTAL: 32.0, MICRO_BATCH: size}))
    assert finding.problem.startswith(f"{MICRO_BATCH} is {size!r}, and DeepSpeed needs a whole")


def test_trainers_arguments_fill_in_the_factors(findings, tmp_path):
    arguments = f"deepspeed: ds.json\nper_device_train_batch_size: 2\n{ACCUMULATION}: 4"
    (tmp_path / "sft.yaml").write_text(arguments)
    config = {TOTAL: 32, MICRO_BATCH: "auto", ACCUMULATION: "auto"}
    assert findings(config, "sft.yaml", "--ranks", 4) == {}
    assert list(findings(config, "sft.yaml", "--ranks", 2)) == ["batch-size-mismatch"]


@pytest.mark.parametrize(
    ("key", "fix"),
    [
        ("max_grad_norm", "Use gradient_clipping for 'max_grad_norm'."),
        ("gradient_cliping", "Use gradient_clipping for 'gradient_cliping'."),
        ("offload_optimizer", "Use zero_optimization.offload_optimizer for 'offload_optimizer'."),
        ("stage3_max_live_parameters", "Use zero_optimization.stage3_max_live_parameters for"),
        ("favourite\ncolour", "Remove them, unless the script itself reads them."),
    ],
)
def test_an_ignored_key_is_named_with_the_right_one(findings, key, fix):
    (finding,) = findings({MICRO_BATCH: 1, key: 0.5}).values()
    assert (finding["name"], finding["measured"]) == ("config-key-ignored", {"keys": [key]})
    assert finding["fix"].startswith(fix)


def test_deepspeed_does_ignore_max_grad_norm():
    from deepspeed.runtime.config import DeepSpeedConfig

    assert DeepSpeedConfig({TOTAL: 1, "max_grad_norm": 0.5}).gradient_clipping != 0.5


def test_rare_keys_and_comments_are_left_alone(findings):
    rare = ["flops_profiler", "aio", "wandb", "comms_logger", "data_types", "checkpoint"]
    flags = ["prescale_gradients", "zero_force_ds_cpu_optimizer", "dump_state", "_note", "comment"]
    assert findings({key: {} for key in rare} | dict.fromkeys(flags, False)) == {}
    assert findings({"max_grad_norm": 1, "gradient_clipping": 1}) == {}


def test_a_running_job_hears_only_of_a_lost_setting():
    config = {TOTAL: 6, MICRO_BATCH: 4, "own_option": 1, "max_grad_norm": 1}
    setup = Setup(deepspeed_config=config, world_size=1)
    (finding,) = [*check_batch_size(setup), *check_ignored_keys(setup)]
    assert finding.measured == {"keys": ["max_grad_norm"]}
