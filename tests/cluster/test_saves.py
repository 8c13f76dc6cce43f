"""With recover: the save after a lost host, and hosts that have their own disks."""

import functools
import os
import shutil
import signal
import threading

import pytest
import torch.distributed as dist

from safestep.runtime import runtime
from tests.contract.toy import Setup
from tests.harness import run_job
from tests.harness.hosts import wait_until
from tests.recovery import preempted, rescue_jobs, small_jobs
from tests.recovery.rescue_jobs import PLAN, rescues
from tests.recovery.small_jobs import Call
from tests.recovery.test_rescue import STATISTICS, assert_goes_on, only_save

pytestmark = pytest.mark.cluster
both = pytest.mark.parametrize("front", small_jobs.FRONTS)


def after_the_save(action):
    def wait():
        wait_until(lambda: rescues("."), "the survivor's save")
        action()

    threading.Thread(target=wait, daemon=True).start()


def train_through_a_cut(spec, host):
    def at(alarm, phase, stock=preempted.Alarm.at):
        stock(alarm, phase)
        if (phase, alarm.counts[phase], dist.get_rank()) == ("forward", 8, 1):
            host.cut()
            after_the_save(host.mend)

    preempted.Alarm.at, runtime.timing.silent_host_s = at, 6
    return preempted.train(spec)


@both
def test_after_a_survivors_save_a_link_that_comes_back_finds_the_job_unchanged(
    cluster, front, tmp_path
):
    spec = preempted.Spec(front)
    job = run_job(train_through_a_cut, spec, cluster.nodes[1], hosts=cluster.nodes, cwd=tmp_path)
    assert job.exit_codes == [0, 0], job.output
    assert only_save(tmp_path, job)["step"] == 3
    assert job.results == preempted.finish(spec.stock(), tmp_path / "stock").results


def loses_power_in_step_3(host, lost_rank, gets_sigterm, trainer, parts):
    def strike(*_):
        if parts.steps() != 2:
            return
        if dist.get_rank() == lost_rank:
            host.lose_power()
        hook.remove()
        after_the_save(lambda: os._exit(1))  # as the scheduler would end it
        if gets_sigterm:
            threading.Timer(8, os.kill, [os.getpid(), signal.SIGTERM]).start()

    hook = getattr(parts.model, "toy", parts.model).norm.register_forward_hook(strike)


def train_until_a_host_is_lost(front, host, lost_rank, gets_sigterm):
    # After SIGTERM, neither of these waits may come before the save.
    runtime.timing.silent_host_s, runtime.timing.hung_rank_s = 600 if gets_sigterm else 6, 600
    prepare = functools.partial(loses_power_in_step_3, host, lost_rank, gets_sigterm)
    rescue_jobs.train(Setup(front, "ddp"), PLAN, None, prepare, {})


@pytest.mark.parametrize(
    ("front", "lost_rank", "gets_sigterm"),
    [("trainer", 0, False), ("lightning", 0, True), ("trainer", 1, True)],
)
def test_a_survivor_saves_when_a_host_loses_power(
    cluster, front, lost_rank, gets_sigterm, tmp_path
):
    """Rank 0's host also serves the store."""
    call = train_until_a_host_is_lost, front, cluster.nodes[lost_rank], lost_rank, gets_sigterm
    job = run_job(*call, hosts=cluster.nodes, cwd=tmp_path, deadline_s=120)
    save = only_save(tmp_path, job)
    assert (save["step"], save["ranks"]) == (2, [1 - lost_rank])
    assert_goes_on(tmp_path, f"{front}-ddp", 2, but=() if lost_rank else STATISTICS)


@pytest.mark.parametrize(
    ("front", "on_each_node"), [("lightning", False), ("trainer", False), ("trainer", True)]
)
def test_with_a_disk_for_each_host_a_stop_says_what_a_restart_needs(
    cluster, front, on_each_node, tmp_path
):
    def start(call):
        return run_job(small_jobs.script, [call], {}, [], hosts=cluster.nodes, cwd=tmp_path)

    options = {"save_on_each_node": True} if on_each_node else {}
    call = Call(front, folder=str(cluster.disk / "out"), options=options)
    job = start(call.stopped())
    assert job.exit_codes == [75, 75], job.output
    assert ("Run the same command to go on." in job.output) == on_each_node
    if not on_each_node:
        assert "copy it to node2 before you run the same command" in job.output
        shutil.copytree(*(host.disk / "out" for host in cluster.nodes), dirs_exist_ok=True)
    job = start(call)
    assert job.exit_codes == [0, 0], job.output
    assert job.results[0][0].steps_taken == 6
