"""Index checks, on the models and in the modes where they could go wrong."""

import copy
import gc
import io
import pickle
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import safestep
from benchmarks.counts import count_calls
from safestep.step.index_messages import Table, headline
from safestep.step.index_records import IndexRecords
from tests import tiny_models
from tests.contract.runs import read_incidents
from tests.harness import launch
from tests.step.test_counts import OURS

pytestmark = pytest.mark.usefixtures("in_this_process")
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # gone in torch 2.16


def step(model, loss_of):
    """Returns the text of the error at the lookup. A skip must find the same fault, by clamping."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    before = copy.deepcopy(model.state_dict())
    guard = safestep.protect(model.train(), optimizer, policy=safestep.Policy(on_bad_index="skip"))
    guard.check(loss_of(model)).backward()
    optimizer.step()
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    clamped = read_incidents(".")[-1]["index"]

    safestep.protect(model, optimizer, policy=safestep.Policy())
    with pytest.raises(safestep.BadIndexError) as error:
        loss_of(model)
    assert headline(clamped) in str(error.value)
    assert f"at {clamped['position']} of" in str(error.value)
    optimizer.step()  # ends the forward pass that raised
    return str(error.value)


@given(
    values=st.lists(
        st.sampled_from([-(2**63), 2**63 - 1]) | st.integers(-(2**40), 2**40) | st.integers(-2, 12),
        min_size=6,
        max_size=6,
    ),
    size=st.integers(1, 10),
)
def test_the_records_find_exactly_the_indices_that_are_out_of_range(values, size):
    ids, records = torch.tensor(values).view(3, 2).t(), IndexRecords()
    clamped = records.clamp(ids, size, Table("table"), None)
    valid = (ids >= 0) & (ids < size)
    assert ((clamped >= 0) & (clamped < size)).all()
    assert torch.equal(clamped[valid], ids[valid])
    assert bool(torch.cat(records.excesses()).any()) == (not valid.all())
    if fault := records.first_fault():
        assert ids[tuple(fault["position"])] == fault["value"]
        assert not valid[tuple(fault["position"])]
    assert (fault is None) == bool(valid.all())


def test_a_long_window_keeps_little_and_still_names_the_first_bad_index():
    records, ids = IndexRecords(), torch.zeros(2**10, 2**10, dtype=torch.long)
    for _ in range(5):
        records.clamp(ids, 3, Table("table"), None)
    assert not torch.cat(records.excesses()).any()
    ids[7, 9], ids[8, 0] = -4, 99
    records.clamp(ids, 3, Table("table"), None)
    assert sum(entry.excess.untyped_storage().nbytes() for entry in records.entries) < 17 * 2**20
    assert torch.cat(records.excesses()).any()
    assert (records.first_fault()["value"], records.first_fault()["position"]) == (-4, [7, 9])


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (
            {"input_ids": [[1, 40]]},
            "index 40 is out of range for embeddings.word_embeddings, which",
        ),
        ({"input_ids": [[1, -100]]}, "-100 marks ignored labels"),
        ({"input_ids": [[-1, 1]]}, "at [0, 0] of the input"),
        ({"input_ids": [[1, 2]], "token_type_ids": [[0, 2]]}, "Check token_type_ids"),
        (
            {"input_ids": [[1, 2]], "token_type_ids": [[0, 0]], "position_ids": [[0, 16]]},
            "longer than this position table",
        ),
    ],
)
def test_token_position_and_type_tables(inputs, expected):
    tensors = {name: torch.tensor(value) for name, value in inputs.items()}
    assert expected in step(tiny_models.bert(), lambda model: model(**tensors)[0].sum())


def test_a_position_table_that_is_called_with_token_ids():
    model, too_long = tiny_models.bart(), torch.ones(1, 17, dtype=torch.long)
    message = step(model, lambda model: model(input_ids=too_long, labels=too_long[:, :4]).loss)
    assert "index 18 is out of range for model.encoder.embed_positions, which has 18" in message


def test_a_position_table_that_is_called_with_the_attention_mask():
    import transformers

    size = {"hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.OPTForCausalLM(transformers.OPTConfig(vocab_size=32, **size)).eval()
    ids, mask = torch.tensor([[1, 1, 5, 6]]), torch.tensor([[0, 0, 1, 1]])
    stock = model(input_ids=ids, attention_mask=mask).logits
    safestep.protect(model, torch.optim.SGD(model.parameters(), lr=1.0))
    assert torch.equal(model(input_ids=ids, attention_mask=mask).logits, stock)


def test_a_tied_table_is_named_by_the_module_that_was_called():
    ids = torch.tensor([[1, 2, 32]])
    message = step(tiny_models.t5(), lambda model: model(input_ids=ids, labels=ids * 0).loss)
    assert "index 32 is out of range for encoder.embed_tokens" in message or "for shared" in message


def test_the_size_is_read_from_the_weight_at_each_lookup():
    model, ids = tiny_models.gpt2(), torch.tensor([[1, 35]])
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    guard = safestep.protect(model.train(), optimizer)
    model.resize_token_embeddings(36)
    guard.check(model(input_ids=ids, labels=ids).loss).backward()
    optimizer.step()
    model.transformer.wte.weight = nn.Parameter(torch.ones(20, 16))  # num_embeddings is now stale
    assert "which has 20 rows" in step(model, lambda model: model(input_ids=ids)[0].sum())


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("sparse", [False, True])
def test_embedding_bags(dtype, sparse):
    model = nn.ModuleDict({"bag": nn.EmbeddingBag(5, 2, sparse=sparse)})
    ids, offsets = torch.tensor([1, 2, 9], dtype=dtype), torch.tensor([0, 2], dtype=dtype)
    message = step(model, lambda model: model["bag"](ids, offsets).sum())
    assert "index 9 is out of range for bag, which has 5 rows" in message


def test_a_lora_adapter_on_the_table():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_models.gpt2(), peft.LoraConfig(target_modules=["wte"], r=2))
    ids = torch.tensor([[1, 33]])
    message = step(model, lambda model: model(input_ids=ids, labels=ids * 0).loss)
    assert "index 33 is out of range for base_model.model.transformer.wte" in message


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 2)

        def forward(self, ids):
            scale = torch.ones(1, requires_grad=True)
            return checkpoint(lambda x: self.table(ids) * x, scale, use_reentrant=reentrant).sum()

    assert "index 7 is out of range for table" in step(Model(), lambda m: m(torch.tensor([7])))
    # After an error, old torch leaves checkpoint's hooks on until the traceback is freed.
    gc.collect()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.other, self.table = nn.Embedding(5, 3), nn.Embedding(5, 3)

    def forward(self, ids, labels):
        return nn.functional.cross_entropy(self.other(ids * 0) + self.table(ids), labels)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.slow
def test_compiled_models_have_no_graph_break(backend):
    torch.compiler.reset()
    model, good = Classifier(), torch.tensor([0, 1])
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    message = step(compiled, lambda model: model(torch.tensor([0, 7]), good))
    assert "index 7 is out of range for table, which has 5 rows" in message
    assert "label 3 is out of range" in step(compiled, lambda model: model(good, good * 3))
    with torch.no_grad(), pytest.raises(safestep.BadIndexError, match="index 9"):
        compiled.eval()(good * 9, good)


def test_a_model_compiled_after_it_was_guarded():
    torch.compiler.reset()

    def loss_of(model):
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        return compiled(torch.tensor([0, 7]), torch.tensor([0, 1]))

    assert "index 7 is out of range for table" in step(Classifier(), loss_of)


def test_evaluation_and_generation_raise_at_once():
    model, ids = tiny_models.gpt2(), torch.tensor([[1, 40]])
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    safestep.protect(model, optimizer, policy=safestep.Policy(on_bad_index="skip"))
    for run in (
        lambda: model.eval()(input_ids=ids),
        lambda: model.eval().generate(ids, max_new_tokens=2),
        lambda: model.train().generate(ids, max_new_tokens=2),
    ):
        with pytest.raises(
            safestep.BadIndexError, match=r"(?s)index 40 .* outside a training step"
        ):
            run()


@pytest.mark.slow
def test_a_clamped_lookup_that_no_step_follows_fails_the_exit(tmp_path):
    code = """
