"""`self.weight[ids]` is checked within a step, and every other use of the weight is as it was."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers.models.whisper.modeling_whisper import WhisperPositionalEmbedding

import safestep
from safestep.step.indices.bytecode import subscripts_in
from tests.harm.entry_points import Loop, has_moved, sgd, snapshot, values_of
from tests.harness import cpu_shims, run_ranks

GOOD = torch.tensor([[0, 4], [-1, -5]])


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Parameter(torch.randn(5, 2)), nn.Parameter(torch.tensor(2.0))
        self.embedding, self.head = nn.Embedding(7, 2), nn.Linear(2, 1)

    def forward(self, ids, more):
        return self.head(self.table[ids] + self.embedding.weight[more.long(), :]) * self.scale


class OwnTable(nn.Module):
    """Sharded layouts gather only what the running module holds."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Parameter(torch.randn(5, 2)), nn.Linear(2, 1)

    def forward(self, ids, _):
        return self.head(self.table[ids])


def step(loop, model, optimizer, ids=GOOD, more=GOOD):
    loop.step(model(ids, more).square().mean(), optimizer)


@pytest.mark.parametrize(
    ("ids", "more", "words"),
    [
        (GOOD + 1, GOOD, r"index 5 is out of range for Tables.table, which has 5 rows.*\[0, 1\]"),
        (GOOD - 1, GOOD, r"index -6 is out of range for Tables.table.*down to -5"),
        (GOOD, GOOD + 3, r"index 7 is out of range for embedding.weight, which has 7 rows"),
    ],
)
def test_a_bad_index_is_named_and_changes_no_weight(entry_point, ids, more, words):
    loop, model = Loop(entry_point), Tables()
    prepared = loop.set_up(model, sgd(model))
    step(loop, *prepared)
    before = snapshot(model)
    with pytest.raises(safestep.BadIndexError, match=f"(?s){words}"):
        step(loop, *prepared, ids, more)
    assert not has_moved(model, before)


def skip_for_one_rank(layout):
    loop, model = Loop("patch_all", on_bad_index="skip"), OwnTable()
    if layout == "zero3":
        import deepspeed

        config = cpu_shims.deepspeed_config(3)
        model = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)[0]
    else:
        model, optimizer = loop.set_up(model, sgd(model))
    losses = []
    for ids in (GOOD, GOOD, GOOD + dist.get_rank(), GOOD):
        losses.append(loss := model(ids, GOOD).square().mean())
        if layout == "zero3":
            model.backward(loss)
            model.step()
        else:
            loop.step(loss, optimizer)
    return [each.item() for each in losses]


@pytest.mark.parametrize("layout", ["ddp", "zero3"])
def test_all_ranks_skip_for_one_ranks_index(layout):
    losses = run_ranks(skip_for_one_rank, layout)[0]
    assert losses[0] != losses[1] != losses[2] == losses[3]


def test_whispers_position_table_is_checked():
    model = WhisperPositionalEmbedding(4, 2)
    loop, ids = Loop("protect"), torch.zeros(1, 2, dtype=torch.long)
    _, optimizer = loop.set_up(model, sgd(model))
    with pytest.raises(safestep.BadIndexError, match="index 4 is out of range"):
        loop.step(model(ids, position_ids=torch.tensor([[3, 4]])).sum(), optimizer)


class OtherUses(Tables):
    def forward(self, ids, more):
        assert type(self.table) is nn.Parameter
        assert torch.tensor([self.scale]).item() == self.scale.item()
        mask, first, rows = torch.arange(5) > 2, ids[0, 0], [0, 1]
        others = self.table[mask], self.table[first], self.table[rows], self.table[first:]
        recomputed = checkpoint(super().forward, ids, more, use_reentrant=False)
        return recomputed + sum(each.sum() for each in others) + self.table[ids[:0]].sum()


def test_a_healthy_run_is_as_without_safestep():
    def run(entry_point):
        loop, model = Loop(entry_point), OtherUses()
        prepared = loop.set_up(model, sgd(model, 1e-3))
        for _ in range(3):
            step(loop, *prepared)
        return values_of(model)

    assert run(None) == run("patch_all")


def test_what_no_step_owns_is_left_to_torch():
    loop, model = Loop("protect"), Tables()
    step(loop, *loop.set_up(model, sgd(model)))
    for each in (copy.deepcopy(model), model.eval()):
        with pytest.raises(IndexError, match="out of bounds"):
            each(GOOD + 1, GOOD)


def test_only_a_class_whose_table_is_subscripted_is_patched_and_only_for_a_while():
    plain = nn.Sequential(nn.Embedding(2, 2))
    Loop("protect").set_up(plain, sgd(plain))
    assert "__getattr__" not in vars(nn.Embedding)
    Loop("protect").set_up(model := Tables(), sgd(model))
    assert "__getattr__" in vars(nn.Embedding)
    assert not hasattr(model, "missing")
    safestep.unpatch_all()
    assert "__getattr__" not in {*vars(nn.Embedding), *vars(Tables)}


