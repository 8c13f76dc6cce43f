"""The package keeps to the import contracts in pyproject.toml, and one name means one thing."""

import ast
import sys
from collections import Counter

import pytest

from tests.harness import launch
from tests.harness.launchers import ROOT

pytestmark = pytest.mark.tooling


def test_imports_point_downwards_and_close_no_circle():
    code = "from importlinter.cli import lint_imports_command as lint; lint()"
    done = launch([sys.executable, "-c", code, "--no-cache"], ROOT)
    assert done.returncode == 0 and " 0 broken" in done.stdout, done.stdout


def test_no_two_public_classes_have_one_name():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "safestep").rglob("*.py"))
    names = Counter(
        node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []
