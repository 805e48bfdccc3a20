"""Help the processes on several machines to find each other, and to notice when one is gone."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

UNREACHABLE_SECONDS = 60
"""How long a machine may be off the network before the others give it up."""
_PROBE_INTERVAL_SECONDS = 1


def choose_gloo_interface() -> None:
    """Make gloo listen on the interface that leads to the first machine, if it wouldn't by itself.

    gloo listens at the address of this machine's name. On Debian, on Ubuntu and in many containers
    that is a loopback address, which no other machine can reach.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ or "MASTER_ADDR" not in os.environ:
        return
    address = _address_towards(os.environ["MASTER_ADDR"])
    if address is None or ipaddress.ip_address(address).is_loopback or _hostname_is_reachable():
        return
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


@contextmanager
def keeping_alive() -> Iterator[None]:
    """Turn on TCP keepalive for the connections that the block opens. It needs Linux.

    A machine that loses its power or its network closes no connection, so to gloo it looks like
    one that is still computing. The probes tell them apart, since a busy machine's kernel answers
    them. gloo has no option for this, so it is set on the sockets themselves.
    """
    if not hasattr(socket, "TCP_USER_TIMEOUT"):
        yield
        return
    earlier = _connected_sockets()
    yield
    for descriptor, family in _connected_sockets() - earlier:
        with suppress(OSError):  # Another thread may have closed it meanwhile.
            _keep_alive(descriptor, family)


def _keep_alive(descriptor: int, family: int) -> None:
    with socket.fromfd(descriptor, family, socket.SOCK_STREAM) as duplicate:
        duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_INTERVAL_SECONDS)
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_INTERVAL_SECONDS)
        milliseconds = 1000 * UNREACHABLE_SECONDS
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def _connected_sockets() -> set[tuple[int, int]]:
    """The file descriptor and the address family of each of this process's TCP connections."""
    return {
        (connection.fd, connection.family)
        for connection in psutil.Process().net_connections("tcp")
        if connection.status == psutil.CONN_ESTABLISHED
    }


def _address_towards(host: str) -> str | None:
    """The address that this machine has on its route to `host`, if there is a route."""
    try:
        family, kind, _, _, destination = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(destination)  # For UDP this only picks the route. Nothing is sent.
            return probe.getsockname()[0]
    except OSError:
        return None


def _hostname_is_reachable() -> bool:
    """Whether this machine's name stands for an address that it has on a network."""
    try:
        with socket.socket() as probe:
            probe.bind((socket.gethostname(), 0))
            return not ipaddress.ip_address(probe.getsockname()[0]).is_loopback
    except OSError:
        return False
