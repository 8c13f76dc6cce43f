import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import new_group
from torch.distributed.device_mesh import init_device_mesh

import safestep
from safestep.patches import applied_patches
from tests.harness import run_job, run_ranks


def timeout_of(group):
    return safestep.group_timeouts()[group.group_name]


def make_groups(patched):
    earlier = dist.new_group()
    earlier_explicit = dist.new_group(timeout=timedelta(seconds=77))
    if patched:
        safestep.patch_all()
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))
    return {
        "world": safestep.group_timeouts()["default"],
        "earlier": timeout_of(earlier),
        "earlier explicit": timeout_of(earlier_explicit),
        "later": timeout_of(new_group()),
        "later explicit": timeout_of(dist.new_group(timeout=timedelta(seconds=1800))),
        "mesh": timeout_of(mesh.get_group("replicate")),
    }


@pytest.mark.parametrize(("patched", "inherited"), [(False, 1800), (True, 613)])
def test_groups_inherit_the_world_groups_timeout_only_when_patched(patched, inherited):
    for timeouts in run_ranks(make_groups, patched):
        assert timeouts == {
            "world": 613,
            "earlier": inherited,
            "earlier explicit": 77,
            "later": inherited,
            "later explicit": 1800,
            "mesh": inherited,
        }


def change_twice():
    safestep.patch_all(timeout=100)
    dist.init_process_group("gloo")
    dist.new_group()
    dist.new_group(timeout=timedelta(seconds=100))
    dist.new_group(timeout=timedelta(seconds=1800))
    before = list(safestep.group_timeouts().values())
    safestep.set_timeout(200)
    after = list(safestep.group_timeouts().values())
    safestep.unpatch_all()
    return before, after, timeout_of(dist.new_group())


def test_set_timeout_moves_inherited_timeouts_and_keeps_explicit_ones():
    before, after, unpatched = run_ranks(change_twice, backend=None)[0]
    assert before == [100, 100, 100, 1800]
    assert after == [200, 200, 100, 1800]
    assert unpatched == 1800


def wait_for_absent_peer(made_first, operation):
    escape = dist.new_group(timeout=timedelta(seconds=60))
    group = dist.new_group() if made_first else None
    dist.barrier(escape)
    safestep.set_timeout(3)
    group = group or dist.new_group()
    outcome = None
    if dist.get_rank() == 0:
        started = time.monotonic()
        with pytest.raises(RuntimeError) as error:
            if operation == "recv":
                dist.recv(torch.zeros(1), 1, group=group)
            else:
                dist.all_reduce(torch.zeros(1), group=group)
        outcome = str(error.value), time.monotonic() - started
    dist.barrier(escape)
    return outcome


@pytest.mark.parametrize(
    ("made_first", "operation"), [(True, "all_reduce"), (False, "all_reduce"), (False, "recv")]
)
def test_the_timeout_is_enforced(made_first, operation):
    if made_first and not hasattr(dist.ProcessGroup, "set_timeout"):
        assert "does not enforce a new timeout" in run_job(change_twice, backend=None).output
        return
    message, waited_s = run_ranks(wait_for_absent_peer, made_first, operation, deadline_s=45)[0]
    assert "Timed out waiting 3000ms" in message
    assert waited_s >= 3


def under_debug_wrappers():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.init_process_group("gloo", timeout=timedelta(seconds=613))
    dist.new_group()
    safestep.patch_all()
    dist.new_group()
    return list(safestep.group_timeouts().values())


def test_timeouts_reach_backends_under_debug_wrappers():
    assert run_ranks(under_debug_wrappers, backend=None)[0] == [613, 613, 613]


def split_like_torch():
    # dist.split_group refuses a CPU, so this takes its two steps: find a timeout, then split.
    safestep.patch_all()
    timeout = dist.distributed_c10d._get_default_timeout("gloo")
    group = dist.group.WORLD.split_group([0, 1], timeout=timeout, group_name="split")
    dist.barrier(group)
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "split_group"), reason="needs torch 2.9")
def test_a_split_group_inherits_too():
    # A plain "gloo" group serves two device types. torch splits it once for each, under the same
    # store keys, and the second connection may read the first one's addresses and hang.
    assert run_ranks(split_like_torch, backend="cpu:gloo") == [613, 613]


def group_of_rank_zero():
    safestep.patch_all()
    dist.new_group([0])
    return list(safestep.group_timeouts().values())


def test_a_rank_lists_only_its_own_groups():
    assert run_ranks(group_of_rank_zero) == [[613, 613], [613]]


@pytest.mark.parametrize("seconds", [0, -1, float("inf"), "soon", None, True])
def test_a_wrong_timeout_is_refused(seconds):
    with pytest.raises(safestep.PolicyError, match="number of seconds"):
        safestep.set_timeout(seconds)


def set_a_timeout():
    safestep.set_timeout(77)
    return safestep.group_timeouts(), len(applied_patches())


def test_switched_off_it_changes_nothing():
    results = run_ranks(set_a_timeout, world=1, env={"SAFESTEP_ENABLE": "0"})
    assert results == [({"default": 613}, 0)]
