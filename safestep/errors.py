"""The errors that safestep raises."""

from __future__ import annotations

import importlib.util

from safestep.text import as_message


class SafeStepError(Exception):
    """Base class of all of safestep's errors."""

    # How many ranks raise it together, in a step that has left their state as it was.
    _voters: int | None = None

    def __str__(self) -> str:
        return as_message(super().__str__())


class PolicyError(SafeStepError, ValueError):
    """An option or a `SAFESTEP_*` variable is wrong, or differs between ranks."""


class SetupError(SafeStepError):
    """This set-up cannot be guarded: an argument is wrong, or a framework is missing or unfit."""


class MissingFrameworkError(SetupError, ImportError):
    """A framework is needed and not installed."""


class InvalidStepError(SafeStepError):
    """A step was invalid under `on_invalid="raise"`, or an update made weights non-finite."""


class BadIndexError(SafeStepError, IndexError):
    """An index into a table, or a class label, was out of range.

    In a guarded step it is raised on every rank that votes, before any weight changes.
    """


class SkipBudgetError(SafeStepError):
    """More steps or samples were skipped than the policy allows, or every step of the run was.

    The weights are those of the last good step.
    """


class DivergenceError(SafeStepError):
    """The loss has risen and stays up, and `on_divergence` ends the job. All ranks raise it.

    Under Trainer and Lightning, the text names the last checkpoint from before the rise.

    Attributes:
        good_step: A checkpoint of this step, or of an earlier one, is from before the rise.
    """

    def __init__(self, message: str = "", good_step: int = 0) -> None:
        super().__init__(message)
        self.good_step = good_step


def require_framework(module: str, *, extra: str, needed_by: str) -> None:
    """Raise an error that names the extra to install, if ``module`` is missing."""
    if importlib.util.find_spec(module) is None:
        raise MissingFrameworkError(
            f"safestep: {needed_by} needs {module}, which is not installed. "
            f"Install safestep with its extra: safestep[{extra}]"
        )
