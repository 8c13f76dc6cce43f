"""One rank gets SIGTERM, and the same command is run again."""

from __future__ import annotations

import os
import signal
from pathlib import Path
from typing import Any

import torch.distributed as dist

from safestep.cli.demos import tiny_gpt
from safestep.cli.demos.stage import Performance, say

TITLE = (
    f"SIGTERM to rank 1 at step {tiny_gpt.FAULTY_STEP} of {tiny_gpt.STEPS}, "
    "then the same command again (recover=True)"
)
NEEDS = ("transformers", "accelerate")
OPTIONS = {"recover": True}
STARTS = 2


def play() -> None:
    def preempt(*_: Any) -> None:
        if not Path("preempted").exists():
            Path("preempted").touch()
            os.kill(os.getpid(), signal.SIGTERM)

    model, steps_run = tiny_gpt.train(preempt)
    if dist.get_rank() == 0:
        total = sum(parameter.double().sum().item() for parameter in model.parameters())
        say(f"the second start ran {steps_run} steps, and the weights add up to {total!r}")


def summarize(performance: Performance) -> str:
    first = f"exit codes of the first start: {performance.earlier_exit_codes}"
    return performance.with_exit_codes([*performance.messages(), first, *performance.said()[-1:]])
