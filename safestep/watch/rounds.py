"""Rounds of snapshots: one rank asks, and all ranks say where they are.

They go through the c10d store, apart from any process group that may be stuck. The judge opens a
numbered round, each rank answers under its own key, and the judge reads them all. Nothing here
uses ``compare_set``, which crashes the interpreter on torch 2.3.
"""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import json
import math
import re
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from safestep import job
from safestep.comm import addresses
from safestep.comm.store_client import CONNECT_S, StoreClient, StoreUnreachable
from safestep.events import records
from safestep.events.state_folder import fingerprint
from safestep.timing import Timing
from safestep.watch.snapshot import DIED, STOPPED, SilentHost, Snapshot, decode, encode, spans_of

_KEYS_PER_READ = 512
_RUN_NAME = re.compile(r"[\w-]{1,64}")
_ROUNDS_A_POSITION_HOLDS = 3
_ROUNDS_REMEMBERED = 1024
# A rank that makes progress polls the store this seldom, and so may answer a round this late.
BUSY_TICKS_PER_POLL = 10
# Claimed by a judge that expects to report, so that the next snapshots carry their evidence.
_EVIDENCE_WANTED = "evidence wanted"


class Rounds:
    """Without the store, as in a job of one rank, each rank judges what it can see by itself."""

    def __init__(self, identity: Snapshot, world_size: int, timing: Timing) -> None:
        self.store = RoundStore(identity.rank, timing.answer_s)
        self.number = 0
        self.last_at = -math.inf
        self._identity = identity
        self._world_size = world_size
        self._timing = timing
        self._neighbours = Neighbours(identity.rank, world_size)
        self._claimed: set[str] = set()
        # The host of each rank that this one has read a snapshot of.
        self.hosts = {identity.rank: identity.host}
        # Known in advance, since it cannot be asked for once that host is lost.
        self.store_host: SilentHost | None = None
        # The ranks that had not published any snapshot, as of this rank's last round as judge.
        self.never_joined: set[int] = set()
        self._polls = 0
        self._unanswered_since: float | None = None
        # When this rank saw each recent round open.
        self._opened: deque[tuple[int, float]] = deque(maxlen=_ROUNDS_REMEMBERED)
        # The silent hosts that a judge has lately found, and when this rank learned of them.
        self._silent: tuple[list[SilentHost], float] = ([], 0.0)

    @property
    def store_answers(self) -> bool:
        return self._unanswered_since is None

    @property
    def awaits_neighbours(self) -> bool:
        return bool(self._neighbours.unseen)

    def join(self, store: Any) -> None:
        with contextlib.suppress(StoreUnreachable):
            self.store.join(store, self._identity)
            job.set_run_name(self.store.run)

    def poll(self) -> tuple[bool, str | None]:
        """Whether a new round is open and, once the job is to end, why. May raise."""
        asked_at = time.monotonic()
        try:
            number, stop_reason = self.store.read_round()
        except StoreUnreachable:
            # A connection that was closed is not silence: the store's process has ended.
            if self._unanswered_since is None and not self.store.lost:
                self._unanswered_since = asked_at
            raise
        self._unanswered_since = None
        if stop_reason is not None:
            return False, stop_reason
        self._neighbours.note(self.store.read(self._neighbours.unseen))
        self._polls += 1
        if self._polls.bit_count() == 1:  # ever more seldom, as its ranks join at the start
            self.store_host = self.store.read_own_host()
            if self.store_host is not None:
                self.hosts |= dict.fromkeys(self.store_host.ranks(), self.store_host.name)
        is_new = number != self.number
        if is_new:
            self._silent = self.store.read_silent_hosts(number - 1), time.monotonic()
            self.number, self.last_at = number, time.monotonic()
            self._opened.append((number, self.last_at))
        return is_new, None

    def silent_hosts(self) -> list[SilentHost]:
        """Other hosts that have not answered for longer than a busy rank may take."""
        hosts, since = self._silent
        if self._unanswered_since is not None:
            own = self.store_host
            hosts = [] if own is None else [own._replace(last_round=self.number)]
            since = self._unanswered_since
        now, least_s = time.monotonic(), (BUSY_TICKS_PER_POLL + 2) * self._timing.tick_s
        hosts = [host._replace(silent_s=host.silent_s + now - since) for host in hosts]
        return [h for h in hosts if h.silent_s >= least_s and h.name != self._identity.host]

    def answers_again(self, host: SilentHost) -> bool:
        if host.serves_store or not self.store_answers:
            return self.store_answers
        with contextlib.suppress(StoreUnreachable):
            latest = self.store.read(host.ranks()).values()
            if any(each.round > host.last_round or each.ending for each in latest):
                self._silent = [], 0.0
                return True
        return False

    def follow_restart(self) -> bool:
        """True if this rank has moved on to a later run in the same store."""
        with contextlib.suppress(StoreUnreachable):
            if self.store.follow_restart(self._identity):
                job.set_run_name(self.store.run)
                self.number = 0
                self._neighbours.forget()
                self._opened.clear()
                return True
        return False

    def open(self) -> bool:
        """True if this rank is to judge."""
        with contextlib.suppress(StoreUnreachable):
            if not self.store.open_round(self.number + 1):
                return False
            self.number += 1
            self._opened.append((self.number, time.monotonic()))
        return True

    def answer(self, own: Snapshot) -> Snapshot:
        own = own._replace(round=self.number, neighbours=self._neighbours.look())
        with contextlib.suppress(StoreUnreachable):
            self.store.publish(own)
        return own

    def collect(
        self, own: Snapshot, run_dir: Path, cancel: threading.Event | None = None
    ) -> dict[int, Snapshot]:
        answers, late = {own.rank: self.answer(own)}, {}
        deadline, self.never_joined = time.monotonic() + self._timing.answer_s, set()
        with contextlib.suppress(StoreUnreachable):
            while missing := [rank for rank in range(self._world_size) if rank not in answers]:
                if (cancel or threading.Event()).wait(self._timing.tick_s / 2):
                    break
                overdue = time.monotonic() > deadline
                late = self.store.read(missing)
                self.never_joined = set(missing) - late.keys()
                answers |= {r: s for r, s in late.items() if s.round >= self.number or s.ending}
                if overdue:
                    break
        # A rank at work answers late. Where it was lately is worth telling, but proves nothing.
        outdated = {
            rank: Snapshot(rank, step=old.step, phase=old.phase, position=old.position)
            for rank, old in late.items()
            if old.round > 0 and self.number - old.round <= _ROUNDS_A_POSITION_HOLDS
        }
        has_ended = any(each.ending for each in answers.values())
        is_complete = len(answers) == self._world_size and not has_ended
        failures = [] if is_complete else records.read_failures(run_dir)
        snapshots = with_silent_ranks(answers, outdated, failures)
        self.hosts |= {rank: each.host for rank, each in (late | answers).items()}
        ended = {rank for rank, each in snapshots.items() if each.ending}
        self._note_silence([late[rank] for rank in late.keys() - answers.keys() - ended])
        return snapshots

    def _note_silence(self, silent: list[Snapshot]) -> None:
        """``silent``: the last snapshots of the ranks that have not answered this round."""
        now, ranks = time.monotonic(), {each.rank for each in silent}
        answering = {host for rank, host in self.hosts.items() if rank not in ranks}
        by_host: dict[str, list[Snapshot]] = defaultdict(list)
        for each in silent:
            if each.host not in answering:
                by_host[each.host].append(each)
        hosts = []
        for name, theirs in sorted(by_host.items()):
            last_round = max(each.round for each in theirs)
            asked_at = next((at for number, at in self._opened if number > last_round), now)
            members = spans_of(each.rank for each in theirs)
            hosts.append(SilentHost(name, members, last_round, now - asked_at))
        self._silent = hosts, now
        if hosts:
            with contextlib.suppress(StoreUnreachable):
                self.store.publish_silent_hosts(self.number, hosts)

    def claim(self, task: str) -> bool:
        """True once at most, and on one rank as long as the store lives."""
        if task in self._claimed:
            return False
        self._claimed.add(task)
        with contextlib.suppress(StoreUnreachable):
            return self.store.claim(task)
        return True

    def has_claimed(self, task: str) -> bool:
        return task in self._claimed

    def ask_for_evidence(self) -> None:
        self.claim(_EVIDENCE_WANTED)

    def is_evidence_wanted(self) -> bool:
        with contextlib.suppress(StoreUnreachable):
            return self.store.is_claimed(_EVIDENCE_WANTED)
        return self.has_claimed(_EVIDENCE_WANTED)


