"""Finds an address of this host that the other ranks can reach.

gloo listens on the address of the host's name, which Debian and Ubuntu map to 127.0.1.1. Jobs on
NCCL never notice that, and so do not set ``GLOO_SOCKET_IFNAME``.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import Any


def without_prefixes(store: Any) -> Any:
    """The store underneath any ``PrefixStore``."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def towards_store(store: Any) -> str:
    """The address from which this rank reaches the job's ``TCPStore``. Empty for another store."""
    store = without_prefixes(store)
    return _towards(store.host) if hasattr(store, "host") else ""


def for_peers(own: str, known: Sequence[str]) -> str:
    """Given each rank's :func:`towards_store`. Empty if the choice is left to gloo."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return ""
    if _is_routable(own):
        return own
    # The store's own host may reach it over loopback, and then looks towards another host.
    other = next(filter(_is_routable, known), None)
    return _towards(other) if other else ""


def _is_routable(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address).is_loopback


def _towards(host: str) -> str:
    """Connecting a UDP socket sends nothing. It only looks up the route."""
    with contextlib.suppress(OSError, UnicodeError):
        # IPv4 first, since a name may have an IPv6 address that nobody uses.
        family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    return ""
