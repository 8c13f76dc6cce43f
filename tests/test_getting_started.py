"""The commands of docs/getting-started.md, in order, print what the page shows."""

import itertools
import os
import re
import runpy
import shlex
import shutil
import sys

import pytest

import safestep
from safestep import cli
from tests.harness import run_job
from tests.harness.launchers import ROOT

pytestmark = pytest.mark.tooling

PAGE = (ROOT / "docs" / "getting-started.md").read_text()


def run_script(name):
    """tests/unchanged has the real launcher and the real switch, which are slow to start."""
    if os.environ.get("SAFESTEP_ENABLE"):
        safestep.patch_all()
    sys.argv = [name]
    runpy.run_path(name, run_name="__main__")


def output_of(command, folder):
    words = shlex.split(command)
    settings = list(itertools.takewhile(lambda word: "=" in word, words))
    variables = dict(each.split("=") for each in settings)
    variables |= {"XDG_STATE_HOME": str(folder / "state"), "COLUMNS": "300"}
    options = {"env": variables, "cwd": folder, "backend": None}
    match words[len(settings) :]:
        case ["torchrun", "--nproc-per-node", ranks, script]:
            return run_job(run_script, script, world=int(ranks), **options).output
        case ["safestep", *arguments]:
            return run_job(cli.main, arguments, world=1, **options).output
        case ["rm", "-r", name]:
            shutil.rmtree(folder / name)
            return ""
    raise AssertionError(f"this test cannot run {command}")


def test_each_command_prints_what_the_page_shows(tmp_path):
    (script,) = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "train.py").write_text(script)
    steps = re.findall(r"```sh\n([^`]*)```\s*```text\n([^`]*)```", PAGE)
    assert len(steps) == PAGE.count("```text") >= 3
    for commands, shown in steps:
        output = "\n".join(output_of(each, tmp_path) for each in commands.splitlines())
        for line in shown.splitlines():
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(pattern, output), f"{line!r} is not in:\n{output}"
