"""A rank ran fewer forward passes, backward passes or optimizer steps than another."""

from __future__ import annotations

import itertools

from safestep.watch.hangs.advice.order import apparent_lead_of, lead_of, wrong_pair
from safestep.watch.hangs.advice.sides import Advice, Side, expand, same_models
from safestep.watch.hangs.evidence.model import BACKWARD, BUFFERS, FORWARD, GRADIENTS, STEP

_ALWAYS_STEP = "Call backward and step on all ranks, also after a NaN: the vote skips that update."
_NO_DUMMY_LOSS = "To leave a batch out, run the model on it and multiply that loss by 0."


def zero_for_a_loss(one: Side, other: Side) -> Advice | None:
    if not one.evidence.gave_zero_loss or other.evidence.gave_zero_loss:
        return None
    cause = (
        f"On {one.who}, the loss was a zero that came from no parameter. This set-up cannot turn"
        f" that into a skip, so {other.verb('waits', 'wait')} for gradients that never come."
    )
    return Advice([cause, "To skip a batch, call safestep.should_skip() on every rank."], one.ranks)


def unequal_rollouts(one: Side, other: Side) -> Advice | None:
    if other.origin.kind != FORWARD or other.origin.wrapper not in ("ZeRO", "FSDP"):
        return None
    lead = lead_of(one, other)
    if lead is None or not lead.by_a_pass or not _only_infers(other):
        return None
    cause = (
        f"{other.verb('runs', 'run')} more forward passes than {one.who}, as in rollouts or"
        " evaluations of unequal length. A sharded model needs all ranks for each pass."
    )
    # A rank that never called generate() would gain nothing from its option.
    if other.evidence.loops.generates_alone and _arms(other) <= _arms(one):
        return Advice([cause, "Pass synced_gpus=True to generate()."], one.ranks)
    fix = "Let a rank that is done run dummy passes until an all_reduce says that all are done."
    return Advice([cause, fix], one.ranks)


def _arms(side: Side) -> set[tuple[int, bool]]:
    outside = itertools.takewhile(lambda place: place.function != "generate", side.evidence.places)
    return {arm for place in outside for arm in place.arms}


def _only_infers(side: Side) -> bool:
    replicas = side.evidence.replicas
    return (
        side.is_in("generate")
        or any(place.no_grad for place in side.evidence.places)
        or (bool(replicas) and not any(each.is_training for each in replicas))
    )


def step_without_a_pass(one: Side, other: Side) -> Advice | None:
    if one.origin.kind != STEP or apparent_lead_of(other, one) or wrong_pair(one, other):
        return None
    if not (_has_no_gradient(one, other) or _missed_first_reduction(one, other)):
        return None
    reached = f"{one.who} reached the optimizer step"
    if other.origin.kind in (FORWARD, BUFFERS):
        cause = f"{reached} without the forward pass that {other.verb('runs', 'run')}."
        return Advice([cause, _NO_DUMMY_LOSS], one.ranks)
    cause = f"{reached} with no gradient: it ran no backward pass, or none through the model."
    fixes = [_ALWAYS_STEP, _NO_DUMMY_LOSS] if one.snapshot.phase == "vote" else [_NO_DUMMY_LOSS]
    return Advice([cause, *fixes], one.ranks)


def _has_no_gradient(one: Side, other: Side) -> bool:
    # Another model may have been stepped, and none of the gradients cleared yet.
    own = [each for each in one.evidence.replicas if each.wrapper == "DDP"]
    return (
        other.origin.wrapper == "DDP"
        and other.origin.kind in (GRADIENTS, BUFFERS, FORWARD)
        and (other.origin.kind == GRADIENTS or _is_in_same_step(one, other))
        and bool(own)
        and all(1 not in expand(each.gradients) for each in own)
    )


def _missed_first_reduction(one: Side, other: Side) -> bool:
    """DeepSpeed frees the gradients, but a rank that had any would have joined this collective."""
    if other.origin.wrapper != "ZeRO" or not _is_in_same_step(one, other):
        return False
    for own, theirs, _ in same_models(one, other):
        if theirs.forward_calls and other.origin.kind == FORWARD:
            return own.root_forward_calls < theirs.root_forward_calls
        if theirs.forward_calls:
            return other.origin.kind == BACKWARD and own.root_forward_calls > 0
        return (
            other.origin.kind == GRADIENTS and other.is_in("reduction") and not theirs.has_reduced
        )
    return False


def _is_in_same_step(one: Side, other: Side) -> bool:
    lead = lead_of(one, other)
    steps = {side.evidence.loops.trainer_step for side in (one, other)}
    return not lead.by_a_pass if lead else len(steps) == 1 and min(steps) >= 0


def left_out_step(one: Side, other: Side) -> Advice | None:
    if other.origin.kind != STEP or one.origin.kind == STEP or not lead_of(one, other):
        return None
    if one.origin.kind not in (FORWARD, BUFFERS, BACKWARD, GRADIENTS):
        return None
    cause = f"{one.who} left out an optimizer step that {other.verb('takes', 'take')}."
    fix = _ALWAYS_STEP if other.snapshot.phase == "vote" else "Take each step on all ranks."
    return Advice([cause, fix], one.ranks)


def fewer_passes(one: Side, other: Side) -> Advice | None:
    if other.origin.kind not in (FORWARD, BUFFERS, BACKWARD, GRADIENTS) or _only_infers(other):
        return None
    # Within one pass, a rank also gets past DDP's bucket if it leaves a parameter unused.
    lead = lead_of(one, other)
    if lead is None or not lead.by_a_pass or one.origin.kind == other.origin.kind:
        return None
    passes = "forward" if other.origin.kind in (FORWARD, BUFFERS) else "backward"
    return Advice(
        [
            f"{one.who} ran fewer {passes} passes than {other.who}: {lead.fact}.",
            "Give all ranks the same number of batches, and share each decision to skip or stop:",
            "if safestep.should_skip(...)",
        ],
        one.ranks,
    )
