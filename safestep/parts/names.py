"""Looks for a framework's name, and imports nothing to do so.

A name is written ``module:dotted.path``. It may end with a function's parameters, as in ``(a, b)``,
or with the first of them, as in ``(a, ...)``. In ``x or y``, either will do.
"""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any

_ABSENT = object()


def first_lack(names: Iterable[str], finished: str = "") -> str | None:
    """Says which of ``names`` is missing. Those in a module that is not yet imported pass.

    An import hook names its module as ``finished``, since Python still counts it as being imported.
    """
    for name in names:
        choices = name.split(" or ")
        if not any(_exists(each, finished) for each in choices):
            module, _, path = choices[0].partition(":")
            return lack_of(module, f"{module}.{path}".rstrip("."))
    return None


def lack_of(module: str, target: str) -> str:
    package = module.partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", "(version unknown)")
    return f"it needs {target}, which {package} {version} does not have"


def is_being_imported(module: str) -> bool:
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)


def _exists(name: str, finished: str) -> bool:
    module, _, path = name.partition(":")
    owner: Any = sys.modules.get(module)
    if owner is None:
        return _could_be_imported(module)
    if module != finished and is_being_imported(module):
        return True
    path, has_parameters, parameters = path.partition("(")
    *steps, last = path.split(".")
    for step in steps:
        owner = getattr(owner, step, _ABSENT)
    found = getattr(owner, last, _ABSENT)
    if found is _ABSENT:
        return inspect.isclass(owner) and _instances_have(owner, last)
    return not has_parameters or _takes(found, parameters.rstrip(")"), module.partition(".")[0])


def _could_be_imported(module: str) -> bool:
    parent = module.rpartition(".")[0]
    # The script does not use this framework, or this build of torch has no such bindings.
    if parent in ("", "torch._C"):
        return True
    if sys.modules.get(parent) is None:
        return _could_be_imported(parent)
    return hasattr(sys.modules[parent], "__path__") and importlib.util.find_spec(module) is not None


def _instances_have(kind: type, attribute: str) -> bool:
    """There may be no instance yet, so this asks whether the class's own methods use the name."""
    for base in kind.__mro__:
        for member in list(vars(base).values()):
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                code = getattr(inspect.unwrap(function), "__code__", None)
                if isinstance(code, CodeType) and attribute in code.co_names:
                    return True
    return False


def _takes(function: Any, expected: str, package: str) -> bool:
    function = inspect.unwrap(function)
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(package):
        return True  # another library's replacement shows nothing about the release
    found = [name for name in inspect.signature(function).parameters if name != "self"]
    if found == ["args", "kwargs"]:  # nor does a decorator that hides the function
        return True
    wanted = expected.split(", ") if expected else []
    if wanted[-1:] == ["..."]:
        return found[: len(wanted) - 1] == wanted[:-1]
    return found == wanted
