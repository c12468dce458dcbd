"""Implements torch's rendezvous handler, which takes this node from one round to the next."""

import os
import time
from collections.abc import Callable, Collection
from typing import cast

from torch.distributed import Store
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)

from agent_plugin.fallback.relay import Relay
from agent_plugin.membership import leaving, roster
from agent_plugin.membership.backends import Assignment
from agent_plugin.membership.connect import (
    StoreUnreachable,
    store_address,
)
from agent_plugin.membership.decision import Budget, Cause, decide
from agent_plugin.membership.interruptible import STEP, call_interruptibly, try_within
from agent_plugin.membership.leaving import LINGER
from agent_plugin.membership.ledger import Fault
from agent_plugin.membership.link import Link
from agent_plugin.membership.link_opener import LinkOpener
from agent_plugin.membership.outage import Outage
from agent_plugin.membership.records import STORE_ERRORS
from agent_plugin.membership.session import RoundOver, RoundStore, Session
from agent_plugin.membership.standby import Standby
from agent_plugin.membership.standing import Standing
from agent_plugin.membership.timing import Timing, tune
from agent_plugin.membership.vitals import Vitals
from agent_plugin.membership.wait_reporter import PRINT_AFTER, WaitReporter
from agent_plugin.membership.worker_master import WorkerMaster
from agent_plugin.startup.identity import JobIdentity
from agent_plugin.startup.ports import Ports
from elasticboard.events import JobEnded, RendezvousWaiting
from elasticboard.events.text import format_duration
from elasticboard.log import Recorder
from elasticboard.system.stopwatch import Stopwatch


class JobOver(Exception):
    """The job ended while this node was outside any round."""

    def __init__(self, end: JobEnded) -> None:
        self.end = end


class _StoreLost(Exception):
    """The rendezvous store has broken, gone silent or announced that it is closing."""


