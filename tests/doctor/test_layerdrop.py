import pytest
import torch
import transformers
from packaging.version import Version

from safestep.doctor.job_setup import Setup
from safestep.doctor.layerdrop import check_layerdrop
from safestep.doctor.zero import zero_settings
from tests.doctor import samples


def hubert(layerdrop=0.1):
    with torch.device("meta"):
        return transformers.HubertModel(transformers.HubertConfig(layerdrop=layerdrop))


def strategies(model, stage=None, ranks=2, **more):
    zero = None if stage is None else zero_settings({"zero_optimization": {"stage": stage}})
    found = check_layerdrop(Setup(model=model, zero=zero, ranks=ranks, **more))
    return [finding.measured["strategy"] for finding in found]


@pytest.mark.parametrize("stage", [1, 2])
def test_layerdrop_is_flagged_where_gradients_are_partitioned(stage):
    assert strategies(hubert(), stage) == [f"ZeRO stage {stage}"]
    assert strategies(hubert(layerdrop=0.0), stage) == []
    assert strategies(hubert().requires_grad_(False), stage) == []
    assert strategies(hubert(), stage, ranks=1) == []


def test_under_zero3_only_a_model_that_keeps_ranks_together_is_safe():
    assert strategies(hubert(), 3) == []
    assert strategies(hubert(), 3, transformers_knows_zero3=False) == ["ZeRO stage 3"]
    bart = transformers.BartModel(samples.bart_config(decoder_layerdrop=0.2))
    assert strategies(bart, 3) == ["ZeRO stage 3"]
    assert strategies(bart, fsdp=True) == ["FSDP"]
    if hasattr(transformers.models.hubert.modeling_hubert, "is_fsdp_managed_module"):
        assert strategies(hubert(), fsdp=True) == []
    else:
        assert Version(transformers.__version__) < Version("4.47")


def test_no_alarm_without_partitioning_or_for_a_setting_that_nothing_reads():
    assert strategies(hubert(), 0) == strategies(hubert()) == []
    assert strategies(samples.gpt2(layerdrop=0.1), 2) == []
