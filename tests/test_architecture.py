"""The package's imports keep to the contracts in pyproject.toml."""

import sys

import pytest

from tests.harness import launch
from tests.harness.launchers import ROOT

pytestmark = pytest.mark.tooling


def test_imports_point_downwards_and_close_no_circle():
    code = "from importlinter.cli import lint_imports_command as lint; lint()"
    done = launch([sys.executable, "-c", code, "--no-cache"], ROOT)
    assert done.returncode == 0 and " 0 broken" in done.stdout, done.stdout
