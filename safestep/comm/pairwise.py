"""An all_reduce on the CPU by recursive doubling: log2(N) sockets, and as many exchanges.

A gloo group of all N ranks has a socket for each peer, and its ring makes 2(N-1) hops in series.
The pairs here are gloo back ends that torch's registry never hears of, because torch names a
script's later groups by how many it knows.
"""

from __future__ import annotations

import contextlib
import os
import socket
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from safestep import job
from safestep.comm import addresses, timeouts
from safestep.runtime import runtime

# The time for a trial connection grows with the group, as all members use one store at once.
_MEMBERS_PER_DOUBLED_TIMEOUT = 512
# Besides a socket for each partner: gloo's listener and poller, and a few left for the script.
_OTHER_DESCRIPTORS = 5

# Tells our channels from process groups, wherever the watchdog names one.
NAME_PREFIX = "safestep's "

Gather = Callable[[Any], list[Any]]


class Exchange(NamedTuple):
    """One all_reduce between two members. One that does not contribute sends zeros."""

    partner: int
    contributes: bool = True


def exchanges_of(member: int, size: int) -> list[Exchange]:
    """After these, in this order, each of ``size`` members has the sum of all."""
    doublings = size.bit_length() - 1
    core = 2**doublings
    # Members past the largest power of two hand their values in first, and get the sum last.
    if member >= core:
        return [Exchange(member - core), Exchange(member - core, contributes=False)]
    guest = [Exchange(member + core)] if member + core < size else []
    return [*guest, *(Exchange(member ^ 2**bit) for bit in range(doublings)), *guest]


class Calls(NamedTuple):
    """One value, so that the watchdog's thread never reads half of a change."""

    issued: int = 0
    pending: bool = False  # stays set if that call failed


class LastSum:
    """A view of the tensor that gloo summed last, so that gloo's thread is not its last owner.

    The last owner in C++ needs the GIL to let go, and DDP's destructor joins that thread while it
    holds the GIL. A script that ends right after a step would then hang.
    """

    outlasts_reset = True
    view: Tensor | None = None


class PairwiseChannel:
    """To the watchdog, one all_reduce of ``ranks`` for each call, whatever the pairs do."""

    def __init__(
        self, name: str, ranks: list[int], exchanges: list[Exchange], pairs: dict[int, Any]
    ) -> None:
        self.name = name
        self.ranks = ranks
        self.progress = Calls()
        self._exchanges = exchanges
        self._pairs = pairs

    def all_reduce(self, values: Tensor, timeout: timedelta) -> None:
        options = dist.AllreduceOptions()
        options.timeout = timeout  # old gloo goes by the one that the pair was made with
        number = self.progress.issued + 1
        self.progress = Calls(number, pending=True)
        runtime[LastSum].view = values.view(-1)
        for partner, contributes in self._exchanges:
            if not contributes:
                values.zero_()
            self._pairs[partner].allreduce([values], options).wait()
        self.progress = Calls(number)


class Connection(NamedTuple):
    """A channel, or why there is none. All members have the same outcome."""

    channel: PairwiseChannel | None
    failure: str = ""


class _Connections(weakref.WeakKeyDictionary[Any, dict[str, Connection]]):
    """By the group's store, which torch drops with the group. A model may hold the group on."""


def connection_of(group: Any, purpose: str, gather: Gather) -> Connection:
    """The first call for a group and a purpose is a collective, which uses ``gather``.

    Each purpose has its own sockets, or a vote on one rank could pair with a roll call on another.
    """
    backend, store = job.c10d_world().pg_map.get(group, (None, None))
    if store is None or backend == "fake":  # which is one process posing as many
        return Connection(None)
    known = runtime[_Connections].setdefault(store, {})
    name = f"{NAME_PREFIX}{purpose} in group {group.group_name}"
    if name not in known:
        known[name] = _connect(name, group, store, gather)
    return known[name]


