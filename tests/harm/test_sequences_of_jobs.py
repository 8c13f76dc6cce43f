"""Generates sequences of jobs in one folder, each beside the same job without safestep.

Whatever came before it, a start ends with the weights that stock gives for what it asked, or it
refuses, changes no checkpoint, and has an unfinished job to protect.
"""

import random
import shutil

import pytest

import safestep
from tests.recovery.small_jobs import FRONTS, Call, checkpoint_files, finish, start

STARTS = 7
CHANGES = ({}, {"target": -1.0}, {"rate": 0.2}, {"steps": 16})


def draw_calls(front, seed):
    """A start repeats the one before it, or is another job. Most are interrupted."""
    draw, calls = random.Random(f"{front}{seed}"), []
    folder = draw.choice(["out", None]) if front == "lightning" else "out"
    # Lightning by itself would not bring a shuffled order back from the named checkpoint.
    job = first = Call(front, folder=folder, shuffles=False)
    for _ in range(STARTS):
        if draw.random() < 0.5:
            requests = [None, None, "base", False if front == "trainer" else None]
            job = first.but(resume=draw.choice(requests), **draw.choice(CHANGES))
        mishap = draw.choice(["SIGTERM", "SIGKILL", None])
        calls.append(job.but(mishap=mishap and (mishap, draw.randint(1, 7))))
    return [*calls, job]


class Stock:
    """Unbroken runs, each in an empty folder."""

    def __init__(self, front, root):
        self.root, self.results = root, {}
        finish(root / "base", Call(front, target=3.0), stock=True)
        (self.base,) = (root / "base/out").glob("*[-=]4*")

    def resolve(self, call):
        return call.but(resume=str(self.base)) if call.resume == "base" else call

    def result_of(self, call):
        call = call.but(mishap=None, folder="out", resume=call.resume or None)
        if repr(call) not in self.results:
            self.results[repr(call)], _ = finish(self.root / "run", self.resolve(call), stock=True)
            shutil.rmtree(self.root / "run")
        return self.results[repr(call)]


@pytest.fixture(scope="module", params=FRONTS)
def stock(request, tmp_path_factory):
    return request.param, Stock(request.param, tmp_path_factory.mktemp("stock"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2, 12))]
)
def test_each_start_trains_its_own_job_or_refuses_and_loses_nothing(stock, seed, tmp_path):
    front, unbroken = stock
    stopped, has_unfinished = None, False
    for call in draw_calls(front, seed):
        before, job_asked = checkpoint_files(tmp_path), call.but(mishap=None)
        job = start(tmp_path, unbroken.resolve(call))
        (result,), (error,), (code,) = job.results, job.errors, job.exit_codes
        if error is not None:
            assert type(error) is safestep.SetupError, job.output
            assert has_unfinished, job.output
            assert call.resume is None
            assert job_asked != stopped
            assert checkpoint_files(tmp_path) == before
            continue
        if job_asked == stopped and call.resume is not False:
            assert "resuming after step" in job.output
        if code == 0:
            assert result[0] == unbroken.result_of(call), (call, job.output)
        else:
            assert code == {"SIGTERM": 75, "SIGKILL": -9}[call.mishap[0]], job.output
        has_unfinished |= code != 0
        stopped = job_asked if code == 75 else None
