"""Takes one node through one round, from its group rank to the joint decision on how the round ends.

The first node with a reason posts it. Every node then posts a report, or is reported lost by a watcher, and
whoever posts the last report decides for all. The agent only queues tasks here and reads attributes; the
link's thread calls the store, since a call to a frozen store never returns.
"""

import queue
import threading
import time
from collections.abc import Callable

from msgspec import Struct

from agent_plugin.fallback.relay import Contact
from agent_plugin.membership.backends import Assignment
from agent_plugin.membership.decision import Budget, Cause, Decision, Report, decide
from agent_plugin.membership.judgement import Judgement
from agent_plugin.membership.liveness import Loss
from agent_plugin.membership.records import Records
from agent_plugin.membership.standing import Standing
from agent_plugin.membership.vitals import Address

REPORT_DEADLINE = 15.0  # seconds; then the link reports for an agent that is held up
RECOUNT_EVERY = 2.0  # seconds; covers a node that died between posting its report and counting it


class RoundOver(Exception):
    """The round ended before this node's workers could start."""


class Roster(Struct, frozen=True):
    """What group rank 0 tells all members."""

    job: str
    round: int
    budget: Budget
    nodes: list[str]
    pids: list[int]
    store_host: int | None  # its group rank, if a member hosts the rendezvous
    master_addr: str
    master_port: int
    store_responder: Address | None = None  # that member's
    relays: tuple[Contact | None, ...] = ()  # where each member serves its recent records

    def relays_without(self, rank: int) -> dict[str, Contact]:
        """Returns the relays of the other members, by their names."""
        relays = enumerate(self.relays)
        return {self.nodes[other]: relay for other, relay in relays if relay and other != rank}


class Session:
    """This node's view of one round, shared by the agent and the link's thread."""

    def __init__(
        self, records: Records, assignment: Assignment, standing: Standing, wake: threading.Event
    ) -> None:
        self.records = records.under(f"epoch/{assignment.epoch}")
        self.job_records = records  # these outlast the round
        self.assignment = assignment
        self.rank = assignment.ids.index(standing.agent.id)
        self.node = standing.agent.node
        self._standing = standing
        self.roster: Roster | None = None
        self.cause: Cause | None = None
        self.decision: Decision | None = None
        self.own_report: Report | None = None
        self.noticed = 0.0
        self.finished = False
        self.host_was_stopped = False  # this node hosts the store, and the others may have given up on it
        self.changed = threading.Event()
        self._wake = wake
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._recounted = 0.0

    @property
    def training(self) -> bool:
        """Whether the round has begun, and nobody has a reason to end it."""
        return bool(self.roster) and not self.cause

    # For the agent, from any thread.

    def end(self, cause: Cause) -> None:
        """Proposes a reason to end the round. The first that any node proposes wins."""
        self._enqueue(lambda: self.records.propose("cause", cause))
        self._learn(cause)

    def report(self, report: Report) -> None:
        """Posts this node's report, once."""
        if not self.own_report:
            self.own_report = report
            self._enqueue(lambda: self._post_report(self.rank, report))

    def finish(self) -> None:
        """Announces that this node's workers have all succeeded."""
        self.finished = True
        self._enqueue(lambda: self._count_finished(self.rank))

    def _enqueue(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)
        self._wake.set()

    def _learn(self, cause: Cause) -> None:
        if not self.cause:
            self.noticed, self.cause = time.monotonic(), cause
            self.changed.set()

    def conclude(self, decision: Decision) -> None:
        """Records the decision, unless there is one already, and wakes the agent."""
        self._learn(Cause(decision.reason, decision.detail))
        self.decision = self.decision or decision
        self.changed.set()

    # For the link's thread.

    def poll(self) -> None:
        """Runs the queued tasks, and reads the round's cause and decision from the store."""
        while not self._tasks.empty():
            self._tasks.get()()
        if self.decision:
            return
        if not self.cause and (cause := self.records.get("cause", Cause)):
            self._learn(cause)
        if not self.cause:
            return
        now = time.monotonic()
        if now - self.noticed > REPORT_DEADLINE:
            self.report(self._standing.complete(Report(self.node)))
        if now - max(self._recounted, self.noticed) > max(RECOUNT_EVERY, len(self.assignment.ids) / 100):
            self._recounted = now
            self._decide()
        if decision := self.records.get("decision", Decision):
            if roster := self.roster or self.records.get("roster", Roster):
                self._standing.enter(roster.round, decision.judgement)
            if decision.excluded:
                self._standing.refresh()
            self.records.add("informed", 1)
            self.conclude(decision)

    @property
    def anyone_finished(self) -> bool:
        return self.records.add("finished", 0) > 0

    def report_loss(self, loss: Loss) -> bool:
        """Reports a lost node, and returns whether this watcher was the first to do so.

        A node whose work is done does not end the round.
        """
        rank = self.assignment.ids.index(loss.id)
        if not self.cause and loss.succeeded:
            self._count_finished(rank)
        if not self.cause and self.records.get(f"finished/{rank}", int) is not None:
            return False
        name = loss.info.node if loss.info else loss.id
        self._learn(self.records.propose("cause", Cause("node_lost", f"{name} was lost: {loss.detail}")))
        report = Report(name, "lost", loss.detail, witness=self.node, trained_on=loss.trained_on)
        return self._post_report(rank, report)

    def _count_finished(self, rank: int) -> None:
        """Counts a node once, whether it says so itself or its watchers do."""
        key = f"finished/{rank}"
        if self.records.get(key, int) is not None or self.records.propose(key, self.rank) != self.rank:
            return
        if self.records.add("finished", 1) == len(self.assignment.ids):
            cause = self.records.propose("cause", Cause("finished", demand="succeed"))
            if cause.reason == "finished":  # nobody needs asking
                self.records.propose(
                    "decision", decide(cause, [], self.roster.budget if self.roster else None)
                )

    def _post_report(self, rank: int, report: Report) -> bool:
        """Posts a rank's report unless it has one, and returns whether it did.

        The last report triggers the decision.
        """
        key = f"report/{rank}"
        if self.records.get(key, Report) or self.records.propose(key, report) != report:
            return False
        if self.records.add("answered", 1) == len(self.assignment.ids):
            self._decide()
        return True

    def _decide(self) -> None:
        reports = self.records.get_all([f"report/{rank}" for rank in range(len(self.assignment.ids))], Report)
        if reports and (cause := self.records.get("cause", Cause)):
            roster = self.roster or self.records.get("roster", Roster)
            budget = roster.budget if roster else None
            ids = self.assignment.ids
            judgement = self._standing.judge(cause, reports, ids, budget) if budget else Judgement()
            self.records.propose("decision", decide(cause, reports, budget, judgement))


class RoundStore:
    """The round's store as torch's agent uses it. Its waits raise RoundOver when the round ends."""

    def __init__(self, session: Session, poll: float) -> None:
        self._session = session
        self._store = session.records.store
        self._poll = poll
        self.set, self.multi_set = self._store.set, self._store.multi_set  # type: ignore[attr-defined]

    def wait(self, keys: list[str]) -> None:
        while not self._store.check(keys):
            if self._session.cause:
                raise RoundOver
            time.sleep(self._poll / 2)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def multi_get(self, keys: list[str]) -> list[bytes]:
        self.wait(keys)
        return self._store.multi_get(keys)
