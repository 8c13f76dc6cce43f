"""Sees the user's own model through whatever wraps it, and finds it from its parameters."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from safestep.indices.functional import check_lookups
from safestep.patches import on_removal, patch
from safestep.runtime import runtime
from safestep.step.forward import watch_calls
from safestep.step.model import GuardedModel, Models
from safestep.step.names import is_a

# Each kind of wrapper, and the attribute that holds what it wraps.
_INNER = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "_FabricModule": "_forward_module",
}
# Those that hide or come before the inner call: compiled code, DDP's broadcast, several threads.
_ANNOUNCERS = ("OptimizedModule", "DistributedDataParallel", "DataParallel")
_NOTED = (*_INNER, "FullyShardedDataParallel")


def wrapper_chain(model: nn.Module) -> list[nn.Module]:
    """``model``, then what it wraps, down to the user's own module."""
    attribute = next(filter(None, (_INNER.get(k.__name__) for k in type(model).__mro__)), None)
    inner = None if attribute is None else vars(model).get("_modules", {}).get(attribute)
    inner = inner if inner is not None or attribute is None else vars(model).get(attribute)
    return [model] if inner is None else [model, *wrapper_chain(inner)]


def guarded_model(module: nn.Module) -> GuardedModel:
    """The one record of this model, whatever wraps it. From now on its lookups are checked."""
    watch_new_modules()
    check_lookups()
    inner = wrapper_chain(module)[-1]
    model = runtime[Models].by_module.get(inner)
    if model is None:
        model = runtime[Models].by_module[inner] = GuardedModel(inner)
    else:
        model.read_structure()
    for each in (*wrapper_chain(module), *inner.modules()):
        if is_a(each, *_NOTED):
            runtime[Models].wrappers.add(each)
    return model


def watch_forward(model: GuardedModel) -> None:
    """In a hand-written loop, a call of the model is all that shows that a micro-batch begins."""
    if model.module is not None:
        watch_calls(model.module, model)
    for wrapper in runtime[Models].wrappers:
        if is_a(wrapper, *_ANNOUNCERS) and wrapper_chain(wrapper)[-1] is model.module:
            watch_calls(wrapper, model)


def wrappers_of(model: GuardedModel) -> list[nn.Module]:
    return [each for each in runtime[Models].wrappers if wrapper_chain(each)[-1] is model.module]


def holds_any(module: nn.Module, parameter_ids: set[int]) -> bool:
    return any(id(parameter) in parameter_ids for parameter in module.parameters())


def models_holding(parameters: Iterable[Tensor]) -> list[nn.Module]:
    """The outermost modules that hold any of ``parameters``, without their wrappers."""
    wanted = {id(parameter) for parameter in parameters if isinstance(parameter, nn.Parameter)}
    known = list(runtime[Models].known_modules) if wanted else []
    found = [each for each in known if not wanted.isdisjoint(map(id, _own(each, "_parameters")))]
    parents: dict[int, list[nn.Module]] = {}
    for parent in known if found else ():
        for child in _own(parent, "_modules"):
            parents.setdefault(id(child), []).append(parent)
    tops: list[nn.Module] = []
    seen = set(map(id, found))
    for module in found:  # grows as it climbs
        above = parents.get(id(module), [])
        found += [parent for parent in above if id(parent) not in seen]
        seen.update(map(id, above))
        if not above:
            tops.append(wrapper_chain(module)[-1])
    roots = (root for top in tops for root in _callable_parts(top, seen))
    return list({id(root): root for root in roots}.values())


def _callable_parts(module: nn.Module, among: set[int]) -> list[nn.Module]:
    """A bare container is never called, and is often made just to list its parameters."""
    if type(module) not in (nn.ModuleList, nn.ModuleDict):
        return [module]
    children = (wrapper_chain(child)[-1] for child in module.children() if id(child) in among)
    return [part for child in children for part in _callable_parts(child, among)]


def watch_new_modules(and_existing: bool = False) -> None:
    """Parameters do not know their module, nor modules their wrapper, so we note them as made."""
    if not _module_is_copied.active:
        _module_is_copied.apply()
        on_removal(torch_module.register_module_module_registration_hook(_note_child).remove)
        on_removal(torch_module.register_module_parameter_registration_hook(_note_holder).remove)
    if and_existing:
        for each in gc.get_objects():
            if issubclass(type(each), nn.Module):
                _note(each)


def _own(module: nn.Module, table: str) -> list[Any]:
    return list(vars(module)[table].values()) if table in vars(module) else []


def _note(module: nn.Module) -> None:
    runtime[Models].known_modules.add(module)
    if module not in runtime[Models].wrappers and is_a(module, *_NOTED):
        runtime[Models].wrappers.add(module)
        runtime[Models].generation += 1


def _note_holder(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        runtime[Models].known_modules.add(module)


def _note_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if torch.compiler.is_compiling() or child is None:
        return
    if parent not in runtime[Models].known_modules:
        _note(parent)
    if parent in runtime[Models].wrappers and is_a(parent, *_ANNOUNCERS):
        model = runtime[Models].by_module.get(wrapper_chain(child)[-1])
        if model is not None and model.guards:
            watch_calls(parent, model)


@patch("torch.nn.modules.module", "Module.__setstate__", "Finds copied and unpickled models.")
def _module_is_copied(wrapped: Any, module: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    _note(module)
