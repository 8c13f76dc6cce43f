"""What the other tests take for granted of the stand-in. A real GPU must pass the same."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import run_job, run_ranks
from tests.watch.support import wait_until

DTYPES = [torch.uint8, torch.int8, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def on_nccl(function, *args, **options):
    return run_ranks(function, *args, backend="nccl", **options)


def values_of(rank, length=6, dtype=torch.float32):
    return (torch.arange(length) % 3 + rank + 1).to(dtype)


def check_reductions():
    rank = dist.get_rank()
    operations = {"SUM": torch.sum, "PRODUCT": torch.prod, "MAX": torch.amax, "MIN": torch.amin}
    for dtype in DTYPES:
        everyones = torch.stack([values_of(each, dtype=dtype) for each in range(3)])
        for name, reduction in operations.items():
            operation, expected = getattr(dist.ReduceOp, name), reduction(everyones, 0).tolist()
            dist.all_reduce(mine := everyones[rank].cuda(), operation)
            assert mine.tolist() == expected, (dtype, name)
            dist.reduce(mine := everyones[rank].cuda(), 1, operation)
            assert rank != 1 or mine.tolist() == expected, (dtype, name)
            dist.reduce_scatter_tensor(
                share := mine.new_empty(2), everyones[rank].cuda(), operation
            )
            assert share.tolist() == expected[2 * rank : 2 * rank + 2], (dtype, name)
    dist.all_reduce(large := values_of(rank, 2**18).cuda(), dist.ReduceOp.AVG)
    torch.testing.assert_close(large.cpu(), values_of(1, 2**18))


def check_transfers():
    rank, everyones = dist.get_rank(), torch.arange(18).view(3, 6)
    mine = everyones[rank].cuda()
    dist.all_gather_into_tensor(gathered := mine.new_empty(3, 6), mine)
    assert gathered.tolist() == everyones.tolist()
    dist.gather(mine, list(gathered.zero_()) if rank == 2 else None, 2)
    assert rank != 2 or gathered.tolist() == everyones.tolist()
    dist.scatter(received := mine.new_empty(6), list(gathered) if rank == 2 else None, 2)
    assert received.tolist() == mine.tolist()
    dist.broadcast(received, 1)
    assert received.tolist() == everyones[1].tolist()
    dist.all_to_all_single(received, mine)
    assert received.tolist() == everyones[:, 2 * rank : 2 * rank + 2].flatten().tolist()
    ring = [dist.P2POp(dist.irecv, received, (rank - 1) % 3)]
    ring += [dist.P2POp(dist.isend, mine, (rank + 1) % 3)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert received.tolist() == everyones[rank - 1].tolist()
    if rank == 0:
        dist.send(mine, 2)
    elif rank == 2:
        dist.recv(received, 0)
        assert received.tolist() == everyones[0].tolist()
    dist.all_gather_object(texts := [None] * 3, "x" * rank)
    assert texts == ["", "x", "xx"]


@pytest.mark.nccl
@pytest.mark.parametrize("check", [check_reductions, check_transfers])
def test_collectives_give_the_right_values(check):
    on_nccl(check, world=3)


def train_on(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 8), nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1, momentum=0.9)
    ids, labels = torch.arange(8, device=device).view(4, 2), torch.arange(4, device=device)
    for _ in range(3):
        nn.functional.cross_entropy(model(ids), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def use_kernels():
    torch.testing.assert_close(train_on("cuda").cpu(), train_on("cpu"))
    assert (2 ** (torch.arange(5, 8, device="cuda") % 4) // 2).tolist() == [1, 2, 4]
    texts = []
    thread = threading.Thread(target=lambda: texts.append(str(torch.arange(3, device=0) / 2)))
    thread.start()
    thread.join()
    return texts


@pytest.mark.nccl
def test_kernels_compute_in_any_thread_and_tensors_print():
    assert on_nccl(use_kernels, world=1) == [["tensor([0.0000, 0.5000, 1.0000], device='cuda:0')"]]


def work_behind_a_collective():
    def work():
        torch.manual_seed(1)
        dist.all_reduce(total := torch.ones(99, device="cuda"))
        return nn.functional.dropout(total * 3).cumsum(0)

    expected = work().tolist()
    if dist.get_rank() == 1:
        wait_until(lambda: os.path.exists("ran ahead"))
    result = work()
    if dist.get_rank() == 0:
        assert not torch.cuda.current_stream().query()
        open("ran ahead", "w").close()
    return result.tolist() == expected and 0 < expected[-1] < 99 * 12


@pytest.mark.nccl
def test_the_host_runs_ahead_of_a_collective_and_the_values_are_right():
    assert on_nccl(work_behind_a_collective) == [True, True]


def tick_while_the_host_waits():
    def let_rank_one_go_on():
        time.sleep(0.5)
        open("ticked", "w").close()

    dist.all_reduce(total := torch.ones(1, device="cuda"))
    if dist.get_rank() == 0:
        threading.Thread(target=let_rank_one_go_on).start()
    else:
        wait_until(lambda: os.path.exists("ticked"))
    dist.all_reduce(total)
    return total.cpu().item()


@pytest.mark.nccl
def test_other_threads_run_while_the_host_waits_for_a_copy():
    assert on_nccl(tick_while_the_host_waits) == [4, 4]


def replay_a_graph():
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(total)
        result = total + 1
    assert total.item() == 2
    graph.replay()
    graph.replay()
    return result.item()


@pytest.mark.nccl
def test_a_graph_replays_its_kernels_and_collectives():
    assert on_nccl(replay_a_graph) == [9, 9]


def misuse_the_device():
    values = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(RuntimeError, match="must match the size"):
        values + values[:2]
    assert values.sum().item() == 3
    with pytest.raises(RuntimeError, match="device-side assert"):
        values.gather(0, torch.tensor([7], device="cuda")).item()
    with pytest.raises(RuntimeError, match="device-side assert"):
        values.tolist()
    return "lost the context"


@pytest.mark.nccl
def test_a_wrong_call_raises_and_a_wrong_index_loses_the_context():
    job = run_job(misuse_the_device, world=1, backend="nccl")
    assert job.results == ["lost the context"], job.output


def use_a_kernel_with_no_twin():
    from tests.harness.stand_in.kernels import torchs_own_host_code

    values = torch.ones(2, 3, device="cuda")
    with pytest.raises(RuntimeError, match="not supported"):
        torch._masked_scale(values, values.byte(), 2.0)
    with torchs_own_host_code():
        values.add_(1)
    return values.sum().item()


@pytest.mark.stand_in
def test_no_kernel_is_left_out_unless_a_test_asks_for_that():
    assert on_nccl(use_a_kernel_with_no_twin, world=1) == [6]
