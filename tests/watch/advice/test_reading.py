"""Reading the evidence: source text, stacks, and what it must leave alone."""

import gc
import itertools
import json
import sys
import textwrap
import threading
import traceback
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import safestep
from safestep.runtime import runtime
from safestep.watch.advice import models, rank_tests
from safestep.watch.advice.evidence import origin_of, with_evidence
from safestep.watch.snapshot import Snapshot, decode, encode
from safestep.watch.source import Line
from tests.harness import run_ranks
from tests.watch.advice.test_sharded import Multimodal, X, engine_of


@pytest.fixture
def lines_of(tmp_path):
    """Writes a script, and returns its lines by the comments that they end in."""
    numbers = itertools.count()

    def write(text):
        file = tmp_path / f"train{next(numbers)}.py"
        file.write_text(text := textwrap.dedent(text))
        marked = enumerate(text.splitlines(), start=1)
        return {line.partition("# ")[2]: Line(str(file), n, "main") for n, line in marked}

    return write


@pytest.mark.parametrize(
    ("script", "is_lone"),
    [
        ("if rank == 0:\n  f()  # here", True),
        ("if args.local_rank in [-1, 0] and step % 9 == 0:\n  f()  # here", True),
        ("if not dist.get_rank():\n  for x in y:\n    f()  # here", True),
        ("if accelerator.is_main_process:\n  f()  # here\nelse:\n  print(1)", True),
        ("if self.is_world_process_zero():\n  f()  # here", True),
        ("if rank != 0:\n  pass\nelse:\n  f()  # here", True),
        ("def g():\n  if rank > 0:\n    return\n  f()  # here", True),
        ("@rank_zero_only\ndef g():\n  f()  # here", True),
        ("if args.local_rank != -1:\n  f()  # here", False),
        ("if rank == 0 or force:\n  f()  # here", False),
        ("if lora_rank == 8:\n  f()  # here", False),
        ("if rank == source:\n  f()  # here", False),
        ("if step % 9 == 0:\n  f()  # here", False),
        ("if rank == 0:\n  f(data)  # here\nelse:\n  f(empty)", False),
        ("if rank != 0:\n  barrier()  # here\nload()\nif rank == 0:\n  barrier()", False),
        ("def g():\n  if rank == 0:\n    serve()  # here\n    return\n  work()", False),
        ("def g():\n  if rank == 0:\n    return serve()\n  work()  # here", False),
        ("def g():\n  f()  # here\n  if rank != 0:\n    return\n  log()", False),
        ("if rank == 0:\n  log()\nf()  # here", False),
        ("if rank == 0:\n  def g():\n    f()  # here", False),
        ("if f() and rank == 0:  # here\n  log()", False),
        ("if rank == 0:\n  f(  # here", False),
    ],
)
def test_which_tests_keep_a_rank_from_a_call(lines_of, script, is_lone):
    assert bool(rank_tests.rank_test(lines_of(script)["here"])) == is_lone


OURS = safestep.__path__[0]
C10D = Line("/site-packages/torch/distributed/distributed_c10d.py", 1, "all_reduce")
WRAPPER = Line(f"{OURS}/integrations/anything.py", 1, "training_step")
SCRIPT = Line("/home/train.py", 7, "main")
GATHER = Line("/site-packages/accelerate/accelerator.py", 1, "gather_for_metrics")
EVALUATE = Line("/site-packages/transformers/trainer.py", 5, "evaluation_loop")
SUM = Line(f"{OURS}/comm/anywhere.py", 1, "all_reduce_sum")


@pytest.mark.parametrize(
    ("stack", "phase", "description", "framework_line"),
    [
        ([C10D, SCRIPT], "vote", "the script's own call", ""),
        ([C10D, WRAPPER, SCRIPT], "vote", "the script's own call", ""),
        ([C10D, GATHER, WRAPPER, SCRIPT, EVALUATE], "", "the script's own call", ""),
        ([C10D, SUM._replace(file=SCRIPT.file)], "vote", "the script's own call", ""),
        ([C10D, SUM, SCRIPT], "vote", "safestep's vote in the optimizer step", ""),
        ([C10D, SUM, SCRIPT], "forward", "safestep's own call", ""),
        (
            [C10D, GATHER, EVALUATE, WRAPPER, SCRIPT],
            "vote",
            "a call of Transformers itself",
            "Transformers: trainer.py:5 in evaluation_loop",
        ),
        ([], "", "DDP's gradient bucket", ""),
    ],
)
def test_whose_collective_it_is(stack, phase, description, framework_line):
    origin = origin_of(stack, "all_reduce", phase, with_source=False)
    assert (origin.description, origin.framework_line) == (description, framework_line)


class NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, *_, **__):
        raise AssertionError(f"{operator} ran")


def reads_within_a_step():
    safestep.patch_all(watchdog="off")
    module, found = Multimodal(), []

    def read(stack):
        with NoOperators():
            found.append(with_evidence(Snapshot(0), stack, will_end=True))

    def read_from_a_thread(*_):
        before = dist.group.WORLD._get_sequence_number_for_group()
        reader = threading.Thread(target=read, args=[list(traceback.walk_stack(sys._getframe()))])
        reader.start()
        reader.join()
        assert dist.group.WORLD._get_sequence_number_for_group() == before

    engine = engine_of(module)
    module.layers[1].register_forward_pre_hook(read_from_a_thread)
    for _ in range(3):
        engine.backward(engine(X))
        engine.step()
    return found[-1]


def test_reading_runs_no_operator_and_no_collective_and_survives_json():
    snapshot = run_ranks(reads_within_a_step)[0]
    (replica,) = snapshot.evidence.replicas
    assert replica.inside == "layers.1"
    order = [replica.module_names[index] for index in replica.forward_order]
    assert order[:4] == ["vision_tower.0", "vision_tower.1", "embed", "layers.0"]
    assert decode(encode(snapshot)) == snapshot


def test_a_job_that_may_go_on_keeps_no_tensor_alive_for_it():
    batch = torch.ones(1)
    reference = weakref.ref(batch)
    with_evidence(Snapshot(0), list(traceback.walk_stack(sys._getframe())), will_end=False)
    del batch
    gc.collect()
    assert reference() is None


def test_a_part_that_fails_costs_only_itself(monkeypatch, swallowed_errors):
    monkeypatch.setattr(models, "find_wrapped_models", lambda: 1 / 0)
    monkeypatch.setattr(runtime.status, "backward_passes", 7)
    stack = list(traceback.walk_stack(sys._getframe()))[:1]
    assert with_evidence(Snapshot(0), stack, will_end=True).evidence.passes.backward == 7
    assert "ZeroDivisionError" in swallowed_errors()


@pytest.mark.parametrize("evidence", [7, [], ["", [[0]], [0, 0, 0], [], "", False]])
def test_what_is_no_evidence_is_no_snapshot(evidence):
    version, fields = json.loads(encode(Snapshot(0)))
    fields[Snapshot._fields.index("evidence")] = evidence
    assert decode(json.dumps([version, fields])) is None
