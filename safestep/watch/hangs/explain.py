"""Puts a verdict into words, on one screen however many ranks there are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from safestep.job import describe_ranks
from safestep.step.pairwise import NAME_PREFIX
from safestep.watch.hangs.snapshot import (
    CUT_OFF,
    DIED,
    FAILED,
    LEFT,
    STOPPED,
    TIMED_OUT,
    Channel,
    Collective,
    Snapshot,
)
from safestep.watch.hangs.verdict import CYCLE, DEPARTURE, MISMATCH, Verdict

_MOST_ROWS = 8
_SHARE_THE_DECISION = "Make the decision shared: if safestep.should_skip(...)"
_ALWAYS_STEP = "Call backward and step on all ranks, also after a NaN: the vote skips that update."


class Report(NamedTuple):
    message: str
    ranks: list[int]
    step: int | None
    # One rank's stack for each row of the message.
    stacks: dict[str, tuple[str, ...]]

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]

    def as_incident(self, kind: str, cause: str, world_size: int) -> dict[str, Any]:
        return {"kind": kind, "cause": cause, "world_size": world_size, **self._asdict()}


def explain(verdict: Verdict, snapshots: Mapping[int, Snapshot], world_size: int) -> Report:
    stopped = {r for each in snapshots.values() for r, state in each.neighbours if state == STOPPED}
    culprits, advice = _advice(verdict, snapshots, stopped)
    steps = {each.step for each in snapshots.values() if each.step is not None}
    waiting_steps = [s.step for s in snapshots.values() if s.waiting and s.step is not None]
    step = max(waiting_steps or steps, default=None)

    rows: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank in range(world_size):
        if rank in snapshots:
            rows[_row(snapshots[rank], verdict, with_step=len(steps) > 1)].append(rank)
        else:
            rows["is stopped" if rank in stopped else "gave no answer", "", ""].append(rank)
    # Too many rows: keep the largest, and then the culprits'.
    largest, suspects = max(rows, key=lambda row: len(rows[row])), set(culprits)
    shown = sorted(rows, key=lambda row: (row != largest, suspects.isdisjoint(rows[row])))
    shown, hidden = sorted(shown[:_MOST_ROWS], key=rows.__getitem__), shown[_MOST_ROWS:]

    labels = {row: describe_ranks(rows[row], most_spans=3) for row in shown}
    lines = [_headline(verdict, snapshots) + ("" if step is None else f", step {step}")]
    lines += _aligned([(labels[row], *row) for row in shown])
    if hidden:
        lines.append(
            f"and {sum(len(rows[row]) for row in hidden)} ranks in {len(hidden)} other states"
        )
    stacks = {
        labels[row]: snapshots[rows[row][0]].position.stack
        for row in shown
        if rows[row][0] in snapshots
    }
    return Report("safestep: " + "\n  ".join(lines + advice), sorted(culprits), step, stacks)


def _headline(verdict: Verdict, snapshots: Mapping[int, Snapshot]) -> str:
    place = ""
    if verdict.channel is not None:
        place = f" at collective {verdict.number} of {_group(verdict.channel)}"
    if verdict.kind == MISMATCH:
        return f"deadlock{place}"
    if verdict.kind == CYCLE:
        return "deadlock across groups: the ranks wait for each other"
    waiting = [each for each in snapshots.values() if each.waiting]
    who = describe_ranks((each.rank for each in waiting), most_spans=3)
    whom = describe_ranks(verdict.culprits, most_spans=3) if verdict.culprits else ""
    if verdict.kind == DEPARTURE:
        return f"{whom} {'is' if len(verdict.culprits) == 1 else 'are'} gone, and needed{place}"
    for_whom = f" for {whom}" if whom else ""
    if any(each.ending == TIMED_OUT for each in waiting):
        return f"the timeout struck while {who} waited{for_whom}{place}"
    if any(each.ending for each in waiting):
        return f"the job failed while {who} waited{for_whom}{place}"
    waited_s = max(each.idle_s for each in waiting)
    return (
        f"{who} {'has' if len(waiting) == 1 else 'have'} waited {waited_s:.0f} s{for_whom}{place}"
    )


def _group(channel: Channel) -> str:
    if channel.group.startswith(NAME_PREFIX):
        return channel.group[:48]
    return "the default group" if channel.group == "default" else f"group {channel.group[:12]}"


def _call_of(snapshot: Snapshot, verdict: Verdict) -> tuple[Channel, Collective] | None:
    """The collective that the verdict is about, or else the one that this rank waits in."""
    if verdict.kind == MISMATCH and verdict.channel is not None:
        for channel in snapshot.channels:
            for call in channel.recent:
                if call.number == verdict.number and channel.key == verdict.channel.key:
                    return channel, call
    pending = snapshot.pending()
    blocking = {(snapshot.channels[index].key, number) for index, number in snapshot.blocked_on}
    pending.sort(key=lambda each: (each[0].key, each[1].number) not in blocking)
    return pending[0] if pending else None


def _row(snapshot: Snapshot, verdict: Verdict, with_step: bool) -> tuple[str, str, str]:
    what, tensors, line, notes = snapshot.call or "is at work", "", snapshot.position.line, []
    if snapshot.ending in (LEFT, FAILED, DIED):
        what, tensors = snapshot.ending, snapshot.cause
    elif found := _call_of(snapshot, verdict):
        channel, call = found
        what, tensors = call.operation, call.tensors
        if verdict.kind == CYCLE or verdict.channel is None or channel.key != verdict.channel.key:
            what += f" on {_group(channel)}"
        # On gloo, the rank that expected more data than it got does not notice.
        if not call.pending and snapshot.ending not in (CUT_OFF, TIMED_OUT):
            line = f"and has gone on to {line}"
    elif snapshot.idle_s and any(on.issued and not on.recorded for on in snapshot.channels):
        tensors = f"after {sum(on.issued for on in snapshot.channels)} operations"
    if snapshot.position.gathering:
        notes.append(f"gathering {snapshot.position.gathering}")
    if with_step and snapshot.step is not None:
        notes.append(f"step {snapshot.step}, {snapshot.phase}")
    if snapshot.ending == CUT_OFF:
        notes.append("a victim: its connection was closed")
    return what, tensors, line + (f" ({'; '.join(notes)})" if notes else "")


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width
        ).rstrip()
        for row in rows
    ]


def _advice(
    verdict: Verdict, snapshots: Mapping[int, Snapshot], stopped: set[int]
) -> tuple[list[int], list[str]]:
    """The ranks to look at, and the fix for the first known pattern that fits."""

    def ranks(test: Callable[[Snapshot], object]) -> list[int]:
        return [rank for rank, each in snapshots.items() if test(each)]

    def only_some_in(activity: str) -> list[int]:
        found = ranks(lambda each: activity in each.position.activities and each.waiting)
        return found if len(found) < len(snapshots) else []

    def who(some: list[int]) -> str:
        return describe_ranks(some, most_spans=3).capitalize()

    culprits = list(verdict.culprits)
    if not verdict.proven:
        return culprits, _advice_on_waiting(culprits, snapshots, stopped)
    if verdict.kind == DEPARTURE and any(snapshots[rank].ending != LEFT for rank in culprits):
        return culprits, [f"{who(culprits)} failed first: the cause is in the output from there."]
    if saving := only_some_in("save"):
        return saving, [
            f"{who(saving)} tried to save alone, but saving gathers from every rank.",
            "Call the save on all ranks: the framework writes the file from one.",
        ]
    if only_some_in("main process first") and (loading := only_some_in("load")):
        return loading, [
            f"{who(loading)} tried to load a sharded model while the others wait their turn.",
            "Move from_pretrained out of main_process_first: all ranks must load together.",
        ]
    if verdict.kind == DEPARTURE:
        return culprits, [
            f"{who(culprits)} finished early: out of data, after a skipped step, or by an exit,",
            "or else the others run a collective that is meant for all ranks.",
            "Give all ranks the same number of batches, and the same collectives to the end.",
        ]
    if verdict.kind == CYCLE:
        return culprits, ["Call collectives in the same order, with the same group=, on all ranks."]
    if len({each.position.gathering for each in snapshots.values() if each.waiting}) > 1:
        return culprits, [
            "The ranks gather different parameters: a sharded model must run the same modules",
            "everywhere. Feed a dummy input to a branch that a batch leaves out (a vision tower),",
            "and turn LayerDrop off (layerdrop=0) or draw it from one seed.",
        ]
    if logging := only_some_in("metrics"):
        return logging, ["With sync_dist=True, log the same keys in the same order on all ranks."]
    calls = [found[1] for each in snapshots.values() if (found := _call_of(each, verdict))]
    lines = {each.position.line for each in snapshots.values() if each.waiting}
    if len(lines) == len({call.operation for call in calls}) == 1:
        return culprits, [
            "The sizes differ. Pad to one length, reduce the same metric keys in the same order",
            "and train the same layers on all ranks, or use all_gather_object.",
        ]
    voting = ranks(lambda each: each.phase == "vote" and each.waiting)
    if voting and only_some_in("backward"):
        # The snapshots cannot tell a step left out on one side from a backward pass on the other.
        return culprits, [
            f"{who(voting)} reached optimizer.step() while others are in a backward pass.",
            _ALWAYS_STEP,
        ]
    if only_some_in("backward"):
        elsewhere = ranks(lambda each: "backward" not in each.position.activities and each.waiting)
        if culprits := culprits or elsewhere:
            return culprits, [
                f"{who(culprits)} ran another number of backward passes: a `continue`, an early",
                f"return, or uneven data. {_SHARE_THE_DECISION}",
            ]
    branch = (
        f"{who(culprits)} took another branch."
        if culprits
        else "The ranks took different branches."
    )
    advice = [f"{branch} Every rank must call each collective.", _SHARE_THE_DECISION]
    return culprits, [*advice, _ALWAYS_STEP] if voting else advice


def _advice_on_waiting(
    awaited: list[int], snapshots: Mapping[int, Snapshot], stopped: set[int]
) -> list[str]:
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
    if any(each.ending == TIMED_OUT for each in snapshots.values()):
        advice.append(
            "If that work needs longer, raise the timeout: safestep.set_timeout(seconds)."
        )
    elif not any(each.waiting and each.ending for each in snapshots.values()):
        advice.append("This is no proof of a deadlock, so the job goes on.")
    return advice
