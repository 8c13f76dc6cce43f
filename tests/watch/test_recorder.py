"""The Flight Recorder's entries as older releases write them, and jobs without one."""

import os
import time

import pytest
import torch.distributed as dist

from safestep.watch import collectives, recorder
from safestep.watch.graphs import CaptureHistory, Change
from tests.harness import run_ranks
from tests.watch.support import (
    IMPATIENT,
    incidents,
    needs_recorder,
    reports,
    run_watched,
    wait_until,
)


def entry(number, name="all_reduce"):
    return {
        "collective_seq_id": number,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [],
        "retired": True,
        "state": "completed",
    }


@pytest.mark.parametrize(
    ("entries", "changes", "from_the_first", "expected"),
    [
        ([entry(1), entry(2)], [], True, ([1, 2], True)),
        ([entry(7), entry(8)], [], False, ([7, 8], True)),
        ([entry(2)], [], True, ([2], False)),
        ([entry(1), entry(3)], [], True, ([1, 3], False)),
        # Two collectives are captured, and replayed three times.
        ([entry(1), entry(4)], [Change(), Change(1, 3, 2, 6)], True, ([1, 8], True)),
        # Older releases record a captured collective if it is coalesced.
        ([entry(1, "allreduce_coalesced")], [Change(), Change(0, 1, 1, 0)], True, ([], True)),
        ([entry(1)], [Change(), Change(0, 2, 2, 0)], True, ([], False)),
    ],
)
def test_nccls_numbers_hold_only_if_each_is_accounted_for(
    entries, changes, from_the_first, expected
):
    calls, numbered = collectives.in_launch_order(entries, CaptureHistory(changes), from_the_first)
    assert ([call.number for call in calls], numbered) == expected


def recorded_after_turning_on(size):
    environment = dict(os.environ)
    recorder.turn_on(size)
    assert environment == os.environ
    dist.init_process_group("gloo")
    for _ in range(9):
        dist.barrier()
    return len(recorder.entries("gloo"))


@needs_recorder
@pytest.mark.parametrize(("env", "size"), [({}, 5), ({"TORCH_FR_BUFFER_SIZE": "0"}, 0)])
def test_the_recorder_is_turned_on_unless_the_user_has_sized_it(env, size):
    assert run_ranks(recorded_after_turning_on, 5, world=1, backend=None, env=env) == [size]


class OwnGroup(dist.ProcessGroup):
    def getBackendName(self):
        return "own"


def on_a_backend_of_its_own():
    def make(_store, rank, size, _timeout):
        return OwnGroup(rank, size)

    dist.Backend.register_backend("own", make, devices=["cpu"])
    dist.init_process_group("own")
    wait_until(lambda: incidents("."))
    time.sleep(0.3)


@pytest.mark.parametrize(("silence", "count"), [([], 1), (["unknown-backend"], 0)])
def test_an_unknown_backend_is_named_and_its_stalls_are_still_told(tmp_path, silence, count):
    setup = {"backend": None, "pace": IMPATIENT, "options": {"silence": silence}}
    job = run_watched(on_a_backend_of_its_own, cwd=tmp_path, **setup)
    assert job.exit_codes == [0, 0], job.output
    notices = [each for each in reports(job.output) if "does not know the backend 'own'" in each]
    assert len(notices) == count
    for part in ("verdicts", "timeout", "surviving rank's save", "vote", "[unknown-backend]"):
        assert all(part in notice for notice in notices)
    assert incidents(tmp_path)[0]["cause"] == "stall"
