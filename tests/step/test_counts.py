"""How a healthy step's cost grows with the job, on the benchmark's shapes: counted, not timed."""

import gc
from pathlib import Path

import pytest
import torch
from torch import nn

import safestep
from benchmarks import calls, shapes
from benchmarks.counts import Counts, count, count_calls
from safestep.health.monitor import FIRST_CHECKUP
from tests.harness import run_ranks

pytestmark = pytest.mark.usefixtures("in_this_process")
# Only these calls count, since torch's own differ by release.
OURS = str(Path(safestep.__file__).parent)


def added(shape, size, counter=count, **options):
    """To an ordinary step, which is after the first update and before the first checkup."""
    found = []
    for variant in ("stock", "safestep"):
        torch.compiler.reset()
        step = shape(variant, size, **options)
        step()
        step()
        found.append(counter(step, OURS))
        safestep.unpatch_all()
    return found[1] - found[0]


def calls_for_each(small, middle, large, spacing):
    """The calls that one more table or optimizer adds, which must not depend on their number."""
    early, late = (middle - small).python_calls, (large - middle).python_calls
    assert late == pytest.approx(early, rel=0.02, abs=20)
    return late / spacing


def test_the_counters_see_each_kind_of_cost():
    values = torch.ones(8)

    def action():
        values.clone().sum().item()
        values.view(2, 4).tolist()

    assert count(action) == Counts(python_calls=1, kernels=2, host_reads=2, bytes_copied=32)


def test_a_plain_step_adds_few_calls_and_kernels_and_one_host_read():
    counts = added(shapes.optimizers, 1)
    assert (counts.host_reads, counts.bytes_copied) == (1, 0)
    assert counts.kernels <= 7
    assert counts.python_calls < 150


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_healthy_step_never_walks_long_lists(kind):
    def with_lists(variant, length):
        model, row = shapes.WithRawIds(4, 4), kind(range(length))
        raw = {"flat": row, "rows": kind([row] * length), "few": kind([row] * 4)}
        raw["words"] = kind(map(str, row))
        raw["records"] = kind({"id": number} for number in row)
        raw["gaps"] = kind([None, *row])
        raw["by_id"] = dict.fromkeys(row, 0)
        return shapes.training_step(
            variant, model, lambda: model(torch.ones(4), raw).sum(), micro_batches=4
        )

    short, long = (added(with_lists, length).python_calls for length in (2_000, 20_000))
    assert long == pytest.approx(short, abs=20)


@pytest.fixture
def clamping(monkeypatch):
    """By default, one process on a CPU leaves bad indices to the kernel."""
    monkeypatch.setenv("SAFESTEP_ON_BAD_INDEX", "skip")


def test_a_table_adds_two_kernels_and_a_few_calls_however_many_there_are(clamping):
    small, middle, large = (added(shapes.tables, number) for number in (50, 100, 150))
    assert calls_for_each(small, middle, large, 50) <= 25
    assert (large - middle).kernels == 2 * 50
    assert (large.host_reads, large.bytes_copied) == (1, 0)


def test_compiled_tables_add_a_few_calls_each(clamping):
    counts = [
        added(shapes.compiled_tables, number, count_calls, backend="aot_eager", block=2)
        for number in (2, 4, 6)
    ]
    assert calls_for_each(*counts, 2) <= 40


@pytest.mark.parametrize(("tables", "micro_batches"), [(130, 32), (4200, 1)])
def test_a_step_of_many_lookups_makes_one_host_read(tables, micro_batches, clamping):
    step = shapes.tables("safestep", tables, micro_batches)
    step()
    assert count(step).host_reads == 1


def test_an_optimizer_adds_one_host_read_and_the_same_calls_however_many_there_are():
    small, middle, large = (added(shapes.optimizers, number) for number in (20, 40, 60))
    assert calls_for_each(small, middle, large, 20) <= 100
    assert (large - middle).kernels <= 5 * 20
    assert large.host_reads == 60


def test_a_separate_model_adds_the_same_calls_however_many_there_are():
    counts = [added(shapes.models, number, count_calls) for number in (10, 20, 30)]
    assert calls_for_each(*counts, 10) <= 150


def test_the_start_and_a_checkup_are_linear_in_the_optimizers_too():
    def start_and_checkup(number):
        def run():
            step = shapes.optimizers("safestep", number)
            for _ in range(FIRST_CHECKUP):
                step()

        gc.collect()  # the start looks at every module that exists, garbage included
        counts = count_calls(run, OURS)
        safestep.unpatch_all()
        return counts

    start_and_checkup(2)  # what is imported or cached at first use must not count
    calls_for_each(*map(start_and_checkup, (10, 30, 50)), 20)


@pytest.mark.parametrize("shape", [shapes.decoding_loop, shapes.generate])
def test_decoding_on_a_cpu_adds_no_kernel_and_no_host_read(shape):
    counts = added(shape, 20)
    assert (counts.kernels, counts.host_reads) == (0, 0)
    assert counts.python_calls <= 20 * 50


