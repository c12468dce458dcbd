"""The rendezvous as the supervisor sees it: a store that it hosts, or a service such as etcd."""

import socket
from typing import Protocol

import msgspec

from elasticboard.events import Grounds
from elasticboard.state import Job, excluded_nodes

LIVE_NODES_KEY = "elasticboard.live_nodes"
RESERVE_KEY = "elasticboard.reserve"  # how many more agents the launcher could start for excluded nodes


class _Store(Protocol):
    def check(self, keys: list[str], /) -> bool: ...

    def get(self, key: str, /) -> bytes: ...


# These three are the launcher's part of agent_plugin/membership/ledger.py.
class _Agent(msgspec.Struct):
    node: str


class _Fault(msgspec.Struct):
    agent: _Agent
    grounds: Grounds
    detail: str = ""


class _Ledger(msgspec.Struct):
    excluded: list[_Fault] = []


def _ledger_key(job: str) -> str:
    return f"elasticboard.{job}/ledger"


def read_exclusions(store: _Store, job: str) -> dict[str, Grounds]:
    """Returns the grounds on which each excluded node is out, by name."""
    key = _ledger_key(job)
    ledger = msgspec.json.decode(store.get(key), type=_Ledger) if store.check([key]) else _Ledger()
    return {fault.agent.node: fault.grounds for fault in ledger.excluded}


class Rendezvous:
    """A rendezvous that something else hosts, such as etcd. The supervisor knows it only through the log."""

    def listen(self) -> None:
        """Lets the nodes connect. Their first calls wait until `serve`."""

    def serve(self, job: Job) -> None:
        """Begins to answer the nodes. `job` is what the log holds from the time of earlier supervisors."""

    def announce(self, live: int, reserve: int) -> None:
        """Tells the agents how many nodes to expect, which saves a last call, and how many can be had."""

    def exclusions(self, job: Job) -> dict[str, Grounds]:
        """Returns the grounds on which each excluded node is out, by name."""
        return {name: event.grounds for name, event in excluded_nodes(job).items()}

    def readmit(self, job: Job, node: str) -> None:
        """Drops a node's exclusion while no agent runs. etcd has then forgotten it anyway."""


class HostedRendezvous(Rendezvous):
    """A c10d store in the supervisor's process. No node hosts it, so any of them may die."""

    def __init__(self, address: str = "", port: int = 0) -> None:
        """By default it takes a free port on every interface."""
        self._address = address or "127.0.0.1"  # at which this process reaches it
        self._listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
        self._listener.bind((address, port))
        self.port: int = self._listener.getsockname()[1]
        self._announced: dict[str, int] = {}

    def listen(self) -> None:
        self._listener.listen(1024)

    def serve(self, job: Job) -> None:
        from torch.distributed import TCPStore  # only now, so that the nodes import theirs meanwhile

        self._store = TCPStore(
            self._address,
            self.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=self._listener.detach(),
        )
        if job.round:
            self._restore(job)

    def _restore(self, job: Job) -> None:
        """Gives a new store the job's count of rounds and its exclusions, in case no agent remembers them."""
        history = {"job": job.id, "round": job.round_number, "restarts": job.restarts}
        self._store.set(f"elasticboard.{job.id}/memory", msgspec.json.encode(history).decode())
        exclusions = excluded_nodes(job).items()
        ledger = _Ledger([_Fault(_Agent(name), event.grounds, event.detail) for name, event in exclusions])
        self._store.set(_ledger_key(job.id), msgspec.json.encode(ledger).decode())

    def announce(self, live: int, reserve: int) -> None:
        for key, count in ((LIVE_NODES_KEY, live), (RESERVE_KEY, reserve)):
            if count != self._announced.get(key):
                self._announced[key] = count
                self._store.set(key, str(count))

    def exclusions(self, job: Job) -> dict[str, Grounds]:
        return read_exclusions(self._store, job.id)

    def readmit(self, job: Job, node: str) -> None:
        if self._store.check([key := _ledger_key(job.id)]):
            ledger = msgspec.json.decode(self._store.get(key))
            ledger["excluded"] = [item for item in ledger["excluded"] if item["agent"]["node"] != node]
            ledger["version"] = ledger.get("version", 0) + 1
            self._store.set(key, msgspec.json.encode(ledger).decode())
