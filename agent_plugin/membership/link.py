"""One connection to the rendezvous store, and the thread that keeps in touch through it."""

import contextlib
import os
import threading
import time

from torch.distributed.elastic.rendezvous import RendezvousError

from agent_plugin.membership.backends import Seats
from agent_plugin.membership.connect import Connection
from agent_plugin.membership.decision import Cause
from agent_plugin.membership.liveness import Card, Doorbell, Liveness, Loss
from agent_plugin.membership.records import STORE_ERRORS, Records
from agent_plugin.membership.session import Session
from agent_plugin.membership.timing import Timing
from agent_plugin.membership.vitals import Vitals
from elasticboard.events import NodeLost
from elasticboard.log import Recorder

NEWCOMERS_EVERY = 0.2  # seconds; only group rank 0 looks


class Link:
    def __init__(
        self,
        connection: Connection,
        run_id: str,
        timing: Timing,
        bell: Doorbell,
        vitals: Vitals,
        one_host: bool,
        recorder: Recorder,
    ) -> None:
        self.backend = connection.backend
        self.is_host = connection.is_host
        self.records = Records(self.backend.store, f"elasticboard.{run_id}")
        self.session: Session | None = None
        self.others: frozenset[str] = frozenset()  # who is watched between rounds
        self.dead: set[str] = set()  # found between rounds, until the rendezvous has evicted them
        self.broken = ""
        self.heard = time.monotonic()
        self._timing = timing
        self._recorder = recorder
        self._liveness = Liveness(self.records, self.backend.id, timing, bell, vitals, one_host)
        self._lost: set[str] = set()  # in this session
        self._retired: set[str] = set()
        self._looked = 0.0
        self._wake = threading.Event()
        self._closed = False
        card = Card(recorder.node, os.getpid(), bell.address, self.is_host, vitals.address)
        self.records.put(f"cards/{self.backend.id}", card)
        threading.Thread(target=self._run, name="elasticboard-link", daemon=True).start()

    def open_session(self, seats: Seats) -> Session:
        self._lost, self._retired, self.dead = set(), set(), set()
        self.session = Session(self.records, seats, self.backend.id, self._recorder.node, self._wake)
        return self.session

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self.backend.abandon()

    def _run(self) -> None:
        while not self._closed:
            session = self.session
            self._wake.clear()
            try:
                self._step(session)
            except STORE_ERRORS:
                self.broken = "the connection to it broke"
                return
            except Exception as error:  # the agent must learn that nobody watches any more
                self.broken = f"{type(error).__name__}: {error}"
                raise
            if session and self.is_host and time.monotonic() - self.heard > self._timing.silence:
                session.host_was_stopped = True
            self.heard = time.monotonic()
            urgent = session and session.cause and not session.decision
            self._wake.wait(self._timing.poll if urgent else self._timing.idle_poll)
        with contextlib.suppress(*STORE_ERRORS, RendezvousError):
            self._tell_woken_host()

    def _tell_woken_host(self) -> None:
        """The store answers again, after this node has ended the round without its host.

        The host would otherwise wait for this node's heartbeat, and then blame it.
        """
        session = self.session
        if (
            session
            and (decision := session.decision)
            and decision.alone
            and decision.gone
            and not self.is_host
        ):
            session.records.propose("decision", decision)
            session.records.propose("cause", Cause(decision.reason, decision.detail))
            self.backend.retire(session.seats, ())

    def _step(self, session: Session | None) -> None:
        if session:
            session.poll()
        if not session or session.decision:
            self.dead.update(loss.id for loss in self._liveness.look(self.others, set(self.dead)))
            return
        # A node that died with its work done is missed only if the round has to be repeated.
        gone = self._lost if session.cause else self._lost | self._retired
        round = session.roster.round if session.roster else 0
        for loss in self._liveness.look(session.seats.ids, gone, round, spare=session.training):
            self._on_loss(session, loss)
        due = time.monotonic() - self._looked >= max(NEWCOMERS_EVERY, self._timing.poll)
        if session.rank == 0 and session.roster and not session.cause and due:
            self._looked = time.monotonic()
            if (ids := self.backend.newcomers(session.seats)) and not session.anyone_finished:
                cards = self.records.get_all([f"cards/{id}" for id in ids[:4]], Card) or []
                names = ", ".join(card.node for card in cards) or "a node"
                session.end(Cause("node_joined", f"{names} joined"))

    def _on_loss(self, session: Session, loss: Loss) -> None:
        if session.lose(loss) and loss.card:
            self._recorder.emit(
                NodeLost(loss.card.node, loss.card.pid, loss.detail, round(loss.silent_for, 1))
            )
        (self._lost if session.cause else self._retired).add(loss.id)
