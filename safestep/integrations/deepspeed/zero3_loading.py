"""Lets transformers load and build, under ZeRO-3, models with weight norm or another
parametrization: HuBERT, wav2vec2, WavLM and their relatives.

A partitioned parameter is an empty tensor, and gathering it is a collective. So no rank may
gather what the others do not, and nothing may compute with a parameter that is not gathered.
Each patch is optional, because each name exists in some releases only.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from safestep.patches import Patch, patch, wrap_method

if TYPE_CHECKING:
    from torch import Tensor, nn

_MODELING = "transformers.modeling_utils"
_INTEGRATION = "transformers.integrations.deepspeed"


def _zero3_enabled() -> bool:
    return sys.modules[_INTEGRATION].is_deepspeed_zero3_enabled()


def _status(tensor: Any) -> str | None:
    return getattr(getattr(tensor, "ds_status", None), "name", None)


def _is_partitioned(tensor: Any) -> bool:
    return _status(tensor) == "NOT_AVAILABLE"


def _is_initialized(module_or_parameter: Any) -> bool:
    return getattr(module_or_parameter, "_is_hf_initialized", False)


def _is_parametrized(module: nn.Module) -> bool:
    from torch.nn.utils import parametrize

    return parametrize.is_parametrized(module)


def _gathered(parameters: Any) -> contextlib.AbstractContextManager[None]:
    """Every rank must enter this. Rank 0's values are the ones that are kept."""
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0)


def _load_alike_on_all_ranks(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not _zero3_enabled():
        return wrapped(*args, **kwargs)
    call = inspect.signature(wrapped).bind(*args, **kwargs)
    model, state_dict = call.arguments["model_to_load"], call.arguments["state_dict"]
    metadata = getattr(state_dict, "_metadata", None)
    call.arguments["state_dict"] = state_dict = state_dict.copy()
    if metadata is not None:
        state_dict._metadata = metadata
    start = call.arguments.get("start_prefix", "").removesuffix(".")
    with contextlib.ExitStack() as restore:
        for name, module in model.named_modules(prefix=start):
            prefix = f"{name}." if name else ""
            if _may_rename_keys_of_children(module) and any(
                key.startswith(prefix) for key in state_dict
            ):
                hooks = module._load_state_dict_pre_hooks
                for hook in hooks.values():
                    hook(state_dict, prefix, (metadata or {}).get(name, {}), True, [], [], [])
                # Rank 0 must not run them a second time.
                restore.callback(hooks.update, hooks.copy())
                hooks.clear()
        return wrapped(*call.args, **call.kwargs)


def _may_rename_keys_of_children(module: nn.Module) -> bool:
    # The loader never calls a module that has no parameter of its own, nor its hooks.
    return bool(module._load_state_dict_pre_hooks and any(True for _ in module.children())) and (
        _is_parametrized(module) or any(True for _ in module.parameters(recurse=False))
    )


_LOAD_REASON = (
    "Only rank 0 runs the load hooks. One that renames keys, as weight norm's does, makes it "
    "gather other parameters than the rest."
)


@patch(
    "torch.nn.utils.parametrize",
    "ParametrizationList.forward",
    "Initializers write to a parametrized weight, which cannot be computed while partitioned.",
)
def _stand_in_for_weight(wrapped: Any, parametrizations: Any, args: Any, kwargs: Any) -> Tensor:
    import torch

    originals = list(parametrizations.parameters(recurse=False))
    if not any(map(_is_partitioned, originals)):
        return wrapped(*args, **kwargs)
    # The computed weight is a temporary, so what is written to it is lost with or without ZeRO.
    largest = max(originals, key=lambda original: original.ds_numel)
    return torch.empty(largest.ds_shape, dtype=largest.dtype, device="meta")


@patch(
    "torch.nn.init",
    "_calculate_fan_in_and_fan_out",
    "reset_parameters() raises on a partitioned weight, which has lost its shape.",
)
def _fans_of_whole_weight(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if args and _is_partitioned(args[0]):
        return wrapped(args[0].new_empty(args[0].ds_shape, device="meta"))
    return wrapped(*args, **kwargs)


@patch(
    "deepspeed.runtime.zero.partition_parameters",
    "GatheredParameters.__init__",
    "Some initializers gather what transformers has gathered for them, and on rank 0 alone.",
)
def _gather_once(wrapped: Any, context: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    if context.enabled and all(_status(parameter) == "AVAILABLE" for parameter in context.params):
        context.enabled = False


@contextlib.contextmanager
def _applied(*patches: Patch) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for each in patches:
            if not each.active:
                each.apply()
                undo.callback(each.remove)
        yield


@patch(
    _MODELING,
    "PreTrainedModel._initialize_weights",
    "Under ZeRO-3, initializers compute with partitioned parameters and gather them again.",
    optional=True,
)
def _initialize_while_partitioned(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not _zero3_enabled():
        return wrapped(*args, **kwargs)
    # Only for this call: training runs on torch and DeepSpeed as they are.
    with _applied(_stand_in_for_weight, _fans_of_whole_weight, _gather_once):
        return wrapped(*args, **kwargs)


@patch(
    _MODELING,
    "PreTrainedModel._initialize_missing_keys",
    "transformers 4.57 gathers copies of the missing parameters, and so never initializes them.",
    optional=True,
)
def _initialize_missing(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
    if not _zero3_enabled() or not hasattr(model, "initialize_weights"):
        return wrapped(*args, **kwargs)

    def initialize_gathered(initialize: Any) -> None:
        with _gathered(
            parameter
            for module in model.modules()
            if not _is_initialized(module)
            for parameter in module.parameters(recurse=False)
            if _is_partitioned(parameter) and not _is_initialized(parameter)
        ):
            initialize()

    undo = wrap_method(model, "initialize_weights", initialize_gathered)
    try:
        return wrapped(*args, **kwargs)
    finally:
        undo()


@patch(
    _INTEGRATION,
    "initialize_weights_zero3",
    "A model built from a config keeps uninitialized memory behind a parametrized weight, and "
    "counts as initialized on rank 0 only.",
    optional=True,
)
def _initialize_from_config(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    model = inspect.signature(wrapped).bind(*args, **kwargs).arguments["model"]
    for module in model.modules():
        if _is_parametrized(module) and hasattr(module, "reset_parameters"):
            _reset_through_parametrization(module)
    result = wrapped(*args, **kwargs)
    for module in model.modules():
        # Buffers are not shared between ranks, so a later pass still has work to do for them.
        if not any(True for _ in module.buffers(recurse=False)):
            module._is_hf_initialized = True
    return result


def _reset_through_parametrization(module: Any) -> None:
    """Give the module the values that its constructor gives it without ZeRO-3."""
    import torch
    from torch.nn.utils import parametrize

    with _gathered(module.parameters()), torch.no_grad(), parametrize.cached():
        module.reset_parameters()
        for name in module.parametrizations:
            # Assigning a parametrized weight stores its inverse in the parameters.
            setattr(module, name, getattr(module, name))


PATCHES = (
    *(
        Patch(_MODELING, loader, _load_alike_on_all_ranks, _LOAD_REASON, optional=True)
        for loader in ("_load_state_dict_into_model", "_load_state_dict_into_zero3_model")
    ),
    _initialize_while_partitioned,
    _initialize_missing,
    _initialize_from_config,
)
