"""A whole model that takes updates in evaluation mode."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from safestep.events import notices
from safestep.health.check import NEVER, Check, Finding, Moment, Updates, list_names
from safestep.health.tensors import trained_parameters
from safestep.step.names import plain_name

_UPDATES_BETWEEN_LOOKS = 8
_UPDATES_IN_EVALUATION_MODE = 16
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout


class EvaluationMode(Check):
    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self._training_passes = -1
        # The update and the step of the first look since the last sign of training mode.
        self._since: tuple[int, int] | None = None

    def observe(self, moment: Moment) -> Finding | None:
        if not moment.is_update:
            return None
        self.due_at = moment.updates + _UPDATES_BETWEEN_LOOKS
        models = moment.guard.models
        modules = [module for model in models if (module := model.module) is not None]
        # A script may call eval() between its forward pass and the step.
        before, self._training_passes = (
            self._training_passes,
            sum(model.training_passes for model in models),
        )
        if any(module.training for module in modules):
            self._since = None
        elif self._since is None or self._training_passes != before:
            self._since = moment.updates, moment.step
        if self._since is None or moment.updates - self._since[0] < _UPDATES_IN_EVALUATION_MODE:
            return None
        self.due_at = NEVER
        # Whoever has put a part back into training mode has chosen the modes.
        if any(each.training for module in modules for each in module.modules()):
            return None
        trained = set(map(id, trained_parameters(moment.guard)))
        layers = {name: each for module in modules for name, each in _affected(module, trained)}
        if not layers:
            return None
        effects = {
            "dropout is off" if isinstance(each, _DROPOUTS) else "BatchNorm's statistics are frozen"
            for each in layers.values()
        }
        text = (
            f"all of {models[0].name} has taken its updates in evaluation mode from step "
            f"{self._since[1]} to {moment.step}, so {' and '.join(sorted(effects))}, in the layers "
            f"{list_names(list(layers))}.\n  Call model.train() before training, and again after "
            "each evaluation. from_pretrained() returns a model in evaluation mode."
        )
        return Finding(notices.EVALUATION_MODE, text)


def _affected(
    module: nn.Module, trained: set[int], path: str = "", is_trained: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """The dropout and BatchNorm of the trained part. A linear probe freezes the rest on purpose."""
    if own := [id(each) in trained and each.requires_grad for each in module.parameters()]:
        is_trained = any(own)
    if isinstance(module, _DROPOUTS):
        depends_on_mode = module.p > 0
    else:
        depends_on_mode = isinstance(module, _BATCH_NORMS) and module.track_running_stats
    if is_trained and depends_on_mode:
        yield plain_name(path) or type(module).__name__, module
    for name, child in module.named_children() if is_trained else ():
        yield from _affected(child, trained, f"{path}.{name}" if path else name, is_trained)
