"""Resolves host names and connects to other nodes, each with a time-out."""

import contextlib
import hashlib
import os
import socket

from agent_plugin.doctor.background import in_background
from agent_plugin.doctor.reports import Network, Reach, Resolution
from agent_plugin.health.files import read_text
from agent_plugin.membership.connect import is_loopback

RESOLVE_WITHIN = 15.0  # seconds; the resolver gives each name server 5 s, and may ask the next
CONNECT_WITHIN = 5.0  # seconds, in which TCP sends its first packet three times
MAX_ADDRESSES = 3  # addresses that are tried for one name


def resolve(name: str) -> Resolution:
    lookup = in_background(lambda: socket.getaddrinfo(name, None, type=socket.SOCK_STREAM))
    try:
        found = lookup.result(RESOLVE_WITHIN)
    except TimeoutError:
        return Resolution(name, error=f"no answer in {RESOLVE_WITHIN:g} s")
    except (OSError, UnicodeError) as error:
        return Resolution(name, error=reason_of(error))
    return Resolution(name, tuple(dict.fromkeys(str(address[0]) for *_, address in found)))


def reason_of(error: Exception) -> str:
    """Returns a socket's error as a clause, as in "connection refused"."""
    return (getattr(error, "strerror", None) or str(error)).lower()


def full_name() -> str:
    """Returns the name under which torch offers this host to others."""
    try:
        return in_background(socket.getfqdn).result(RESOLVE_WITHIN)
    except TimeoutError:
        return socket.gethostname()


def machine_id() -> str:
    """Returns what processes have in common if they reach each other on loopback."""
    place = socket.gethostname()
    with contextlib.suppress(OSError):
        place = read_text("/proc/sys/kernel/random/boot_id") + os.readlink("/proc/self/ns/net")
    return hashlib.sha256(place.encode()).hexdigest()[:16]


def reach(peer: str, network: Network, own: Network, endpoint: str) -> Reach:
    """Connects to a peer's store: by its name, as the job's workers would, and else by its address."""
    resolution = resolve(network.master_name) if network.master_name else None
    addresses = [*resolution.addresses[:MAX_ADDRESSES]] if resolution else []
    if network.hosts_rendezvous:  # its route to itself may be loopback, which is of no use to others
        addresses += resolve(endpoint).addresses[:MAX_ADDRESSES]
    addresses.append(network.address)
    if network.machine == own.machine:
        addresses.append("127.0.0.1")
    else:
        addresses = [address for address in addresses if not is_loopback(address)]
    error = "it has no address but loopback"
    for address in dict.fromkeys(filter(None, addresses)):
        try:
            socket.create_connection((address, network.port), CONNECT_WITHIN).close()
        except OSError as failure:
            error = f"port {network.port} of {address}: {reason_of(failure)}"
        else:
            return Reach(peer, resolution, address)
    return Reach(peer, resolution, error=error)
