"""What belongs to the job as a whole: its options, its group timeouts and its watchdog.

Never imports torch: ``patch_all()`` may run before a script has set the variables that torch reads.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from safestep import timeouts
from safestep.policy import Policy, job_options_set_by
from safestep.watch.lifecycle import start_watching, stop_watching

_options: Policy | None = None


def start_job(policy: Policy) -> None:
    """Idempotent, free of collectives, and safe before torch is imported or a group exists.

    After the first call, ``policy`` changes only the job options that it sets itself.
    """
    global _options
    changes: dict[str, Any] = job_options_set_by(policy)
    _options = policy if _options is None else dataclasses.replace(_options, **changes)
    timeouts.inherit_timeouts(_options.timeout)
    start_watching(_options)


def job_has_started() -> bool:
    return _options is not None


def job_options() -> Policy:
    """A policy whose ``JOB_OPTIONS`` are those in force."""
    return _options or Policy()


def stop_job() -> None:
    """Stop what :func:`start_job` started, patches apart."""
    global _options
    _options = None
    stop_watching()
    timeouts.forget_timeouts()
