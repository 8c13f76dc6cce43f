"""Simulated jobs, of which it is known whether they can finish, and their ranks' snapshots."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from safestep.watch.collectives import in_launch_order
from safestep.watch.graphs import CaptureHistory, Change
from safestep.watch.snapshot import LEFT, Channel, Collective, Snapshot, spans_of

SYMMETRIC = ["all_reduce", "all_gather", "barrier"]
TRAINING, BACKGROUND = 0, 1
WAIT_FOR_ALL, WORK = "wait", "work"


@dataclass(frozen=True)
class Call:
    group: int
    operation: str
    nbytes: int = 4
    asynchronous: bool = False
    # In a CUDA graph, so that torch neither numbers nor records it.
    replayed: bool = False


@dataclass(frozen=True)
class Shift:
    """Raises torch's number and launches nothing: a capture under NCCL, or a send on gloo."""

    group: int
    is_seen: bool


@dataclass
class Group:
    members: list
    backend: str = "gloo"
    recorded: bool = True


@dataclass
class Backend:
    """One rank's side of a group."""

    launched: list = field(default_factory=list)
    counter: int = 0
    # torch's number, by position in `launched`.
    numbers: dict = field(default_factory=dict)
    changes: list = field(default_factory=lambda: [Change()])
    threaded: bool = False


class Simulation:
    """Threads run their programs in any order. Their collectives finish as early as they could."""

    def __init__(self, groups, programs, ring=None):
        """`programs`: by (rank, thread). `ring`: how many entries of a group a recorder keeps."""
        self.groups, self.programs, self.ring = groups, programs, ring
        self.world = len(groups[0].members)
        self.next = dict.fromkeys(programs, 0)
        self.blocking = defaultdict(list)
        self.own = defaultdict(list)
        self.backends = defaultdict(Backend)

    def is_done(self, rank, group, index):
        members, call = self.groups[group].members, self.backends[rank, group].launched[index]
        launched = {r: self.backends[r, group].launched for r in members}
        peers = {r: calls[index] for r, calls in launched.items() if len(calls) > index}
        if any((c.operation, c.nbytes) != (call.operation, call.nbytes) for c in peers.values()):
            return False
        if call.operation == "broadcast":  # the root needs one taker, and a taker only the root
            return members[0] in peers and len(peers) >= 2
        return len(peers) == len(members)

    def blocked_on(self, thread):
        return [each for each in self.blocking[thread] if not self.is_done(thread[0], *each)]

    def has_ended(self, thread):
        return self.next[thread] == len(self.programs[thread]) and not self.blocked_on(thread)

    def runnable(self):
        return [t for t in self.programs if not self.has_ended(t) and not self.blocked_on(t)]

    def finished(self):
        return all(map(self.has_ended, self.programs))

    def advance(self, thread):
        step = self.programs[thread][self.next[thread]]
        self.next[thread] += 1
        self.blocking[thread] = list(self.own[thread]) if step == WAIT_FOR_ALL else []
        if step in (WAIT_FOR_ALL, WORK):
            return
        backend = self.backends[thread[0], step.group]
        _, _, captured, replayed = backend.changes[-1]
        if isinstance(step, Shift):
            backend.counter += 1
            if step.is_seen:
                end = backend.counter
                backend.changes.append(Change(end - 1, end, captured + 1, replayed))
            return
        if step.replayed:
            backend.changes.append(Change(backend.counter, backend.counter, captured, replayed + 1))
        else:
            backend.counter += 1
            backend.numbers[len(backend.launched)] = backend.counter
        self.own[thread].append((step.group, len(backend.launched)))
        backend.launched.append(step)
        backend.threaded |= thread[1] == BACKGROUND
        if not step.asynchronous:
            self.blocking[thread] = self.own[thread][-1:]

    def channel(self, rank, group):
        kind, backend = self.groups[group], self.backends[rank, group]
        bare = Channel(str(group), kind.backend, spans_of(kind.members), backend.counter)
        bare = bare._replace(recorded=kind.recorded, threaded=backend.threaded)
        calls = [
            Collective(index + 1, c.operation, not self.is_done(rank, group, index), "", c.nbytes)
            for index, c in enumerate(backend.launched)
            if not c.replayed
        ]
        if not kind.recorded:  # only a blocking call shows, on the stack
            is_in_call = self.blocked_on((rank, TRAINING)) == [(group, len(backend.launched) - 1)]
            if not is_in_call or backend.launched[-1].asynchronous:
                return bare
            return bare._replace(recent=(calls[-1]._replace(number=backend.counter),))
        kept = calls[-self.ring :] if self.ring else calls
        if kind.backend == "gloo":
            return bare._replace(issued=len(calls), recent=tuple(kept))
        entries = [_entry(call, backend.numbers[call.number - 1]) for call in kept]
        recent, numbered = in_launch_order(entries, CaptureHistory(backend.changes), kept == calls)
        _, _, captured, replayed = backend.changes[-1]
        issued = backend.counter - captured + replayed
        return bare._replace(issued=issued, recent=tuple(recent), numbered=numbered)

    def snapshot(self, rank):
        own = [index for index, group in enumerate(self.groups) if rank in group.members]
        channels = tuple(self.channel(rank, group) for group in own)
        is_alone = (rank, BACKGROUND) not in self.programs or self.has_ended((rank, BACKGROUND))
        if is_alone and self.has_ended((rank, TRAINING)):
            bare = tuple(channel._replace(recent=()) for channel in channels)
            return Snapshot(rank, channels=bare, ending=LEFT)
        # A wait shows that the thread sleeps on one of the collectives that are seen to be pending.
        awaited = self.blocked_on((rank, TRAINING))
        shown = [
            (index, call.number)
            for index, channel in enumerate(channels)
            for call in channel.recent
            if call.pending and own[index] in [group for group, _ in awaited]
        ]
        return Snapshot(
            rank,
            channels=channels,
            blocked_on=tuple(shown) if all(self.is_shown(rank, *each) for each in awaited) else (),
            elsewhere=not awaited,
            free_threads=() if is_alone else ("background",),
        )

    def is_shown(self, rank, group, index):
        backend = self.backends[rank, group]
        if not self.groups[group].recorded:
            return index == len(backend.launched) - 1 and not backend.launched[index].asynchronous
        return index in list(backend.numbers)[-self.ring if self.ring else 0 :]


