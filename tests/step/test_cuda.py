"""The CUDA and NCCL paths. Run them with `make test-nccl` or `make test-gpu`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safestep
from tests import tiny_models
from tests.harness import run_job, run_ranks
from tests.harness.host_syncs import counting_host_syncs

pytestmark = pytest.mark.nccl
WORLD = 2


def on_gpus(function, *args):
    return run_ranks(function, *args, world=WORLD, backend="nccl")


def set_up(guarded=True, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 8), nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 4))
    model = nn.parallel.DistributedDataParallel(model.cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    policy = safestep.Policy(**options)
    check = safestep.protect(model, optimizer, policy=policy).check if guarded else lambda x: x
    return model, optimizer, check


def batch(step, fault=None):
    ids = (torch.arange(8).view(4, 2) + step) % 10
    labels = torch.arange(4)
    if dist.get_rank() == dist.get_world_size() - 1:
        ids[1, 1] = 15 if fault == "index" else ids[1, 1]
        labels[2] = 4 if fault == "label" else labels[2]
    factor = torch.nan if fault == "loss" and dist.get_rank() == WORLD - 1 else 1.0
    return ids.cuda(), labels.cuda(), factor


def train(steps, faults, guarded, amp, compiled=False):
    model, optimizer, check = set_up(guarded, on_bad_index="skip")
    run = torch.compile(model) if compiled else model
    scaler = torch.amp.GradScaler("cuda", init_scale=16.0, enabled=amp)
    for step in steps:
        ids, labels, factor = batch(step, faults.get(step))
        with torch.autocast("cuda", torch.float16, enabled=amp):
            loss = nn.functional.cross_entropy(run(ids), labels) * factor
        scaler.scale(check(loss)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return {name: value.tolist() for name, value in model.state_dict().items()}, scaler.state_dict()


@pytest.mark.parametrize("amp", [False, True])
def test_faults_are_skipped_without_a_trace_and_the_context_survives(amp):
    faults = {1: "loss", 2: "index", 3: "label"}
    assert on_gpus(train, range(6), faults, True, amp) == on_gpus(train, (0, 4, 5), {}, False, amp)


@pytest.mark.cuda
def test_a_compiled_model_survives_a_bad_index():
    guarded = on_gpus(train, range(3), {1: "index"}, True, False, True)
    assert guarded == on_gpus(train, (0, 2), {}, True, False, True)


def test_stock_loses_the_context_to_a_bad_index():
    job = run_job(train, (0, 1), {1: "index"}, False, False, world=1, backend="nccl")
    assert "device-side assert" in job.output


def forward_and_backward_without_sync():
    model, optimizer, check = set_up()
    ids, labels, _ = batch(0)
    torch.cuda.set_sync_debug_mode("error")
    check(nn.functional.cross_entropy(model.module(ids), labels)).backward()
    torch.cuda.set_sync_debug_mode("default")
    optimizer.step()
    return len(optimizer.state)


def test_the_checks_never_wait_for_the_device():
    assert on_gpus(forward_and_backward_without_sync) == [5] * WORLD


def ask_with_mixed_values():
    value = torch.tensor(torch.nan).cuda() if dist.get_rank() == 0 else False
    return safestep.should_skip(value), safestep.should_skip(False)


def test_should_skip_on_a_group_with_no_cpu_backend():
    assert on_gpus(ask_with_mixed_values) == [(True, False)] * WORLD


def generate_on_the_gpu():
    model = tiny_models.gpt2().cuda().eval()
    optimizer, prompt = torch.optim.SGD(model.parameters(), lr=1.0), torch.tensor([[1, 2]]).cuda()

    def generate(prompt, tokens):
        with counting_host_syncs() as syncs:
            ids = model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens)
        return ids.tolist(), syncs.count

    generate(prompt, 2)
    stock_ids, stock_syncs = generate(prompt, 6)
    safestep.protect(model, optimizer)
    generate(prompt, 2)
    with pytest.raises(safestep.BadIndexError, match=r"(?s)index 40 .* outside a training step"):
        generate(prompt * 20, 2)
    ids, syncs = generate(prompt, 6)  # the context has survived
    return ids == stock_ids, syncs - stock_syncs


def test_generate_waits_once_for_all_its_tokens_and_still_raises_for_a_bad_index():
    assert run_ranks(generate_on_the_gpu, world=1, backend="nccl") == [(True, 1)]
