"""Connects to the rendezvous store, or becomes its host."""

import contextlib
import copy
import ipaddress
import itertools
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousError,
    RendezvousParameters,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import DEFAULT_PORT
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from agent_plugin.compat.torch_compat import is_this_machine
from agent_plugin.membership.backends import Backend, Dynamic, Static
from agent_plugin.membership.interruptible import call_interruptibly
from agent_plugin.membership.records import STORE_ERRORS
from agent_plugin.startup.ports import ANY_PORTS, Ports
from elasticboard.etcd import parse_address

RECHECK_EVERY = 10  # checks of `call_interruptibly`, which is a second


class StoreUnreachable(Exception):
    """The store cannot be reached now. The message says why."""


@dataclass(frozen=True)
class Connection:
    """An open rendezvous backend, and whether this node hosts its store."""

    backend: Backend
    is_host: bool


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def store_address(params: RendezvousParameters) -> tuple[str, int] | None:
    """Returns the host and port of the TCP store, or None for a backend that does not use one."""
    if params.backend == "static" or (params.backend == "c10d" and params.get("store_type", "tcp") == "tcp"):
        return parse_rendezvous_endpoint(params.endpoint, DEFAULT_PORT)
    return None


def moved_endpoint() -> str:
    """Returns where the job's supervisor now hosts the store, if it tells that through a file."""
    with contextlib.suppress(KeyError, OSError):
        return Path(os.environ["ELASTICBOARD_RENDEZVOUS_FILE"]).read_text().strip()
    return ""


def own_address(params: RendezvousParameters) -> str:
    """Returns this node's end of its route to the store. A host's own name often resolves to loopback."""
    store = store_address(params)
    if params.backend == "etcd3":
        store = parse_address(params.endpoint, params.config).endpoints[0]
    with contextlib.suppress(OSError):
        if store:
            family, *_, address = socket.getaddrinfo(store[0], store[1] or 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(address)  # sends nothing
                return str(route.getsockname()[0])
    return socket.getfqdn()


def why_unreachable(host: str, port: int) -> str | None:
    """Returns why nothing answers at that address, or None if something does.

    torch's own client would retry for minutes and ignore signals.
    """
    try:
        socket.create_connection((host, port), timeout=2).close()
    except socket.gaierror:
        return "its name does not resolve"
    except ConnectionRefusedError:
        return "nothing is listening there yet"
    except OSError as error:
        return (error.strerror or "no answer").lower()
    return None


def _connect_etcd(params: RendezvousParameters, again: bool) -> Connection:
    """Connects to etcd.

    etcd is a service that should be up, so only a node that has reached it before waits for it.
    """
    attempt = copy.copy(params)
    # A call outlasts any outage: the agent's own thread judges how long the store may be silent.
    attempt.config = params.config | {"read_timeout": 10**9, "rejoin": again, "stepped": True}
    try:
        return Connection(Dynamic(attempt), is_host=False)
    except RendezvousConnectionError as error:
        if again:
            raise StoreUnreachable(str(error).rstrip(".")) from None
        raise RendezvousError(error) from None


def connect(params: RendezvousParameters, may_host: bool, again: bool) -> Connection:
    """Connects to the store, or hosts it if that falls to this node.

    Raises StoreUnreachable if it is worth trying again. `again` means that this node has been connected
    before.
    """
    if params.backend == "etcd3":
        return _connect_etcd(params, again)
    if not (address := store_address(params)):
        return Connection(Dynamic(params), is_host=False)
    host, port = address
    unreachable = why_unreachable(host, port) if port else "no port"
    if params.backend == "static":
        rank = int(params.get("rank"))
        if not 0 <= rank < params.max_nodes:
            raise ValueError(f"--node-rank={rank} is out of range for --nnodes={params.max_nodes}.")
        should_host: bool | None = rank == 0
    else:
        should_host = params.get_as_bool("is_host")
    if not may_host:
        is_host = False
    elif should_host is not None:
        is_host = should_host
    else:
        is_host = bool(unreachable) and is_this_machine(host)
    if unreachable and not is_host:
        raise StoreUnreachable(unreachable)
    attempt = copy.copy(params)
    attempt.config = params.config | {"is_host": is_host}
    checks = itertools.count(1)

    def open_backend() -> Backend:
        return Static(params, host, port, is_host) if params.backend == "static" else Dynamic(attempt)

    def recheck_host() -> None:
        """Raises StoreUnreachable if the host has gone since the first check."""
        if is_host or next(checks) % RECHECK_EVERY:
            return
        if reason := why_unreachable(host, port):
            raise StoreUnreachable(reason)

    try:
        return Connection(call_interruptibly(open_backend, recheck_host), is_host)
    except STORE_ERRORS as error:
        if is_host and should_host:
            raise ValueError(
                f"Cannot host the rendezvous at {host}:{port}: {error.__cause__ or error}"
            ) from None
        raise StoreUnreachable(
            "it does not answer as a rendezvous store"
        ) from None  # or another node won the port


def host_worker_store(address: str, ports: Ports = ANY_PORTS) -> TCPStore:
    """Starts a fresh store for one round's workers, who would read stale addresses from an old one."""
    if not is_loopback(address) and not ports.is_limited:
        return TCPStore(address, 0, is_master=True, wait_for_workers=False)
    if is_loopback(address):  # torch would listen on every interface
        listener = ports.listen("127.0.0.1" if address == "localhost" else address, backlog=1024)
    else:
        listener = ports.listen(None, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
