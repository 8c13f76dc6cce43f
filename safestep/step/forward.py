"""Sees a guarded model being called, or given a checkpoint, without putting anything into it.

A hook would stay in the model: scripting it would fail, and copies and pickles would carry it.
"""

from __future__ import annotations

import contextlib
import functools
import time
import weakref
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safestep import exits
from safestep.patches import disable_dynamo, keep_out_of_dynamo, patch, patch_class
from safestep.runtime import runtime
from safestep.step import phase
from safestep.step.batches import named_arguments
from safestep.step.evidence import BatchObserver, MicroBatch
from safestep.step.graphs import EAGER, RECORDED, current_mode
from safestep.step.index_records import explain
from safestep.step.memory_errors import explain_out_of_memory
from safestep.step.model import GuardedModel, Models, ThisThread
from safestep.trees import value_in

_BARE_OUTPUTS = (Tensor, tuple)


def watch_calls(module: nn.Module, model: GuardedModel) -> None:
    """``module`` is the model's own module, or a wrapper around it."""
    _load_state_dict.apply()
    exits.at_exit(_report_unvoted_faults)
    runtime[Models].by_module[module] = model
    if not isinstance(module, torch.jit.ScriptModule):
        reason = "Sees each forward pass begin."
        patch_class(type(module), "__call__", _call, reason, build=_replacement, only_kind=True)


@contextlib.contextmanager
def micro_batch(
    model: GuardedModel, batch: Any, replay: Callable[[], Tensor] | None
) -> Iterator[MicroBatch]:
    """Around a framework's forward pass. Every lookup in this thread then belongs to the step."""
    forward = model.begin_forward(batch, replay)
    here = runtime[ThisThread]
    outer, here.model = here.model, model
    model.micro_batch = MicroBatch(forward.batch)
    try:
        yield model.micro_batch
    except Exception as error:
        explain(error, (model.current or forward).indices)
        explain_out_of_memory(error, model)
        raise
    finally:
        here.model, model.micro_batch = outer, None
    phase.enter("between steps")


def _replacement(patch: Any, owner: Any, original: Any) -> Callable[..., Any]:
    """The result reaches safestep only through the patch, which a pickle of it leaves behind."""
    own_call = vars(owner).get("__call__")
    patch.models = runtime[Models].by_module.by_id

    @keep_out_of_dynamo
    def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up each time, since tracers replace nn.Module's for a while.
        call = super(owner, module).__call__ if own_call is None else own_call.__get__(module)
        if torch.compiler.is_compiling() or not patch.active or id(module) not in patch.models:
            return call(*args, **kwargs)
        return patch.wrapper(call, module, args, kwargs)

    return functools.wraps(original)(call_module)


@keep_out_of_dynamo
def _call(call: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    here, model = runtime[ThisThread], runtime[Models].by_module.by_id.get(id(module))
    outer, has_gradients = here.model, torch.is_grad_enabled()
    try:
        # Decoding comes here for each token, so these tests go before the dearer calls.
        if not has_gradients:
            runtime.status.no_grad_passes += 1
        elif outer is not model or "require_backward_grad_sync" in vars(module):
            _enter(module, args, kwargs)
        output = call(*args, **kwargs)
        may_hold_loss = not has_gradients and type(output) not in _BARE_OUTPUTS
        if may_hold_loss and issubclass(type(output), dict | UserDict):
            _check_evaluation(module, args, kwargs, output)
        elif model is not None:
            model.returned_at = time.perf_counter()
        return output
    except Exception as error:
        _explain(error, outer, model)
        explain_out_of_memory(error, model, None if has_gradients else (args, kwargs))
        raise
    finally:
        here.model = outer


@disable_dynamo
def _enter(module: nn.Module, args: Any, kwargs: Any) -> None:
    here, model = runtime[ThisThread], runtime[Models].by_module.by_id.get(id(module))
    if model is None or here.records is not None or not model.guards.references:
        return
    if (mode := current_mode()) is RECORDED:
        return
    # Checkpointing calls it again in the backward pass.
    if here.model is not model and mode is EAGER:
        model.begin_forward(named_arguments(model.argument_names, args, kwargs))
    if model.current is not None and vars(module).get("require_backward_grad_sync"):
        model.current.reducing_wrapper = weakref.ref(module)
    if (own := model.reference()) is not None and own.training:
        here.model = model


@disable_dynamo
def _check_evaluation(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    """For hand-written loops. Frameworks show their evaluation's batches and bounds themselves."""
    here, model = runtime[ThisThread], runtime[Models].by_module.get(module)
    if model is None or model.module is None or model.module.training or model.window_is_open:
        return
    is_frameworks = here.records is not None or any(each.runs_forward for each in model.adapters)
    if is_frameworks or current_mode() is RECORDED or (loss := value_in(output, "loss")) is None:
        return
    batch = named_arguments(model.argument_names, args, kwargs)
    runtime[BatchObserver].check_evaluation(batch, loss)


@disable_dynamo
def _explain(error: Exception, outer: GuardedModel | None, called: GuardedModel | None) -> None:
    for guard in () if called is None else called.guards:
        guard.observer.after_error(guard, error)
    model = runtime[ThisThread].model
    if model is not None and model is not outer and model.current is not None:
        explain(error, model.current.indices)


@patch("torch.nn.modules.module", "Module.load_state_dict", "A skip must not undo a load.")
def _load_state_dict(wrapped: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    found = map(runtime[Models].place_of, module.modules())
    for model in {each[0] for each in found if each is not None}:
        model.checkpoint_was_loaded()
    return result


def _report_unvoted_faults() -> None:
    for model in runtime[Models].by_module.values():
        model.warn_of_unvoted()
