"""A data file is rewritten while one rank has it mapped."""

from __future__ import annotations

import mmap
import re

import torch.distributed as dist

from safestep.cli.demos.stage import Performance

TITLE = "A SIGBUS: rank 1 reads a mapped file that is being rewritten"
NEEDS = ()


def play() -> None:
    with open(f"shard-{dist.get_rank()}.bin", "wb+") as file:
        file.truncate(2**20)
        data = mmap.mmap(file.fileno(), 0)
    dist.barrier()
    if dist.get_rank() == 0:
        open("shard-1.bin", "wb").close()
    dist.barrier()
    data.read()
    dist.barrier()


def summarize(performance: Performance) -> str:
    errors = re.findall(r"^\w+Error: .*?(Connection \w+ by peer)", performance.output, re.MULTILINE)
    stock = [f"rank 0: {error}" for error in errors]
    # The dead rank's report is in the later log.
    return performance.with_exit_codes(performance.messages()[::-1] or stock)
