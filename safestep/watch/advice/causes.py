"""The causes of a deadlock. Each is a pure function of two sides, and is tried on each pair.

Counts of passes cannot tell a rank that left a batch out from a rank that calls one collective
more than the others. Where both are possible, the advice says so.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from safestep.job import describe_ranks
from safestep.watch.advice import modules
from safestep.watch.advice.sides import (
    Advice,
    Side,
    differ_by_a_pass,
    expand,
    same_models,
    sides_of,
    some_of,
    wrong_pair,
)
from safestep.watch.snapshot import (
    BACKWARD,
    BUFFERS,
    DIED,
    FORWARD,
    GRADIENTS,
    LEFT,
    LIBRARY,
    METRICS,
    SCRIPT,
    STEP,
    TIMED_OUT,
    Origin,
    Snapshot,
)
from safestep.watch.verdict import DEPARTURE, STALL, Verdict

Cause = Callable[[Side, Side], Advice | None]

_MOST_SIDES = 8
NO_CAUSE = "The evidence singles out no cause."
_SAVE_EVERYWHERE = "Call the save on all ranks: it needs them all, and writes each file from one."
_ALWAYS_STEP = "Call backward and step on all ranks, also after a NaN: the vote skips that update."
_NO_DUMMY_LOSS = "To leave a batch out, run the model on it and multiply that loss by 0."
_OF_A_FORWARD_PASS = (FORWARD, BUFFERS)
_OF_A_PASS = (*_OF_A_FORWARD_PASS, BACKWARD, GRADIENTS)


def advise(
    verdict: Verdict,
    snapshots: Mapping[int, Snapshot],
    world_size: int,
    stopped: set[int],
    never_joined: Collection[int],
) -> Advice:
    if not verdict.proven:
        return Advice(_on_waiting(verdict, snapshots, stopped, never_joined))
    sides = sides_of(verdict, snapshots, world_size)
    sides = sides[:1] + sides[1:][-_MOST_SIDES:]  # the largest, and the odd ones out
    if advice := _first_fit([uneven_signal], sides):  # which can also make a rank fail or exit
        return advice
    if verdict.kind == DEPARTURE and any(snapshots[r].ending != LEFT for r in verdict.culprits):
        who = describe_ranks(verdict.culprits, most_spans=3)
        return Advice([f"{who} failed first: the cause is in the output from there."])
    advice = _first_fit([*_CAUSES, _facts], sides) or Advice([NO_CAUSE])
    return _with_caught_error(advice, snapshots)


def _with_caught_error(advice: Advice, snapshots: Mapping[int, Snapshot]) -> Advice:
    """The hang may come many steps later, so this is told beside the other advice."""
    places = {rank: each.evidence.out_of_memory for rank, each in sorted(snapshots.items())}
    if len(set(places.values())) < 2:
        return advice
    place = next(filter(None, places.values()))
    ranks = [rank for rank in places if places[rank] == place]
    caught = (
        f"On {describe_ranks(ranks, most_spans=3)}, memory ran out {place}, and the script caught"
        " the error. If its `except` clause went on to the next batch, the ranks have been out of"
        " step since: all of them must leave a batch out, or none."
    )
    rest = [each for each in advice.sentences if each != NO_CAUSE]
    return Advice([caught, *rest], advice.suspects or ranks)


def _first_fit(causes: Sequence[Cause], sides: Sequence[Side]) -> Advice | None:
    pairs = [pair for side in sides[1:] for pair in ((side, sides[0]), (sides[0], side))]
    for cause, (one, other) in itertools.product(causes, pairs):
        if advice := cause(one, other):
            # Sides that differ in nothing that this cause looks at are named together.
            ones, others = list(one.ranks), list(other.ranks)
            for side in (each for each in sides if each not in (one, other)):
                if cause(replace(side, ranks=one.ranks), other) == advice:
                    ones += side.ranks
                elif cause(one, replace(side, ranks=other.ranks)) == advice:
                    others += side.ranks
            return cause(replace(one, ranks=ones), replace(other, ranks=others))
    return None


def _facts(one: Side, other: Side) -> Advice | None:
    if (number := wrong_pair(one, other)) is not None:
        own, theirs = one.origins()[number], other.origins()[number]
        fact = (
            f"Before this, collective {number} paired {own.description} on {one.who}"
            f" ({own.line}) with {theirs.description} on {other.who} ({theirs.line})."
        )
    elif one.passes != other.passes:
        fact = (
            f"{one.verb('has', 'have')} begun {one.passes.forward + one.passes.no_grad} forward and"
            f" {one.passes.backward} backward passes, and {other.who}"
            f" {other.passes.forward + other.passes.no_grad} and {other.passes.backward}."
        )
    else:
        return None
    return Advice([fact, NO_CAUSE])


def _on_waiting(
    verdict: Verdict,
    snapshots: Mapping[int, Snapshot],
    stopped: set[int],
    never_joined: Collection[int],
) -> list[str]:
    awaited = list(snapshots) if verdict.kind == STALL else verdict.culprits
    answered = [snapshots[rank] for rank in awaited if rank in snapshots]
    advice = []
    if stopped:
        advice.append("A stopped process (SIGSTOP, a debugger) goes on after kill -CONT.")
    elif unknown := [rank for rank in awaited if rank in never_joined and rank not in snapshots]:
        who = describe_ranks(unknown, most_spans=3)
        advice.append(f"Either safestep is missing or off on {who}, or it is not started yet.")
    elif len(answered) < len(awaited):
        advice.append("A rank that gives no answer is dead, out of reach, or holds the GIL.")
    if verdict.kind == STALL and verdict.culprits:
        behind = describe_ranks(verdict.culprits, most_spans=3)
        advice.append(f"The other ranks have called more collectives than {behind}.")
    if any("data loader" in each.position.activities for each in answered):
        advice.append("It waits for its data loader. DataLoader(timeout=...) makes that an error.")
    for each in [each for each in answered if each.evidence.workers][:1]:
        advice += _on_workers(each)
    if answered and all(each.waiting for each in answered):
        advice.append("The awaited ranks wait too. Check the order of collectives across groups.")
    for each in [each for each in answered if each.free_threads][:1]:
        advice.append(f"On rank {each.rank}, {each.free_threads[0]} could still call a collective.")
    if any(each.ending == TIMED_OUT for each in snapshots.values()):
        advice.append(
            "If that work needs longer, raise the timeout: safestep.set_timeout(seconds)."
        )
    elif verdict.limit_s is None and not any(s.waiting and s.ending for s in snapshots.values()):
        advice.append("This is no proof of a deadlock, so the job goes on.")
    return advice


def _on_workers(snapshot: Snapshot) -> list[str]:
    workers = snapshot.evidence.workers
    advice = [
        f"Worker {worker.number} of rank {snapshot.rank} (pid {worker.pid}) "
        + (f"is at {worker.line}." if worker.line else "holds the GIL, or is stopped.")
        for worker in workers
    ]
    if any(worker.is_forked for worker in workers):
        advice.append(
            "If it waits for a lock, another thread may have held that when the worker was forked."
            ' Pass multiprocessing_context="spawn", or persistent_workers=True to fork only once.'
        )
    return advice


def load_in_turns(one: Side, other: Side) -> Advice | None:
    if not one.is_in("load") or other.is_in("load") or not other.is_in("main process first"):
        return None
    return Advice(
        [
            f"{one.who} tried to load a sharded model while the others wait their turn.",
            "Move from_pretrained out of main_process_first: all ranks must load together.",
        ],
        one.ranks,
    )


def behind_a_rank_test(one: Side, other: Side) -> Advice | None:
    # A smaller group may hold just the ranks that pass the test.
    if one.channel is None or len(one.channel.ranks()) < one.world_size:
        return None
    origin = _lone_origin(one, other)
    if origin is None:
        return None
    if origin.kind in (BACKWARD, GRADIENTS):
        return None  # no call of the script's: a rank has left out a backward pass
    because = f"because of {origin.rank_test}."
    if origin is one.origin and one.is_in("save"):
        sentences = [f"{one.who} tried to save alone, {because}", _SAVE_EVERYWHERE]
    elif origin.kind in _OF_A_FORWARD_PASS and origin.wrapper:
        sentences = [
            f"{one.verb('runs', 'run')} a forward pass alone, {because}",
            "Call model.module there: it is the model without DDP and its collectives."
            if origin.wrapper == "DDP"
            else "Run it on all ranks: each holds only a part of the model.",
        ]
    else:
        where = "" if origin is one.origin else f" at {origin.line}"  # or its row says it
        sentences = [
            f"{one.verb('calls', 'call')} a collective alone{where}, {because}",
            "Make that call on all ranks, and keep only the use of its result under the test.",
        ]
    return Advice(sentences, one.ranks)


def _lone_origin(one: Side, other: Side) -> Origin | None:
    """It may be an earlier collective, which met another of the same size."""
    same_group = other.channel and one.channel and other.channel.key == one.channel.key
    theirs = other.origins() if same_group else {}
    for number, origin in sorted(one.origins().items()):
        partner = other.origin if origin is one.origin else theirs.get(number)
        is_known = partner is not None and (partner.kind or other.has_left)
        if origin.rank_test and partner is not None and is_known and not partner.rank_test:
            return origin
    return None


def save_alone(one: Side, other: Side) -> Advice | None:
    """Under any other test, such as whether this rank's loss is its best yet."""
    if not one.is_in("save") or other.is_in("save") or one.origin.kind != LIBRARY:
        return None
    if wrong_pair(one, other) or (other.origin.kind in _OF_A_PASS and differ_by_a_pass(one, other)):
        return None  # it may have run out of data, and come to the save early
    cause = f"{one.who} tried to save alone: {other.verb('is', 'are')} not in that call."
    return Advice([cause, _SAVE_EVERYWHERE], one.ranks)


