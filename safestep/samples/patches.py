"""The patches through which loaders are followed. Imports no torch, as the runtime applies them."""

from __future__ import annotations

from typing import Any

from safestep.patches import Patch, Wrapper, keep_out_of_dynamo

_LOADER = "torch.utils.data.dataloader"
_PREDICTORS = (
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
)


def _in_loaders(name: str) -> Wrapper:
    @keep_out_of_dynamo
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        from safestep.samples import loaders

        return getattr(loaders, name)(wrapped, instance, *args, **kwargs)

    return wrapper


_PATCHES = [
    Patch(module, attribute, _in_loaders(name), reason, optional=True)
    for module, attribute, name, reason in [
        (_LOADER, "_BaseDataLoaderIter.__init__", "begin", "Sees a pass over a loader begin."),
        (_LOADER, "_BaseDataLoaderIter._next_index", "ask", "Learns which rows a batch has."),
        (_LOADER, "_BaseDataLoaderIter.__next__", "deliver", "Lets a batch be recognized later."),
        (_LOADER, "DataLoader.__len__", "count", "Learns the length without counting again."),
        *(
            (module, "Trainer.predict", "predict", "Each prediction must be its own sample's.")
            for module in _PREDICTORS
        ),
        (
            "transformers.trainer",
            "Trainer._remove_unused_columns",
            "remove_columns",
            "Ids and paths are among the columns that it removes.",
        ),
    ]
]


def follow_loaders() -> None:
    for each in _PATCHES:
        each.apply()
