"""Finds the private names in the package's source that may be a framework's."""

import ast
import re

from tests.harness.launchers import ROOT

_PRIVATE = re.compile(r"_(?!_\w*__$)\w+")
_NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}
_NOT_FRAMEWORKS = {"sys", "os", "threading", "runpy", "multiprocessing", "libc"}
_ONLY_ASK = {"hasattr", "get", "is_a", "is_in", "is_frame", "startswith", "endswith", "TypeVar"}


def private_names():
    """Yields the module, the line and the name."""
    for path in sorted((ROOT / "safestep").rglob("*.py")):
        module = ".".join(path.relative_to(ROOT / "safestep").with_suffix("").parts)
        if not module.startswith("parts."):
            for line, name in private_names_in(path.read_text()):
                yield module, line, name


def private_names_in(source):
    tree = ast.parse(source)
    own = set(_defined_in(tree)) | _NAMED_TUPLES
    for node in _unguarded_nodes(tree):
        for name in _names_of(node):
            if _PRIVATE.fullmatch(name) and name not in own and "safestep" not in name.lower():
                yield node.lineno, name


def _defined_in(tree):
    """The attributes of this file's classes."""
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(kind):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(getattr(node, "ctx", None), ast.Store) and _is_self(node):
                yield node.attr
        for node in kind.body:
            targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
            yield from (each.id for each in targets if isinstance(each, ast.Name))


def _is_self(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()")


def _unguarded_nodes(node):
    """Leaves out what is within `quietly()`, and texts that are only asked for or compared."""
    if isinstance(node, ast.With) and "quietly()" in ast.unparse(node.items[0]):
        return
    yield node
    only_asks = isinstance(node, ast.Compare | ast.JoinedStr)
    if isinstance(node, ast.Call):
        called = ast.unparse(node.func).rpartition(".")[2]
        only_asks = called in _ONLY_ASK or (called == "getattr" and len(node.args) == 3)
    for child in ast.iter_child_nodes(node):
        if not (only_asks and isinstance(child, ast.Constant | ast.Tuple)):
            yield from _unguarded_nodes(child)


def _names_of(node):
    if isinstance(node, ast.Attribute):
        root = ast.unparse(node).partition(".")[0]
        is_pythons = root in _NOT_FRAMEWORKS and "[" not in ast.unparse(node)
        return [] if _is_self(node) or is_pythons else [node.attr]
    if isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
        return str(node.value).split(".")
    if isinstance(node, ast.Import | ast.ImportFrom):
        paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        return [] if paths[0].startswith("safestep") else ".".join(paths).split(".")
    return []
