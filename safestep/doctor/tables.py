"""Checks that token ids and positions fit the tables of the transformers models in a module."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from safestep.doctor.findings import Problem
from safestep.doctor.job_setup import Setup

if TYPE_CHECKING:
    from torch import nn

_TOKENIZER_ROLES = ("pad", "bos", "eos", "unk", "sep", "cls", "mask")
# A model swaps these for features before the lookup, so they may lie past its table.
_PLACEHOLDER_ROLES: tuple[str, ...] = ("image", "video", "audio")
_POSITION_TABLES = ("wpe", "position_embeddings", "position_embedding", "embed_positions")
# A tokenizer without a limit reports 1e30, or some other very large number.
_NO_LENGTH_LIMIT = 10**7


def _rows(table: Any) -> int:
    weight = getattr(table, "weight", None)
    shape: Any = getattr(weight, "ds_shape", getattr(weight, "shape", ()))
    # FSDP flattens the weight and tensor parallelism cuts it, while a swap of the weight
    # leaves num_embeddings behind. The larger of the two raises no false alarm.
    rows = max(shape[0] if len(shape) == 2 else 0, table.num_embeddings)
    return rows + getattr(table, "num_additional_embeddings", 0)


def _token_tables(root: nn.Module | None) -> Iterator[tuple[Any, Any]]:
    """Each transformers model within ``root`` that takes tokens, with its table."""
    from torch import nn

    modeling = sys.modules.get("transformers.modeling_utils")
    if root is None or modeling is None:
        return
    for model in root.modules():
        if isinstance(model, modeling.PreTrainedModel):
            # Speech and vision models have no such table, and say so in several ways.
            with contextlib.suppress(NotImplementedError, AttributeError):
                # PEFT and FSDP put a wrapper around it.
                parts = model.get_input_embeddings().modules()
                yield from ((model, part) for part in parts if isinstance(part, nn.Embedding))


def embedding_rows(root: nn.Module | None) -> int | None:
    """Of several models the largest counts: the tokenizer may belong to any of them."""
    return max((_rows(table) for _, table in _token_tables(root)), default=None)


def learned_positions(root: nn.Module | None) -> int | None:
    """The longest sequence that fits, or None if no learned table limits every model."""
    limits = []
    for model, table in _token_tables(root):
        if getattr(model.config, "position_embedding_type", "absolute") != "absolute":
            return None
        own = [_positions(found) for found in _position_tables(model, table)]
        if not own:
            return None
        limits += own
    return max(limits, default=None)


def _position_tables(model: nn.Module, token_table: Any) -> Iterator[Any]:
    from torch import nn

    # Only a sibling of the token table: a vision tower's table counts patches.
    for parent in model.modules():
        tables = {
            name: part
            for name, child in parent.named_children()
            if isinstance(part := _without_adapter(child), nn.Embedding)
        }
        if any(table.num_embeddings == token_table.num_embeddings for table in tables.values()):
            for name, table in tables.items():
                if name in _POSITION_TABLES and "Sinusoidal" not in type(table).__name__:
                    yield table


def _without_adapter(module: nn.Module) -> nn.Module:
    return getattr(module, "base_layer", getattr(module, "original_module", module))


def _positions(table: Any) -> int:
    # BART and OPT shift positions by `offset`. RoBERTa counts from the padding row.
    reserved = 0 if table.padding_idx is None else table.padding_idx + 1
    return _rows(table) - getattr(table, "offset", reserved)


def _role_ids(owner: Any, roles: tuple[str, ...]) -> dict[str, int]:
    ids = {f"{role}_token_id": getattr(owner, f"{role}_token_id", None) for role in roles}
    return {name: value for name, value in ids.items() if isinstance(value, int)}


def _text_tokenizer(setup: Setup) -> Any:
    """Trainer's ``processing_class`` may be a processor, or a feature extractor."""
    tokenizer = getattr(setup.tokenizer, "tokenizer", setup.tokenizer)
    return tokenizer if hasattr(tokenizer, "get_vocab") else None


def _ids_never_looked_up(setup: Setup) -> set[int]:
    roles = _PLACEHOLDER_ROLES
    # Only masked language modelling writes the mask token, and BART's summarizers lack its row.
    kinds = {type(model).__name__ for model, _ in _token_tables(setup.model)}
    if not any(kind.endswith(("ForMaskedLM", "ForPreTraining")) for kind in kinds):
        roles += ("mask",)
    return set(_role_ids(_text_tokenizer(setup), roles).values())


def check_tokenizer_size(setup: Setup) -> Iterator[Problem]:
    tokenizer = _text_tokenizer(setup)
    if tokenizer is None or (rows := embedding_rows(setup.model)) is None:
        return
    # The ids, not len(tokenizer): a vocabulary may have gaps.
    past = {index: token for token, index in tokenizer.get_vocab().items() if index >= rows}
    for harmless in _ids_never_looked_up(setup):
        past.pop(harmless, None)
    if past:
        yield Problem(
            "tokenizer-past-embedding",
            "error",
            f"the tokenizer has ids up to {max(past)}, and the embedding table has {rows} rows. "
            f"Tokens that do not fit: {len(past)}, starting with {past[min(past)]!r}",
            f"Call model.resize_token_embeddings({max(past) + 1}) before training, or use the "
            "model's own tokenizer.",
            {"largest_id": max(past), "rows": rows, "tokens_past": len(past)},
        )


def check_special_tokens(setup: Setup) -> Iterator[Problem]:
    if (rows := embedding_rows(setup.model)) is None:
        return
    owners: list[tuple[str, Any, tuple[str, ...]]] = [
        ("tokenizer", _text_tokenizer(setup), _TOKENIZER_ROLES)
    ]
    # A config's bos and eos ids steer generation only, and are often left at a default.
    for model, _ in _token_tables(setup.model):
        has_decoder_input = getattr(model.config, "is_encoder_decoder", False)
        roles = ("pad", "decoder_start") if has_decoder_input else ("pad",)
        owners.append(("config", model.config, roles))
    harmless = _ids_never_looked_up(setup)
    past = {
        f"{label}.{name}": index
        for label, owner, roles in owners
        for name, index in _role_ids(owner, roles).items()
        if index >= rows and index not in harmless
    }
    if past:
        yield Problem(
            "special-token-past-embedding",
            "error",
            ", ".join(f"{name} is {index}" for name, index in past.items())
            + f", and the embedding table has {rows} rows",
            f"Call model.resize_token_embeddings({max(past.values()) + 1}) before training, or "
            "use a token that the model has.",
            {"ids": past, "rows": rows},
        )


def check_sequence_length(setup: Setup) -> Iterator[Problem]:
    length = getattr(_text_tokenizer(setup), "model_max_length", None)
    if length is None or length >= _NO_LENGTH_LIMIT:
        return
    # The tokenizer of a speech or image model writes only labels, and its limit means little.
    if any(model.main_input_name != "input_ids" for model, _ in _token_tables(setup.model)):
        return
    if (positions := learned_positions(setup.model)) is not None and length > positions:
        yield Problem(
            "sequence-past-positions",
            "warning",
            f"the tokenizer lets through sequences of {length:.0f} tokens, and the model has "
            f"learned {positions} positions",
            f"Set tokenizer.model_max_length = {positions}, and tokenize with truncation=True.",
            {"length": int(length), "positions": positions},
        )
