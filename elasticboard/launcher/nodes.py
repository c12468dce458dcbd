"""The supervisor's account of the job's nodes: what it has asked of each, and what the scheduler says."""

import contextlib
import itertools
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from elasticboard import events as ev
from elasticboard.launcher.agent_command import LAST_CALL as LAST_CALL  # released under this module
from elasticboard.launcher.local.process import NodeProcess as NodeProcess  # the same
from elasticboard.launcher.polling import Poll, Poller
from elasticboard.launcher.rendezvous import LIVE_NODES_KEY as LIVE_NODES_KEY  # the same
from elasticboard.launcher.scheduler import NodeStatus, Refused, Scheduler, Unreachable
from elasticboard.log import Recorder
from elasticboard.state import Job, WriterState, scheduled_nodes

RETRY_AFTER = 5.0  # seconds before a request is repeated that the scheduler did not answer
CLOCK_SLACK = 2.0  # seconds by which an agent's clock may be behind the job's


@dataclass
class Node:
    """One start of a node, from its submission to its end."""

    status: NodeStatus
    since: float  # when it was submitted, on the job's clock
    known_at: float = field(default_factory=time.monotonic)  # a poll that began earlier need not list it
    asked_to_go: bool = False
    drained_at: float | None = None  # on the monotonic clock; None again once it has been killed
    start_again: bool = False
    replaces: bool = False  # it is starting in place of an excluded node, and no round waits for it
    avoids: frozenset[str] = frozenset()  # the machines that it was told to keep away from

    @property
    def name(self) -> str:
        return self.status.node

    @property
    def id(self) -> str:
        return self.status.id

    def agent(self, job: Job) -> WriterState | None:
        """Returns what the log says of this start's agent, once it has logged."""
        agent = job.nodes.get(self.name)
        return agent if agent and agent.started and agent.started.time >= self.since - CLOCK_SLACK else None