def different_buffers(one: Side, other: Side) -> Advice | None:
    if not one.origin.kind == other.origin.kind == BUFFERS:
        return None
    for own, theirs, named in same_models(one, other):
        sizes = zip(
            named.buffer_names, expand(own.buffer_sizes), expand(theirs.buffer_sizes), strict=True
        )
        if names := [name for name, size, their_size in sizes if size != their_size]:
            return Advice(
                [
                    f"The size of the buffer {some_of(names)} differs between the ranks.",
                    "Keep it one size, or pass broadcast_buffers=False to DistributedDataParallel.",
                ]
            )
    return None


def logs_alone(one: Side, other: Side) -> Advice | None:
    if one.origin.kind != METRICS or other.origin.kind == METRICS or not _omits_a_call(other, one):
        return None
    cause = f"{one.verb('reduces', 'reduce')} a value that was logged with sync_dist=True"
    fix = "Log the same keys, in the same order, on all ranks."
    sentences = [f"{cause}, and {other.verb('does', 'do')} not.", fix]
    return Advice([*sentences, *_unless_batches_differ(one, other)], one.ranks)


def checkpoints_alone(one: Side, other: Side) -> Advice | None:
    if not one.is_in("ModelCheckpoint") or one.has_gone_on or not _omits_a_call(other, one):
        return None
    cause = f"{one.verb('waits', 'wait')} in ModelCheckpoint"
    fix = "If it monitors a value, log it on all ranks with sync_dist=True, not rank_zero_only."
    sentences = [f"{cause}, in a call that {other.verb('does', 'do')} not make.", fix]
    return Advice([*sentences, *_unless_batches_differ(one, other)])


