"""What every way in does for the job as a whole, whichever framework it guards."""

from __future__ import annotations

from safestep import timeouts
from safestep.policy import Policy
from safestep.watch.lifecycle import start_watching, stop_watching

_has_started = False


def start_job(policy: Policy) -> None:
    """Idempotent, free of collectives, and safe before torch is imported or a group exists."""
    global _has_started
    _has_started = True
    timeouts.inherit_timeouts(policy.timeout)
    start_watching(policy)


def job_has_started() -> bool:
    return _has_started


def stop_job() -> None:
    """Stop what :func:`start_job` started, patches apart."""
    global _has_started
    _has_started = False
    stop_watching()
    timeouts.forget_timeouts()
