"""Finds out which nodes are alive, without comparing anybody's clocks.

Each node counts up a key in the store and watches the counters of the next few nodes in a ring, so the
cost for a node does not grow with the job. That finds a frozen node after `Timing.silence`. A killed
one is found at once, by a connection to it that the kernel closes and then refuses. One whose
agent alone is silent is spared: see `vitals`.
"""

import contextlib
import select
import socket
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from msgspec import Struct, field

from agent_plugin.membership.records import Records
from agent_plugin.membership.timing import Timing
from agent_plugin.membership.vitals import ASK_AFTER, Address, SilentPeer, Vitals
from agent_plugin.startup.ports import ANY_PORTS, Ports

WATCHED = 2  # successors; doubles with each loss, so that a whole rack is found in a few time-outs
MAX_CONNECTIONS = 64  # to a liveness port; bounds the descriptors that stale ones can hold


class NodeInfo(Struct, frozen=True):
    """What a node publishes about itself, under `cards/ID` in the store."""

    node: str
    pid: int
    liveness_port: Address | None = field(name="bell")  # its name in the store
    hosts_store: bool
    responder: Address | None = None


@dataclass(frozen=True)
class Loss:
    """A watched node that has been found dead or silent."""

    id: str
    info: NodeInfo | None
    detail: str
    silent_for: float  # seconds
    trained_on: bool = False  # its workers were seen to go on after its agent fell silent
    succeeded: bool = False  # and they have all exited with code 0


@dataclass
class _Peer:
    """What this node knows of one node that it watches."""

    info: NodeInfo | None = None
    beats: int = -1
    silent_for: float = 0.0  # seconds
    dialled: bool = False
    connection: socket.socket | None = None
    silent: SilentPeer | None = None

    def stop_asking(self) -> None:
        if self.silent:
            self.silent.close()
        self.silent = None

    def disconnect(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None
        self.stop_asking()


def _readable(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


class LivenessPort:
    """A port that watchers stay connected to, so that they notice at once when this process dies.

    Nothing is ever read or sent on it. It exists to be closed by the kernel.
    """

    def __init__(self, host: str, ports: Ports = ANY_PORTS) -> None:
        self._connections: list[socket.socket] = []
        self._listener: socket.socket | None = None
        self.address: tuple[str, int] | None = None
        with contextlib.suppress(OSError):
            self._listener = ports.listen(host)
            self._listener.setblocking(False)
            self.address = self._listener.getsockname()[:2]

    def accept_and_prune(self) -> None:
        """Accepts new connections, and closes those that the peer has closed and all but the newest."""
        with contextlib.suppress(OSError):
            while self._listener:
                self._connections.append(self._listener.accept()[0])
        for age, connection in enumerate(self._connections[::-1]):
            if age >= MAX_CONNECTIONS or _readable(connection):
                self._connections.remove(connection)
                connection.close()


class Liveness:
    """Sends this node's heartbeat and watches the next few nodes in the ring."""

    def __init__(
        self, records: Records, id: str, timing: Timing, port: LivenessPort, vitals: Vitals, one_host: bool
    ) -> None:
        self._records = records
        self._id = id
        self._timing = timing
        self._port = port
        self._vitals = vitals
        self._one_host = one_host
        self._peers: dict[str, _Peer] = {}
        self._last_beat = float("-inf")

    def check(
        self, ring: Collection[str], gone: Collection[str], round: int = 0, spare: bool = False
    ) -> list[Loss]:
        """Sends a heartbeat if one is due, and returns the watched nodes that are now found lost.

        A silent node is asked after its workers of `round`. With `spare`, it is not lost while they go on.
        """
        order = sorted(ring, key=lambda id: (id <= self._id, id))
        # A silent node watches nobody, so its watchers look further.
        count = (WATCHED << min(len(gone), 6)) + sum(bool(peer.silent) for peer in self._peers.values())
        watched = [id for id in order if id != self._id and id not in gone][:count]
        for id in self._peers.keys() - set(watched):
            self._peers.pop(id).disconnect()
        now = time.monotonic()
        beat = now - self._last_beat >= self._timing.beat
        # Time in which this node was itself frozen or cut off does not count as its peers' silence.
        elapsed = min(now - self._last_beat, 2 * max(self._timing.beat, self._timing.idle_poll))
        if beat:
            self._last_beat = now
            self._records.add(f"beats/{self._id}", 1)
            self._port.accept_and_prune()
        losses = []
        for id in watched:
            peer = self._peers.setdefault(id, _Peer())
            if beat:
                beats = self._records.add(f"beats/{id}", 0)
                peer.silent_for = peer.silent_for + elapsed if beats == peer.beats else 0.0
                peer.beats = beats
            if self._refuses(id, peer):
                losses.append(Loss(id, peer.info, "its agent's process is gone", 0.0))
            elif loss := self._judge_silence(id, peer, round, spare):
                losses.append(loss)
        for loss in losses:
            self._peers.pop(loss.id).disconnect()
        return losses

    def _judge_silence(self, id: str, peer: _Peer, round: int, spare: bool) -> Loss | None:
        """Returns a loss if the peer has been silent for too long and is not spared."""
        if peer.silent_for < ASK_AFTER * self._timing.silence:
            peer.stop_asking()
            return None
        if round and peer.info:
            peer.silent = peer.silent or SilentPeer(peer.info.responder, round, self._vitals, self._timing)
            peer.silent.update(peer.info.node, peer.silent_for)
            if spare and peer.silent.workers.alive:
                return None
        if peer.silent_for < self._timing.silence:
            return None
        loss = Loss(id, peer.info, f"no heartbeat for {peer.silent_for:.0f} s", peer.silent_for)
        if not peer.silent:
            return loss
        return replace(
            loss, trained_on=peer.silent.workers.trained_on, succeeded=peer.silent.workers.succeeded
        )

    def _refuses(self, id: str, peer: _Peer) -> bool:
        """Whether the peer's liveness port shows that its process is gone. Reconnects to it if needed."""
        was_open = peer.connection is not None
        if peer.dialled and not (peer.connection and _readable(peer.connection)):
            return False
        peer.disconnect()
        peer.info = peer.info or self._records.get(f"cards/{id}", NodeInfo)
        peer.dialled = True
        if not peer.info or not peer.info.liveness_port:
            return False
        try:
            peer.connection = socket.create_connection(peer.info.liveness_port, timeout=0.2)
        except (ConnectionRefusedError, ConnectionResetError):
            return was_open or self._one_host  # a port that never answered may be behind a firewall
        except OSError:
            pass
        return False
