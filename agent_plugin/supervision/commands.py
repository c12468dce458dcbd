"""Carries out, on a node, the commands that no launcher answers."""

import contextlib
import os
import signal
import threading
import time
from dataclasses import dataclass

from agent_plugin.membership import Cause, Session
from agent_plugin.monitor import EVIDENCE_DEADLINE
from agent_plugin.monitor.safety import harmless
from agent_plugin.supervision.agent import Node
from elasticboard.events import Command, CommandResult, NodeLost
from elasticboard.events.text import plural
from elasticboard.log import LogError
from elasticboard.log.inbox import Inbox
from elasticboard.state import (
    RESTARTING_ANYWAY,
    RUNNING,
    Job,
    answered_by_launcher,
    frozen_nodes,
    needs_workers,
    refusal,
    restarts_anyway,
    result_of,
)

POLL = 0.2  # seconds
STACKS_APART = 1.0  # seconds; reading a full Flight Recorder holds a rank's GIL for 50 ms
ON_STANDING = ("exclude", "readmit")
LEADER_SILENT = 5.0  # seconds without a pulse from group rank 0, after which group rank 1 answers for it


@dataclass(frozen=True)
class _Received:
    """When this node first read a command, and what its part was then."""

    time: float  # on the job's clock
    in_round: bool
    leading: bool


def _standing_effect(command: Command, job: Job, now: float) -> str:
    """Returns a sentence on what an accepted `exclude` or `readmit` does."""
    state = job.node_states(now).get(command.node)
    if command.verb == "exclude":
        return "The workers restart without it." if state == "active" else "It joins no further round."
    if state == "excluded":
        return "It joins the job, or waits as a spare if that is full."
    return "Nothing is held against it any more."


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)
    os._exit(128 + signal.SIGKILL)  # process 1 of a container cannot kill itself


