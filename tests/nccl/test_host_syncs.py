"""How often a healthy step makes the host wait for the GPU, beside the same step unguarded."""

import contextlib

import pytest
import torch

from tests.contract.runs import train
from tests.contract.setups import MAIN, over
from tests.contract.toy import Plan, Setup, Toy
from tests.harness import run_ranks
from tests.harness.host_syncs import counting_host_syncs

pytestmark = pytest.mark.nccl
ACCUMULATION = 3


def count_each_kind_of_wait():
    values = torch.ones(3, device="cuda")
    actions = {
        "kernel": values.sum,
        "item": values[0].item,
        "tolist": values.tolist,
        "nonzero": values.nonzero,
        "upload": torch.ones(3).cuda,
        "device": lambda: torch.cuda.synchronize(),
        "stream": torch.cuda.current_stream().synchronize,
        "event": lambda: torch.cuda.current_stream().record_event().synchronize(),
    }
    counts = {}
    for name, action in actions.items():
        with counting_host_syncs() as syncs:
            action()
            action()
        counts[name] = syncs.count
    return counts


def test_each_kind_of_wait_is_counted_once():
    (counts,) = run_ranks(count_each_kind_of_wait, world=1, backend="nccl")
    assert counts.pop("kernel") == 0
    assert counts == dict.fromkeys(counts, 2)


@contextlib.contextmanager
def syncs_before_each_forward_pass():
    counts = []

    def note(module, _):
        if isinstance(module, Toy):
            counts.append(syncs.count)

    with counting_host_syncs() as syncs:
        torch.nn.modules.module.register_module_forward_pre_hook(note)
        yield counts


def syncs_in_the_third_step(setup, way_in):
    plan = Plan(windows=(1, 2, 3, 4), accumulation=ACCUMULATION, way_in=way_in)
    counts = train(setup, plan, probe=syncs_before_each_forward_pass).extras[-1]
    return counts[3 * ACCUMULATION] - counts[2 * ACCUMULATION]


@over([*(setup for setup in MAIN if setup.back != "single"), Setup("plain", "ddp", "fp16")])
def test_a_step_adds_at_most_one_host_sync_at_any_accumulation(setup):
    unguarded = syncs_in_the_third_step(setup, None)
    assert unguarded >= ACCUMULATION  # the toy reads its script
    assert syncs_in_the_third_step(setup, "explicit") - unguarded <= 1
