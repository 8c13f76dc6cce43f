"""Checks ``self.weight[ids]``, with no change to tensors or parameters.

A Python ``__getitem__`` on those would make them sequences to C code, and a function mode would
change the path of every other operation. But a module hands out its parameters through
``__getattr__``. Where the caller's bytecode shows that the parameter goes straight into a
subscript, and nowhere else, that hands out a checked table in its place.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from safestep.diagnostics import quietly
from safestep.patches import ClassPatch, keep_out_of_dynamo
from safestep.step.indices.bytecode import Subscript, subscripts_in
from safestep.step.indices.lookups import clamp_subscript

# A patch of nn.Module would reach every model, and compilers treat containers in their own way.
_CONTAINERS = nn.Module.__module__, nn.ParameterDict.__module__
# By the id of the code, which each of them keeps alive, and the offset in it.
_subscripts: dict[tuple[int, int], Subscript] = {}


def check_subscripts(model: nn.Module) -> None:
    """From now on, check the indices with which the model's methods subscript its tables."""
    with quietly():
        by_class: dict[type, list[nn.Module]] = {}
        for module in model.modules():
            by_class.setdefault(type(module), []).append(module)
        names = {name for each in model.modules() for name in each._parameters}
        for kind, modules in by_class.items():
            for subscript in (s for code in _methods_of(kind) for s in subscripts_in(code, names)):
                for holder in (_holder_of_table(each, subscript.path) for each in modules):
                    if holder is not None:
                        _subscripts[id(subscript.code), subscript.offset] = subscript
                        _patch(type(holder))


def _methods_of(kind: type) -> Iterator[CodeType]:
    for base in kind.__mro__:
        is_torchs = base.__module__.startswith("torch.")
        for member in () if is_torchs else list(vars(base).values()):
            if type(member) is FunctionType:
                inner = inspect.unwrap(member)
                yield (inner if type(inner) is FunctionType else member).__code__


def _holder_of_table(module: Any, path: tuple[str, ...]) -> nn.Module | None:
    """It reads the module's dictionaries, since a property or ZeRO-3's lookup would run code."""
    *children, name = path
    for child in children:
        module = None if module is None else module._modules.get(child)
    parameters = None if module is None else module._parameters
    table = dict.get(parameters, name) if isinstance(parameters, dict) else None
    if table is None or nn.parameter.is_lazy(table):
        return None
    return module if len(getattr(table, "ds_shape", table.shape)) in (1, 2) else None


def _patch(kind: Any) -> None:
    if kind.__module__ in _CONTAINERS:
        return
    # Otherwise it is patched already, or looks attributes up in a way of its own.
    if kind.__getattr__ is nn.Module.__getattr__ and not ClassPatch.is_on(kind, _table_or_value):
        _AttributePatch(kind, "__getattr__", _table_or_value, "Checks self.weight[ids].")


class _CheckedTable:
    """Lives on the caller's stack, from the attribute's load to the subscript."""

    def __init__(self, holder: nn.Module, name: str, weight: Tensor) -> None:
        self._holder, self._name, self._weight = holder, name, weight

    @torch._disable_dynamo
    def __getitem__(self, index: Any) -> Tensor:
        weight, is_tuple = self._weight, type(index) is tuple and bool(index)
        ids = index[0] if is_tuple else index
        # torch reads an index with no dimensions on the host, and raises there.
        is_ids = type(ids) is Tensor and ids.dtype in (torch.int64, torch.int32) and ids.dim()
        if is_ids and weight.dim() and weight.shape[0]:
            ids = clamp_subscript(ids, weight, self._holder, self._name)
        return weight[(ids, *index[1:]) if is_tuple else ids]


@torch._disable_dynamo
def _table_or_value(holder: nn.Module, name: str, value: Any, subscript: Any) -> Any:
    is_table = name == subscript.path[-1] and type(value) in (nn.Parameter, Tensor)
    return _CheckedTable(holder, name, value) if is_table else value


class _AttributePatch(ClassPatch):
    def _wrap(self, owner: Any, original: Any) -> Any:
        self.subscripts, self.table_or_value = _subscripts, _table_or_value
        return functools.wraps(original)(_get_through(self, owner))


def _get_through(attribute_patch: _AttributePatch, owner: Any) -> Callable[..., Any]:
    """The result reaches safestep only through the patch, which a pickle of it leaves behind."""

    @keep_out_of_dynamo
    def get_attribute(module: Any, name: str) -> Any:
        value = super(owner, module).__getattr__(name)
        if torch.compiler.is_compiling() or not attribute_patch.active:
            return value
        caller = sys._getframe(1)
        subscript = attribute_patch.subscripts.get((id(caller.f_code), caller.f_lasti))
        if subscript is None:
            return value
        return attribute_patch.table_or_value(module, name, value, subscript)

    return get_attribute