def _unless_batches_differ(one: Side, other: Side) -> list[str]:
    if not differ_by_a_pass(one, other):
        return []
    return [f"{one.who} also ran fewer passes: check that all ranks have as many batches."]


def _omits_a_call(one: Side, other: Side) -> bool:
    """Whether ``one`` has come at least as far as ``other``, which waits in a framework's call."""
    if one.origin.kind == SCRIPT or one.origin == other.origin or wrong_pair(one, other):
        return False
    return all(map(operator.ge, one.passes, other.passes))


def different_sizes(one: Side, other: Side) -> Advice | None:
    if not (one.call and other.call and one.origin.kind == SCRIPT and one.origin == other.origin):
        return None
    if one.call.tensors == other.call.tensors or one.call.operation != "all_gather":
        return None
    if differ_by_a_pass(one, other) or wrong_pair(one, other):
        return None
    if len({call.tensors.partition("[")[0] for call in (one.call, other.call)}) > 1:
        return Advice(["The ranks gather different dtypes in one call.", "Cast them to one dtype."])
    return Advice(
        [
            "The ranks gather different sizes in one call.",
            "Pad to one length, or use all_gather_object.",
            "If the call is in a loop, also check that no rank leaves a turn of it out.",
        ]
    )


def crossed_groups(one: Side, other: Side) -> Advice | None:
    if not (one.channel and other.channel and one.origin.kind == other.origin.kind == SCRIPT):
        return None
    if one.channel.group == other.channel.group:
        return None
    return Advice(
        [
            "The script's calls wait for each other in different groups.",
            "Call collectives in the same order, with the same group=, on all ranks.",
        ]
    )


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
    generates_alone = other.is_in("generate") and not one.is_in("generate")
    if not generates_alone and other.passes.no_grad <= one.passes.no_grad:
        return None
    cause = (
        f"{other.verb('runs', 'run')} more forward passes than {one.who}, as in rollouts or"
        " evaluations of unequal length. A sharded model needs all ranks for each pass."
    )
    fix = "Let a rank that is done run dummy passes until an all_reduce says that all are done."
    if other.is_in("generate"):
        fix = "Pass synced_gpus=True to generate(), and call it on all ranks."
    return Advice([cause, fix, *_unless_it_calls_alone(one)], one.ranks)


