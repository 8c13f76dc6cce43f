"""The same scenes on NCCL, where a host runs on past a collective that will never finish."""

import pytest
import torch

from tests.watch.advice import test_plain_loops as plain
from tests.watch.advice import test_sharded as sharded
from tests.watch.advice.support import finishes, hang

pytestmark = pytest.mark.stand_in


def on_the_gpu(scene, *args):
    torch.set_default_device("cuda")
    plain.X, sharded.X = plain.X.cuda(), sharded.X.cuda()
    scene(*args)
    torch.cuda.synchronize()


NO_REUSE = {"stage3_max_reuse_distance": 0}
SCENES = {
    "skipped batch": ([plain.skips_a_batch], "Rank 1 ran fewer backward passes", [True]),
    "collective too many": ([plain.waits_after_an_epoch, [False, True]], "its row", None),
    "rank test": ([plain.logs_on_rank_zero], "Rank 0 calls a collective alone", [True]),
    "met the vote": ([plain.reduces_one_number_before_the_vote, plain.on_rank_zero], "alone", None),
    "met the vote, no test": (
        [plain.reduces_one_number_before_the_vote, plain.on_even_ranks],
        "no cause",
        None,
    ),
    "buffer": ([plain.grows_a_buffer, True], "buffer `1.cos_cached` differs", [False]),
    "no backward": ([plain.checks_for_nan_itself, "backward"], "Rank 1 reached the", [None]),
    "no step": ([plain.checks_for_nan_itself, "step"], "Rank 1 left out an optimizer step", None),
    "unused": ([plain.leaves_a_head_unused, False], "Rank 1 left out `1.image`", [True]),
    "expert": (
        [sharded.starves_an_expert, 3, {}, 1],
        "Rank 1 left out `moe.experts.1`",
        [3, {}, 1, "leaf"],
    ),
    # The hosts have run past the module by the time that their collectives differ.
    "expert, prefetched": (
        [sharded.starves_an_expert, 3, sharded.PREFETCH | NO_REUSE, 1],
        "no cause",
        None,
    ),
    "expert, ZeRO-2": ([sharded.starves_an_expert, 2, {}, 1], "run different modules", None),
    "tower": (
        [sharded.has_an_odd_batch, {"image": None}, [0], {}],
        "Rank 0 left out `vision_tower`",
        None,
    ),
    "tower, prefetched": (
        [sharded.has_an_odd_batch, {"image": None}, [0], sharded.PREFETCH],
        "Rank 0 left out `vision_tower`",
        None,
    ),
    "LayerDrop": (
        [sharded.has_an_odd_batch, {"dropped": 0}, [0], {}],
        "Rank 0 left out `layers.0`",
        None,
    ),
    "rollouts": ([sharded.rolls_out, [3, 5]], "Rank 1 runs more forward passes", [[3, 5], True]),
    "no rollout": ([sharded.reports_during_a_rollout], "its row", None),
    "ZeRO-3 skipped batch": ([sharded.skips_a_batch], "Rank 1 ran fewer forward passes", None),
    "save": ([sharded.on_rank_zero, sharded.save], "Rank 0 tried to save alone", None),
}


@pytest.mark.parametrize("name", SCENES)
def test_advice(tmp_path, name):
    call, advice, fixed = SCENES[name]
    assert advice in hang(on_the_gpu, *call, backend="nccl", cwd=tmp_path).advice
    if fixed:
        finishes(on_the_gpu, call[0], *fixed, backend="nccl", cwd=tmp_path)
