import deepspeed
import psutil
import pytest
import torch
from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs
from packaging.version import Version
from torch import nn

from safestep.doctor import zero
from safestep.doctor.job_setup import Setup
from tests.doctor import samples
from tests.harness import run_ranks
from tests.harness.cpu_shims import deepspeed_config

BUFFER = "optimizer-buffer-too-large"
ADAM_OVERFLOWS = Version(deepspeed.__version__) < Version("0.18")


def test_a_20b_model_on_8_ranks_is_flagged_at_1e12_and_not_at_1e9(doctor, tmp_path):
    model = samples.twenty_billion(tmp_path)

    def report(size):
        config = samples.write_config(tmp_path, sub_group_size=size)
        return doctor("--deepspeed", config, "--model", model, "--ranks", 8)

    flagged = report(1e12)
    finding = flagged["findings"][BUFFER]
    assert finding["measured"]["parameters"] == 20_554_567_680
    assert finding["measured"]["elements"] == 20_554_567_680 // 8
    assert finding["severity"] == ("error" if ADAM_OVERFLOWS else "warning")
    assert flagged["status"] == ADAM_OVERFLOWS
    assert "Set sub_group_size to 1e9" in finding["fix"]
    healthy = report(1e9)
    assert (healthy["findings"], healthy["status"]) == ({}, 0)


def test_the_installed_kernels_sources_say_which_overflow():
    assert zero.kernel_overflows("adam") is ADAM_OVERFLOWS
    assert zero.kernel_overflows("lion") is True
    assert zero.kernel_overflows("no_such_op") is None


def findings(check, elements, config, ranks=1, local_ranks=1, frozen=False):
    model = nn.Linear(1, elements, bias=False, device="meta").requires_grad_(not frozen)
    settings = zero.zero_settings(config)
    return list(check(Setup(model=model, zero=settings, ranks=ranks, local_ranks=local_ranks)))


LION = {"optimizer": {"type": "Lion"}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


@pytest.mark.parametrize(
    ("elements", "section", "rest", "expected"),
    [
        (2**32, {"stage": 2}, LION, ["error"]),
        (2**32 - 2, {"stage": 2}, LION, []),
        (2**32, {"stage": 2, **OFFLOAD}, LION, []),
        (2**32, {"stage": 2, "cpu_offload": True}, LION, []),
        (2**32, {"stage": 1}, {"optimizer": {"type": "SGD"}}, []),
        (2**32, {"stage": 1}, {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}, []),
        (2**32, {"stage": 1}, {}, ["warning"] * ADAM_OVERFLOWS),
        (2**32, {"stage": 3, "sub_group_size": "auto"}, LION, ["error"]),
    ],
)
def test_the_buffer_is_judged_by_stage_and_optimizer(elements, section, rest, expected):
    config = {"zero_optimization": section, **rest}
    found = findings(zero.check_optimizer_buffer, elements, config, ranks=2)
    assert [finding.severity for finding in found] == expected


def real_and_predicted_buffers():
    pairs = []
    for stage, size in [(2, 1e9), (3, 1e12), (3, 100), (3, 1)]:
        config = deepspeed_config(stage)
        config["zero_optimization"]["sub_group_size"] = size
        model = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 20), nn.Linear(20, 4))
        model[0].bias.requires_grad = False
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        wrapper = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[1]
        buffers = wrapper.fp32_partitioned_groups_flat if stage == 3 else None
        real = max(each.numel() for each in buffers or wrapper.single_partition_of_fp32_groups)
        sizes = zero.parameter_sizes(model, trainable=True)
        pairs.append((real, zero.largest_buffer(sizes, 2, zero.zero_settings(config))))
    return pairs


def test_stock_deepspeed_makes_the_predicted_buffers():
    # With 1e12 a rank's whole share is one buffer. Its overflow shows only on a GPU.
    for pairs in run_ranks(real_and_predicted_buffers):
        assert pairs == [(220, 220), (220, 220), (168, 168), (120, 120)]


def test_offload_is_held_against_this_machines_memory():
    too_many = psutil.virtual_memory().total // 15
    config = {"zero_optimization": {"stage": 2, **OFFLOAD}}
    (finding,) = findings(zero.check_offload_memory, too_many, config, 8, 8)
    assert finding.measured["needed_bytes"] == 16 * too_many
    assert finding.measured["limit_bytes"] <= psutil.virtual_memory().total
    assert not findings(zero.check_offload_memory, too_many, config, 8 * 1024, 8)
    assert not findings(zero.check_offload_memory, too_many, config, frozen=True)
    assert not findings(zero.check_offload_memory, too_many, {"zero_optimization": {"stage": 2}})


def test_full_offload_needs_what_deepspeeds_estimator_says():
    section = {"stage": 3, **OFFLOAD, "offload_param": {"device": "cpu"}}
    (finding,) = findings(zero.check_offload_memory, 10**13, {"zero_optimization": section}, 16, 8)
    expected, *_ = estimate_zero3_model_states_mem_needs(10**13, 0, 8, 2)
    assert 1.5 * finding.measured["needed_bytes"] == expected
