"""Carries out, on a node, the commands that need no launcher."""

import os
import signal
import threading
import time

from agent_plugin.agent import Node
from agent_plugin.membership import Cause
from agent_plugin.monitor.safety import harmless
from agent_plugin.workers import EVIDENCE_DEADLINE
from elasticboard.events import Command, CommandResult, NodeLost
from elasticboard.log import CommandReader
from elasticboard.state import answered_by_launcher, needs_workers, refusal, result_of

POLL = 0.2  # seconds


class Commands:
    """Exactly one process answers a command: the launcher, the node that it names, or the round's leader."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._reader: tuple[str, CommandReader] | None = None
        self._seen: set[str] = set()
        threading.Thread(target=self._run, name="elasticboard-commands", daemon=True).start()

    def _run(self) -> None:
        recorder = self._node.recorder
        while True:
            time.sleep(POLL)
            with harmless(recorder, "read commands"):
                if not recorder.job:
                    continue
                fresh = not self._reader or self._reader[0] != recorder.job
                if not self._reader or fresh:
                    self._reader = recorder.job, recorder.log.commands(recorder.job)
                for command in self._reader[1].poll():
                    # What was sent before this agent started was not meant for it.
                    if command.id not in self._seen and not fresh:
                        self._handle(command)
                    self._seen.add(command.id)

    def _handle(self, command: Command) -> None:
        node, name = self._node, self._node.recorder.node
        if command.verb == "stacks" and time.time() <= command.expires:
            node.monitor.take_evidence("request", EVIDENCE_DEADLINE)
        if command.verb == "stop" and time.time() <= command.expires:
            node.stopped = True  # the round may be ending already, for another reason
        session = node.agent.membership.session if node.agent else None
        in_round = bool(session and session.roster and not session.decision)
        if in_round and not node.reporter.leads and command.node != name:
            return
        if not (moment := node.reporter.moment()) or answered_by_launcher(moment.job, command, moment.now):
            return
        states = moment.job.node_states(moment.now)
        present = [other for other, state in states.items() if state in ("active", "waiting")]
        leading = node.reporter.leads or ("active" not in states.values() and present[:1] == [name])
        reason = refusal(moment.job, command, moment.now)
        if result_of(moment.job, command) or not (
            command.node == name or (leading and command.node not in present)
        ):
            return
        if not reason and command.node not in ("", name):
            reason = f"{command.node} is not running."
        if not reason and needs_workers(command) and not in_round:
            reason = "No workers are running."
        hosting = (
            command.node == name and node.agent and node.agent.membership.hosts_store and len(present) > 1
        )
        note = f"{name} hosts the rendezvous, so the other nodes wait until it is back." if hosting else ""
        node.recorder.emit(CommandResult(command, done=not reason, detail=reason or note))
        if not reason:
            self._carry_out(command)

    def _carry_out(self, command: Command) -> None:
        node = self._node
        session = node.agent.membership.session if node.agent else None
        if command.verb in ("restart", "stop") and session:
            session.end(Cause("command", f"a {command.verb} was asked for", command.verb))
        elif command.verb == "drain":
            node.drained = True
        elif command.verb == "kill":
            node.recorder.emit(NodeLost(node.recorder.node, os.getpid(), "it was killed by a command"))
            node.recorder.flush(2)
            os.kill(os.getpid(), signal.SIGKILL)