class Commands:
    """Reads commands from the log in a thread, and answers those that fall to this node.

    Exactly one process answers a command: the launcher, the node that it names, or the round's leader.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._name = node.recorder.node
        self._inbox = Inbox(node.recorder)
        self._job = ""  # whose earlier commands have been passed over
        self._moving: list[Command] = []  # scales that name this node, until they are answered
        self._open: dict[Command, _Received] = {}  # those that this node may still have to answer
        self._stacks_taken = float("-inf")
        threading.Thread(target=self._run, name="elasticboard-commands", daemon=True).start()

    def _run(self) -> None:
        recorder = self._node.recorder
        while True:
            time.sleep(POLL)
            # The recorder says what is wrong with a log, and no command is lost by trying later.
            with harmless(recorder, "read commands"), contextlib.suppress(LogError):
                if recorder.job:
                    self._poll(recorder.job)

    def _poll(self, job: str) -> None:
        recorder = self._node.recorder
        commands, read = self._inbox.poll(), time.monotonic()
        if job != self._job:  # what was sent before this agent took part is not for it
            commands = [
                item
                for item in commands
                if 0 < recorder.round <= item.round or self._is_on_own_standing(item)
            ]
            self._job = job
        for command in commands:
            self._open[command] = _Received(
                recorder.clock.now(), bool(self._session), self._node.reporter.leads
            )
            self._on_receipt(command, read)
        for command, received in list(self._open.items()):
            if self._answer_if_responsible(command, received):
                del self._open[command]
        if self._moving and (moment := self._node.reporter.moment()):
            command = self._moving[0]
            if (result := result_of(moment.job, command)) or moment.now > command.expires:
                self._moving.pop(0)
            if result and result.done and self._node.agent:
                self._node.agent.membership.parked = self._name in command.parks

    def _is_on_own_standing(self, command: Command) -> bool:
        """Whether a command excludes or readmits this node. A node's new agent answers those too."""
        fresh = self._node.recorder.clock.now() <= command.expires
        return fresh and command.verb in ON_STANDING and command.node == self._name

    @property
    def _session(self) -> Session | None:
        """The round that this node is in."""
        session = self._node.agent.membership.session if self._node.agent else None
        return session if session and session.roster and not session.decision else None

    def _take_stacks(self, asked: float) -> None:
        """Takes a snapshot of the workers, which answers all the requests that were read before it."""
        if self._stacks_taken < asked:
            time.sleep(max(0.0, self._stacks_taken + STACKS_APART - time.monotonic()))
            self._node.monitor.take_evidence("request", EVIDENCE_DEADLINE)
            self._stacks_taken = time.monotonic()

    def _profile(self, command: Command) -> None:
        """Starts the profile on those of this node's ranks that the command names."""
        monitor = self._node.monitor
        is_named = any(worker.rank in command.ranks for worker in monitor.workers)
        moment = self._node.reporter.moment() if is_named else None
        if moment and not refusal(moment.job, command, moment.now):
            monitor.profiles.order(command, monitor.workers)

    def _on_receipt(self, command: Command, read: float) -> None:
        """Does what every node does on a command, whoever answers it."""
        node = self._node
        if node.recorder.clock.now() <= command.expires:
            if command.verb == "stacks":
                self._take_stacks(read)
            if command.verb == "profile":
                self._profile(command)
            node.stopped |= command.verb == "stop"  # the round may be ending already, for another reason
            if command.verb == "scale" and self._name in command.parks + command.wakes:
                self._moving.append(command)

    def _answer_if_responsible(self, command: Command, received: _Received) -> bool:
        """Answers the command if that falls to this node. Returns False while it still might."""
        node, name, session = self._node, self._name, self._session
        now = node.recorder.clock.now()
        stands_in = bool(session and session.rank == 1 and now - received.time > LEADER_SILENT)
        # What needs workers and comes between two rounds may be left to the next round's leader.
        leading = node.reporter.leads and (received.leading or needs_workers(command))
        if not (leading or stands_in or command.node == name or not (session or received.in_round)):
            return now > command.expires  # without reading the log, which is costly in a large job
        if not (moment := node.reporter.moment()):
            return now > command.expires
        job = moment.job
        # Kubernetes cannot end a pod without SIGTERM, so the agent itself does what its supervisor accepts.
        on_kubernetes = bool(job.launcher and job.launcher.scheduler == "kubernetes")
        is_own_kill = on_kubernetes and (command.verb, command.node) == ("kill", name)
        if result := result_of(job, command):
            if is_own_kill and result.done:
                _die()
            return True
        if answered_by_launcher(job, command, moment.now):
            return not (needs_workers(command) or is_own_kill) or now > command.expires
        states = job.node_states(moment.now)
        present = [other for other, state in states.items() if state in RUNNING]
        if command.verb in ON_STANDING:  # any agent can do that for a node that cannot
            present = [other for other in present if other not in frozen_nodes(job)]
        if stands_in and session and session.roster and (leader := job.nodes.get(session.roster.nodes[0])):
            leading = moment.now - leader.heard > LEADER_SILENT
        leading |= "active" not in states.values() and present[:1] == [name]
        if not (command.node == name or (leading and command.node not in present)):
            return now > command.expires
        if restarts_anyway(job, command, received.time, moment.now):
            node.recorder.emit(CommandResult(command, done=True, detail=RESTARTING_ANYWAY))
        elif needs_workers(command) and not session and job.round and not job.round.ending:
            return now > command.expires  # the round has ended, and the log is about to say how
        else:
            self._answer(command, job, moment.now, session)
        return True

    def _answer(self, command: Command, job: Job, now: float, session: Session | None) -> None:
        """Logs whether the command is accepted, and carries it out if so."""
        states = job.node_states(now)
        reason = refusal(job, command, now)
        if command.verb in ON_STANDING:
            reason = reason or self._change_standing(command)
            detail = reason or _standing_effect(command, job, now)
            self._node.recorder.emit(CommandResult(command, done=not reason, detail=detail))
            return
        if not reason and command.node not in ("", self._name):
            reason = f"{command.node} is not running. Only its scheduler can start it."
        unparks = command.verb == "restart" and states.get(command.node) == "parked"
        if not reason and (needs_workers(command) or command.verb == "restart") and not (session or unparks):
            reason = "No workers are running."
        detail = reason or self._effect(command, job, now, sum(state in RUNNING for state in states.values()))
        self._node.recorder.emit(CommandResult(command, done=not reason, detail=detail))
        if not reason:
            self._carry_out(command)

    def _change_standing(self, command: Command) -> str | None:
        """Excludes or readmits a node. Returns why that cannot be done, if so."""
        unreachable = "The rendezvous store does not answer. Try again later."
        if not self._node.agent:
            return unreachable
        membership = self._node.agent.membership
        if command.verb == "readmit":
            return None if membership.readmit(command.node) else unreachable
        done = membership.exclude(command.node, "that was asked for")
        if done is None:
            return unreachable
        needed = plural(membership.standing.policy.min_nodes, "node")
        return None if done else f"The job needs {needed}, and no spare has answered."

    def _effect(self, command: Command, job: Job, now: float, present: int) -> str:
        """Returns a sentence on what an accepted command will do, if there is anything to say."""
        states, agent = job.node_states(now), self._node.agent
        if command.verb == "scale":
            if not (moved := command.parks or command.wakes):
                return "Nothing to change."
            verb = "Parking" if command.parks else "Bringing back"
            more = ", …" if len(moved) > 8 else ""
            return f"{verb} {', '.join(moved[:8])}{more}."
        if command.verb == "profile":
            return "The recording begins after the next step."
        if command.verb == "save":
            return "All ranks save after their next step."
        if command.verb == "restart" and command.node:
            parked = states[command.node] == "parked"
            return (
                f"Bringing back {command.node}." if parked else "Its workers restart, and so do all others."
            )
        if command.node and agent and agent.membership.hosts_store and present > 1:
            return f"{command.node} hosts the rendezvous, so the other nodes wait until it is back."
        return ""

    def _carry_out(self, command: Command) -> None:
        node, session = self._node, self._session
        if command.verb in ("restart", "stop") and session:
            session.end(Cause("command", f"a {command.verb} was asked for", command.verb))
        elif command.verb == "restart" and node.agent:
            node.agent.membership.parked = False
        elif command.verb == "save" and node.agent and node.agent.saves:
            node.agent.saves.request(command.id)
        elif command.verb == "drain":
            node.drained = True
        elif command.verb == "kill":
            node.recorder.emit(NodeLost(self._name, os.getpid(), "it was killed by a command"))
            node.recorder.flush(2)
            _die()
