"""Small real models, tokenizers and configs."""

import json

import tokenizers
import transformers


def tokenizer(size, **options):
    vocabulary = {f"w{index}": index for index in range(size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def gpt2_config(**options):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 32, "n_positions": 16}
    return transformers.GPT2Config(**sizes | options)


def gpt2(**options):
    return transformers.GPT2LMHeadModel(gpt2_config(**options))


def bart_config(**options):
    sizes = {"vocab_size": 32, "d_model": 8, "max_position_embeddings": 16}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
    return transformers.BartConfig(**sizes | options)


def twenty_billion(folder):
    """The sizes of GPT-NeoX-20B, with no weights."""
    transformers.GPTNeoXConfig(architectures=["GPTNeoXForCausalLM"]).save_pretrained(folder)
    return folder


def write_config(folder, stage=3, optimizer="AdamW", **zero):
    config = {"zero_optimization": {"stage": stage, **zero}, "train_batch_size": "auto"}
    if optimizer:
        config["optimizer"] = {"type": optimizer, "params": {"lr": "auto"}}
    path = folder / "ds.json"
    path.write_text(json.dumps(config, indent=2))
    return path
