"""Real architectures from tiny configs, each with a batch that it can train on."""

import torch
import transformers

VOCABULARY = 32
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_SEQ2SEQ = {"d_model": 16, "decoder_start_token_id": 1} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}


def _build(kind, **config):
    torch.manual_seed(0)
    return kind(kind.config_class(**_TOKENS, **config))


def gpt2():
    return _build(transformers.GPT2LMHeadModel, n_embd=16, n_layer=1, n_head=2, n_positions=64)


def llama():
    return _build(transformers.LlamaForCausalLM, attention_dropout=0.1, **_ENCODER)


def bert(kind=None, **config):
    return _build(kind or transformers.BertModel, max_position_embeddings=16, **_ENCODER, **config)


def t5():
    size = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return _build(transformers.T5ForConditionalGeneration, decoder_start_token_id=0, **size)


def bart():
    return _build(transformers.BartForConditionalGeneration, max_position_embeddings=16, **_SEQ2SEQ)


def whisper():
    size = {
        "num_mel_bins": 4,
        "max_source_positions": 8,
        "max_target_positions": 16,
        "dropout": 0.1,
    }
    return _build(transformers.WhisperForConditionalGeneration, **size, **_SEQ2SEQ)


def wav2vec2():
    return _build(
        transformers.Wav2Vec2ForCTC,
        conv_dim=(8, 8),
        conv_stride=(4, 4),
        conv_kernel=(8, 8),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        layerdrop=0.0,
        mask_time_length=2,
        **_ENCODER,
    )


def example(name, index):
    generator = torch.Generator().manual_seed(index)
    tokens = torch.randint(3, VOCABULARY, (8,), generator=generator)
    if name == "whisper":
        return {"input_features": torch.randn(4, 16, generator=generator), "labels": tokens}
    if name == "wav2vec2":
        return {"input_values": torch.randn(400, generator=generator), "labels": tokens}
    return {"input_ids": tokens, "labels": tokens.clone()}


def tokenizer(length=VOCABULARY):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, length))]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