class RoundStore:
    """Every method returns or raises ``StoreUnreachable`` within its patience."""

    def __init__(self, rank: int, patience_s: float) -> None:
        self.rank = rank
        self.run = ""
        # Empty unless it is a TCPStore on another host.
        self._address = ""
        self._is_on_this_host = False
        self._client = StoreClient(patience_s)

    @property
    def lost(self) -> bool:
        return self._client.lost

    def join(self, jobs_store: Any, identity: Snapshot) -> None:
        """Agree on the run's name without waiting for any rank, and say who this rank is."""

        def join(store: Any) -> None:
            if isinstance(store, dist.TCPStore):  # which is then a connection of our own
                # No call waits for a key, and the connection must outlast a link that is down.
                store.set_timeout(timedelta(days=1))
                self._is_on_this_host = _is_this_host(store)
                self._address = "" if self._is_on_this_host else store.host
            # Through the job's own prefix: several jobs may share a store.
            self.run = _agree_on_name(jobs_store, "safestep/run")
            self._register(store, identity)

        self._client.connect(jobs_store)
        self._client.call(join, CONNECT_S)

    def follow_restart(self, identity: Snapshot) -> bool:
        """If this rank has joined an earlier attempt's run, join the current one and say so."""
        moved = self.is_claimed("next")
        if moved:
            self._client.call(lambda store: self._register(store, identity))
        return moved

    def read_round(self) -> tuple[int, str | None]:
        """The current round and, once the job is to end, the reason."""

        def read_round(store: Any) -> tuple[int, str | None]:
            if store.check([self._key("stop")]):
                return 0, store.get(self._key("stop")).decode(errors="replace")
            return int(store.get(self._key("round"))), None

        return self._client.call(read_round)

    def open_round(self, number: int) -> bool:
        """True for the one rank that gets to judge this round."""
        if self.read_round() != (number - 1, None):
            return False
        first = self.claim(f"judge/{number}")
        self._set("round", str(number))  # the others too, in case the judge dies right here
        return first

    def stop_job(self, reason: str) -> None:
        self._set("stop", reason)

    def publish(self, snapshot: Snapshot) -> None:
        self._set(f"rank/{snapshot.rank}", encode(snapshot))

    def read(self, ranks: Sequence[int]) -> dict[int, Snapshot]:
        """The latest snapshots of those of ``ranks`` that have ever published one."""
        values = []
        for start in range(0, len(ranks), _KEYS_PER_READ):
            keys = [self._key(f"rank/{rank}") for rank in ranks[start : start + _KEYS_PER_READ]]
            values += self._client.call(functools.partial(_get_existing, keys=keys))
        return {each.rank: each for each in map(decode, values) if each is not None}

    def read_own_host(self) -> SilentHost | None:
        """The host that serves the store, if that is another one."""
        if not self._address:
            return None
        lines = [line.split(" ", 1) for line in self._get("store's host").splitlines()]
        name = lines[0][1] if lines else self._address
        members = spans_of(int(rank) for rank, host in lines if host == name)
        return SilentHost(name, members, 0, 0.0, serves_store=True)

    def publish_silent_hosts(self, number: int, hosts: list[SilentHost]) -> None:
        self._set("silent hosts", json.dumps([number, hosts]))

    def read_silent_hosts(self, least_round: int) -> list[SilentHost]:
        number, hosts = json.loads(self._get("silent hosts") or "[0, []]")
        return list(map(SilentHost._make, hosts)) if number >= least_round else []

    def claim(self, task: str) -> bool:
        """True for the first rank that asks."""
        return self._client.call(lambda store: store.add(self._key(task), 1)) == 1

    def is_claimed(self, task: str) -> bool:
        return self._client.call(lambda store: store.check([self._key(task)]))

    def close(self) -> None:
        self._client.close()

    def _get(self, name: str) -> str:
        values = self._client.call(functools.partial(_get_existing, keys=[self._key(name)]))
        return b"".join(values).decode(errors="replace")

    def _set(self, name: str, value: str) -> None:
        # `set` awaits no reply, so torch stays quiet if the store's host exits at this moment.
        self._client.call(lambda store: store.set(self._key(name), value))

    def _register(self, store: Any, identity: Snapshot) -> None:
        """A store can outlive a restart. If this rank's key exists, use a new run name."""
        while (
            store.check([self._key("next")]) or store.add(self._key(f"joined/{self.rank}"), 1) > 1
        ):
            self.run = _agree_on_name(store, self._key("next"))
        store.add(self._key("round"), 0)  # makes sure that it exists
        store.set(self._key(f"rank/{self.rank}"), encode(identity))
        if self._is_on_this_host:
            store.append(self._key("store's host"), f"{self.rank} {identity.host}\n")

    def _key(self, name: str) -> str:
        return f"safestep/{self.run}/{name}"


