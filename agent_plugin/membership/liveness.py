"""Which nodes are alive, without comparing anybody's clocks.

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

from msgspec import Struct

from agent_plugin.membership.records import Records
from agent_plugin.membership.timing import Timing
from agent_plugin.membership.vitals import ASK_AFTER, Address, SilentPeer, Vitals

WATCHED = 2  # successors; doubles with each loss, so that a whole rack is found in a few time-outs


class Card(Struct, frozen=True):
    node: str
    pid: int
    bell: tuple[str, int] | None
    hosts_store: bool
    responder: Address | None = None


@dataclass(frozen=True)
class Loss:
    id: str
    card: Card | None
    detail: str
    silent_for: float
    trained_on: bool = False  # its workers were seen to go on after its agent fell silent
    succeeded: bool = False  # and they have all exited with code 0


@dataclass
class _Peer:
    card: Card | None = None
    beats: int = -1
    silent_for: float = 0.0
    rung: bool = False
    line: socket.socket | None = None
    silent: SilentPeer | None = None

    def stop_asking(self) -> None:
        if self.silent:
            self.silent.close()
        self.silent = None

    def hang_up(self) -> None:
        if self.line:
            self.line.close()
        self.line = None
        self.stop_asking()


def _readable(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


class Doorbell:
    """A port on which nothing is ever read or sent. It exists to be closed by the kernel."""

    def __init__(self, host: str) -> None:
        self._callers: list[socket.socket] = []
        self._listener: socket.socket | None = None
        self.address: tuple[str, int] | None = None
        with contextlib.suppress(OSError):
            family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(address[:2], family=family)
            self._listener.setblocking(False)
            self.address = self._listener.getsockname()[:2]

    def tend(self) -> None:
        with contextlib.suppress(OSError):
            while self._listener:
                self._callers.append(self._listener.accept()[0])
        for caller in [
            caller for index, caller in enumerate(reversed(self._callers)) if index > 63 or _readable(caller)
        ]:
            self._callers.remove(caller)
            caller.close()


class Liveness:
    def __init__(
        self, records: Records, id: str, timing: Timing, bell: Doorbell, vitals: Vitals, one_host: bool
    ) -> None:
        self._records = records
        self._id = id
        self._timing = timing
        self._bell = bell
        self._vitals = vitals
        self._one_host = one_host
        self._peers: dict[str, _Peer] = {}
        self._beaten = float("-inf")

    def look(
        self, ring: Collection[str], gone: Collection[str], round: int = 0, spare: bool = False
    ) -> list[Loss]:
        """Beat, and name the watched nodes that are found lost by this look.

        A silent node is asked after its workers of `round`. With `spare`, it is not lost while they go on.
        """
        order = sorted(ring, key=lambda id: (id <= self._id, id))
        # A silent node watches nobody, so its watchers look further.
        count = (WATCHED << min(len(gone), 6)) + sum(bool(peer.silent) for peer in self._peers.values())
        watched = [id for id in order if id != self._id and id not in gone][:count]
        for id in self._peers.keys() - set(watched):
            self._peers.pop(id).hang_up()
        now = time.monotonic()
        beat = now - self._beaten >= self._timing.beat
        # Time in which this node could not look, being frozen or cut off itself, is not held against others.
        elapsed = min(now - self._beaten, 2 * max(self._timing.beat, self._timing.idle_poll))
        if beat:
            self._beaten = now
            self._records.add(f"beats/{self._id}", 1)
            self._bell.tend()
        losses = []
        for id in watched:
            peer = self._peers.setdefault(id, _Peer())
            if beat:
                beats = self._records.add(f"beats/{id}", 0)
                peer.silent_for = peer.silent_for + elapsed if beats == peer.beats else 0.0
                peer.beats = beats
            if self._refuses(id, peer):
                losses.append(Loss(id, peer.card, "its agent's process is gone", 0.0))
            elif loss := self._judge_silence(id, peer, round, spare):
                losses.append(loss)
        for loss in losses:
            self._peers.pop(loss.id).hang_up()
        return losses

    def _judge_silence(self, id: str, peer: _Peer, round: int, spare: bool) -> Loss | None:
        if peer.silent_for < ASK_AFTER * self._timing.silence:
            peer.stop_asking()
            return None
        if round and peer.card:
            peer.silent = peer.silent or SilentPeer(peer.card.responder, round, self._vitals, self._timing)
            peer.silent.look(peer.card.node, peer.silent_for)
            if spare and peer.silent.reprieve.holds:
                return None
        if peer.silent_for < self._timing.silence:
            return None
        loss = Loss(id, peer.card, f"no heartbeat for {peer.silent_for:.0f} s", peer.silent_for)
        if not peer.silent:
            return loss
        return replace(
            loss, trained_on=peer.silent.reprieve.trained_on, succeeded=peer.silent.reprieve.succeeded
        )

    def _refuses(self, id: str, peer: _Peer) -> bool:
        was_open = peer.line is not None
        if peer.rung and not (peer.line and _readable(peer.line)):
            return False
        peer.hang_up()
        peer.card = peer.card or self._records.get(f"cards/{id}", Card)
        peer.rung = True
        if not peer.card or not peer.card.bell:
            return False
        try:
            peer.line = socket.create_connection(peer.card.bell, timeout=0.2)
        except (ConnectionRefusedError, ConnectionResetError):
            return was_open or self._one_host  # a port that never answered may be behind a firewall
        except OSError:
            pass
        return False
