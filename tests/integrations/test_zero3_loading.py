import re

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig

import safestep
from tests.harness import run_job, run_ranks
from tests.harness.cpu_shims import accelerate_deepspeed_on_cpu, deepspeed_config

VERSION = Version(transformers.__version__)
FAMILIES = ["Hubert", "Wav2Vec2", "WavLM"]
OLD_KEYS = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


def tiny_config(family):
    return getattr(transformers, f"{family}Config")(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8, 8),
        conv_kernel=(4, 3),
        conv_stride=(2, 2),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        vocab_size=64,
        layerdrop=0.0,
        mask_time_length=2,
        codevector_dim=8,
        proj_codevector_dim=8,
        num_codevectors_per_group=4,
    )


def save_checkpoint(model, folder, keys="new"):
    """Returns the weights, under the model's own names. None has a value an initializer gives."""
    torch.manual_seed(0)
    weights = {name: torch.randn_like(value) / 4 for name, value in model.state_dict().items()}
    model.config.save_pretrained(folder)
    saved = weights
    if keys == "old":
        for new, old in OLD_KEYS.items():
            saved = {name.replace(new, old): value for name, value in saved.items()}
        assert saved.keys() != weights.keys()
    save_file(saved, folder / "model.safetensors", metadata={"format": "pt"})
    return weights


def enter_zero3(patched, precision="fp32"):
    if patched:
        safestep.patch_all(watchdog="off")
    # Fills torch.empty with NaN, so that memory which nobody initialized shows.
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(dist.get_rank())
    return HfDeepSpeedConfig(deepspeed_config(3, precision))


def whole_weights(model):
    assert all(parameter.numel() == 0 for parameter in model.parameters()), "not partitioned"
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: value.detach().clone() for name, value in model.named_parameters()}


