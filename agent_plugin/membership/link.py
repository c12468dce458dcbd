"""Holds one connection to the rendezvous store, and runs the thread that uses it."""

import contextlib
import os
import threading
import time

from torch.distributed.elastic.rendezvous import RendezvousError

from agent_plugin.membership.backends import Assignment
from agent_plugin.membership.connect import Connection
from agent_plugin.membership.decision import Cause
from agent_plugin.membership.liveness import Liveness, LivenessPort, Loss, NodeInfo
from agent_plugin.membership.records import STORE_ERRORS, Records
from agent_plugin.membership.session import Session
from agent_plugin.membership.standing import Standing
from agent_plugin.membership.timing import Timing
from agent_plugin.membership.vitals import Vitals
from elasticboard.events import NodeLost
from elasticboard.log import Recorder

NEWCOMERS_EVERY = 0.2  # seconds between checks for new nodes, which only group rank 0 makes


class Link:
    """Runs the thread that sends heartbeats, finds lost and new nodes, and does the session's store calls."""

    def __init__(
        self,
        connection: Connection,
        run_id: str,
        timing: Timing,
        port: LivenessPort,
        vitals: Vitals,
        standing: Standing,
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
        self.last_answer = time.monotonic()
        self._timing = timing
        self._standing = standing
        self._reviewed = 0.0
        self._reviewed_fault = False
        self._recorder = recorder
        self._liveness = Liveness(self.records, self.backend.id, timing, port, vitals, one_host)
        self._lost: set[str] = set()  # in this session
        self._retired: set[str] = set()
        self._newcomers_checked = 0.0
        self._wake = threading.Event()
        self._closed = False
        info = NodeInfo(recorder.node, os.getpid(), port.address, self.is_host, vitals.address)
        self.records.put(f"cards/{self.backend.id}", info)
        threading.Thread(target=self._run, name="elasticboard-link", daemon=True).start()

    def open_session(self, assignment: Assignment) -> Session:
        """Starts this node's part in a round that has just formed."""
        self._lost, self._retired, self.dead = set(), set(), set()
        self.session = Session(self.records, assignment, self._standing, self._wake)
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
            except Exception as error:  # the agent must learn that this thread has stopped watching its peers
                self.broken = f"{type(error).__name__}: {error}"
                raise
            if session and self.is_host and time.monotonic() - self.last_answer > self._timing.silence:
                session.host_was_stopped = True
            self.last_answer = time.monotonic()
            urgent = session and session.cause and not session.decision
            self._wake.wait(self._timing.poll if urgent else self._timing.idle_poll)
        with contextlib.suppress(*STORE_ERRORS, RendezvousError):
            self._inform_woken_host()

    def _inform_woken_host(self) -> None:
        """Posts the decision that this node made without the store's host, once that answers again.

        The host would otherwise wait for this node's heartbeat, and then blame it.
        """
        session = self.session
        decision = session.decision if session else None
        if session and decision and decision.alone and decision.gone and not self.is_host:
            session.records.propose("decision", decision)
            session.records.propose("cause", Cause(decision.reason, decision.detail))
            self.backend.retire(session.assignment, ())

    def _step(self, session: Session | None) -> None:
        """Does the session's queued work, and checks for lost and new nodes."""
        if session:
            session.poll()
        if not session or session.decision:
            self.dead.update(loss.id for loss in self._liveness.check(self.others, set(self.dead)))
            return
        # A node that died with its work done is missed only if the round has to be repeated.
        gone = self._lost if session.cause else self._lost | self._retired
        round = session.roster.round if session.roster else 0
        for loss in self._liveness.check(session.assignment.ids, gone, round, spare=session.training):
            self._on_loss(session, loss)
        if session.training and not session.finished:
            self._review_standing(session)
        due = time.monotonic() - self._newcomers_checked >= max(NEWCOMERS_EVERY, self._timing.poll)
        if session.rank == 0 and session.roster and not session.cause and due:
            self._newcomers_checked = time.monotonic()
            if (ids := self.backend.newcomers(session.assignment)) and not session.anyone_finished:
                infos = self.records.get_all([f"cards/{id}" for id in ids[:4]], NodeInfo) or []
                names = ", ".join(info.node for info in infos) or "a node"
                session.end(Cause("node_joined", f"{names} joined"))

    def _review_standing(self, session: Session) -> None:
        """Checks whether this node is to be excluded: at once on a new fault, and otherwise periodically."""
        has_fault = self._standing.fault is not None
        if has_fault != self._reviewed_fault or time.monotonic() - self._reviewed > self._timing.review:
            self._standing.review(set(session.assignment.ids) - self._retired)
            self._reviewed, self._reviewed_fault = time.monotonic(), has_fault
            if self._standing.exclusion:
                session.changed.set()

    def _on_loss(self, session: Session, loss: Loss) -> None:
        if session.report_loss(loss) and loss.info:
            self._recorder.emit(
                NodeLost(loss.info.node, loss.info.pid, loss.detail, round(loss.silent_for, 1))
            )
        if session.cause:
            self._lost.add(loss.id)
        else:
            self._retired.add(loss.id)
