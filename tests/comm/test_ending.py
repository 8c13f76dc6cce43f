"""A script may free its model and its group right after our last collective."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

from safestep.comm.voters import Voters
from tests.harness import run_ranks


def make_gloos_threads_late():
    """They then run only while this thread waits, as happens by chance on a busy host."""
    cpu = {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, cpu)
    for task in Path("/proc/self/task").iterdir():
        if (task / "comm").read_text().startswith("pt_gloo"):
            os.sched_setaffinity(int(task.name), cpu)
            os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))


def sum_and_end():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    make_gloos_threads_late()
    total = Voters().all_reduce_sum(torch.ones(()))
    dist.destroy_process_group()
    del model
    return total


def test_a_rank_ends_although_gloos_thread_still_holds_the_last_sum():
    assert run_ranks(sum_and_end, deadline_s=120) == [2, 2]