import torch, safestep
model = torch.nn.Embedding(3, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
safestep.protect(model, optimizer, policy=safestep.Policy(on_bad_index="skip"))
for index in [5] + [0] * 2**15:  # more than the records hold
    model(torch.tensor([index]))
"""
    done = launch([sys.executable, "-c", code], tmp_path)
    assert "index 5 is out of range for Embedding, which has 3 rows. It was clamped" in done.stdout
    assert done.returncode == 1


def test_other_models_are_left_to_torch():
    model = Classifier()
    safestep.protect(model, torch.optim.SGD(model.parameters(), lr=1.0))
    with pytest.raises(IndexError, match="index out of range in self"):
        nn.Embedding(2, 2)(torch.tensor([5]))


def test_a_guarded_model_still_scripts_pickles_and_maps():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3, track_running_stats=False))
    optimizer, ids = torch.optim.SGD(model.parameters(), lr=1.0), torch.tensor([[0, 1], [2, 3]])
    expected = model(ids[0])
    safestep.protect(model, optimizer)
    assert b"safestep" not in pickle.dumps((model, optimizer))
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids[0]), expected)
    assert torch.equal(copy.deepcopy(model)(ids[0]), expected)
    assert torch.equal(torch.vmap(model[0])(ids), model[0](ids))
    if HAS_TORCHSCRIPT:
        torch.jit.save(torch.jit.script(model[0]), io.BytesIO())


def test_references_to_torchs_functions_are_checked_and_still_pickle():
    model = nn.Sequential(nn.Embedding(5, 3, max_norm=100.0))
    model.before = nn.functional.cross_entropy
    ids = torch.tensor([0, 1])
    assert "label 7 is out" in step(model, lambda model: model.before(model(ids), ids * 7))
    assert "index 9 is out" in step(model, lambda model: model(ids * 9).sum())
    model.after = nn.functional.nll_loss
    assert "label 7 is out" in step(model, lambda model: model.after(model(ids), ids * 7))
    for clone in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert (clone.before, clone.after) == (model.before, model.after)
    if HAS_TORCHSCRIPT:
        assert torch.jit.script(Classifier())(ids, ids).isfinite()


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


def test_a_lookup_costs_at_most_three_kernels_and_no_host_read():
    model, ids = nn.Sequential(nn.Embedding(5, 3)), torch.tensor([[0, 1], [2, 3]])
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    safestep.protect(model, optimizer, policy=safestep.Policy(on_bad_index="skip"))
    for layout, copies in [(ids, []), (ids[:1].expand(2, 2), []), (ids.t(), ["clone"])]:
        with Kernels() as kernels:
            model(layout)
        launched = [name for name in kernels.names if name != "_unsafe_view"]
        assert launched == ["clamp", "sub", *copies, "embedding"]


def test_an_unguarded_table_costs_the_same_beside_a_model_of_any_size():
    def calls(layers):
        frozen, ids = nn.Embedding(5, 2).requires_grad_(False), torch.tensor([1])
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        guard = safestep.protect(model, optimizer)
        for _ in range(2):
            guard.check(model(frozen(ids)).sum()).backward()
            optimizer.step()
        return count_calls(lambda: frozen(ids), OURS).python_calls

    assert calls(1) == calls(50)


def test_a_training_pass_runs_on_meta_tensors_which_cannot_be_read():
    model, ids = Classifier().to("meta"), torch.tensor([0, 1], device="meta")
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    safestep.protect(model, optimizer).check(model(ids, ids)).backward()
    assert model.table.weight.grad.is_meta
