import pytest
import torch
import transformers
from torch import nn

from safestep.doctor import tables
from safestep.doctor.job_setup import Setup
from tests.doctor import samples

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}


def findings(model, tokenizer=None):
    setup = Setup(model=model, tokenizer=tokenizer)
    checks = tables.check_tokenizer_size, tables.check_special_tokens, tables.check_sequence_length
    return {finding.name: finding.measured for check in checks for finding in check(setup)}


def test_added_tokens_are_flagged_until_the_table_is_resized():
    model, tokenizer = samples.gpt2(), samples.tokenizer(32)
    assert findings(model, tokenizer) == {}
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.add_tokens(["extra"])
    assert findings(model, tokenizer) == {
        "tokenizer-past-embedding": {"largest_id": 33, "rows": 32, "tokens_past": 2},
        "special-token-past-embedding": {"ids": {"tokenizer.pad_token_id": 32}, "rows": 32},
    }
    model.resize_token_embeddings(34)
    assert findings(model, tokenizer) == {}


def test_a_placeholder_for_images_may_lie_past_the_table():
    tokenizer = samples.tokenizer(33)
    tokenizer.image_token_id = 32
    assert findings(samples.gpt2(), tokenizer) == {}


def test_the_mask_token_counts_only_for_a_masked_language_model():
    tokenizer = samples.tokenizer(33, mask_token="w32")
    assert findings(transformers.BartModel(samples.bart_config()), tokenizer) == {}
    masked = transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=8, **SMALL))
    assert findings(masked, tokenizer)["special-token-past-embedding"]["ids"] == {
        "tokenizer.mask_token_id": 32
    }


def test_of_a_configs_ids_only_those_that_training_looks_up_count():
    assert findings(samples.gpt2(eos_token_id=50256, pad_token_id=-1)) == {}
    model = transformers.BartModel(samples.bart_config(decoder_start_token_id=40))
    assert findings(model)["special-token-past-embedding"]["ids"] == {
        "config.decoder_start_token_id": 40
    }


def test_the_tokenizer_may_belong_to_any_model_in_a_module():
    module = nn.ModuleList([samples.gpt2(), samples.gpt2(vocab_size=64, n_positions=128)])
    assert findings(module, samples.tokenizer(64, model_max_length=128)) == {}
    assert set(findings(module, samples.tokenizer(65, model_max_length=129))) == {
        "tokenizer-past-embedding",
        "sequence-past-positions",
    }


def test_tables_are_found_under_peft():
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(target_modules=["wte"], modules_to_save=["wpe"])
    model = peft.get_peft_model(samples.gpt2(), adapters)
    assert (tables.embedding_rows(model), tables.learned_positions(model)) == (32, 16)


@pytest.mark.parametrize(
    "config",
    [
        samples.gpt2_config(),
        samples.bart_config(),
        transformers.BertConfig(max_position_embeddings=16, intermediate_size=8, **SMALL),
        transformers.RobertaConfig(max_position_embeddings=18, intermediate_size=8, **SMALL),
        transformers.OPTConfig(max_position_embeddings=16, ffn_dim=8, **SMALL),
    ],
    ids=lambda config: config.model_type,
)
def test_the_position_limit_is_where_the_model_really_fails(config):
    model = transformers.AutoModel.from_config(config)
    model(torch.full((1, 16), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, 17), 5))
    assert findings(model, samples.tokenizer(32, model_max_length=16)) == {}
    assert findings(model, samples.tokenizer(32, model_max_length=17)) == {
        "sequence-past-positions": {"length": 17, "positions": 16}
    }


@pytest.mark.parametrize(
    "config",
    [
        transformers.LlamaConfig(),
        transformers.T5Config(),
        transformers.WhisperConfig(),
        transformers.LlavaConfig(),
        transformers.ViTConfig(),
    ],
    ids=lambda config: config.model_type,
)
def test_no_alarm_where_no_learned_table_limits_the_text(config):
    auto = transformers.AutoModelForPreTraining if config.model_type == "llava" else None
    with torch.device("meta"):
        model = (auto or transformers.AutoModel).from_config(config)
    assert findings(model, samples.tokenizer(32, model_max_length=100_000)) == {}


def test_no_alarm_without_a_limit_a_tokenizer_or_a_transformers_model():
    assert findings(samples.gpt2(), samples.tokenizer(32)) == {}
    assert findings(samples.gpt2(), transformers.Wav2Vec2FeatureExtractor()) == {}
    assert findings(nn.Embedding(2, 2), samples.tokenizer(32)) == {}
