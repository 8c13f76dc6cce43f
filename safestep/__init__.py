"""Makes a distributed training step safe with one line.

The names in ``__all__`` are the public surface. They load on first use, so that
``import safestep`` imports no framework.
"""

import sys

__version__ = "0.3.0"

# Type checkers know this name. Importing typing would slow every process under SAFESTEP_ENABLE.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from safestep.comm.timeouts import group_timeouts, set_timeout
    from safestep.errors import (
        BadIndexError,
        DivergenceError,
        InvalidStepError,
        PolicyError,
        SafeStepError,
        SetupError,
        SkipBudgetError,
    )
    from safestep.events.alerts.hooks import on_incident
    from safestep.integrations.deepspeed.engine import wrap_engine
    from safestep.integrations.lightning.callback import SafeStepCallback
    from safestep.integrations.patching import patch_all, unpatch_all
    from safestep.integrations.pytorch import protect, should_skip
    from safestep.integrations.trainer.mixin import SafeTrainerMixin
    from safestep.integrations.trainer.safe_trainer import SafeTrainer
    from safestep.policy import Policy
    from safestep.recovery.saving.latest import latest_checkpoint
    from safestep.recovery.stopping.stops import should_stop

# Written out, since type checkers and editors read it without running it.
__all__ = [
    "BadIndexError",
    "DivergenceError",
    "InvalidStepError",
    "Policy",
    "PolicyError",
    "SafeStepCallback",
    "SafeStepError",
    "SafeTrainer",
    "SafeTrainerMixin",
    "SetupError",
    "SkipBudgetError",
    "group_timeouts",
    "latest_checkpoint",
    "on_incident",
    "patch_all",
    "protect",
    "set_timeout",
    "should_skip",
    "should_stop",
    "unpatch_all",
    "wrap_engine",
]

_HOMES = {
    "Policy": "policy",
    "SafeStepError": "errors",
    "BadIndexError": "errors",
    "DivergenceError": "errors",
    "InvalidStepError": "errors",
    "PolicyError": "errors",
    "SetupError": "errors",
    "SkipBudgetError": "errors",
    "patch_all": "integrations.patching",
    "unpatch_all": "integrations.patching",
    "protect": "integrations.pytorch",
    "should_skip": "integrations.pytorch",
    "should_stop": "recovery.stopping.stops",
    "SafeTrainer": "integrations.trainer.safe_trainer",
    "SafeTrainerMixin": "integrations.trainer.mixin",
    "SafeStepCallback": "integrations.lightning.callback",
    "wrap_engine": "integrations.deepspeed.engine",
    "set_timeout": "comm.timeouts",
    "group_timeouts": "comm.timeouts",
    "on_incident": "events.alerts.hooks",
    "latest_checkpoint": "recovery.saving.latest",
}

# Hidden from type checkers, for which it would make every misspelt name valid.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'safestep' has no attribute {name!r}")
        import importlib

        # Under SAFESTEP_ENABLE=1, the script's own calls come after the implied patch_all().
        if autostart := sys.modules.get("safestep.autostart"):
            autostart.start_if_armed()
        importlib.import_module("safestep.runtime").runtime.has_asked = True
        # Importing an adapter needs torch's names. patch_all() must not import torch.
        if _HOMES[name].startswith("integrations.") and "patch_all" not in name:
            importlib.import_module("safestep.integrations.patching").require_steps()
        value = getattr(importlib.import_module(f"safestep.{_HOMES[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted(__all__)
