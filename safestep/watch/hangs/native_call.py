"""Which native function a thread is in. Its stack shows only the Python frame that called it.

That frame's bytecode says which names the call went through, and those lead to the objects. No code
of the script's is run, and what cannot be followed is unknown.
"""

from __future__ import annotations

import dis
import inspect
import sys
from types import FrameType
from typing import Any, NamedTuple

_CALLS = {"CALL", "CALL_FUNCTION", "CALL_METHOD", "PRECALL"}
_CALLS_WITH_NAMES = {"CALL_KW", "CALL_FUNCTION_KW"}
_TRUTH_TESTS = ("TO_BOOL", "UNARY_NOT", "IF_TRUE", "IF_FALSE")
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_LOCALS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF"}
_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}

Instructions = list[dis.Instruction]


class NativeCall(NamedTuple):
    """``None`` stands for an object that is unknown."""

    name: str = ""
    arguments: int = 0
    function: Any = None
    # What `name` is an attribute of.
    owner: Any = None


class ResultOf(NamedTuple):
    """Stands for an object that no variable holds."""

    function: Any


def native_call_of(frame: FrameType) -> NativeCall:
    """``frame`` is a thread's innermost. A truth test counts as a call of ``bool``."""
    position = frame.f_lasti
    code: Instructions = []
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > position:
            break
        if instruction.is_jump_target:  # what came before may not have run
            code.clear()
        if instruction.opname != "EXTENDED_ARG":
            code.append(instruction)
    if code and any(test in code[-1].opname for test in _TRUTH_TESTS):
        return NativeCall("bool", 1, bool)
    try:
        return _pop_call(code, frame)
    except IndexError:
        return NativeCall()


def _pop_call(code: Instructions, frame: FrameType) -> NativeCall:
    call = code.pop()
    if call.opname not in _CALLS | _CALLS_WITH_NAMES:
        return NativeCall()
    if code[-1].opname == "PRECALL":
        code.pop()
    arguments = call.arg or 0
    to_skip = arguments + (call.opname in _CALLS_WITH_NAMES)
    while to_skip > 0:
        skipped = code.pop()
        to_skip -= dis.stack_effect(skipped.opcode, skipped.arg)
    if to_skip:
        return NativeCall()
    if code[-1].opname == "PUSH_NULL":
        code.pop()
    last = code[-1]
    if last.opname in _ATTRIBUTES:
        code.pop()
        owner = _pop_value(code, frame)
        return NativeCall(last.argval, arguments, _attribute(owner, last.argval), owner)
    name = last.argval if last.opname in _LOCALS | _GLOBALS else ""
    return NativeCall(name, arguments, _pop_value(code, frame))


def _pop_value(code: Instructions, frame: FrameType) -> Any:
    if not code:
        return None
    if code[-1].opname in _CALLS | _CALLS_WITH_NAMES:
        return ResultOf(_pop_call(code, frame).function)
    last = code.pop()
    if last.opname in _CONSTANTS:
        return last.argval
    if last.opname in _LOCALS:
        return _local(frame, last.argval)
    if last.opname in _GLOBALS:
        return frame.f_globals.get(last.argval, frame.f_builtins.get(last.argval))
    if last.opname in _ATTRIBUTES:
        return _attribute(_pop_value(code, frame), last.argval)
    if last.opname == "BINARY_SUBSCR" or (last.opname, last.argrepr) == ("BINARY_OP", "[]"):
        key = _pop_value(code, frame)
        return _item(_pop_value(code, frame), key) if type(key) in (int, str) else None
    return None


def _attribute(owner: Any, name: str) -> Any:
    is_known = owner is not None and type(owner) is not ResultOf
    return inspect.getattr_static(owner, name, None) if is_known else None


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key] if type(container) in (list, tuple, dict) else None
    except (LookupError, TypeError):
        return None


def _local(frame: FrameType, name: str) -> Any:
    names = frame.f_locals
    value = names.get(name)
    # Before Python 3.13 that made a copy, which stays with the frame and would keep the script's
    # tensors alive. It is emptied unless the script or a debugger holds it too.
    is_a_copy = type(names) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_a_copy and frame.f_trace is None and sys.getrefcount(names) == 3:
        for variable in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
            names.pop(variable, None)
    return value
