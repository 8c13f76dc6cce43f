"""What can be learnt from a dataset without running its code, which may have side effects."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from safestep.runtime import runtime
from safestep.samples.ledger import Ledger
from safestep.samples.sketch import LONGEST_TEXT, is_shown, plain_fields, plain_value
from safestep.trees import stored

_SUBSET = ("torch.utils.data.dataset", "Subset")
_SEQUENCES = {
    *(("builtins", name) for name in ("list", "tuple", "range")),
    ("torch", "Tensor"),
    ("numpy", "ndarray"),
}
_ARROW = ("datasets.arrow_dataset", "Dataset")
# Their __len__ asks nothing else, or only the attribute that is named.
_KNOW_THEIR_LENGTH = {
    *_SEQUENCES,
    _ARROW,
    ("torch.utils.data.dataset", "TensorDataset"),
    ("torch.utils.data.distributed", "DistributedSampler"),
}
_LENGTH_COMES_FROM = {
    _SUBSET: "indices",
    ("torch.utils.data.dataloader", "DataLoader"): "batch_sampler",
    ("torch.utils.data.sampler", "BatchSampler"): "sampler",
    ("torch.utils.data.sampler", "SequentialSampler"): "data_source",
    ("torch.utils.data.sampler", "RandomSampler"): "data_source",
    ("accelerate.data_loader", "BatchSamplerShard"): "batch_sampler",
    ("accelerate.data_loader", "SeedableRandomSampler"): "data_source",
}
_ORDERLY_COLLATORS = {
    "torch.utils.data._utils.collate": {"default_collate"},
    "transformers.data.data_collator": {
        "default_data_collator",
        "torch_default_data_collator",
        "DefaultDataCollator",
        "DataCollatorWithPadding",
        "DataCollatorForLanguageModeling",
        "DataCollatorForSeq2Seq",
        "DataCollatorForTokenClassification",
    },
    "trl.trainer.sft_trainer": {"DataCollatorForLanguageModeling"},
    # Its module before and after the library was split by kind of model.
    "sentence_transformers.data_collator": {"SentenceTransformerDataCollator"},
    "sentence_transformers.sentence_transformer.data_collator": {"SentenceTransformerDataCollator"},
    "sentence_transformers.cross_encoder.data_collator": {"CrossEncoderDataCollator"},
    "sentence_transformers.sparse_encoder.data_collator": {"SparseEncoderDataCollator"},
}


def keeps_order(iterator: Any) -> bool:
    """Any other collate function may sort its samples, as by length, or drop some."""
    if not loads_in_order(iterator._dataset):
        return False
    collate = iterator._collate_fn
    if _name_of(collate) == ("transformers.trainer_utils", "RemoveColumnsCollator"):
        collate = collate.data_collator
    module, name = _name_of(collate)
    return iterator._auto_collation and name in _ORDERLY_COLLATORS.get(module, ())


def loads_in_order(dataset: Any) -> bool:
    """A ``__getitems__`` of the user's may sort or drop samples too."""
    dataset = _under_subsets(dataset)
    return is_arrow(dataset) or not hasattr(type(dataset), "__getitems__")


def is_arrow(dataset: Any) -> bool:
    return _name_of(dataset) == _ARROW


def is_plain_loader(loader: Any) -> bool:
    """Whether it has ``DataLoader``'s length, and can be a key without running its own code."""
    methods = ("__len__", "__hash__", "__eq__")
    return all(getattr(type(loader), name, None) is getattr(DataLoader, name) for name in methods)


def known_length(loader: Any) -> int | None:
    """``len(loader)``, if somebody has asked for it already, or if no code of the user's counts."""
    part = loader = _unprepared(loader)
    if is_plain_loader(loader) and loader in runtime[Ledger].lengths:
        return runtime[Ledger].lengths[loader]
    while attribute := _LENGTH_COMES_FROM.get(_name_of(part)):
        part = stored(part, attribute)
    return len(loader) if _name_of(part) in _KNOW_THEIR_LENGTH else None


def batches_in_flight(loader: Any) -> int:
    loader = _unprepared(loader)
    return (stored(loader, "num_workers") or 0) * (stored(loader, "prefetch_factor") or 0)


def mapped_folders(loader: Any) -> set[str]:
    """Where the files lie that a dataset of the datasets library has mapped into memory."""
    dataset = stored(_unprepared(loader), "dataset")
    datasets = filter(is_arrow, (dataset, stored(dataset, "dataset")))  # also behind a wrapper
    return {str(Path(file["filename"]).parent) for each in datasets for file in each.cache_files}


def own_row(dataset: Any, key: int | str | None) -> tuple[Any, int | str | None]:
    """The dataset under any ``Subset``, as from ``random_split``, and the row's number there."""
    while _name_of(dataset) == _SUBSET and isinstance(key, int):
        is_plain = _name_of(dataset.indices) in _SEQUENCES
        dataset, key = dataset.dataset, plain_value(dataset.indices[key]) if is_plain else None
    if isinstance(key, str):  # such as a person's name, so it is shown as the field `index` is
        return dataset, key[-LONGEST_TEXT:] if is_shown("index") else None
    return dataset, key


def lasting_name(dataset: Any, key: int | str) -> tuple[str, int | str]:
    """The dataset's class and the row. It is the same on every rank and after a restart."""
    inner, row = own_row(dataset, key)
    if isinstance(key, str):  # it goes into checkpoints, and may be a person's name
        row = hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
    return type(inner).__name__, key if row is None else row


def fields_of(dataset: Any, row: int | str | None) -> dict[str, int | str]:
    """A row's ids and paths, if the dataset is plain data."""
    if not isinstance(row, int):
        return {}
    if type(dataset) in (list, tuple) and row < len(dataset) and type(dataset[row]) is dict:
        return plain_fields({k: v for k, v in dataset[row].items() if is_shown(k)})
    if not is_arrow(dataset):
        return {}
    whole = runtime[Ledger].whole_datasets.get(dataset)
    if whole is not None and whole() is not None:
        dataset = whole()
    # From the table itself: indexing the dataset would decode files and run its transform.
    place = row if dataset._indices is None else dataset._indices.column(0)[row].as_py()
    names = filter(is_shown, dataset.column_names)
    return plain_fields({name: dataset.data.column(name)[place].as_py() for name in names})


def _under_subsets(dataset: Any) -> Any:
    while _name_of(dataset) == _SUBSET:
        dataset = dataset.dataset
    return dataset


def _unprepared(loader: Any) -> Any:
    """The loader within Accelerate's."""
    inner = stored(loader, "base_dataloader")
    return loader if inner is None else inner


def _name_of(value: Any) -> tuple[str, str]:
    named = value if type(value).__name__ == "function" else type(value)
    return named.__module__, named.__qualname__
