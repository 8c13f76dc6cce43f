"""Finds the test, such as ``if rank == 0``, that keeps some ranks from a line of the script."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import warnings
from collections.abc import Iterable
from typing import Any

from safestep.watch.source import Line

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_EXITS = (ast.Return, ast.Continue)
_RANK = re.compile(r"((global|local|world|dist|my|get)_)?rank|(local_)?process_index", re.I)
_IS_ONE_RANK = re.compile(
    r"(is_)?((local|world|global)_)?((main|master|last)_process|process_zero|rank_?(zero|0))"
    r"|is_(global_zero|main|master|primary)"
)
_ONE_RANK_DECORATOR = re.compile(r"rank_zero_only|on_(local_)?(main|last)_process")
_LONGEST_QUOTE = 50


def rank_test(line: Line) -> str:
    """Quote the test that keeps some ranks from this line and gives them no call in its place."""
    path = _path_to(line)
    for node in path:
        if isinstance(node, _FUNCTIONS):
            for decorator in node.decorator_list:
                if _ONE_RANK_DECORATOR.fullmatch(_name_of(decorator)):
                    return _quote("@", decorator, line)
    tests = [
        node
        for node in ast.walk(path[0] if path else ast.Pass())
        if isinstance(node, ast.If) and _singles_out_ranks(node.test)
    ]
    for node in tests:
        if node in path and node is not path[-1]:
            in_first_arm = _holds(node.body, line.number)
            own, other = (node.body, node.orelse) if in_first_arm else (node.orelse, node.body)
            # After an arm that returns, the rest of the function is the other arm.
            if _callees(other) - {"print"} or (own and isinstance(own[-1], _EXITS)):
                continue
            # As in `if rank != 0: barrier()`, some work, and `if rank == 0: barrier()`.
            callees = _callees(path[-1:]) - {"print"}
            if not any(callees & _callees(each.body) for each in tests if each not in path):
                return _quote("if ", node.test, line)
        elif _returns_before(node, path, line.number):
            return _quote("if ", node.test, line)
    return ""


def _returns_before(node: ast.If, path: list[ast.AST], number: int) -> bool:
    """As in ``if rank != 0: return``, in a block that goes on to the given line."""
    if node.orelse or not isinstance(node.body[-1], _EXITS) or _callees(node.body):
        return False
    blocks = (getattr(each, "body", ()) for each in path)
    return node.lineno < number and any(node in block and _holds(block, number) for block in blocks)


def _singles_out_ranks(test: ast.expr) -> bool:
    """True for ``rank == 0`` or ``is_main_process``, but not for ``local_rank != -1``."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _singles_out_ranks(test.operand) or bool(_RANK.fullmatch(_name_of(test.operand)))
    if isinstance(test, ast.BoolOp):
        combine = any if isinstance(test.op, ast.And) else all
        return combine(map(_singles_out_ranks, test.values))
    if isinstance(test, ast.Compare):
        comparison = type(test.ops[0]), ast.unparse(test.comparators[0]).strip("[]()")
        return bool(_RANK.fullmatch(_name_of(test.left))) and (
            (comparison[0] in (ast.Eq, ast.NotEq) and comparison[1].isdigit())
            or (comparison[0] in (ast.In, ast.NotIn) and comparison[1] in ("-1, 0", "0, -1"))
            or comparison in ((ast.Gt, "0"), (ast.LtE, "0"))
        )
    return bool(_IS_ONE_RANK.fullmatch(_name_of(test)))


def _path_to(line: Line) -> list[ast.AST]:
    """The statements around a line, outermost first, from its function down."""
    tree = _parse(line.file)
    if tree is None:
        return []
    path: list[ast.AST] = [tree]
    while True:
        children = (each for each in ast.iter_child_nodes(path[-1]))
        blocks = (each for each in children if isinstance(each, ast.stmt | ast.ExceptHandler))
        inner = next((each for each in blocks if _holds([each], line.number)), None)
        if inner is None:
            return path
        path = [inner] if isinstance(inner, _FUNCTIONS) else [*path, inner]


@functools.lru_cache(maxsize=64)
def _parse(file: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python said it when it compiled the file
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # edited since the job began
        return None


def _holds(block: Iterable[Any], number: int) -> bool:
    return any(node.lineno <= number <= node.end_lineno for node in block)


def _callees(block: Iterable[ast.AST]) -> set[str]:
    return {_name_of(n) for top in block for n in ast.walk(top) if isinstance(n, ast.Call)}


def _name_of(node: ast.AST) -> str:
    """The last name of ``a.b.c`` or ``a.b.c(...)``."""
    if isinstance(node, ast.Call):
        return _name_of(node.func)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _quote(keyword: str, node: ast.expr, line: Line) -> str:
    text = ast.unparse(node)
    if len(text) > _LONGEST_QUOTE:
        text = text[: _LONGEST_QUOTE - 3] + "..."
    return f"`{keyword}{text}` at {os.path.basename(line.file)}:{node.lineno}"
