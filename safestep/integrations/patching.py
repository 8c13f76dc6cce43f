"""``patch_all()``: every integration at once, for frameworks imported before or after it."""

from __future__ import annotations

import importlib
from typing import Any

from safestep.asked import set_asked
from safestep.integrations import children, framework_hooks
from safestep.integrations.deepspeed import zero3_loading
from safestep.integrations.job_start import start_job, stop_job
from safestep.integrations.saving.patches import watch_saves
from safestep.job import world_group
from safestep.parts.agreement import WORLD_PATCH, join_world
from safestep.parts.table import PARTS, STEPS
from safestep.patches import remove_all_patches
from safestep.policy import Policy, is_switched_off, job_policy, policy_from_options, set_job_policy


def patch_all(**options: Any) -> None:
    """Guard every training loop that this process starts.

    Call it on every rank, as the script's first line. It runs no collective, and the frameworks
    may be imported before or after it. A second call only replaces the policy.

    Args:
        **options: Fields of `Policy`. They are also the defaults of the other entry points.

    Raises:
        PolicyError: If an option or a `SAFESTEP_*` variable is unknown, or has a wrong value.
    """
    if not is_switched_off():
        patch_everything(policy_from_options(options), asked=True)


def patch_everything(policy: Policy, asked: bool) -> None:
    """``asked`` is false where only ``SAFESTEP_ENABLE`` or ``safestep run`` has turned us on."""
    set_asked(asked)
    was_on = job_policy() is not None
    set_job_policy(policy)
    if not was_on and world_group() is not None:
        join_world()
    start_job(policy, replaces=was_on)
    for patch in (WORLD_PATCH, *framework_hooks.PATCHES, *children.PATCHES, *zero3_loading.PATCHES):
        patch.apply()
    watch_saves()
    if not was_on:
        framework_hooks.watch_plain_loops()


def require_steps() -> None:
    """Raise :class:`SetupError` if this release of torch lacks what every entry point needs."""
    if not is_switched_off():
        importlib.import_module("torch")
        STEPS.check()


def unpatch_all() -> None:
    """Turn safestep off in this process.

    This removes all patches, stops the watchdog and closes every guard, also those of `protect`
    and the other entry points. Process groups keep the timeouts that they were given.

    Call it on every rank, between the same two steps. A rank that is still guarded would wait
    for the others at its next step.
    """
    stop_job()
    remove_all_patches()
    for part in PARTS:
        part.forget()
    set_job_policy(None)
    set_asked(True)