class Held(nn.Module):
    def __init__(self, holder):
        super().__init__()
        self.holder = holder

    def forward(self, ids, _):
        return self.holder.weight[ids]


def holder_of_kind(kind):
    if kind.startswith("parametrized"):
        holder, name = nn.Linear(2, 5), kind.split()[1]
        return parametrize.register_parametrization(holder, name, nn.Tanh())
    holder = getattr(nn, kind)()
    holder.weight = nn.Parameter(torch.randn(5, 2))
    return holder


@pytest.mark.parametrize(
    "kind",
    [
        *("Module", "ParameterDict", "ParameterList", "Sequential"),
        "parametrized weight",
        "parametrized bias",
    ],
)
def test_any_holder_trains_as_without_safestep(kind):
    def run(entry_point):
        loop, model = Loop(entry_point), Held(holder_of_kind(kind))
        step(loop, *loop.set_up(model, sgd(model)))
        copies = copy.deepcopy(model), torch.fx.symbolic_trace(model)
        return model, [each(GOOD, None).tolist() for each in (model, *copies)]

    original, expected = nn.Module.__getattr__, run(None)[1]
    model, outputs = run("protect")
    assert outputs == expected
    assert nn.Module.__getattr__ is original
    assert (type(model.holder).__getattr__ is original) == (kind != "parametrized bias")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("return self.w[i]", [("w",)]),
        ("return self.a.w[f(i + 1, dim=self.n).long()[0], :]", [("a", "w")]),
        ("return [self.w[each] for each in i]", [("w",)]),
        ("return self.w[self.w[i]]", [("w",), ("w",)]),
        *(
            (line, [])
            for line in (
                *("self.w[i] = 0", "self.w[i] += 1", "del self.w[i]", "w = self.w; w[i]"),
                *("self.w.T[i]", "self.w.t()[i]", "self.w(i)[i]", "(self.w + i)[i]", "i[self.w]"),
                *("f(self.w, i)[i]", "f(self.w, i[i])", "(self.w, i)[i]", "(-self.w)[i]", "i.w[i]"),
                *("self.w[:i]", "self.w[i:]", "self.w[:, :i]", "self.w[0]", "(self.w or i)[i]"),
            )
        ),
    ],
)
def test_a_table_is_handed_out_only_where_nothing_else_can_get_it(line, expected):
    names = {}
    exec(f"def method(self, i):\n    {line}", names)
    assert [each.path for each in subscripts_in(names["method"].__code__, {"w"})] == expected


def use_the_model_in_every_way():
    loop, model = Loop("protect"), Tables()
    expected = model(GOOD, GOOD)
    _, optimizer = loop.set_up(model, sgd(model))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.jit.save(torch.jit.script(model), io.BytesIO())
    for each in (
        *(compiled, torch.jit.trace(model, (GOOD, GOOD)), torch.jit.script(model)),
        *(torch.fx.symbolic_trace(model), torch.export.export(model, (GOOD, GOOD)).module()),
        *(copy.deepcopy(model), pickle.loads(pickle.dumps(model))),
    ):
        assert torch.equal(each(GOOD, GOOD), expected)
    assert b"safestep" not in pickle.dumps(model)
    assert torch.vmap(model)(GOOD, GOOD).shape == expected.shape
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(2):
            step(loop, compiled, optimizer)
    return torch.equal(model(GOOD, GOOD), expected)


def test_the_model_still_compiles_scripts_traces_and_pickles():
    assert run_ranks(use_the_model_in_every_way, world=1, backend=None) == [False]


def test_a_class_that_is_pickled_whole_still_works():
    cloudpickle = pytest.importorskip("cloudpickle")

    class Local(nn.Embedding):
        def forward(self, ids):
            return self.weight[ids]

    Loop("protect").set_up(model := Local(5, 2), sgd(model))
    saved = cloudpickle.dumps(model)
    safestep.unpatch_all()
    assert torch.equal(pickle.loads(saved)(GOOD), model.weight[GOOD])


def train_sharded(is_guarded):
    from torch.distributed.fsdp import fully_shard

    loop, model = Loop("patch_all" if is_guarded else None, on_bad_index="skip"), OwnTable()
    fully_shard(model)
    optimizer, bad = sgd(model), [GOOD + dist.get_rank()] * is_guarded
    for ids in (GOOD, *bad, GOOD):
        step(loop, model, optimizer, ids)
    return model.table.full_tensor().tolist()


def test_under_fsdp2_a_bad_index_leaves_no_trace():
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no FSDP2")
    assert run_ranks(train_sharded, True) == run_ranks(train_sharded, False)
