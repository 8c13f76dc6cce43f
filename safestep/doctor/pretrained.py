"""Gets a transformers model's structure and its tokenizer, without reading any weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def empty_model(name_or_dir: str) -> nn.Module:
    """The model on the meta device: every parameter has its shape, and takes no memory."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(name_or_dir, trust_remote_code=False)
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    # The constructor would refuse this id, and a check has better words for it.
    pad_id, vocabulary = getattr(config, "pad_token_id", None), getattr(config, "vocab_size", None)
    hide_pad_id = isinstance(pad_id, int) and isinstance(vocabulary, int) and pad_id >= vocabulary
    if hide_pad_id:
        config.pad_token_id = 0
    with torch.device("meta"):
        if isinstance(saved_as, type) and issubclass(saved_as, transformers.PreTrainedModel):
            model = saved_as(config)
        else:
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    if hide_pad_id:
        model.config.pad_token_id = pad_id
    return model


def load_tokenizer(name_or_dir: str) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name_or_dir, trust_remote_code=False)
    # Given a model's config alone, transformers 5 makes up a tokenizer of special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ValueError("it has no vocabulary")
    return tokenizer
