"""Shows the ``summed-loss`` check the losses of Trainer's first step, as they go to backward()."""

from __future__ import annotations

from typing import Any

from safestep.health.summed_loss import weigh
from safestep.patches import wrap_method
from safestep.step.batches import labels_of
from safestep.step.guard import Adapter


def weigh_first_losses(trainer: Any, adapter: Adapter) -> None:
    accelerator, first_step = trainer.accelerator, adapter.step_number()
    # Older releases, which lack this attribute, always average.
    expects_share = getattr(trainer, "model_accepts_loss_kwargs", False)
    expects_share = expects_share or getattr(trainer, "compute_loss_func", None) is not None
    if not expects_share or trainer.args.gradient_accumulation_steps == 1:
        return
    # Under context or sequence parallelism, a rank's loss covers only some of its labels.
    if getattr(accelerator, "parallelism_config", None) is not None:
        return

    def backward(method: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        micro_batch = adapter.models[0].micro_batch
        # Otherwise Accelerate or DeepSpeed divides it.
        is_final = accelerator.gradient_accumulation_steps == 1 or not kwargs.get(
            "scale_wrt_gas", True
        )
        if adapter.step_number() != first_step:
            undo()
        elif is_final and micro_batch is not None:
            weigh(adapter, loss, labels_of(micro_batch.batch.value))
        return method(loss, *args, **kwargs)

    undo = wrap_method(accelerator, "backward", backward)
    adapter.undo.callback(undo)
