"""What tells one Lightning job from another."""

from __future__ import annotations

from typing import Any

from safestep.recovery.resuming.fingerprint import attributes_of
from safestep.recovery.resuming.identity import LATE, Facts

_SETTINGS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "limit_train_batches", "precision"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
)


def facts_before_loading(trainer: Any) -> Facts:
    """Call it once the model is configured, and before a strategy has sharded it."""
    facts, module = Facts(), trainer.lightning_module
    facts.add_model(module)
    for name in _SETTINGS:
        facts.add(name, getattr(trainer, name, None), is_public=True)
    source = trainer.fit_loop._data_source.instance
    if source is not module:
        facts.add_data(source)
        facts.add("datamodule", attributes_of(source).get("_hparams"))
        facts.add("batch_size", attributes_of(source).get("batch_size"), is_public=True)
    return facts


def facts_after_loading(trainer: Any) -> Facts:
    """Lightning makes optimizers and loaders only after it has loaded the weights."""
    facts, source = Facts(), trainer.fit_loop._data_source
    facts.add_optimizers(trainer.optimizers, LATE)
    # Otherwise the loaders may depend on how far the job has come.
    is_fixed = not trainer.reload_dataloaders_every_n_epochs and not _has_state(trainer.datamodule)
    if source.is_module() and is_fixed:
        loaders = trainer.fit_loop._combined_loader.flattened
        # Lightning wraps a loader's own sampler, and only on several ranks.
        facts.add_data([attributes_of(each).get("dataset") for each in loaders], LATE)
    return facts


def _has_state(datamodule: Any) -> bool:
    """Whether a class other than ``LightningDataModule`` defines how to load it."""
    return sum("load_state_dict" in vars(kind) for kind in type(datamodule).__mro__) > 1
