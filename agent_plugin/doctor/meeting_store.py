"""Opens the store on which the nodes of a check meet.

It is at the job's rendezvous endpoint, but shares no key with the job.
"""

import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import quote

from torch.distributed import HashStore, Store, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousConnectionError, RendezvousParameters

from agent_plugin.compat.torch_compat import is_this_machine
from agent_plugin.doctor import network
from agent_plugin.doctor.background import in_background
from agent_plugin.doctor.result import Problem, Severity
from agent_plugin.membership.connect import is_loopback, store_address, why_unreachable
from agent_plugin.membership.records import STORE_ERRORS, Records
from elasticboard.events.text import format_duration

ANSWER_WITHIN = 15.0  # seconds for a store to greet a new client
RETRY_EVERY = 0.2  # seconds
ETCD_TTL = 60  # seconds for which etcd keeps the doctors' keys after the last has left
_HOSTED = "hosted"  # this key is there if a doctor hosts the store


class CutOff(Exception):
    """This node cannot take part in a check with the others."""

    def __init__(self, summary: str, advice: str, severity: Severity = "incomplete") -> None:
        self.summary, self.advice, self.severity = summary, advice, severity

    def problem(self, node: str) -> Problem:
        return Problem(self.severity, [node] if self.severity == "failed" else [], self.summary, self.advice)


@dataclass(frozen=True)
class MeetingStore:
    """An open connection to the store on which the nodes meet."""

    store: Store  # one that is written in Python lives only as long as Python refers to it
    records: Records  # of the doctors with this job's id
    shared: Records | None = None  # of a TCP store, which doctors of other ids may use too
    host: str = ""  # the name of a TCP store's machine
    is_host: bool = False
    is_loopback: bool = False  # only nodes on this machine can come
    expects_doctor: bool = False  # by the flags, a node hosts the store

    def ends_with_check(self) -> bool:
        """Whether the store closes after the check, because one of the checked nodes hosts it."""
        return bool(self.shared and self.shared.get(_HOSTED, bool))


def private_store() -> MeetingStore:
    """Returns a store in this process, for a machine that is checked alone."""
    store = HashStore()
    return MeetingStore(store, Records(store, "doctor"), is_loopback=True)


def open_store(params: RendezvousParameters, node_rank: int | None, wait: float) -> MeetingStore:
    """Connects to the job's store, or hosts it if the job's agent on this node would. Raises CutOff."""
    if not (address := store_address(params)):
        return _etcd_store(params)
    host, port = address
    told_to_host = params.get_as_bool("is_host") if node_rank is None else node_rank == 0
    deadline = time.monotonic() + wait
    # A pod's name can appear after its peers have started.
    while (resolution := network.resolve(host)).error:
        if time.monotonic() > deadline:
            raise CutOff(
                f"The rendezvous host's name {host} does not resolve here ({resolution.error}).",
                "Check its spelling, and add it to DNS or /etc/hosts, or give the host's address instead.",
                "failed",
            )
        time.sleep(RETRY_EVERY)
    store, is_host = None, False
    while not store:
        closed = why_unreachable(host, port)
        is_host = bool(closed and _is_own(host)) if told_to_host is None else told_to_host
        if is_host or not closed:
            store = _tcp_store(host, port, is_host, may_lose_port=told_to_host is None)
        if not store and time.monotonic() > deadline:
            raise _unanswered(params, resolution.addresses[0], closed or "its port cannot be bound", wait)
        time.sleep(0 if store else RETRY_EVERY)
    shared = Records(store, "elasticboard.doctor")
    if is_host:
        shared.put(_HOSTED, True)
    return MeetingStore(
        store,
        shared.under(f"id={params.run_id}"),
        shared,
        host,
        is_host,
        is_loopback=all(map(is_loopback, resolution.addresses)),
        expects_doctor=told_to_host is not False or node_rank is not None,
    )


def _is_own(host: str) -> bool:
    try:
        return in_background(lambda: is_this_machine(host)).result(network.RESOLVE_WITHIN)
    except OSError as error:
        raise CutOff(
            f"This machine's own name {socket.gethostname()} does not resolve ({network.reason_of(error)}), "
            "so torch cannot tell whether it is to host the rendezvous.",
            "Add the name to /etc/hosts or DNS, with the address at which the other nodes reach it.",
            "failed",
        ) from None


def _tcp_store(host: str, port: int, is_host: bool, may_lose_port: bool) -> TCPStore | None:
    """Returns the store, or None if another node on this machine may just have become its host."""
    limit = timedelta(seconds=ANSWER_WITHIN)
    opening = in_background(
        lambda: TCPStore(host, port, is_master=is_host, timeout=limit, wait_for_workers=False)
    )
    try:
        return opening.result(ANSWER_WITHIN + 1)
    except (TimeoutError, *STORE_ERRORS) as error:
        is_taken = "address already in use" in str(error).lower()
        if is_taken and may_lose_port:
            return None
        free_it = f"Find it with `ss -ltnp sport = :{port}` on {host} and end it, or choose another port."
        if is_taken:
            raise CutOff(f"Another program has the rendezvous's port {port}.", free_it, "failed") from None
        if not is_host:
            summary = f"The program at {host}:{port} does not answer as a rendezvous store."
            raise CutOff(summary, free_it, "failed") from None
        raise CutOff(
            f"This node is to host the rendezvous, but cannot do so at {host}:{port}.",
            "Give a name or address of this node, and a port that it may open and no firewall blocks.",
            "failed",
        ) from None


def _is_bindable(address: str) -> bool:
    try:
        socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        ).close()
    except OSError:
        return False
    return True


def _unanswered(params: RendezvousParameters, address: str, reason: str, wait: float) -> CutOff:
    summary = f"The rendezvous at {params.endpoint} did not answer in {format_duration(wait)}: {reason}."
    advice = "Run the doctor on that host too. If it did run, open the port in its firewall."
    if is_loopback(address):
        advice = (
            f"That is {address}, this machine itself. Unless all nodes are on it, give a name or address "
            "that leads to the rendezvous's host. Run the doctor there too."
        )
    elif params.backend == "c10d" and _is_bindable(address):
        advice = (
            f"{address} is this machine's, but its name does not resolve to that, so torch does not host "
            "the rendezvous here. Add --rdzv-conf is_host=1 on this node."
        )
    return CutOff(summary, advice)


def _etcd_store(params: RendezvousParameters) -> MeetingStore:
    from agent_plugin.etcd3_rendezvous.backend import DEFAULT_PREFIX, DEFAULTS
    from agent_plugin.etcd3_rendezvous.keyspace import Keyspace
    from agent_plugin.etcd3_rendezvous.store import Etcd3Store
    from elasticboard.etcd import Client, EtcdError, parse_address

    # Below the job's prefix, for which the agents have permission, but beside all of its keys.
    prefix = f"{str(params.get('key_prefix', DEFAULT_PREFIX)).strip('/')}/{quote(params.run_id, safe='')}"
    patience = params.get_as_int("connect_timeout") or DEFAULTS["connect_timeout"]
    try:
        client = Client(parse_address(params.endpoint or "localhost", params.config), patience)
        keyspace = Keyspace(client, prefix, "doctor", ETCD_TTL, rejoin=False)
    except (EtcdError, RendezvousConnectionError) as error:
        advice = "Check --rdzv-endpoint and the credentials, and try `etcdctl endpoint health` on this node."
        raise CutOff(str(error), advice) from None
    client.retry_for = ANSWER_WITHIN
    store = Etcd3Store(keyspace, timedelta(seconds=ANSWER_WITHIN))
    return MeetingStore(store, Records(store, "doctor"))
