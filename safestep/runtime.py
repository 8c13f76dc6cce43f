"""What belongs to the job as a whole: its options, timeouts and watchdog, and who guards what.

Never imports torch: ``patch_all()`` may run before a script has set the variables that torch reads.
"""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from safestep.comm import timeouts
from safestep.job import world_group
from safestep.parts.table import STEPS, TIMEOUTS, WATCHDOG
from safestep.policy import Policy, job_options_set_by
from safestep.recovery.stopping.loader_workers import shield_workers_for_the_job
from safestep.samples.patches import follow_loaders
from safestep.step.owners import Owners
from safestep.watch.lifecycle import start_watching, stop_watching

_options: Policy | None = None
notices_given: set[str] = set()
owners = Owners()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=owners.after_fork)
STEPS.undo, WATCHDOG.undo = owners.close_all, stop_watching


def start_job(policy: Policy, replaces: bool = False) -> None:
    """Idempotent, free of collectives, and safe before torch is imported or a group exists.

    A later ``policy`` changes only the job options that it sets, unless it ``replaces`` them.
    """
    global _options
    changes: dict[str, Any] = job_options_set_by(policy)
    _options = policy if _options is None or replaces else dataclasses.replace(_options, **changes)
    # With no world group these only apply their patches, which check their parts when called.
    is_early = world_group() is None
    if is_early or TIMEOUTS.check():
        timeouts.inherit_timeouts(_options.timeout)
    follow_loaders()
    if policy.recover:
        shield_workers_for_the_job()
    if is_early or WATCHDOG.check():
        start_watching(_options)


def job_has_started() -> bool:
    return _options is not None


def job_options() -> Policy:
    """A policy whose ``JOB_OPTIONS`` are those in force."""
    return _options or Policy()


def log_dir_for(policy: Policy) -> str:
    """A guard has a folder of its own only if its policy names one."""
    return job_options_set_by(policy).get("log_dir") or job_options().log_dir


def stop_job() -> None:
    """Stop what :func:`start_job` started, patches apart."""
    global _options
    _options = None
    owners.close_all()
    notices_given.clear()
    stop_watching()
    timeouts.forget_timeouts()