def _is_this_host(store: Any) -> bool:
    """The route to one of a host's own addresses starts at that address, or at loopback."""
    own = addresses.towards_store(store)
    with contextlib.suppress(OSError, ValueError):
        theirs = {info[4][0] for info in socket.getaddrinfo(store.host, None)}
        return own in theirs or ipaddress.ip_address(own).is_loopback
    return False


def _get_existing(store: Any, keys: list[str]) -> list[bytes]:
    # Asking for a key that is not there would wait for it.
    if store.check(keys):
        return store.multi_get(keys)
    half = len(keys) // 2
    return _get_existing(store, keys[:half]) + _get_existing(store, keys[half:]) if half else []


def _agree_on_name(store: Any, key: str) -> str:
    """The first proposal to reach the store wins."""
    if not store.check([key]):
        store.append(key, f"{job.new_run_name()} ")
    name = store.get(key).decode(errors="replace").partition(" ")[0]
    if not _RUN_NAME.fullmatch(name):  # it becomes a folder's name
        raise ValueError("it holds a run name that safestep did not write")
    return name


def identity_of(rank: int, pid: int) -> Snapshot:
    """A first snapshot, by which a rank's neighbours find its process."""
    return Snapshot(rank, -1, socket.gethostname(), pid, fingerprint(pid))


