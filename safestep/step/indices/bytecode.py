"""Finds the places where a method subscripts an attribute of ``self``: ``self.a.b[ids]``."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple

# Instructions that go straight on, and never copy or reorder what is on the stack. Any other,
# such as one from a later Python, ends the search.
_PLAIN = (
    *("LOAD_", "CALL", "PRECALL", "KW_NAMES", "PUSH_NULL"),
    *("BINARY_", "UNARY_", "BUILD_", "EXTENDED_ARG"),
)
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Subscript(NamedTuple):
    code: CodeType
    # Of the instruction that loads the last attribute, as a frame's `f_lasti` gives it.
    offset: int
    # The attributes that lead from `self` to what is subscripted.
    path: tuple[str, ...]


def subscripts_in(method: CodeType, attributes: set[str]) -> list[Subscript]:
    """Those of any of ``attributes``."""
    if not (method.co_argcount and _mentions(method, attributes)):  # disassembling is slow
        return []
    found = _subscripts_of(method.co_varnames[0], method)
    return [each for each in found if each.path[-1] in attributes]


def _mentions(code: CodeType, attributes: set[str]) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return not attributes.isdisjoint(code.co_names) or any(_mentions(c, attributes) for c in inner)


def _subscripts_of(variable: str, code: CodeType) -> Iterator[Subscript]:
    instructions = list(dis.get_instructions(code))
    path: tuple[str, ...] | None = None
    for place, each in enumerate(instructions):
        if each.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")):
            loaded = each.argval[-1] if isinstance(each.argval, tuple) else each.argval
            path = () if loaded == variable else None
        elif each.opname == "LOAD_ATTR" and path is not None:
            path = (*path, each.argval)
            if _is_subscripted(instructions[place + 1 :]):
                yield Subscript(code, each.offset, path)
        elif each.opname != "EXTENDED_ARG":
            path = None
    for constant in code.co_consts:  # comprehensions and inner functions
        if isinstance(constant, CodeType) and variable in constant.co_freevars:
            yield from _subscripts_of(variable, constant)


def _is_subscripted(following: Iterable[dis.Instruction]) -> bool:
    """Whether the top of the stack is used for ``top[index]`` alone, and that may be a tensor."""
    above, previous = 0, ""
    for each in following:
        if each.opname == "EXTENDED_ARG":
            continue
        is_subscript = each.opname == "BINARY_SUBSCR" or (
            each.opname == "BINARY_OP" and each.argrepr == "[]"
        )
        if is_subscript and above == 1:
            return previous != "BUILD_SLICE"
        if not above and each.opname.startswith(("LOAD_ATTR", "LOAD_METHOD", *_CONSTANTS)):
            return False
        if not each.opname.startswith(_PLAIN):
            return False
        above, previous = above + dis.stack_effect(each.opcode, each.arg), each.opname
        if above < 1:
            return False
    return False
