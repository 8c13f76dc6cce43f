"""The errors that safestep raises."""

from __future__ import annotations

import importlib.util


class SafeStepError(Exception):
    """Base class of all of safestep's errors."""


class PolicyError(SafeStepError, ValueError):
    """An option or a ``SAFESTEP_*`` variable is wrong, or differs between ranks."""


class SetupError(SafeStepError):
    """This set-up cannot be guarded."""


class MissingFrameworkError(SetupError, ImportError):
    """A framework is needed and not installed."""


class InvalidStepError(SafeStepError):
    """A step was invalid, and the policy says to raise."""


class BadIndexError(SafeStepError, IndexError):
    """An embedding index or a class label was out of range."""


class SkipBudgetError(SafeStepError):
    """More steps were skipped than the policy allows."""


def require_framework(module: str, *, extra: str, needed_by: str) -> None:
    """Raise an error that names the extra to install, if ``module`` is missing."""
    if importlib.util.find_spec(module) is None:
        raise MissingFrameworkError(
            f"safestep: {needed_by} needs {module}, which is not installed. "
            f"Install safestep with its extra: safestep[{extra}]"
        )
