"""One token id on one rank is past the embedding table."""

from __future__ import annotations

import re
from typing import Any

from safestep.cli.demos import tiny_gpt
from safestep.cli.demos.stage import Performance

TITLE = f"A bad token id on rank 1, at step {tiny_gpt.FAULTY_STEP}"
NEEDS = ("transformers", "accelerate")


def play() -> None:
    def spoil(model: Any, batch: dict[str, Any]) -> None:
        batch["input_ids"][1, 7] = tiny_gpt.VOCABULARY + 4

    tiny_gpt.train(spoil)


def summarize(performance: Performance) -> str:
    errors = re.findall(r"^\w+Error: .{0,150}", performance.output, re.MULTILINE)
    ranks = [f"rank {rank}: {error}" for rank, error in enumerate(errors)]
    return performance.with_exit_codes(performance.messages() or ranks)