def train(model, config):
    torch.use_deterministic_algorithms(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.train()
    for _ in range(2):
        engine.backward((engine(torch.randn(2, 200))[0] - 1).pow(2).mean())
        engine.step()
    return whole_weights(model)


def load(model_class, source, patched=True, then_train=False):
    zero3 = enter_zero3(patched)
    model = model_class.from_pretrained(source)
    weights = whole_weights(model)
    return (weights, train(model, zero3.config)) if then_train else weights


def build(model_class, config, patched=True, then_train=False):
    zero3 = enter_zero3(patched)
    model = model_class._from_config(config)
    weights = whole_weights(model)
    return (weights, train(model, zero3.config)) if then_train else weights


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_trained(before, after):
    assert all(value.isfinite().all() for value in after.values())
    normed = [name for name in before if "parametrizations" in name]
    assert len(normed) == 2
    assert not any(torch.equal(before[name], after[name]) for name in normed)


@pytest.mark.skipif(
    Version("4.48") <= VERSION < Version("5"), reason="these releases load a whole HuBERT"
)
def test_stock_hubert_does_not_load(tmp_path):
    save_checkpoint(transformers.HubertModel(tiny_config("Hubert")), tmp_path, "old")
    job = run_job(load, transformers.HubertModel, tmp_path, False, deadline_s=60)
    if Version("5") <= VERSION:
        assert all(isinstance(error, IndexError) for error in job.errors), job.output
    else:
        # Ranks gather parameters of different sizes: gloo notices, where NCCL would hang.
        assert "op.preamble.length <= op.nbytes" in job.output


def test_stock_hubert_does_not_build_from_a_config():
    job = run_job(build, transformers.HubertModel, tiny_config("Hubert"), False, deadline_s=60)
    assert re.search("Dimension out of range|Nested GatheredParameters", str(job.errors[0]))


@pytest.mark.parametrize("keys", ["old", "new"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loads_the_checkpoints_weights_and_trains(tmp_path, family, keys):
    model_class = getattr(transformers, f"{family}Model")
    expected = save_checkpoint(model_class(tiny_config(family)), tmp_path, keys)
    for loaded, trained in run_ranks(load, model_class, tmp_path, True, True):
        assert_equal(loaded, expected)
        assert_trained(loaded, trained)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_head_is_initialized_and_the_rest_is_loaded(tmp_path, family):
    base = getattr(transformers, f"{family}Model")(tiny_config(family))
    expected = save_checkpoint(base, tmp_path, "old")
    first, second = run_ranks(load, getattr(transformers, f"{family}ForCTC"), tmp_path)
    assert_equal(first, second)
    assert first.pop("lm_head.weight").std().item() == pytest.approx(0.02, rel=0.1)
    assert not first.pop("lm_head.bias").any()
    assert_equal({name.partition(".")[2]: value for name, value in first.items()}, expected)


def test_a_base_model_loads_from_a_checkpoint_with_a_head(tmp_path):
    saved = save_checkpoint(transformers.HubertForCTC(tiny_config("Hubert")), tmp_path, "old")
    for loaded in run_ranks(load, transformers.HubertModel, tmp_path):
        assert_equal(loaded, {name: saved[f"hubert.{name}"] for name in loaded})


def test_an_initializer_that_resets_loaded_layers_leaves_them_alone(tmp_path):
    model_class = transformers.Wav2Vec2ForPreTraining
    expected = save_checkpoint(model_class(tiny_config("Wav2Vec2")), tmp_path, "old")
    for loaded in run_ranks(load, model_class, tmp_path):
        assert_equal(loaded, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_builds_from_a_config_and_trains(family):
    model_class, config = getattr(transformers, f"{family}Model"), tiny_config(family)
    (built, trained), (on_rank_1, _) = run_ranks(build, model_class, config, True, True)
    assert_equal(built, on_rank_1)
    assert_trained(built, trained)
    torch.manual_seed(0)
    unpartitioned = model_class(config).state_dict()
    magnitude, direction = (name for name in built if "parametrizations" in name)
    assert 0.9 < built[direction].std() / unpartitioned[direction].std() < 1.1
    torch.testing.assert_close(built[magnitude], torch.norm_except_dim(built[direction], 2, 2))


def load_and_train_with_trainer(folder):
    safestep.patch_all(watchdog="off")
    accelerate_deepspeed_on_cpu()
    arguments = transformers.TrainingArguments(
        "out",
        deepspeed=deepspeed_config(3),
        max_steps=2,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        report_to=[],
    )
    model = transformers.HubertForSequenceClassification.from_pretrained(folder)
    before = whole_weights(model)
    examples = [{"input_values": torch.randn(200), "labels": index % 2} for index in range(8)]
    transformers.Trainer(model, arguments, train_dataset=examples).train()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return before, {name: value.detach().clone() for name, value in model.named_parameters()}


def test_hubert_loads_and_trains_under_trainer(tmp_path):
    saved = save_checkpoint(transformers.HubertModel(tiny_config("Hubert")), tmp_path, "old")
    for loaded, trained in run_ranks(load_and_train_with_trainer, tmp_path, backend=None):
        assert_equal({name: loaded[f"hubert.{name}"] for name in saved}, saved)
        assert_trained(loaded, trained)


def load_and_build_in_bf16(folder):
    zero3 = enter_zero3(patched=True, precision="bf16")  # noqa: F841 (held weakly)
    loaded = transformers.HubertModel.from_pretrained(folder, torch_dtype=torch.bfloat16)
    built = transformers.HubertModel._from_config(loaded.config, torch_dtype=torch.bfloat16)
    return whole_weights(loaded), whole_weights(built)


def test_loads_and_builds_in_bf16(tmp_path):
    saved = save_checkpoint(transformers.HubertModel(tiny_config("Hubert")), tmp_path, "old")
    for loaded, built in run_ranks(load_and_build_in_bf16, tmp_path):
        rounded = {name: value.bfloat16() for name, value in loaded.items()}
        assert_equal(rounded, {name: value.bfloat16() for name, value in saved.items()})
        assert all(value.isfinite().all() for value in built.values())


def build_and_initialize_again(config):
    zero3 = enter_zero3(patched=True)  # noqa: F841 (transformers holds it weakly)
    model = transformers.HubertModel._from_config(config)
    before = whole_weights(model)
    model.init_weights()  # as a model that is given this one as a part does
    return before, whole_weights(model)


def test_all_ranks_know_that_a_built_model_is_initialized():
    for before, after in run_ranks(build_and_initialize_again, tiny_config("Hubert")):
        assert_equal(after, before)


class Renamed(transformers.PreTrainedModel):
    """Its checkpoints call `inner` by an earlier name, and store its weight halved."""

    config_class = transformers.GPT2Config
    base_model_prefix = "renamed"

    def __init__(self, config):
        super().__init__(config)
        self.scale = nn.Parameter(torch.ones(3))
        self.inner = nn.Linear(5, 7, bias=False)
        self.last = nn.Linear(2, 2, bias=False)
        self._register_load_state_dict_pre_hook(self.upgrade)
        self.post_init()

    def upgrade(self, state_dict, prefix, *_):
        state_dict[f"{prefix}inner.weight"] = 2 * state_dict.pop(f"{prefix}earlier.weight")

    def _init_weights(self, module):
        pass


@pytest.mark.skipif(
    Version("4.50") <= VERSION < Version("5"), reason="these drop unknown keys before any hook"
)
def test_any_load_hook_that_renames_keys_runs_once_on_every_rank(tmp_path):
    expected = save_checkpoint(Renamed(transformers.GPT2Config()), tmp_path)
    saved = dict(expected)
    saved["earlier.weight"] = saved.pop("inner.weight") / 2
    save_file(saved, tmp_path / "model.safetensors", metadata={"format": "pt"})
    for loaded in run_ranks(load, Renamed, tmp_path):
        assert_equal(loaded, expected)


def load_and_build_gpt2(folder, patched):
    zero3 = enter_zero3(patched)  # noqa: F841
    loaded = transformers.GPT2LMHeadModel.from_pretrained(folder)
    built = transformers.GPT2LMHeadModel._from_config(loaded.config)
    return whole_weights(loaded), whole_weights(built), torch.get_rng_state()


def test_a_model_that_loaded_before_is_bit_identical(tmp_path):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=32, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    stock = run_ranks(load_and_build_gpt2, tmp_path, False)
    assert_equal(run_ranks(load_and_build_gpt2, tmp_path, True), stock)


def load_without_zero3(folder, patched):
    if patched:
        safestep.patch_all(watchdog="off")
    torch.manual_seed(0)
    return transformers.HubertForCTC.from_pretrained(folder).state_dict(), torch.get_rng_state()


def test_nothing_changes_without_zero3(tmp_path):
    save_checkpoint(transformers.HubertModel(tiny_config("Hubert")), tmp_path, "old")
    stock = run_ranks(load_without_zero3, tmp_path, False, world=1)
    assert_equal(run_ranks(load_without_zero3, tmp_path, True, world=1), stock)


def names_that_differ_from_file(name, path):
    loaded = load(transformers.Wav2Vec2ForCTC, name)
    saved = load_file(path)
    for new, old in OLD_KEYS.items():
        saved = {key.replace(old, new): value for key, value in saved.items()}
    assert all(value.isfinite().all() for value in loaded.values())
    return [key for key in loaded if key not in saved or not torch.equal(loaded[key], saved[key])]


@pytest.mark.slow
@pytest.mark.hub
def test_the_published_wav2vec2_loads():
    name = "facebook/wav2vec2-base-960h"
    path = transformers.utils.cached_file(name, "model.safetensors")
    # The checkpoint was published without this one.
    assert run_ranks(names_that_differ_from_file, name, path) == 2 * [
        ["wav2vec2.masked_spec_embed"]
    ]
