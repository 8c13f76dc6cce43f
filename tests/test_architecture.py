"""The package's imports keep to docs/architecture.md."""

import ast
import graphlib

from tests.harness.launchers import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in (ROOT / "safestep" / "step").rglob("*.py")
}


def imports_of(tree):
    """Also those within functions, and those for type checkers."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_the_step_has_no_import_circle():
    graph = {name: set(imports_of(tree)) & set(MODULES) for name, tree in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_the_step_knows_no_back_end_and_no_framework():
    above = ("safestep.backends", "safestep.integrations", "transformers", "accelerate")
    above += ("deepspeed", "lightning", "pytorch_lightning")
    assert [n for tree in MODULES.values() for n in imports_of(tree) if n.startswith(above)] == []


def test_the_step_rebinds_no_module_level_name():
    nodes = ((name, node) for name, tree in MODULES.items() for node in ast.walk(tree))
    assert [name for name, node in nodes if isinstance(node, ast.Global)] == []