class Membership(RendezvousHandler):
    """Takes this node through rendezvous after rendezvous, and reconnects when the store is lost."""

    def __init__(
        self,
        params: RendezvousParameters,
        max_restarts: int,
        recorder: Recorder,
        identity: JobIdentity,
        vitals: Vitals,
        standing: Standing,
        port_range: range | None = None,
    ) -> None:
        self._params = params
        self._timing = tune(params)
        # A node that a scheduler ends is submitted again, so its loss is free also at a fixed size.
        is_elastic = params.min_nodes < params.max_nodes or bool(self._timing.queue)
        self._budget = Budget(max_restarts, 0, params.backend != "static" and is_elastic)
        self._recorder = recorder
        self._identity = identity
        self.vitals = vitals
        self._relay = Relay(recorder)
        self.standing = standing
        self._standby: Standby | None = None
        address = store_address(params)
        ports = Ports(port_range, reserved=address[1] if address else None)
        self._opener = LinkOpener(params, self._timing, ports, vitals, self._relay, standing, recorder)
        self._master = WorkerMaster(params, address, ports)
        self._link: Link | None = None
        self._history: roster.History | None = None
        self._saw_job_run = False  # it has seen a round of the job without being in one
        # The nodes that the next round waits for: their ids, or only their number once the store was lost.
        self._expected: Collection[str] | int = ()
        self._wait = WaitReporter(recorder)
        self._outage = Outage(self._timing, vitals, recorder)
        self._may_host = True
        self._cancelled = False
        self.session: Session | None = None
        self.parked = False  # it is to stay out of every round; any thread may set this
        self.unparked = 0.0  # when it last stopped being parked or excluded, on the monotonic clock

    # The agent's own thread.

    def join(self, rendezvous: Callable[[], None], check: Callable[[], None]) -> None:
        """Runs torch's `rendezvous`, which calls `next_rendezvous`, until it gives a round or raises
        RoundOver.

        `check` is called meanwhile, and gives up by raising.
        """
        self._wait = WaitReporter(self._recorder)

        def check_all() -> None:
            check()
            if reason := self._outage.check(self._link):
                raise _StoreLost(reason)
            if not self._link and self._wait.waited > self._timing.join + 5:
                raise RendezvousTimeoutError(f"The rendezvous host {self._params.endpoint} does not answer.")

        while True:
            try:
                return call_interruptibly(rendezvous, check_all)
            except (_StoreLost, *STORE_ERRORS):
                # One that never trained must not start the job anew on a store of its own.
                self._may_host &= bool(self._history and self._history.round)
                self._drop_link()

    def _drop_link(self) -> None:
        if link := self._link:
            if self.session:
                self.session.conclude(decide(Cause("node_lost"), [], None))  # ends waits in a stray thread
            self._link, self.session, self._outage.lasted = None, None, 0.0
            self._expected = self._expected if isinstance(self._expected, int) else len(self._expected)
            self._wait = WaitReporter(self._recorder)
            link.close()

    def check_store(self, session: Session) -> None:
        """Ends the round if the store is lost.

        Reports cannot be collected then, so every survivor comes to the same decision alone.
        """
        link = self._link
        if session.decision or not link:
            return
        trouble = self._outage.check(link)
        self._outage.watch_host(session)
        if trouble and (decision := self._outage.decide_alone(session, trouble, bool(link.broken))):
            session.conclude(decision)
            self.remember(session)
            self._drop_link()

    def remember(self, session: Session) -> None:
        """Keeps the restart count and the surviving nodes of a round that has ended, for the next one."""
        if (decision := session.decision) and self._history and (self.session is session):
            restarts = max(self._history.restarts, decision.restarts)
            self._history = roster.History(self._history.job, self._history.round, restarts)
            self._expected = {
                id for rank, id in enumerate(session.assignment.ids) if rank not in decision.gone
            }

    def agree_on_end(self, end: JobEnded, speaker: bool) -> JobEnded:
        """Returns the reason for the job's end that all nodes log. The `speaker` node proposes it first."""
        return leaving.agree_on_end(link, end, speaker, self._timing) if (link := self._link) else end

    @property
    def timing(self) -> Timing:
        return self._timing

    def dead_among(self, session: Session, members: Collection[int]) -> set[int]:
        """Watches these nodes of a round that has ended, by group rank, and returns those found dead."""
        if not (link := self._link) or self.session is not session:
            return set()
        ids = session.assignment.ids
        link.others = frozenset(ids[rank] for rank in members)
        return {rank for rank in members if ids[rank] in link.dead}

    @property
    def hosts_store(self) -> bool:
        return bool(self._link and self._link.is_host)

    @property
    def is_spare(self) -> bool:
        """Whether this node waits because the job already has its maximum of nodes."""
        return not self.session and bool(self._wait.latest and self._wait.latest.awaiting == "vacancy")

    def exclude(self, node: str, detail: str) -> bool | None:
        """Excludes a node on command, from any thread.

        Returns False if that would leave too few, and None if the store does not answer.
        """

        def exclude() -> bool:
            if node != self.standing.agent.node:
                self.standing.exclude_other(node, detail)
                return True
            why = f"{detail}, after {fault.detail}" if (fault := self.standing.fault) else detail
            return self.standing.exclude_self(Fault(self.standing.agent, "command", why), self._members)

        return try_within(exclude, LINGER) if self._link else None

    def readmit(self, node: str) -> bool:
        """Readmits a node on command, from any thread, and returns whether the store has answered."""

        def readmit() -> bool:
            self.standing.readmit(node)
            return True

        return bool(self._link and try_within(readmit, LINGER))

    @property
    def _members(self) -> Collection[str]:
        """The nodes of this round, or those that have survived the last. It may call the store."""
        if (session := self.session) and not session.decision:
            return session.assignment.ids
        if self.is_spare and (link := self._link):
            return link.backend.members()
        return () if isinstance(self._expected, int) else self._expected

    def announce_closing(self) -> None:
        """Tells the other nodes that this one is about to leave, if it hosts the store.

        A round formed on that store would be left without one.
        """
        if (link := self._link) and link.is_host:
            leaving.announce_closing(link)

    def depart(self, close: bool) -> None:
        """Leaves the rendezvous for good.

        `close` closes it for all nodes, which only the end of the job does.
        """
        self._cancelled = True
        if (link := self._link) and not link.broken:
            leaving.leave(link, self.session, close, self._timing)

    # The thread that `join` starts.

    def next_rendezvous(self) -> RendezvousInfo:
        """Leaves the last round, waits for the next to form, and agrees with its members on their details."""
        link = self._link or self._connect()
        previous, self.session = self.session, None
        if previous:
            gone = previous.decision.gone if previous.decision else ()
            link.backend.retire(previous.assignment, [previous.assignment.ids[rank] for rank in gone])
        self.session = session = link.open_session(self._swap_suspect(link, self._wait_for_assignment(link)))
        if exclusion := self.standing.exclusion:  # it has learned that only while the round formed
            session.end(Cause("node_excluded", f"{session.node} was excluded: {exclusion.detail}"))
            raise RoundOver
        store = RoundStore(session, self._timing.poll)
        history = self._history or roster.History(self._identity.proposal())
        me = roster.Member(
            self._recorder.node, os.getpid(), link.is_host, history, self.vitals.address, self._relay.contact
        )
        agreed = session.roster = roster.exchange(
            session, store, link.records, me, self._budget, self._master.open
        )
        if link is not self._link:
            raise RoundOver
        self._history = roster.History(agreed.job, agreed.round, agreed.budget.spent)
        self._identity.settle(agreed.job, final=True)
        self._may_host, self._outage.was_frozen = True, False
        master = RendezvousStoreInfo(agreed.master_addr, agreed.master_port)
        return RendezvousInfo(cast(Store, store), session.rank, len(agreed.nodes), master)

    def _swap_suspect(self, link: Link, assignment: Assignment) -> Assignment:
        """Returns the assignment with a suspected node at another group rank. The first proposal wins."""
        swap = self.standing.swap_for(assignment.ids)
        first, second = link.records.propose(f"epoch/{assignment.epoch}/swap", list(swap or (0, 0)))
        return assignment.swapped(first, second)

    def _connect(self) -> Link:
        """Returns a new link to the store, retrying until the time-out, and agrees on the job's id."""
        timeout = self._timing.silence if self._outage.was_frozen else self._timing.join
        stopwatch, delay = Stopwatch(), STEP
        if self._history:
            self._wait.report(RendezvousWaiting("store", self._params.endpoint, detail="it was lost"))
        while True:
            try:
                link = self._opener.open(self._may_host and not self._outage.was_frozen, bool(self._history))
                break
            except StoreUnreachable as reason:
                if self._cancelled or stopwatch.elapsed > timeout:
                    waited = format_duration(stopwatch.elapsed)
                    raise RendezvousTimeoutError(
                        f"Gave up after {waited} on the rendezvous host {self._params.endpoint}: {reason}."
                    ) from None
                self._wait.report(RendezvousWaiting("store", self._params.endpoint, detail=str(reason)))
                delay = min(2 * delay, max(0.5, self._timing.poll))
                time.sleep(delay)
        if (end := link.records.get("end", JobEnded)) and not self._history:
            link.close()
            if self._params.get("live_nodes_key"):  # its launcher has started it for this very job
                raise JobOver(end)
            raise RendezvousClosedError(
                f"The job with --rdzv-id={self._params.run_id} has ended. Use a new id."
            )
        self._history = self._history or roster.History(self._identity.proposal())
        self._adopt_job_id(roster.restore(link.records, self._history))
        self._standby = Standby(link.records, link.backend, self._timing, self._params.get("reserve_key"))
        self.standing.connect(link.records, self._standby, link.backend.id, link.is_host)
        self._link = link
        return link

    def _adopt_job_id(self, known: roster.History | None) -> None:
        """Logs under the store's id for the job, until this node has been in a round.

        The id in a store that has just been replaced is only its host's guess, until the members return.
        """
        if known and self._history and not self._history.round and (known.round or not self._saw_job_run):
            self._history, self._saw_job_run = roster.History(known.job), bool(known.round)
            self._identity.settle(known.job, final=False)

    def _wait_for_assignment(self, link: Link) -> Assignment:
        """Steps the rendezvous until it completes a round with this node in it."""
        waited, standing, standby = Stopwatch(), self.standing, self._standby
        assert standby
        reviewed, was_spare = float("-inf"), False
        while not self._cancelled and link is self._link:
            if leaving.is_closing(link):
                raise _StoreLost
            if time.monotonic() - reviewed > self._timing.review:
                self._review_standing()
                self._adopt_job_id(roster.history_in(link.records))
                reviewed = time.monotonic()
            if self.parked or standing.exclusion:
                self._wait_outside_rounds(link)
                waited = Stopwatch()
                continue
            self._evict_dead_nodes(link)
            deadline = time.monotonic() + self._timing.for_round - waited.elapsed
            try:
                step = link.backend.advance(deadline, self._expected, standby.holds_back)
            except (RendezvousClosedError, RendezvousGracefulExitError):
                if end := link.records.get("end", JobEnded):
                    if link.is_host:  # a spare; the members may still be reading how the job ended
                        time.sleep(LINGER)
                    raise JobOver(end) from None
                raise
            except RendezvousTimeoutError:
                if waited.elapsed < self._timing.for_round:  # it was suspended in that very call
                    continue
                state = self._wait.latest.describe() if self._wait.latest else "No round formed"
                raise RendezvousTimeoutError(
                    f"Gave up after {format_duration(self._timing.for_round)}. {state}."
                ) from None
            if isinstance(step, Assignment):
                return step
            link.others = step.others
            self._wait.report(step.event)
            if step.outside:
                standby.answer()
            if step.event.awaiting == "vacancy":
                waited = Stopwatch()
            elif was_spare:  # a place has come free, and the others wait for this node
                self._wait.restart()
            was_spare = step.event.awaiting == "vacancy"
            long_wait = self._wait.waited > PRINT_AFTER
            time.sleep(2 * self._timing.idle_poll if long_wait else self._timing.poll)
        raise RoundOver

    def _review_standing(self) -> None:
        self.standing.review(self._members if self.standing.fault else ())
        if not isinstance(self._expected, int):
            self._expected = set(self._expected) - self.standing.ledger.excluded_ids

    def _evict_dead_nodes(self, link: Link) -> None:
        if dead := set(link.dead):
            link.backend.evict(dead)
            link.dead -= dead
            if not isinstance(self._expected, int):
                self._expected = set(self._expected) - dead

    def _wait_outside_rounds(self, link: Link) -> None:
        """Stays out of every round while this node is parked or excluded.

        One that hosts the store goes on doing so.
        """
        link.backend.leave()
        leaving.announce_parking(link)
        self._may_host, alone = False, Stopwatch()
        while not self._cancelled and link is self._link:
            self.standing.refresh()
            self._adopt_job_id(roster.history_in(link.records))
            if exclusion := self.standing.exclusion:
                waiting = RendezvousWaiting("excluded", detail=exclusion.detail)
            elif self.parked:
                waiting = RendezvousWaiting("parked")
            else:
                break
            self._wait.report(waiting)
            if end := link.records.get("end", JobEnded):
                if link.is_host:
                    time.sleep(LINGER)
                raise JobOver(end)
            self._evict_dead_nodes(link)
            link.others = link.backend.everyone()
            if link.others:
                alone = Stopwatch()
            elif alone.elapsed > self._timing.join:
                waited = format_duration(self._timing.join)
                raise RendezvousTimeoutError(
                    f"Gave up while {waiting.awaiting}: the job has had no node for {waited}."
                )
            time.sleep(3 * self._timing.idle_poll)
        self._wait, self._expected, self.unparked = WaitReporter(self._recorder), (), time.monotonic()

    # The rest of torch's interface.

    @property
    def use_agent_store(self) -> bool:
        return self._master.is_hosted_by_agent

    def get_backend(self) -> str:
        return self._params.backend

    def get_run_id(self) -> str:
        return self._params.run_id

    def is_closed(self) -> bool:
        return self._cancelled

    def set_closed(self) -> None:
        self.depart(close=True)

    def num_nodes_waiting(self) -> int:
        return (
            len(self._link.backend.newcomers(self.session.assignment)) if self._link and self.session else 0
        )

    def shutdown(self) -> bool:
        """Does nothing: the agent has already left through `depart`. torch's launcher would close the
        rendezvous for everyone here.
        """
        return True