class Neighbours:
    """The ranks before and after this one. On one host, it can see their processes."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._ranks = {(rank + offset) % world_size for offset in (-1, 1)} - {rank}
        # None for one whose process is out of sight.
        self._pids: dict[int, int | None] = {}

    @property
    def unseen(self) -> list[int]:
        return sorted(self._ranks - self._pids.keys())

    def note(self, identities: Mapping[int, Snapshot]) -> None:
        """Only a process that was once seen from here can be missed later."""
        for rank, identity in identities.items():
            is_in_sight = identity.fingerprint == fingerprint(identity.pid) != ""
            self._pids[rank] = identity.pid if is_in_sight else None

    def forget(self) -> None:
        self._pids = {}

    def look(self) -> tuple[tuple[int, str], ...]:
        pids = list(self._pids.items())
        return tuple((rank, state) for rank, pid in pids if pid and (state := _state_of(pid)))


def with_silent_ranks(
    answers: Mapping[int, Snapshot],
    outdated: Mapping[int, Snapshot],
    failures: Iterable[Mapping[str, Any]],
) -> dict[int, Snapshot]:
    """Add what earlier rounds, neighbours and failure records know of the other ranks."""
    seen = {rank: state for each in answers.values() for rank, state in each.neighbours}
    found = {rank: each for rank, each in outdated.items() if rank not in seen}
    found |= {rank: Snapshot(rank, ending=DIED) for rank, state in seen.items() if state == DIED}
    found |= answers  # a rank's own answer overrides what others have seen of it
    for failure in failures:
        rank, known = failure["rank"], found.get(failure["rank"])
        if failure.get("signal") and (known is None or known.ending in ("", DIED)):
            found[rank] = Snapshot(rank, ending=DIED, cause=str(failure["signal"]))
    return found


def _state_of(pid: int) -> str:
    try:
        status = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return DIED
    except psutil.Error:
        return ""
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return STOPPED
    return DIED if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD) else ""
