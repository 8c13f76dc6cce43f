"""A script that skipped every step does not end as a success. Nothing else is made to fail."""

import sys
import unittest

import pytest
import torch

from tests.harm.entry_points import NAN, Loop, X, sgd
from tests.harness import run_job
from tests.harness.launchers import launch
from tests.health.support import findings, mlp

SCRIPT = """
import atexit, safestep, torch
atexit.register(print, "the script's own handler ran")
safestep.patch_all()
never_closed = open("losses.txt", "w")
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    model(torch.tensor([torch.nan])).sum().backward()
    optimizer.step()
    never_closed.write(str(step))
"""


@pytest.mark.slow
def test_a_script_ends_with_status_1_and_loses_nothing(tmp_path):
    result = launch([sys.executable, "-c", SCRIPT], tmp_path)
    assert result.returncode == 1, result.stdout
    assert "all 3 steps were skipped" in result.stdout
    assert "the script's own handler ran" in result.stdout
    assert (tmp_path / "losses.txt").read_text() == "012"


def train_on(batches, **options):
    loop, model = Loop("patch_all", **options), mlp()
    wrapped, optimizer = loop.set_up(model, sgd(model))
    for batch in batches:
        loop.step(wrapped(batch).sum(), optimizer)


def overflow_in_every_step():
    loop, model, scaler = Loop("patch_all"), mlp(), torch.amp.GradScaler("cpu")
    wrapped, optimizer = loop.set_up(model, sgd(model))
    for _ in range(3):
        scaler.scale(wrapped(X).sum()).backward()
        model[0].bias.grad *= torch.inf
        scaler.step(optimizer)
        scaler.update()


def skip_every_step():
    train_on([NAN] * 3)


def in_a_notebook():
    sys.ps1 = "In : "
    skip_every_step()


# Each program, the first rank's exit status, and whether it is warned.
PROGRAMS = {
    "skips every step": (skip_every_step, 1, True),
    "makes one update": (lambda: train_on([NAN, NAN, X]), 0, False),
    "is a sweep": (lambda: [train_on([X]), skip_every_step()], 0, True),
    "is silenced": (lambda: train_on([NAN] * 3, silence=["all-skipped"]), 0, False),
    "looks for its loss scale": (overflow_in_every_step, 0, False),
    "is a notebook": (in_a_notebook, 0, True),
    "is a unit test": (lambda: unittest.FunctionTestCase(skip_every_step).debug(), 0, True),
    "runs under pytest": (skip_every_step, 0, True),
}


def run_program(name):
    if name != "runs under pytest":
        del sys.modules["pytest"]
    PROGRAMS[name][0]()


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_ranks_that_learnt_nothing_fail_the_job(name, tmp_path):
    _, status, is_warned = PROGRAMS[name]
    job = run_job(run_program, name, cwd=tmp_path)
    assert (job.exit_codes, job.errors) == ([status, 0], [None, None]), job.output
    assert list(findings(tmp_path)) == ["all-skipped"] * is_warned
    assert ("The exit status is 1" in job.output) == bool(status)
