"""Hangs under ZeRO and FSDP."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from tests.harness.cpu_shims import deepspeed_config
from tests.watch.advice.support import finishes, hang
from tests.watch.support import needs_recorder

pytestmark = needs_recorder
X = torch.ones(8, 4)


def engine_of(model, stage=3, **zero):
    config = deepspeed_config(stage)
    if stage == 3:  # or a tiny model would stay gathered
        zero = {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 0} | zero
    config["zero_optimization"] |= zero
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


class Mixture(nn.Module):
    def __init__(self, runs_empty):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 8)) for _ in range(4))
        self.runs_empty = runs_empty

    def forward(self, x, route):
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens = (route == index).nonzero().flatten()
            if len(tokens) or self.runs_empty:
                out = out.index_add(0, tokens, expert(x[tokens]))
        return out


class Routed(nn.Module):
    def __init__(self, runs_empty):
        super().__init__()
        self.first, self.moe, self.last = nn.Linear(4, 8), Mixture(runs_empty), nn.Linear(8, 3)

    def forward(self, x, route):
        return self.last(self.moe(self.first(x), route)).sum()


DEFAULT_REUSE = {"stage3_max_reuse_distance": 10**9, "stage3_max_live_parameters": 10**9}
PREFETCH = DEFAULT_REUSE | {"stage3_prefetch_bucket_size": 100}


def starves_an_expert(stage, zero, expert, fix=None, at_step=2):
    model = Routed(runs_empty=fix == "empty batch")
    if fix == "leaf":
        deepspeed.utils.set_z3_leaf_modules(model, [Mixture])
    engine = engine_of(model, stage, **zero)
    for step in range(4):
        route = torch.arange(4).repeat(2)
        if (step, dist.get_rank()) == (at_step, 1):
            route[route == expert] = (expert + 1) % 4
        engine.backward(engine(X, route))
        engine.step()


@pytest.mark.parametrize(("zero", "expert"), [({}, 0), (DEFAULT_REUSE, 2), (PREFETCH, 3)], ids=str)
def test_an_expert_without_tokens_under_zero3(tmp_path, zero, expert):
    found = hang(starves_an_expert, 3, zero, expert, cwd=tmp_path)
    assert f"Rank 1 left out `moe.experts.{expert}`, which rank 0 ran: an expert" in found.advice
    assert "set_z3_leaf_modules(model, [Mixture])" in found.advice
    assert found.suspects == [1]
    finishes(starves_an_expert, 3, zero, expert, "leaf", cwd=tmp_path)


def starves_another_expert_on_each_rank():
    engine = engine_of(Routed(runs_empty=False), **DEFAULT_REUSE)
    for step in range(4):
        route = torch.arange(4).repeat(2)
        if step == 2:
            route[route == 1 + dist.get_rank()] = 0
        engine.backward(engine(X, route))
        engine.step()


def test_experts_of_one_size_pair_silently_until_the_backward_pass(tmp_path):
    found = hang(starves_another_expert_on_each_rank, cwd=tmp_path)
    assert "Rank 1 left out `moe.experts.2`, which rank 0 ran" in found.advice


def test_an_expert_without_tokens_before_zero3_has_a_trace(tmp_path):
    found = hang(starves_an_expert, 3, {}, 1, None, 0, cwd=tmp_path)
    assert "Rank 1 left out `moe.experts.1`, which rank 0 ran" in found.advice


@pytest.mark.parametrize(("stage", "bucket"), [(1, 4096), (2, 4096), (2, 100)])
def test_an_expert_without_tokens_under_zero1_and_2(tmp_path, stage, bucket):
    found = hang(starves_an_expert, stage, {"reduce_bucket_size": bucket}, 2, cwd=tmp_path)
    assert "DeepSpeed's reduction of gradients" in found.row("rank 0")
    assert "Rank 1 left out `moe.experts.2`" in found.advice
    assert "on an empty batch" in found.advice
    assert "set_z3_leaf_modules" not in found.advice
    finishes(starves_an_expert, stage, {}, 2, "empty batch", cwd=tmp_path)


class Multimodal(nn.Module):
    def __init__(self):
        super().__init__()
        # Not in the order in which they run.
        self.head = nn.Linear(6, 1)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.embed = nn.Linear(4, 6)
        self.vision_tower = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 4))

    def forward(self, x, image=1, dropped=None):
        if image is not None:
            x = x + image * self.vision_tower(x)
        x = self.embed(x)
        for index, layer in enumerate(self.layers):
            if index != dropped:
                x = layer(x)
        return self.head(x).sum()


def has_an_odd_batch(odd, ranks, zero):
    engine = engine_of(Multimodal(), **zero)
    with torch.no_grad():
        engine(X)  # leaves its mark on DeepSpeed's counts
    for step in range(4):
        engine.backward(engine(X, **(odd if step == 2 and dist.get_rank() in ranks else {})))
        engine.step()


@pytest.mark.parametrize(
    ("odd", "name", "zero", "fixed"),
    [
        ({"image": None}, "vision_tower", {}, ({"image": 0}, [0])),
        ({"image": None}, "vision_tower", PREFETCH, ({"image": 0}, [0])),
        ({"image": None}, "vision_tower", {"stage": 2}, ({"image": 0}, [0])),
        ({"dropped": 0}, "layers.0", {}, ({"dropped": 0}, [0, 1])),
    ],
    ids=["tower", "tower with prefetch", "tower under ZeRO-2", "LayerDrop"],
)
def test_the_module_that_a_rank_leaves_out_is_named(tmp_path, odd, name, zero, fixed):
    found = hang(has_an_odd_batch, odd, [0], zero, cwd=tmp_path)
    assert f"Rank 0 left out `{name}`, which rank 1 ran. Run it on all ranks" in found.advice
    assert found.suspects == [0]
    finishes(has_an_odd_batch, *fixed, zero, cwd=tmp_path)


def test_the_majority_can_be_what_leaves_a_module_out(tmp_path):
    found = hang(has_an_odd_batch, {"image": None}, [0, 1], {}, world=3, cwd=tmp_path)
    assert "ZeRO-3's forward gather of vision_tower.0" in found.row("rank 2")
    assert "Ranks 0-1 left out `vision_tower`, which rank 2 ran" in found.advice


def rolls_out(lengths, fixed=False, then_reduces=True):
    engine = engine_of(Multimodal())
    for epoch in range(2):
        engine.backward(engine(X) * epoch)
        engine.step()
        with torch.no_grad():
            for turn in range(max(lengths) + 1):
                goes_on = torch.tensor([turn < lengths[dist.get_rank()]], dtype=torch.int32)
                if fixed:
                    dist.all_reduce(goes_on)
                if not goes_on:
                    break
                engine(X)
        if then_reduces:
            dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize("then_reduces", [True, False])
def test_rollouts_of_unequal_length(tmp_path, then_reduces):
    found = hang(rolls_out, [3, 5], False, then_reduces, cwd=tmp_path)
    assert "Rank 1 runs more forward passes than rank 0, as in rollouts" in found.advice
    assert "dummy passes" in found.advice
    finishes(rolls_out, [3, 5], True, then_reduces, cwd=tmp_path)


def generates(synced_gpus):
    config = transformers.GPT2Config(
        n_layer=1, n_head=1, n_embd=4, vocab_size=8, eos_token_id=None, bos_token_id=0
    )
    engine = engine_of(transformers.GPT2LMHeadModel(config).eval())
    length = 2 + 3 * dist.get_rank()
    prompt = torch.ones(1, 2, dtype=torch.long)
    engine.module.generate(prompt, max_new_tokens=length, synced_gpus=synced_gpus, pad_token_id=0)
    dist.barrier()


def test_generate_is_told_its_own_option(tmp_path):
    assert "Pass synced_gpus=True" in hang(generates, False, cwd=tmp_path).advice
    finishes(generates, True, cwd=tmp_path)


def reports_during_a_rollout():
    engine = engine_of(Multimodal())
    with torch.no_grad():
        for turn in range(4):
            engine(X)
            if turn == dist.get_rank():
                dist.barrier()


def test_a_collective_too_many_is_given_as_a_cause_beside_a_rollout(tmp_path):
    assert hang(reports_during_a_rollout, cwd=tmp_path).allows_for_a_lone_collective


def reports_within_a_pass():
    model = Multimodal()
    engine = engine_of(model)
    for _ in range(dist.get_rank()):
        model.layers[0].register_forward_hook(lambda *_: dist.barrier())
    engine(X)


def test_a_collective_within_a_forward_pass_is_no_module_left_out(tmp_path):
    assert hang(reports_within_a_pass, cwd=tmp_path).names_no_cause


def skips_a_batch():
    engine = engine_of(Multimodal())
    for step in range(4):
        if (step, dist.get_rank()) != (1, 1):
            engine.backward(engine(X))
            engine.step()
    dist.barrier()


def test_a_skipped_batch_is_no_rollout_and_no_module_left_out(tmp_path):
    assert "Rank 1 ran fewer forward passes than rank 0" in hang(skips_a_batch, cwd=tmp_path).advice


def on_rank_zero(work, fixed=False):
    engine = engine_of(Multimodal())
    if fixed:
        work(engine)
    else:
        alone(work, engine)
    dist.barrier()


def alone(work, engine):
    if dist.get_rank() != 0:
        return
    work(engine)


def save(engine):
    engine._zero3_consolidated_16bit_state_dict()


def evaluate(engine):
    engine(X)


def saves_its_best(losses):
    engine = engine_of(Multimodal())
    if losses[dist.get_rank()] < 0.5:
        save(engine)
    dist.barrier()


@pytest.mark.parametrize(
    ("work", "cause"), [(save, "tried to save alone"), (evaluate, "runs a forward pass alone")]
)
def test_work_on_rank_zero_that_needs_all_shards(tmp_path, work, cause):
    found = hang(on_rank_zero, work, cwd=tmp_path)
    assert f"Rank 0 {cause}, because of `if dist.get_rank() != 0`" in found.advice
    assert "on all ranks" in found.advice
    finishes(on_rank_zero, work, True, cwd=tmp_path)


def test_a_save_that_one_ranks_loss_calls_for(tmp_path):
    assert "Rank 1 tried to save alone" in hang(saves_its_best, [1, 0], cwd=tmp_path).advice
    finishes(saves_its_best, [0, 0], cwd=tmp_path)


def saves_after_fewer_batches():
    engine = engine_of(Multimodal())
    for _ in range(2 + dist.get_rank()):
        engine.backward(engine(X))
        engine.step()
    save(engine)


def test_a_rank_that_comes_to_the_save_early_does_not_save_alone(tmp_path):
    assert "Rank 0 ran fewer forward passes" in hang(saves_after_fewer_batches, cwd=tmp_path).advice


def fsdp_with_an_odd_batch(image):
    from torch.distributed.fsdp import fully_shard

    model = Multimodal()
    for module in (model.vision_tower, model.embed, *model.layers, model):
        fully_shard(module)
    torch.optim.SGD(model.parameters())
    model(X, image=image if dist.get_rank() else 1).backward()


def test_fsdp_keeps_no_count_so_no_module_is_blamed(tmp_path):
    found = hang(fsdp_with_an_odd_batch, None, cwd=tmp_path)
    assert "FSDP's forward gather" in found.row("rank 0")
    assert found.advice.startswith("The ranks run different modules")
    finishes(fsdp_with_an_odd_batch, 0, cwd=tmp_path)


def gives_a_zero_for_a_loss():
    engine = engine_of(nn.Linear(4, 4))
    for step in range(4):
        loss = engine(X).sum()
        is_zero = step == 2 and dist.get_rank() == 1
        engine.backward(torch.zeros((), requires_grad=True) * 1.0 if is_zero else loss)
        engine.step()


def test_a_zero_loss_that_cannot_be_a_skip_is_named(tmp_path):
    found = hang(gives_a_zero_for_a_loss, cwd=tmp_path)
    assert "On rank 1, the loss was a zero that came from no parameter" in found.advice
    assert found.suspects == [1]
