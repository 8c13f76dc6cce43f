"""Makes a distributed training step safe with one line.

The names in ``__all__`` are the public surface. They load on first use, so that
``import safestep`` imports no framework.
"""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Policy": "policy",
    "SafeStepError": "errors",
    "BadIndexError": "errors",
    "InvalidStepError": "errors",
    "PolicyError": "errors",
    "SetupError": "errors",
    "SkipBudgetError": "errors",
    "patch_all": "patching",
    "unpatch_all": "patching",
    "protect": "integrations.pytorch",
    "should_skip": "integrations.pytorch",
    "SafeTrainer": "integrations.trainer.safe_trainer",
    "SafeTrainerMixin": "integrations.trainer.mixin",
    "SafeStepCallback": "integrations.lightning.callback",
    "wrap_engine": "integrations.deepspeed.engine",
    "set_timeout": "timeouts",
    "group_timeouts": "timeouts",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'safestep' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"safestep.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
