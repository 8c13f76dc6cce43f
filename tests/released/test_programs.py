"""A program written against release cbb11ff runs as it did, and that release's counters load."""

import json
import os
from pathlib import Path

import pytest

import safestep
from tests.harness import run_ranks
from tests.released.cbb11ff import program

RELEASED = Path(program.__file__).parent
EXPECTED = json.loads((RELEASED / "program.json").read_text())
STATES = sorted((RELEASED / "states").iterdir())


def run_alone():
    for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"):
        del os.environ[name]
    return program.main(), {
        path.name: json.loads(path.read_text()) for path in Path("states").iterdir()
    }


def test_its_program_gives_the_same_results_and_saves_the_same_counters():
    ((results, states),) = run_ranks(run_alone, world=1, backend=None)
    assert results == EXPECTED["results"]
    assert set(EXPECTED["names"]) <= set(safestep.__all__)
    for path in STATES:
        old = json.loads(path.read_text())
        assert {key: states[path.name][key] for key in old} == old, path.name


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("optimizers", [1, 2])
@pytest.mark.parametrize("path", STATES, ids=lambda path: path.stem)
def test_its_guard_state_opens_whole(path, optimizers):
    old = json.loads(path.read_text())
    assert old["skipped"] == 3
    loaded = program.plain(resume_from=path, optimizers=optimizers)
    assert {key: loaded[key] for key in old} == old
