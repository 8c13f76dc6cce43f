"""A bad index in one rank's evaluation batch raises on all ranks, and bad rows are named."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from safestep.backends.wrappers import guarded_model
from safestep.indices import lookups
from safestep.integrations import accelerate
from safestep.parts.table import TRAINER
from safestep.patches import wrap_method
from safestep.policy import is_switched_off
from safestep.samples.evaluation import Evaluation
from safestep.step import phase

_evaluating: weakref.WeakSet[Any] = weakref.WeakSet()


def guarded_evaluation(trainer: Any, evaluate: Callable[[], Any]) -> Any:
    if trainer in _evaluating or is_switched_off() or not TRAINER.is_on:
        return evaluate()
    model = guarded_model(trainer.model)
    model.note_tokenizer(tokenizer_of(trainer))
    voters = accelerate.voters_of(trainer.accelerator)

    evaluation = Evaluation()

    def prediction_step(method: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = args[1] if len(args) > 1 else kwargs.get("inputs")
        # Trainer gathers after each batch, so the ranks are in step here.
        with lookups.checked_together(model, voters, trainer.args.device):
            output = method(*args, **kwargs)
        evaluation.add(inputs, output[0])
        return output

    with contextlib.ExitStack() as undo:
        _evaluating.add(trainer)
        undo.callback(_evaluating.discard, trainer)
        undo.callback(wrap_method(trainer, "prediction_step", prediction_step))
        phase.enter("evaluation")
        output = evaluate()
        evaluation.announce()
        phase.enter("between steps")
        return output


def tokenizer_of(trainer: Any) -> Any:
    return getattr(
        trainer, "processing_class" if hasattr(trainer, "processing_class") else "tokenizer"
    )