def _unless_it_calls_alone(side: Side) -> list[str]:
    """A side may have run fewer passes only because a collective of its own has stopped it."""
    if side.has_left or side.origin.kind in (*_OF_A_PASS, STEP):
        return []
    who = side.verb("calls", "call")
    return [f"If no pass is missing, only {who} the collective in its row. Call it on all ranks."]


def step_without_a_pass(one: Side, other: Side) -> Advice | None:
    if one.origin.kind != STEP or wrong_pair(one, other):
        return None
    if not (_has_no_gradient(one, other) or _missed_first_reduction(one, other)):
        return None
    reached = f"{one.who} reached the optimizer step"
    if other.origin.kind in _OF_A_FORWARD_PASS:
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
        and (other.origin.kind == GRADIENTS or not _is_a_pass_further(other, one))
        and bool(own)
        and all(1 not in expand(each.gradients) for each in own)
    )


def _missed_first_reduction(one: Side, other: Side) -> bool:
    """DeepSpeed frees the gradients, but a rank that had any would have joined this collective."""
    if other.origin.wrapper != "ZeRO" or _is_a_pass_further(other, one):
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


def _is_a_pass_further(one: Side, other: Side) -> bool:
    """Whether ``one`` has run all of ``other``'s passes, both ways, and has begun another."""
    own, theirs = one.passes, other.passes
    finished = own.forward - (one.origin.kind in _OF_A_FORWARD_PASS)
    # With a dummy loss, a rank has a backward pass that no forward pass came before.
    are_paired_alike = finished - own.backward == theirs.forward - theirs.backward
    return own.forward > theirs.forward and (are_paired_alike or one.has_gone_on)


def left_out_step(one: Side, other: Side) -> Advice | None:
    if other.origin.kind != STEP or one.origin.kind not in _OF_A_PASS:
        return None
    if wrong_pair(one, other) or not _is_a_pass_further(one, other):
        return None
    cause = f"{one.who} left out an optimizer step that {other.verb('takes', 'take')}."
    fix = _ALWAYS_STEP if other.snapshot.phase == "vote" else "Take each step on all ranks."
    return Advice([cause, fix], one.ranks)


def fewer_passes(one: Side, other: Side) -> Advice | None:
    if other.origin.kind not in _OF_A_PASS or one.origin.kind == other.origin.kind:
        return None
    if one.origin.kind in _OF_A_PASS and not differ_by_a_pass(one, other):
        return None  # it is in the same pass, and only further back
    if other.origin.kind in _OF_A_FORWARD_PASS:
        passes, own, theirs = "forward", one.passes.forward, other.passes.forward
    else:
        passes, own, theirs = "backward", one.passes.backward, other.passes.backward
    if wrong_pair(one, other) or not (one.has_left or own < theirs):
        return None
    fact = "it has finished" if one.has_left else f"{own}, not {theirs}"
    return Advice(
        [
            f"{one.who} ran fewer {passes} passes than {other.who}: {fact}.",
            "Give all ranks the same number of batches, and share each decision to skip or stop:",
            "if safestep.should_skip(...)",
            *_unless_it_calls_alone(one),
        ],
        one.ranks,
    )


def uneven_signal(one: Side, other: Side) -> Advice | None:
    signal = one.evidence.signal
    if not signal or other.snapshot.ending == DIED:
        return None
    if other.evidence.signal:
        cause = f"The ranks acted on {signal} at different points."
    else:
        # Python runs no handler while the main thread is inside a collective.
        cause = (
            f"{one.who} acted on {signal}, and {other.who} did not: it did not arrive there,"
            " or arrived during a collective."
        )
    fix = (
        "Install a handler that only sets a flag. Share the flag with an all_reduce after each"
        " step, and then save or stop on all ranks."
    )
    return Advice([cause, fix], () if other.evidence.signal else one.ranks)


# A cause comes before those that it leads to.
_CAUSES: Sequence[Cause] = (
    zero_for_a_loss,
    load_in_turns,
    behind_a_rank_test,
    save_alone,
    different_buffers,
    logs_alone,
    checkpoints_alone,
    unequal_rollouts,
    modules.left_out_of_forward,
    modules.left_out_of_backward,
    modules.left_without_gradient,
    step_without_a_pass,
    left_out_step,
    fewer_passes,
    modules.different_modules,
    different_sizes,
    crossed_groups,
)
