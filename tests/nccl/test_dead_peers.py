"""A peer that dies across the network is an error in NCCL, and torch then aborts the process."""

import functools
import signal
import time

import pytest
import torch
import torch.distributed as dist

from safestep.watch import watchdog
from tests.contract.runs import digest
from tests.contract.toy import Plan, Setup
from tests.harness import run_job
from tests.harness.selection import has_old_nccl
from tests.nccl.test_rescue import weights_in
from tests.recovery import rescue_jobs
from tests.recovery.rescue_jobs import PLAN, Mishap, rescues
from tests.watch.test_nccl import lose_rank_one, total

pytestmark = pytest.mark.stand_in

# NCCL's own way to use the network within one host. torch's wait for dumps is cut short.
ACROSS_HOSTS = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
}
needs_abort_hooks = pytest.mark.skipif(has_old_nccl(), reason="the old class has no abort hooks")


def test_stock_torch_aborts_a_rank_whose_peer_has_died():
    job = run_job(lose_rank_one, backend="nccl", env=ACROSS_HOSTS, deadline_s=90)
    assert job.exit_codes == [-signal.SIGABRT, -signal.SIGKILL], job.output
    assert "remote process exited" in job.outputs[0]


def outlive_a_peer():
    total()
    time.sleep(2 * (dist.get_rank() == 0))
    return dist.group.WORLD._get_backend(torch.device("cuda")).get_error().name


def test_a_peer_that_has_finished_is_no_error():
    assert run_job(outlive_a_peer, backend="nccl", env=ACROSS_HOSTS).results == ["SUCCESS"] * 2


def never_judge(*_):
    """Leaves the ending to NCCL."""
    watchdog.Watchdog._has_cause_to_ask = lambda _: False


def train(folder, front, mishap, env, prepare=never_judge, plan=PLAN):
    folder.mkdir()
    call = rescue_jobs.train, Setup(front, "ddp"), plan, mishap, prepare, {}
    job = run_job(*call, cwd=folder, backend="nccl", env=ACROSS_HOSTS | env)
    assert not job.timed_out, job.output
    return job


@pytest.fixture(scope="module")
def after_two_steps(tmp_path_factory):
    def run(front):
        folder = tmp_path_factory.mktemp(front)
        return rescue_jobs.run(folder, f"{front}-ddp", max_steps=2).results[0]

    return functools.cache(run)


@pytest.mark.parametrize(
    ("front", "handling"),
    [
        pytest.param("trainer", "3", marks=needs_abort_hooks, id="trainer-abort"),
        pytest.param("trainer", "1", marks=needs_abort_hooks, id="trainer-as under torchrun"),
        pytest.param("lightning", "3", marks=needs_abort_hooks, id="lightning-abort"),
        # The collective ends with what its buffer held, and the training thread goes on.
        pytest.param("trainer", "2", id="trainer-no abort"),
    ],
)
def test_a_survivor_saves_its_last_step_and_the_job_ends(
    tmp_path, after_two_steps, front, handling
):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": handling}
    job = train(tmp_path / "job", front, Mishap(3), env)
    assert job.exit_codes[0] != 0, job.output
    (save,) = [each for each in rescues(tmp_path / "job") if each["cause"] == "saved"]
    assert (save["step"], save["ranks"]) == (2, [0])
    checkpoint = tmp_path / "job" / save["checkpoint"]
    saved = {name: digest(each) for name, each in weights_in(checkpoint).items()}
    assert saved and saved.items() <= after_two_steps(front).items()
    assert list(checkpoint.parent.glob(".rescue*")) == []


@needs_abort_hooks
def test_without_recover_the_abort_is_not_held_up(tmp_path):
    job = train(tmp_path / "job", "trainer", Mishap(3), {}, plan=Plan(windows=PLAN.windows))
    assert job.exit_codes == [-signal.SIGABRT, -signal.SIGKILL], job.output
    assert rescues(tmp_path / "job") == []
