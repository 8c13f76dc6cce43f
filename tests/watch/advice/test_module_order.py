"""Ranks stop anywhere in a forward pass, as under NCCL. No module that they ran or may yet run
is said to be left out."""

import random

import pytest

from safestep.watch.advice.modules import ForwardPosition, passed_in_forward
from safestep.watch.snapshot import Replica

# In the order in which they run.
MODULES = [
    "tower.0",
    "tower.1",
    "embed",
    *(
        f"layers.{layer}.{part}"
        for layer in range(3)
        for part in ("norm", "attention", "moe.gate", *(f"moe.experts.{e}.w" for e in range(4)))
    ),
    "head",
]
EXPERT_LISTS = tuple((f"layers.{layer}.moe.experts", "Mixture") for layer in range(3))


def stop_somewhere(rng, earlier_calls):
    left_out = {name for name in MODULES if "expert" in name and rng.random() < 0.2}
    for prefix in ("tower.", "layers.0.", "layers.1.", "layers.2."):
        if rng.random() < 0.2:
            left_out |= {name for name in MODULES if name.startswith(prefix)}
    runs = [name for name in MODULES if name not in left_out]
    ran = runs[: rng.randint(1, len(runs))]
    # Within a module's gather, or at a read of the router's result.
    inside = ran[-1].partition(".experts")[0] if rng.random() < 0.4 else ran[-1]
    calls = {name: earlier_calls + (name in ran) for name in sorted(MODULES)}
    return ForwardPosition(calls, inside), left_out


@pytest.mark.parametrize("has_trace", [True, False])
def test_only_a_module_that_was_left_out_is_passed_without_a_call(has_trace):
    names = tuple(sorted(MODULES))
    order = tuple(map(names.index, MODULES)) if has_trace else ()
    named = Replica(module_names=names, forward_order=order, expert_lists=EXPERT_LISTS)
    found = 0
    for seed in range(3000):
        rng = random.Random(seed)
        earlier_calls = rng.randrange(3)
        (own, left_out), (theirs, _) = (stop_somewhere(rng, earlier_calls) for _ in range(2))
        passed = passed_in_forward(own, theirs, named)
        blamed = {name for name in passed if theirs.calls[name] > own.calls[name]}
        assert blamed <= left_out, seed
        found += bool(blamed)
    assert found > 500
