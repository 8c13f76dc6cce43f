"""Tries each cause on each pair of sides, and gives the facts alone if none fits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from safestep.job import describe_ranks
from safestep.watch.hangs.advice import calls, modules, passes, saves
from safestep.watch.hangs.advice.order import lead_of, wrong_pair
from safestep.watch.hangs.advice.sides import Advice, Side, sides_of
from safestep.watch.hangs.snapshot import LEFT, TIMED_OUT, Snapshot
from safestep.watch.hangs.verdict import DEPARTURE, STALL, Verdict

Cause = Callable[[Side, Side], Advice | None]

# These can also make a rank fail or exit.
_ROOT_CAUSES: Sequence[Cause] = (saves.uneven_signal, saves.unshared_monitor)
# A cause comes before those that it leads to.
_CAUSES: Sequence[Cause] = (
    passes.zero_for_a_loss,
    calls.load_in_turns,
    calls.behind_a_rank_test,
    calls.save_alone,
    calls.different_buffers,
    calls.different_synced_keys,
    passes.unequal_rollouts,
    modules.left_out_of_forward,
    modules.left_out_of_backward,
    modules.left_without_gradient,
    passes.step_without_a_pass,
    passes.left_out_step,
    passes.fewer_passes,
    modules.different_modules,
    calls.different_sizes,
    calls.crossed_groups,
)
_MOST_SIDES = 8
NO_CAUSE = "The evidence singles out no cause."


def advise(
    verdict: Verdict, snapshots: Mapping[int, Snapshot], world_size: int, stopped: set[int]
) -> Advice:
    if not verdict.proven:
        return Advice(_on_waiting(verdict, snapshots, stopped))
    sides = sides_of(verdict, snapshots, world_size)
    sides = sides[:1] + sides[1:][-_MOST_SIDES:]  # the largest, and the odd ones out
    if advice := _first_fit(_ROOT_CAUSES, sides):
        return advice
    if verdict.kind == DEPARTURE and any(snapshots[r].ending != LEFT for r in verdict.culprits):
        who = describe_ranks(verdict.culprits, most_spans=3)
        return Advice([f"{who} failed first: the cause is in the output from there."])
    return _first_fit([*_CAUSES, _facts], sides) or Advice([NO_CAUSE])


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
    elif lead := lead_of(one, other):
        fact = f"{one.verb('is', 'are')} ahead of {other.who}: {lead.fact}."
    else:
        return None
    return Advice([fact, NO_CAUSE])


def _on_waiting(
    verdict: Verdict, snapshots: Mapping[int, Snapshot], stopped: set[int]
) -> list[str]:
    awaited = list(snapshots) if verdict.kind == STALL else verdict.culprits
    answered = [snapshots[rank] for rank in awaited if rank in snapshots]
    advice = []
    if stopped:
        advice.append("A stopped process (SIGSTOP, a debugger) goes on after kill -CONT.")
    elif len(answered) < len(awaited):
        advice.append("A rank that gives no answer is dead, out of reach, or holds Python's lock.")
    if any("data loader" in each.position.activities for each in answered):
        advice.append("It waits for its data loader. DataLoader(timeout=...) makes that an error.")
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