def test_decoding_within_a_step_adds_no_host_read(clamping):
    class Rollout(shapes.Recurrent):
        def forward(self, tokens):
            token, state = torch.zeros(1, dtype=torch.long), None
            with torch.no_grad():
                for _ in range(tokens):
                    scores, state = super().forward(token, state)
                    token = scores.argmax(-1)
            return super().forward(token, state)[0].sum()

    def rollouts(variant, tokens):
        model = Rollout()
        return shapes.training_step(variant, model, lambda: model(tokens))

    assert added(rollouts, 20).host_reads == 1


def test_a_large_constant_buffer_is_not_copied_and_a_small_one_is_copied_once():
    def with_statistics(variant, micro_batches):
        model = nn.BatchNorm1d(4)
        return shapes.training_step(
            variant, model, lambda: model(torch.eye(4)).sum(), micro_batches=micro_batches
        )

    assert added(shapes.constant_buffer, 17).bytes_copied == 0
    assert added(with_statistics, 3).bytes_copied == 2 * 4 * 4 + 8


def test_a_memory_bank_past_the_bound_is_not_copied(caplog):
    def with_bank(variant, mebibytes):
        model = nn.Linear(4, 4)
        model.register_buffer("bank", torch.empty(mebibytes * 2**18))

        def compute_loss():
            model.bank[:4].add_(1)
            return model(torch.ones(4)).sum()

        return shapes.training_step(variant, model, compute_loss)

    assert added(with_bank, 17).bytes_copied == 17 * 2**20
    assert added(with_bank, 129).bytes_copied == 0
    assert "does not put back the buffer Linear.bank" in caplog.text


def bytes_of_all_tensors():
    gc.collect()
    return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)


@pytest.mark.parametrize("has_backward", [True, False])
def test_passes_that_no_step_follows_keep_a_bounded_number_of_bytes(has_backward):
    model = nn.Linear(2**16, 1)
    guard = safestep.protect(model, _optimizer := torch.optim.SGD(model.parameters(), 0.1))
    before = bytes_of_all_tensors()
    for _ in range(100):
        loss = guard.check(model(torch.ones(4, 2**16)).sum())  # 1 MiB
        if has_backward:
            loss.backward()
    assert bytes_of_all_tensors() - before < 36 * 2**20


def test_such_passes_keep_a_bounded_number_of_norms_and_lookups(clamping, monkeypatch):
    monkeypatch.setattr("safestep.step.step._MOST_LOOKUPS", 200)
    model = shapes.Sum(nn.Embedding(5, 2) for _ in range(50))
    safestep.protect(model, _optimizer := torch.optim.SGD(model.parameters(), 0.1))

    def tensors_after(passes):
        for _ in range(passes):
            model(torch.arange(4)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    before = tensors_after(1)
    assert tensors_after(40) - before < 800  # each pass makes 100
    monkeypatch.setattr("safestep.step.step._MOST_LOOKUPS", 10**6)
    before = tensors_after(10)
    assert tensors_after(20) - before < 20 * 60  # its 50 lookups, and not its 50 norms


def test_a_fault_is_remembered_past_those_bounds(clamping, monkeypatch):
    monkeypatch.setattr("safestep.step.step._MOST_LOOKUPS", 2)
    model = nn.Embedding(5, 2)
    guard = safestep.protect(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    before = model.weight.detach().clone()
    for index in (1, 5, 1, 1, 1, 1, 1):
        guard.check(model(torch.tensor([index])).sum()).backward()
    optimizer.step()
    assert torch.equal(model.weight, before)


def test_the_search_for_a_checked_loss_is_bounded_and_a_far_nan_is_still_skipped(monkeypatch):
    monkeypatch.setattr("safestep.step.graphs._MOST_NODES_SEARCHED", 50)
    model = nn.Linear(2, 1)
    guard = safestep.protect(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))

    def step(length, factor=1.0):
        total = guard.check(model(torch.ones(2)).sum() * factor)
        model(torch.ones(2))  # so that its batch does not show whose loss that is
        for _ in range(length):
            total = total + 1
        calls = count_calls(total.backward, OURS).python_calls
        optimizer.step()
        optimizer.zero_grad()
        return calls

    step(1)
    assert step(100) == step(1000)
    before = model.weight.detach().clone()
    step(1000, torch.nan)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize(
    ("front", "most"), [("plain", 150), pytest.param("trainer", 180, marks=pytest.mark.slow)]
)
def test_the_python_calls_of_a_healthy_ddp_step(front, most):
    """On Python 3.12 and later there are a few less, since comprehensions have no frames."""
    if front == "trainer":
        pytest.importorskip("transformers")
    if not hasattr(nn.utils, "get_total_norm"):
        most += 30  # clipping's norms then take a few calls for each parameter
    assert max(each.total() for each in run_ranks(calls.in_a_step, front)) <= most
