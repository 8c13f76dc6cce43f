"""What only CUDA has: replayed graphs, a context that can be lost, and fused kernels' types."""

import contextlib
import re

import pytest
import torch
from torch import nn

import safestep
from safestep.step.buffers import BufferSnapshot
from tests.harness import run_job, run_ranks
from tests.harness.devices import ON_STAND_IN

pytestmark = pytest.mark.nccl


def on_one_gpu(function, *args):
    return run_ranks(function, *args, world=1, backend="nccl", deadline_s=240)[0]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(10, 8), nn.Linear(8, 4)

    def forward(self, ids, labels):
        return nn.functional.cross_entropy(self.head(self.table(ids)), labels)


def train_in_cuda_graphs(batches, is_guarded):
    from torch._inductor import cudagraph_trees

    if is_guarded:
        safestep.patch_all(on_bad_index="skip")
    model = Classifier().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    # The stand-in has no Triton, and this back end uses the same graphs without it.
    options = {"backend": "cudagraphs"} if ON_STAND_IN else {"mode": "reduce-overhead"}
    compiled = torch.compile(model, fullgraph=True, **options)
    for id, label in batches:
        ids, labels = torch.tensor([1, id]).cuda(), torch.tensor([0, label]).cuda()
        torch.compiler.cudagraph_mark_step_begin()
        compiled(ids, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    graphs = cudagraph_trees.get_manager(torch.cuda.current_device()).new_graph_id().id
    return [value.tolist() for value in model.state_dict().values()], graphs


def test_a_bad_index_is_caught_in_a_replayed_graph_that_is_not_split():
    healthy = [(id, id % 4) for id in range(6)]
    faulty = [*healthy[:4], (15, 0), healthy[4], (1, 7), healthy[5]]
    job = run_job(train_in_cuda_graphs, faulty, True, world=1, backend="nccl", deadline_s=240)
    assert job.results == [on_one_gpu(train_in_cuda_graphs, healthy, False)], job.output
    assert job.results[0][1] == 2  # one graph forward, and one backward
    assert re.search(
        r"skipped step 5: index 15 is out of range for .*, which has 10 rows", job.output
    )
    assert "skipped step 7: label 7 is out of range" in job.output


def capture_a_whole_step(is_guarded):
    if is_guarded:
        safestep.patch_all()
    model, ids = Classifier().cuda(), torch.tensor([1, 2]).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(ids, ids).backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            step()
            optimizer.zero_grad()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for _ in range(3):
        graph.replay()
    return [value.tolist() for value in model.state_dict().values()]


def test_a_step_that_the_script_captures_trains_as_stock_and_is_said_to_be_unguarded():
    job = run_job(capture_a_whole_step, True, world=1, backend="nccl")
    assert job.results == [on_one_gpu(capture_a_whole_step, False)], job.output
    assert "are not guarded, as they are traced or captured in a CUDA graph" in job.output


def index_with_an_unchecked_kernel():
    class Model(Classifier):
        def forward(self, ids):
            hidden = self.table(ids)
            return float(hidden.sum() + self.table.weight.flatten().take(ids * 1000).sum())

    model = Model().cuda()
    _kept = (
        safestep.protect(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1)),
        optimizer,
    )
    model(torch.tensor([0, 15]).cuda())


def test_a_bad_index_is_named_though_another_kernel_has_lost_the_context():
    job = run_job(index_with_an_unchecked_kernel, world=1, backend="nccl")
    assert "device-side assert" in job.output
    assert "BadIndexError: safestep: index 15 is out of range for table" in job.output


def guard_rare_buffers():
    names = ("float8_e8m0fnu", "float4_e2m1fn_x2", "uint16", "uint32", "uint64", "complex32")
    model = nn.Linear(2, 2).cuda()
    for name in (name for name in names if hasattr(torch, name)):
        bits = torch.zeros(8, dtype=torch.uint8, device="cuda")
        model.register_buffer(name, bits.view(getattr(torch, name)))
    checks_types = contextlib.nullcontext
    if ON_STAND_IN:
        from tests.harness.stand_in.kernels import torchs_own_host_code as checks_types
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    safestep.protect(model, optimizer)
    with checks_types():
        BufferSnapshot(model).save()
    loss = model(torch.full((2,), torch.nan).cuda()).sum()
    for buffer in model.buffers():
        buffer.view(torch.uint8).fill_(1)
    loss.backward()
    optimizer.step()
    return [bool(buffer.view(torch.uint8).any()) for buffer in model.buffers()]


def test_buffers_of_types_that_the_fused_copy_refuses_are_put_back():
    changed = on_one_gpu(guard_rare_buffers)
    assert len(changed) >= 4
    assert not any(changed)
