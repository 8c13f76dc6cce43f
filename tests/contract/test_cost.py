"""What a healthy step adds, counted and not timed."""

import collections
import contextlib
import sys

import torch
import torch.distributed as dist

from tests.contract.runs import train
from tests.contract.setups import MAIN, over
from tests.contract.toy import Plan, Setup

HOST_READS = ("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "numpy", "cpu")


@contextlib.contextmanager
def counting():
    """Count, by kind, the calls that safestep's own code makes."""
    counts = collections.Counter()

    def count(owner, name, kind):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            caller = sys._getframe(1)
            # What clipping calls passes through our listener.
            if caller.f_globals["__name__"].startswith("safestep.") and (
                not caller.f_globals["__name__"].endswith(".clipping")
            ):
                is_roll_call = caller.f_globals["__name__"].endswith("pairwise")
                is_roll_call |= caller.f_code.co_name == "sum_on_cpu"
                counts["roll call " * is_roll_call + kind] += 1
            return original(*args, **kwargs)

        setattr(owner, name, counted)

    for name in HOST_READS:
        count(torch.Tensor, name, "host read")
    for name in ("all_reduce", "all_gather", "broadcast", "barrier"):
        count(dist, name, "collective")
    count(dist.ProcessGroupGloo, "allreduce", "collective")
    count(torch, "_foreach_norm", "gradient pass")
    yield counts


def added_per_step(setup, accumulation):
    short, long = (
        train(setup, Plan(tuple(range(steps)), accumulation), probe=counting).extras[-1]
        for steps in (1, 3)
    )
    return {kind: count / 2 for kind, count in (long - short).items()}


@over([setup for setup in MAIN if setup.back != "single"] + [Setup("trainer", "ddp", "fp16")])
def test_a_step_adds_one_collective_and_one_host_read_at_any_accumulation(setup):
    counts = added_per_step(setup, accumulation=3)
    assert (counts["collective"], counts["host read"]) == (1, 1)
    # One for each micro-batch; in manual optimization, also for each backward pass and update.
    assert counts.get("roll call collective", 0) == {"lightning": 3, "manual": 7}.get(
        setup.front, 0
    )
    assert counts.get("gradient pass", 0) <= 1


@over([Setup("engine", f"zero{stage}", kind) for stage in (1, 2, 3) for kind in ("bf16", "fp16")])
def test_deepspeeds_own_norm_is_reused(setup):
    assert "gradient pass" not in added_per_step(setup, accumulation=1)
