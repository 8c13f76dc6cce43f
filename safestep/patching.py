"""``patch_all()``: every integration at once, for frameworks imported before or after it."""

from __future__ import annotations

import sys
from typing import Any

from safestep.integrations import automatic, children
from safestep.integrations.deepspeed import zero3_loading
from safestep.patches import remove_all_patches
from safestep.policy import policy_from_options, set_job_policy
from safestep.runtime import start_job, stop_job


def patch_all(**options: Any) -> None:
    """Guard every training loop that this process starts. Call it first, on every rank.

    The keywords are the fields of :class:`Policy`. A second call only replaces the policy.
    """
    policy = policy_from_options(options)
    set_job_policy(policy)
    start_job(policy)
    for patch in (*automatic.PATCHES, *children.PATCHES, *zero3_loading.PATCHES):
        patch.apply()


def unpatch_all() -> None:
    """Turn safestep off in this process: undo its patches, and close its guards, explicit or not.

    Process groups keep the timeouts that they were given.
    """
    # Without that module there is no guard, and importing it would import torch.
    for guard in list(getattr(sys.modules.get("safestep.step.guard"), "live_guards", ())):
        guard.close()
    stop_job()
    remove_all_patches()
    set_job_policy(None)