def _entry(call, number):
    return {
        "collective_seq_id": number,
        "profiling_name": f"nccl:{call.operation}",
        "input_sizes": [[call.nbytes]],
        "input_dtypes": ["Byte"],
        "retired": not call.pending,
        "state": "scheduled",
    }


def random_job(rng, operations, features=()):
    """A sound schedule, with a few mistakes that may or may not be fatal."""
    world = rng.randint(2, 5)
    members = [list(range(world))]
    members += [sorted(rng.sample(range(world), rng.randint(2, world))) for _ in range(2)]
    backend = "nccl" if {"nccl", "graphs", "unseen captures"} & set(features) else "gloo"
    groups = [Group(each, backend, "no recorder" not in features) for each in members]
    # On some ranks, a background thread serves the last group.
    served = {r for r in members[2] if "threads" in features and rng.random() < 0.5}
    programs = {(rank, TRAINING): [] for rank in range(world)}
    for _ in range(rng.randint(1, 7)):
        group, operation = rng.randrange(3), rng.choice(operations)
        if backend == "nccl" and operation == "barrier":
            operation = "reduce_scatter"  # a barrier would pair with an all_reduce
        for rank in members[group]:
            thread = BACKGROUND if group == 2 and rank in served else TRAINING
            program = programs.setdefault((rank, thread), [])
            if {"graphs", "unseen captures", "no recorder"} & set(features) and rng.random() < 0.3:
                program.append(Shift(group, is_seen="graphs" in features))
            replayed = "graphs" in features and rng.random() < 0.3
            program.append(Call(group, operation, 4, rng.random() < 0.3, replayed))
    for _ in range(rng.randint(0, 3)):
        _make_a_mistake(rng.choice(list(programs.values())), rng)
    for program in programs.values():
        program.append(WAIT_FOR_ALL)
    if "stray call" in features:  # which nobody joins, and nobody waits for
        groups.append(Group(members[0], backend))
        programs[0, TRAINING] += [Call(3, "all_reduce", asynchronous=True), WORK]
    return Simulation(
        groups, programs, ring=rng.randint(1, 2) if "short ring" in features else None
    )


def _make_a_mistake(program, rng):
    if len(program) < 2:
        return
    index, mistake = rng.randrange(len(program) - 1), rng.random()
    if mistake < 0.7:
        program[index : index + 2] = reversed(program[index : index + 2])
    elif mistake < 0.85:
        del program[index]
    elif isinstance(program[index], Call):
        program[index] = replace(program[index], nbytes=8)
