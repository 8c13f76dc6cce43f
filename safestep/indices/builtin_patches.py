"""Patches torch's built-in functions so that they still pickle, copy and work in TorchScript."""

from __future__ import annotations

import pkgutil
import sys
from typing import Any

import wrapt

from safestep.patches import Patch, proxy
from safestep.runtime import runtime


class _PicklableWrapper(wrapt.FunctionWrapper):
    """Equal to the built-in, so ``__torch_function__`` tables find it under either name."""

    _self_name: str

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pkgutil.resolve_name, (self._self_name,)

    # Makes copies fall back on __reduce_ex__.
    __copy__: Any = None
    __deepcopy__: Any = None


def picklable(patch: Patch, owner: Any, original: Any) -> Any:
    """A patch's ``build``. A script may keep ``torch.gather`` in a model that it saves."""
    wrapper = proxy(patch, original, _PicklableWrapper)
    wrapper._self_name = f"{patch.module}:{patch.attribute}"
    return wrapper


def apply_to_builtin(builtin_patch: Patch) -> None:
    """TorchScript knows built-ins by identity, so it must be told of the wrapper."""
    from torch.jit._builtins import _find_builtin, _register_builtin

    owner, name = sys.modules[builtin_patch.module], builtin_patch.attribute
    operator = _find_builtin(getattr(owner, name))
    builtin_patch.apply()
    _register_builtin(getattr(owner, name), operator)
    runtime[_RegisteredWrappers].append(getattr(owner, name))


class _RegisteredWrappers(list[Any]):
    """Keeps them alive, so that no other object gets an id that TorchScript knows."""

    outlasts_reset = True
