"""One batch on one rank is NaN."""

from __future__ import annotations

from typing import Any

from safestep.cli.demos import tiny_gpt
from safestep.cli.demos.stage import Performance

TITLE = f"A NaN batch on rank 1, at step {tiny_gpt.FAULTY_STEP} of {tiny_gpt.STEPS}"
NEEDS = ("transformers", "accelerate")


def play() -> None:
    def spoil(model: Any, batch: dict[str, Any]) -> None:
        # As a corrupt image would, on its way into a multimodal model.
        batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids")).detach()
        batch["inputs_embeds"][3] = float("nan")

    tiny_gpt.train(spoil)


def summarize(performance: Performance) -> str:
    return performance.with_exit_codes(performance.messages() + performance.said())
