"""The patches through which ``patch_all()`` reaches the adapters.

Adapters are imported inside the wrappers: they import torch, and ``patch_all()`` may run before
a script has set the variables that torch reads on import.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from typing import Any

import wrapt

from safestep.comm.part_agreement import tell_peers
from safestep.parts.table import ACCELERATE, BASE, LIGHTNING_NAMESPACES, STEPS
from safestep.patches import Patch
from safestep.runtime import runtime


def _train(wrapped: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    from safestep.integrations.trainer.adapter import guarded_train

    return guarded_train(trainer, functools.partial(wrapped, *args, **kwargs))


def _evaluate(wrapped: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    from safestep.integrations.trainer.adapter import guarded_evaluation

    return guarded_evaluation(trainer, functools.partial(wrapped, *args, **kwargs))


def _training_arguments(wrapped: Any, arguments: Any, args: Any, kwargs: Any) -> Any:
    from safestep.integrations.trainer.adapter import declare_ddp_timeout

    declare_ddp_timeout(arguments)
    return wrapped(*args, **kwargs)


def _prepare(wrapped: Any, accelerator: Any, args: Any, kwargs: Any) -> Any:
    from safestep.integrations.accelerate import prepare_guarded
    from safestep.integrations.unguarded import leave_unguarded, unguarded
    from safestep.step.guard import Guards

    prepare = functools.partial(wrapped, *args, **kwargs)
    if ACCELERATE.check():
        prepared = prepare_guarded(accelerator, prepare)
        if ACCELERATE.check():  # wrapping the model has given the other ranks time to tell
            return prepared
        if adapter := runtime[Guards].by_accelerator.get(accelerator):
            adapter.close()
    else:
        with unguarded():
            prepared = prepare()
    leave_unguarded(*prepared if isinstance(prepared, tuple) else [prepared])
    return prepared


def _new_scheduler(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> None:
    from safestep.integrations.plain_loops import hold_scheduler

    wrapped(*args, **kwargs)
    hold_scheduler(scheduler)


def _log(wrapped: Any, accelerator: Any, args: Any, kwargs: Any) -> Any:
    from safestep.integrations.accelerate import with_counters

    def log(values: Any, *rest: Any, **more: Any) -> Any:
        return wrapped(with_counters(accelerator, values), *rest, **more)

    return log(*args, **kwargs)


def _save(wrapped: Any, accelerator: Any, args: Any, kwargs: Any) -> Any:
    from safestep.step.guard import Guards

    if adapter := runtime[Guards].by_accelerator.get(accelerator):
        adapter.before_save()
    return wrapped(*args, **kwargs)


def watch_plain_loops() -> None:
    """As soon as torch is imported, since models and optimizers are found as they are made."""
    is_late = "torch" in sys.modules

    def watch(_: Any) -> None:
        if runtime.policy is None:
            return
        if BASE.find_lack(finished="torch"):
            return _first_optimizer.apply()
        from safestep.backends.wrappers import watch_new_modules
        from safestep.integrations.plain_loops import watch_optimizers

        watch_new_modules(and_existing=is_late)
        # Making an optimizer imports dynamo.
        watch_optimizers(and_existing=is_late and "torch._dynamo" in sys.modules and STEPS.check())

    wrapt.register_post_import_hook(watch, "torch")


def _new_engine(wrapped: Any, engine: Any, args: Any, kwargs: Any) -> None:
    from safestep.integrations.deepspeed.engine import guard_engine
    from safestep.step.model import ThisThread

    with contextlib.suppress(ImportError):  # or the engine would, too late for the other ranks
        importlib.import_module("deepspeed.runtime.zero.stage3")
    tell_peers()
    # Old releases step the optimizer once here, to make its state.
    with runtime[ThisThread].updating():
        wrapped(*args, **kwargs)
    guard_engine(engine)


def _run_lightning(wrapped: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    from safestep.integrations.lightning.callback import SafeStepCallback, implicit_callback

    if any(isinstance(callback, SafeStepCallback) for callback in trainer.callbacks):
        return wrapped(*args, **kwargs)
    ours = implicit_callback(trainer)
    trainer.callbacks = [ours, *trainer.callbacks]
    try:
        return wrapped(*args, **kwargs)
    finally:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not ours]


_first_optimizer = Patch(
    "torch.optim.optimizer",
    "Optimizer.__init__",
    lambda wrapped, _, args, kwargs: wrapped(*args, **kwargs),
    "Says that safestep is off, if this torch lacks what its modules import.",
)
PATCHES = (
    Patch("transformers.trainer", "Trainer.train", _train, "Guards every Trainer's steps."),
    Patch(
        "transformers.trainer",
        "Trainer.evaluation_loop",
        _evaluate,
        "A bad index in evaluation raises on all ranks.",
        optional=True,
    ),
    Patch(
        "transformers.training_args",
        "TrainingArguments.__post_init__",
        _training_arguments,
        "Learns ddp_timeout before more groups are made.",
    ),
    *(
        Patch("accelerate.accelerator", f"Accelerator.{name}", _prepare, "Guards what is prepared.")
        for name in ("prepare", "prepare_model", "prepare_optimizer", "prepare_scheduler")
    ),
    *(
        Patch(
            "accelerate.accelerator",
            f"Accelerator.{name}",
            _save,
            "Checks the weights first.",
            optional=True,
        )
        for name in ("save_state", "save_model")
    ),
    Patch(
        "accelerate.accelerator",
        "Accelerator.log",
        _log,
        "Trackers get the skip counters.",
        optional=True,
    ),
    Patch(
        "torch.optim.lr_scheduler",
        "LRScheduler.__init__",
        _new_scheduler,
        "Holds every guarded optimizer's schedulers still on a skip.",
    ),
    Patch(
        "deepspeed.runtime.engine", "DeepSpeedEngine.__init__", _new_engine, "Guards each engine."
    ),
    *(
        Patch(
            f"{namespace}.trainer.trainer", f"Trainer.{name}", _run_lightning, "Adds the callback."
        )
        for namespace in LIGHTNING_NAMESPACES
        for name in ("fit", "validate", "test", "predict")
    ),
)
