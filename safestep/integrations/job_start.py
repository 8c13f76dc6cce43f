"""Starts what serves the whole job: its timeouts, its loaders and its watchdog.

Never imports torch: ``patch_all()`` may run before a script has set the variables that torch reads.
"""

from __future__ import annotations

import dataclasses

from safestep.comm import timeouts
from safestep.job import world_group
from safestep.parts.table import STEPS, TIMEOUTS, WATCHDOG
from safestep.policy import Policy, job_options_set_by
from safestep.recovery.stopping.loader_workers import shield_workers_for_the_job
from safestep.runtime import runtime
from safestep.samples.patches import follow_loaders
from safestep.watch.lifecycle import start_watching, stop_watching


def _close_guards() -> None:
    from safestep.step.guard import close_all  # which imports torch

    close_all()


STEPS.undo, WATCHDOG.undo = _close_guards, stop_watching


def start_job(policy: Policy, replaces: bool = False) -> None:
    """Idempotent, free of collectives, and safe before torch is imported or a group exists.

    A later ``policy`` changes only the job options that it sets, unless it ``replaces`` them.
    """
    if runtime.options is None or replaces:
        options = policy
    else:
        options = dataclasses.replace(runtime.options, **job_options_set_by(policy))
    runtime.options = options
    # With no world group these only apply their patches, which check their parts when called.
    is_early = world_group() is None
    if is_early or TIMEOUTS.check():
        timeouts.inherit_timeouts(options.timeout)
    follow_loaders()
    if policy.recover:
        shield_workers_for_the_job()
    if is_early or WATCHDOG.check():
        start_watching(options)
