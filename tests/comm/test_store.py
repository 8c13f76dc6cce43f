"""Agreements through the job's store, which a rank may stay away from."""

import torch.distributed as dist

from safestep.comm.store import Agreement, Store
from tests.harness import run_ranks

RANKS = range(3)


def agree_in_each_way():
    rank = dist.get_rank()
    everyone = Agreement("everyone", RANKS, decide=list)
    everyone.join(10 * rank)
    outcomes = [everyone.decision(100), Store("twice").agree(rank, sum, 100)]
    outcomes.append(Store("twice").agree(2 * rank, sum, 100))

    too_late = Agreement("too late", RANKS)
    if rank == 2:
        dist.barrier()
    too_late.join()
    outcomes.append(too_late.decision(0.01))
    if rank != 2:
        dist.barrier()
        outcomes.append(Store("without rank 2").agree(rank, sum, 0.01))
    dist.barrier()
    return outcomes


def test_all_ranks_get_one_decision_or_all_get_none():
    agreed = [[0, 10, 20], 3, 6, None]
    assert run_ranks(agree_in_each_way, world=3) == [[*agreed, None], [*agreed, None], agreed]


def ask_after_the_end():
    dist.destroy_process_group()
    store, agreement = Store("gone"), Agreement("gone", RANKS)
    store.set("key", 1)
    return store.get("key"), store.appended("key"), agreement.join(), agreement.decision(100)


def test_a_store_that_has_gone_reads_as_empty():
    assert run_ranks(ask_after_the_end) == [(None, "", False, None)] * 2
