"""What can be learnt from a dataset without running its code, which may have side effects."""

from __future__ import annotations

import numbers
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from safestep.runtime import owners
from safestep.samples.sketch import is_naming_key, plain_fields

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
}


def keeps_order(loader: Any) -> bool:
    """Any other collate function may sort its samples, as by length, or drop some."""
    dataset, collate = loader.dataset, loader.collate_fn
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if hasattr(type(dataset), "__getitems__") and not is_arrow(dataset):
        return False
    if _name_of(collate) == ("transformers.trainer_utils", "RemoveColumnsCollator"):
        collate = collate.data_collator
    module, name = _name_of(collate)
    return loader.batch_sampler is not None and name in _ORDERLY_COLLATORS.get(module, ())


def is_arrow(dataset: Any) -> bool:
    return _name_of(dataset) == ("datasets.arrow_dataset", "Dataset")


def own_row(dataset: Any, key: Any) -> tuple[Any, int | str | None]:
    """The dataset under any ``Subset``, as from ``random_split``, and the row's number there."""
    while type(dataset) is Subset and isinstance(key := _plain_key(key), int):
        dataset, key = dataset.dataset, dataset.indices[key]
    return dataset, _plain_key(key)


def fields_of(dataset: Any, row: int | str | None) -> dict[str, int | str]:
    """A row's ids and paths, if the dataset is plain data."""
    if not isinstance(row, int):
        return {}
    if type(dataset) in (list, tuple) and row < len(dataset) and type(dataset[row]) is dict:
        return plain_fields({k: v for k, v in dataset[row].items() if is_naming_key(k)})
    if not is_arrow(dataset):
        return {}
    whole = owners.whole_datasets.get(dataset)
    if whole is not None and whole() is not None:
        dataset = whole()
    # From the table itself: indexing the dataset would decode files and run its transform.
    stored = row if dataset._indices is None else dataset._indices.column(0)[row].as_py()
    names = filter(is_naming_key, dataset.column_names)
    return plain_fields({name: dataset.data.column(name)[stored].as_py() for name in names})


def _plain_key(key: Any) -> int | str | None:
    if isinstance(key, Tensor) and key.numel() == 1:
        key = key.item()
    return int(key) if isinstance(key, numbers.Integral) else key if type(key) is str else None


def _name_of(value: Any) -> tuple[str, str]:
    named = value if type(value).__name__ == "function" else type(value)
    return named.__module__, named.__qualname__