def open_channels() -> list[PairwiseChannel]:
    """Those of the groups that torch still knows. Safe to call from another thread."""
    stores = [store for _, store in list(job.c10d_world().pg_map.values()) if store is not None]
    known = (list(runtime[_Connections].get(store, {}).values()) for store in stores)
    return list(dict.fromkeys(channel for each in known for channel, _ in each if channel))


def timeout_for(group: Any) -> timedelta:
    """The job's, unless the script gave this group a longer one."""
    timeout = timeouts.job_timeout() or dist.default_pg_timeout
    return max(timeout, timeouts.timeout_of(group) or timeout)


def _connect(name: str, group: Any, store: Any, gather: Gather) -> Connection:
    member, exchanges = group.rank(), exchanges_of(group.rank(), group.size())
    partners = list(dict.fromkeys(partner for partner, _ in exchanges))
    failures: list[str] = []

    # A store may outlive a restart of the job, and still hold the addresses of the last one.
    nonce = "" if member else os.urandom(8).hex()
    nonces, known = zip(*gather([nonce, addresses.towards_store(store)]), strict=True)
    keys = dist.PrefixStore(f"safestep/{nonces[0]}", store)

    # Agreed on first, so that nobody waits for a partner that cannot even try.
    with _noting(failures):
        _check_descriptors(len(partners) + _OTHER_DESCRIPTORS)
        address = addresses.for_peers(known[member], known)
        device = _create_device(hostname=address) if address else _gloo_device()
    if failure := _first(gather(failures)):
        return Connection(None, failure)

    # A trial first: the real pairs need the job's timeout, and old gloo cannot change its own.
    # The trial must end before ranks that wait for its outcome run into the group's own timeout.
    timeout, trial = timeout_for(group), []
    patience = timedelta(seconds=runtime.timing.connect_s)
    patience *= 1 + group.size() / _MEMBERS_PER_DOUBLED_TIMEOUT
    patience = min(patience, (timeouts.timeout_of(group) or timeout) / 10)
    trial_keys = dist.PrefixStore("trial", keys)
    for partner in partners:
        with _noting(failures):
            # Waiting for a partner that is slow, or busy with another pair, uses up no patience.
            keys.set(f"ready/{member}-{partner}", "no" if failures else "yes")
            if not failures and keys.get(f"ready/{partner}-{member}") == b"yes":
                trial.append(_connect_pair(trial_keys, member, partner, device, patience))
            else:
                failures.append("")  # its cause is reported already
    if failure := _first(gather(failures)):
        return Connection(None, failure)
    trial.clear()  # only now, when no partner is still using them
    keys = dist.PrefixStore("pairs", keys)
    pairs = {each: _connect_pair(keys, member, each, device, timeout) for each in partners}
    return Connection(PairwiseChannel(name, dist.get_process_group_ranks(group), exchanges, pairs))


def _first(failures_by_member: Iterable[list[str]]) -> str:
    return next((each for theirs in failures_by_member for each in theirs if each), "")


@contextlib.contextmanager
def _noting(failures: list[str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, OSError, AttributeError) as error:  # gloo's names are private
        failures.append(f"rank {job.rank()}: {str(error)[:200]}")


def _check_descriptors(count: int) -> None:
    """Raise if fewer are free. gloo would run out on its own thread, and abort the process."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.enter_context(socket.socket())


def _gloo_device() -> Any:
    """The interface that torch would pick."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    return _create_device(interface=interface) if interface else _create_device()


def _create_device(**where: str) -> Any:
    """All pairs share its listening socket and thread."""
    if not dist.is_gloo_available():
        raise RuntimeError("this build of torch has no gloo")
    gloo: Any = dist.ProcessGroupGloo
    # A device that connects lazily (TORCH_GLOO_LAZY_INIT) can serve one group only.
    eager = {"lazy_init": False} if "lazy_init" in gloo.create_device.__doc__ else {}
    return (gloo.create_device if where else gloo.create_default_device)(**where, **eager)


def _connect_pair(store: Any, member: int, partner: int, device: Any, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [device], 1, timeout
    keys = dist.PrefixStore(f"{min(member, partner)}-{max(member, partner)}", store)
    return gloo(keys, int(member > partner), 2, options)
