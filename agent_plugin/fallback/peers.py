"""Asks the other nodes of a round for the records that the log lacks."""

import queue
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from agent_plugin.fallback.relay import Answer, Contact, fetch
from elasticboard.events import Record
from elasticboard.log import JobClock
from elasticboard.log.recent import RECENT_EVENTS, ROUNDS_KEPT, RecentRecords
from elasticboard.state import Job

LATE_AFTER = 1.6  # seconds without a record in the log; pulses come every second
ASKED_AT_ONCE = 16  # nodes; each takes a thread and a descriptor
ANSWERS_WITHIN = 0.5  # seconds that one look waits for them; later ones serve the next look
EVENTS_IN_ALL = 100_000  # of all other nodes together
EVENTS_AT_LEAST = 50  # of each
CLOCKS_AGREE_WITHIN = 1.0  # seconds; a smaller difference may be the answer's delay


@dataclass
class _Peer:
    """One other agent, and what it has sent."""

    name: str
    contact: Contact
    records: RecentRecords
    seq: int = 0  # of the last record that it has sent
    behind: float = float("inf")  # seconds by which its clock is behind; the least in any answer
    asking: bool = False
    answers: bool = True  # it did the last time, so it is worth waiting for

    def on_our_clock(self) -> list[Record]:
        """Returns the peer's records with their times moved to this node's clock.

        Nodes agree on the job's clock through the log, so they may disagree while the log fails.
        """
        records = self.records.after(0)
        if abs(self.behind) <= CLOCKS_AGREE_WITHIN:
            return records
        return [replace(item, time=item.time + round(self.behind, 1)) for item in records]


class Peers:
    """Fetches the other nodes' records from their relays, and keeps them."""

    def __init__(self, clock: JobClock) -> None:
        self._clock = clock
        self._rounds: dict[int, list[_Peer]] = {}
        self._began = 0.0  # the latest round
        self._questions: queue.SimpleQueue[tuple[_Peer, float]] = queue.SimpleQueue()
        self._threads = 0
        self._changed = threading.Condition()

    def begin_round(self, round: int, contacts: Mapping[str, Contact]) -> None:
        """Takes note of a round's other nodes, by their names."""
        limit = max(EVENTS_AT_LEAST, min(RECENT_EVENTS, EVENTS_IN_ALL // max(1, len(contacts))))
        with self._changed:
            known = self._all()
            others = [
                known.get(contact) or _Peer(name, contact, RecentRecords(limit))
                for name, contact in contacts.items()
            ]
            kept = {number: peers for number, peers in self._rounds.items() if number > round - ROUNDS_KEPT}
            self._rounds, self._began = kept | {round: others}, self._clock.now()

    def _all(self) -> dict[Contact, _Peer]:
        return {peer.contact: peer for peers in self._rounds.values() for peer in peers}

    def ask(self, logged: Job, read_at: float, ended_round: int | None = None) -> None:
        """Fetches the records of the nodes that the log had not heard from lately when it was read.

        For the verdict on a round that has ended, it asks those whose end of it the log lacks.
        """
        with self._changed:
            number = ended_round or max(self._rounds, default=0)
            round = next((item for item in reversed(logged.rounds) if item.number == number), None)
            awaited = []
            for peer in self._rounds.get(number, ()):
                state = logged.nodes.get(peer.name)
                heard = state.heard if state else 0.0
                if ended_round:
                    lacking = not round or peer.name not in round.endings
                else:
                    lacking = max(heard, self._began) < read_at - LATE_AFTER
                if lacking:
                    self._ask(peer, heard)
                if lacking and peer.answers:
                    awaited.append(peer)
            if not self._changed.wait_for(lambda: not any(peer.asking for peer in awaited), ANSWERS_WITHIN):
                for peer in awaited:
                    peer.answers = peer.answers and not peer.asking

    def _ask(self, peer: _Peer, since: float) -> None:
        if not peer.asking:
            peer.asking = True
            self._questions.put((peer, since))
            if self._threads < ASKED_AT_ONCE:
                self._threads += 1
                threading.Thread(target=self._run, name="elasticboard-peers", daemon=True).start()

    def _run(self) -> None:
        while True:
            peer, since = self._questions.get()
            answer = fetch(peer.contact, peer.seq, since)
            with self._changed:
                if answer:
                    self._take(peer, answer)
                peer.asking, peer.answers = False, answer is not None
                self._changed.notify_all()

    def _take(self, peer: _Peer, answer: Answer) -> None:
        our_time = self._clock.now() - (time.monotonic() - answer.received)
        peer.behind = min(peer.behind, our_time - answer.its_time)
        for record in answer.records:
            peer.records.add(record)
            peer.seq = max(peer.seq, record.seq)

    def records(self) -> list[Record]:
        """Returns what the other nodes have sent."""
        with self._changed:
            return [record for peer in self._all().values() if peer.seq for record in peer.on_our_clock()]
