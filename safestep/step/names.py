"""The names of the user's modules and parameters, escaped for messages."""

from __future__ import annotations

from typing import Any

from safestep.text import one_line

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def plain_name(path: str) -> str:
    """A module's or parameter's path without what FSDP, compile and checkpointing put in."""
    return one_line(".".join(part for part in path.split(".") if part not in _WRAPPERS))


def class_name(module: Any) -> str:
    """A model's class, as it was before ``fully_shard``, ``replicate`` or FSDP."""
    if is_a(module, "FullyShardedDataParallel"):
        module = module.module
    name = one_line(type(module).__name__)
    if is_a(module, "FSDPModule"):
        return name.removeprefix("FSDP")
    return name.removeprefix("DDP") if type(module).__module__.endswith(".replicate") else name


def is_a(value: Any, *class_names: str) -> bool:
    """``isinstance`` by name, for classes that are slow to import or may not be installed."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)