class Nodes:
    """Starts, stops and keeps track of the job's nodes, and logs what the scheduler says of them."""

    def __init__(self, scheduler: Scheduler, recorder: Recorder) -> None:
        self.scheduler = scheduler
        self.queues = scheduler.name != "local"
        self._recorder = recorder
        self.poller = Poller(scheduler)
        self.names: list[str] = []  # every node that there has been
        self.running: dict[str, Node] = {}  # the queued ones too
        self.excluded: set[str] = set()  # their names and machines go to no other node
        self.to_start: list[str] = []  # those that are owed a start
        self._hosts: dict[str, str] = {}  # where each node ran last
        self._ids: set[str] = set()  # of every start so far
        self._to_stop: list[str] = []
        self._to_kill: list[str] = []
        self._retry_at = 0.0
        self._unreachable = False

    def resume(self, job: Job) -> None:
        """Takes over the nodes that an earlier supervisor has logged."""
        submitted = {event.id: event.time for event in reversed(job.all(ev.NodeQueued))}
        self._ids = set(submitted)
        self._hosts = {event.target: event.host for event in job.all(ev.NodeAllocated)}
        for name, event in scheduled_nodes(job).items():
            self.names.append(name)
            since = submitted.get(event.id, 0.0)
            if isinstance(event, ev.NodeQueued):
                status = NodeStatus(name, event.id, "queued", event.reason)
                self.running[name] = Node(status, since, avoids=frozenset(self.avoid.values()))
            elif isinstance(event, ev.NodeAllocated):
                self.running[name] = Node(NodeStatus(name, event.id, "running", host=event.host), since)
            elif event.requeued:
                self.to_start.append(name)

    @property
    def staying(self) -> list[Node]:
        """The nodes that have not been asked to leave, or will be started again, but for the excluded."""
        nodes = (node for node in self.running.values() if node.name not in self.excluded)
        return [node for node in nodes if not node.asked_to_go or node.start_again]

    @property
    def avoid(self) -> dict[str, str]:
        """The machine of each excluded node that has run."""
        return {name: self._hosts[name] for name in self.excluded if name in self._hosts}

    def is_frozen(self, node: Node) -> bool:
        return self.scheduler.is_frozen(node.id)

    def get(self, name: str) -> Node:
        if name not in self.running:
            raise Refused(f"{name} is not running.")
        return self.running[name]

    def free_name(self) -> str:
        in_use = {*self.excluded, *self.running, *self.to_start}
        return next(free for number in itertools.count() if (free := f"node-{number}") not in in_use)

    def start(self, name: str | None = None) -> str:
        """Starts a node and returns its name, which by default is the first that is free."""
        name, avoid = name or self.free_name(), self.avoid
        try:
            id = self.scheduler.start(name, avoid)
        finally:
            self.poller.hurry()  # also after a time-out, since the request may have arrived
        self._add(NodeStatus(name, id, "queued" if self.queues else "running"), avoid.values())
        if not self.queues:
            self._hosts[name] = ""
        return name

    def _add(self, status: NodeStatus, avoids: Iterable[str]) -> None:
        name = status.node
        self.running[name] = Node(status, self._recorder.clock.now(), avoids=frozenset(avoids))
        self._ids.add(status.id)
        if name in self.to_start:
            self.to_start.remove(name)
        if name not in self.names:
            self.names.append(name)
        if self.queues:
            self._recorder.emit(ev.NodeQueued(name, status.id))

    def drain(self, nodes: Collection[Node]) -> None:
        """Asks these nodes to leave in good order."""
        # A second signal would cut a save short.
        self._to_stop += [node.id for node in nodes if not node.asked_to_go]
        frozen = [node for node in nodes if self.is_frozen(node)]
        for node in nodes:
            node.drained_at = node.drained_at or time.monotonic()
            node.asked_to_go, node.start_again = True, False
        for node in frozen if self.queues else ():  # a scheduler does not signal a stopped job
            with contextlib.suppress(Unreachable, Refused):  # then it is killed when it is overdue
                self.scheduler.thaw(node.id)
        if nodes:
            self._send_signals()
        for node in () if self.queues else frozen:
            self.scheduler.thaw(node.id)

    def kill(self, nodes: Collection[Node]) -> None:
        """Ends these nodes at once."""
        self._to_kill += [node.id for node in nodes]
        for node in nodes:
            node.asked_to_go, node.start_again, node.drained_at = True, False, None
        if nodes:
            self._send_signals()

    def kill_overdue(self, grace: float) -> None:
        """Kills the nodes that were asked to leave more than `grace` seconds ago."""
        for node in self.running.values():
            if node.drained_at and time.monotonic() - node.drained_at > grace:
                node.drained_at = None
                self._to_kill.append(node.id)

    @property
    def owes_signals(self) -> bool:
        """Whether the scheduler has yet to accept a request to end a node."""
        return bool(self._to_stop or self._to_kill)

    def _send_signals(self) -> None:
        try:
            for ids, send in ((self._to_kill, self.scheduler.kill), (self._to_stop, self.scheduler.stop)):
                if ids:
                    send(list(ids))
                    ids.clear()
                    self.poller.hurry()
        except (Unreachable, Refused) as error:
            self._note_outage(str(error))

    def _note_outage(self, error: str) -> None:
        """Logs that the scheduler has stopped answering or, without an `error`, that it answers again."""
        if error:
            self._retry_at = time.monotonic() + RETRY_AFTER
        if bool(error) != self._unreachable:
            self._unreachable = bool(error)
            self._recorder.emit(ev.SchedulerUnreachable(error) if error else ev.SchedulerRestored())

    def catch_up(self) -> None:
        """Makes the starts and sends the signals that are owed, unless the scheduler has just failed."""
        if time.monotonic() < self._retry_at:
            return
        self._send_signals()
        while self.to_start and time.monotonic() >= self._retry_at:
            try:
                self.start(name := self.to_start[0])
            except Unreachable as error:
                self._note_outage(str(error))
            except Refused as reason:
                self.to_start.remove(name)
                self._recorder.emit(ev.NodeEnded(name, "", "cannot_start", str(reason)))

    def collect(self) -> list[Node]:
        """Takes in the latest polls, and returns the nodes that have ended since the last call."""
        gone = []
        for poll in self.poller.take():
            self._note_outage(poll.error)
            if not poll.error:
                gone += self._take_in(poll)
        return gone

    def _take_in(self, poll: Poll) -> list[Node]:
        for status in poll.nodes:
            if status.id not in self._ids and status.phase != "ended":
                self._adopt(status)
        listed, gone = {status.id: status for status in poll.nodes}, []
        for node in [node for node in self.running.values() if node.known_at <= poll.began]:
            missing = NodeStatus(node.name, node.id, "ended", host=node.status.host, cause="vanished")
            self._update(node, listed.get(node.id, missing))
            if node.status.phase == "ended":
                gone.append(self.running.pop(node.name))
        return gone

    def _adopt(self, status: NodeStatus) -> None:
        """Deals with a node whose submission had arrived, although no answer came back."""
        if status.node in self.running:
            self._ids.add(status.id)
            self._to_kill.append(status.id)
        else:
            self._add(NodeStatus(status.node, status.id, "queued"), self.avoid.values())

    def _update(self, node: Node, status: NodeStatus) -> None:
        before, node.status = node.status, status
        if status.host:
            self._hosts[node.name] = status.host
        if status.phase == "queued" and (before.phase, before.reason) != ("queued", status.reason):
            self._recorder.emit(ev.NodeQueued(node.name, node.id, status.reason))
        elif status.phase == "running" and before.phase != "running":
            self._recorder.emit(ev.NodeAllocated(node.name, node.id, status.host))
