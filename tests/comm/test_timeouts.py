import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import new_group
from torch.distributed.device_mesh import init_device_mesh

import safestep
from safestep.comm import pairwise, timeouts
from safestep.integrations.patching import patch_everything
from safestep.patches import applied_patches
from safestep.policy import Policy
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
    for found in run_ranks(make_groups, patched):
        assert found == {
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


def short_timeouts(how):
    """Under the switch, the script asks for 20 s in one of several ways."""
    short = timedelta(seconds=20)
    if how in ("before", "declared"):
        patch_everything(Policy(), asked=False)
    if how == "declared":  # Trainer's ddp_timeout, where it does not reach the world group
        timeouts.declare_timeout(short)
    dist.init_process_group("cpu:gloo", timeout=None if how == "declared" else short)
    earlier = dist.new_group()
    if how != "stock":
        patch_everything(Policy(), asked=how == "asked")
    groups = [dist.group.WORLD, earlier, dist.new_group()]
    found = [timeouts.timeout_of(group) for group in groups]
    found += [pairwise.timeout_for(earlier), dist.distributed_c10d._get_default_timeout("gloo")]
    return [each.total_seconds() for each in found]


@pytest.mark.parametrize(
    ("how", "env", "world", "others"),
    [
        ("stock", {}, 20, 1800),
        ("before", {}, 20, 1800),
        ("after", {}, 20, 1800),
        ("declared", {}, 1800, 1800),
        ("asked", {}, 20, 20),
        ("before", {"SAFESTEP_TIMEOUT": "30"}, 20, 30),
    ],
)
def test_no_timeout_is_shortened_in_a_script_that_never_asked(how, env, world, others):
    results = run_ranks(short_timeouts, how, world=1, backend=None, env=env)
    assert results == [[world, *[others] * 4]]


def wait_long_in_a_side_group(is_guarded):
    if is_guarded:
        patch_everything(Policy(), asked=False)
    dist.init_process_group("gloo")
    timeouts._change_timeout(dist.group.WORLD, timedelta(seconds=1))  # once the ranks have met
    side = dist.new_group()
    time.sleep(2 * dist.get_rank())
    dist.barrier(side)


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_side_group_may_wait_longer_than_the_world_group(is_guarded):
    assert run_ranks(wait_long_in_a_side_group, is_guarded, backend=None) == [None, None]


def lengthen_under_the_switch():
    patch_everything(Policy(), asked=False)
    dist.init_process_group("gloo", timeout=timedelta(hours=2))
    return timeouts.timeout_of(dist.new_group())


def test_a_longer_timeout_is_inherited_in_a_script_that_never_asked():
    assert run_ranks(lengthen_under_the_switch, world=1, backend=None) == [timedelta(hours=2)]


def choose_one_later():
    safestep.patch_all()
    group = dist.new_group()
    group.set_timeout(timedelta(hours=5))
    safestep.patch_all()
    return timeout_of(group)


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "set_timeout"), reason="needs a newer torch")
def test_a_timeout_that_the_script_sets_on_a_group_stays():
    assert run_ranks(choose_one_later, world=1) == [5 * 3600]
