"""The launcher's own process: hosts the rendezvous store, runs the nodes, carries out commands.

No node hosts the store, so any of them may die. It ends when the job does, or its owner.
"""

import contextlib
import os
import signal
import socket
import sys
import time

import msgspec

from elasticboard import events as ev
from elasticboard.alerts.announcer import Announcer
from elasticboard.launcher.cluster import SupervisorConfig
from elasticboard.launcher.exclusions import read_exclusions
from elasticboard.launcher.gpus import visible_gpus
from elasticboard.launcher.nodes import LIVE_NODES_KEY, RESERVE_KEY, NodeProcess, Nodes, Refused
from elasticboard.log import LogError, Recorder, open_log
from elasticboard.log.inbox import Inbox
from elasticboard.reading.feed import Feed
from elasticboard.state import (
    RESTARTING_ANYWAY,
    Job,
    answered_by_launcher,
    frozen_nodes,
    refusal,
    restarts_anyway,
    result_of,
    save_registration,
)

POLL = 0.05  # seconds
AGENTS_FIRST = 2.0  # seconds; the agents' answer to a restart and the end of their round come in any order
END_LOGGED_WITHIN = 3.0  # seconds for the job's end to reach the log, from which the last alert is made
STRAY_GRACE = 4.0  # seconds before a node that is still there when the job has ended is told to leave


def _agents_may_have_restarted(job: Job, command: ev.Command) -> bool:
    """Whether the agents may have ended a round for this very restart."""
    ending = next((round.ending for round in job.rounds if round.number == command.round), None)
    return command.verb == "restart" and not command.node and bool(ending and ending.reason == "command")


class Supervisor:
    """The main loop of the launcher's process."""

    def __init__(self, config: SupervisorConfig, gpus: list[str]) -> None:
        self._config = config
        self._range = config.plan.node_range(len(gpus))
        log = open_log(config.source)
        self._recorder = Recorder(log, node="")
        self._recorder.attach(config.job)
        self._feed = Feed(log, config.job, replays=False)
        self._inbox = Inbox(self._recorder)
        self._unanswered: dict[ev.Command, float] = {}  # when each was read, on the job's clock
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self._nodes = Nodes(config, self._listener.getsockname()[1], gpus)
        self._stop = ""  # why
        self._codes: list[int] = []  # of the nodes that ended by themselves
        self._over_since: float | None = None
        self._announced: dict[str, int] = {}
        # A script that reports a hardware fault wherever it runs must not use up node after node.
        self._replacements_left = config.plan.nodes
        self._board_url = ""
        self._alerts = Announcer(self._recorder, config.receivers, self._read_board_url, self._send_alerts)

    def run(self) -> int:
        """Runs the cluster until the job ends or is stopped, and returns the exit code."""
        plan = self._config.plan
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_stop", "its owner closed it"))
        low, high = self._range
        self._recorder.emit(
            ev.LauncherStarted(
                plan.job_name, socket.gethostname(), os.getpid(), plan.nodes, low, high, plan.scenario
            )
        )
        if self._config.receivers:
            self._alerts.start()
        try:
            if not plan.master_delay:
                self._listener.listen(1024)  # the nodes' first calls wait in its queue
            for _ in range(plan.nodes + plan.spares):
                self._nodes.start()
            self._host_store()
            self._supervise()
            self._drain_all()
        finally:
            self._read_board_url()  # before its folder goes
            self._nodes.close()
            outcome = self._log_end()
            if self._config.receivers:
                self._alerts.close(lambda: self._send_alerts(last_look=True))
            self._recorder.close()
        if ev.REPEAT_EXIT_CODE in self._codes:
            return ev.REPEAT_EXIT_CODE
        return 0 if outcome == "succeeded" else 1

    def _read_board_url(self) -> str:
        with contextlib.suppress(OSError):
            self._board_url = self._config.board_file.read_text(encoding="utf-8")
        return self._board_url

    def _send_alerts(self, last_look: bool = False) -> None:
        if last_look:
            self._recorder.flush(END_LOGGED_WITHIN)
        moment = self._feed.refresh()
        self._alerts.send(self._alerts.due(moment, last_look=last_look), moment)

    def _host_store(self) -> None:
        from torch.distributed import TCPStore  # only now, so that the nodes import theirs meanwhile

        due = time.monotonic() + self._config.plan.master_delay
        while time.monotonic() < due and not self._stop and os.getppid() == self._config.owner:
            time.sleep(POLL)
        host, port = self._listener.getsockname()
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=self._listener.detach()
        )
        self._announce()

    def _announce(self) -> None:
        """Tells the rendezvous how many nodes to expect, which saves a last call, and how many can be had."""
        live = sum(not (node.frozen or node.replaces) for node in self._nodes.staying)
        for key, count in ((LIVE_NODES_KEY, live), (RESERVE_KEY, self._reserve)):
            if count != self._announced.get(key):
                self._announced[key] = count
                self._store.set(key, str(count))

    @property
    def _reserve(self) -> int:
        return min(self._replacements_left, self._nodes.room)

    def _replace_excluded(self) -> None:
        """Starts an agent for each node that is newly excluded for a fault, unless a spare is running."""
        nodes, excluded = self._nodes, read_exclusions(self._store, self._config.job)
        faulty = [name for name in excluded.keys() - nodes.excluded if excluded[name] != "command"]
        nodes.excluded = set(excluded)
        for _ in faulty:
            if self._reserve and len(nodes.staying) < self._range[1] and not self._over_since:
                self._replacements_left -= 1
                nodes.running[nodes.start()].replaces = True

    def _supervise(self) -> None:
        pulsed = 0.0
        while not self._stop:
            time.sleep(POLL)
            now = time.monotonic()
            if os.getppid() != self._config.owner:
                self._stop = "its owner has gone"
            self._collect()
            if self._codes and not self._nodes.running and self._over_since:
                return
            if now - pulsed >= 1:
                pulsed = now
                self._recorder.pulse(ev.Pulse())
                self._follow(now)
                self._nodes.reap_orphans()
            self._replace_excluded()
            self._read_commands()
            self._announce()

    def _follow(self, now: float) -> None:
        try:
            job = self._feed.refresh().job
        except LogError:
            return
        self._recorder.round = job.round_number
        self._note_freezes(job)
        for node in self._nodes.running.values():
            if (agent := job.nodes.get(node.name)) and agent.started and agent.started.pid == node.agent.pid:
                node.replaces &= not (agent.round or agent.waiting)
        if job.end:
            self._over_since = self._over_since or now
            if now - self._over_since > STRAY_GRACE:  # a node is frozen, or came too late
                self._stop = "the job has ended"

    def _note_freezes(self, job: Job) -> None:
        workers = job.round.workers.values() if job.round else ()
        for node in self._nodes.running.values():
            if event := node.check_frozen([worker.pid for worker in workers if worker.node == node.name]):
                self._recorder.emit(event)

    def _collect(self) -> None:
        """Logs the nodes that have exited, and starts those again that are being restarted."""
        gone = self._nodes.collect()
        for node in gone:
            code = node.agent.returncode
            if code < 0:
                detail = (
                    "it was killed by a command" if node.asked_to_go else f"its agent ended on signal {-code}"
                )
                self._recorder.emit(ev.NodeLost(node.name, node.agent.pid, detail))
            elif not node.asked_to_go:
                self._codes.append(code)
                if not self._nodes.running:
                    self._over_since = time.monotonic()
            if node.start_again and not self._stop:
                self._nodes.start(node.name)
        if gone and not self._nodes.running and not self._over_since:
            self._recorder.emit(ev.NoNodesLeft(gone[-1].name))

    def _read_commands(self) -> None:
        try:
            for command in self._inbox.poll():
                self._unanswered[command] = self._recorder.clock.now()
            for command, read_at in list(self._unanswered.items()):
                if self._answer(command, read_at):
                    del self._unanswered[command]
        except (LogError, OSError):  # the log is gone for now, and the job goes on without buttons
            return

    def _answer(self, command: ev.Command, read_at: float) -> bool:
        """Answers a command, and returns True. Returns False while it is the agents' turn."""
        moment = self._feed.refresh()
        self._recorder.round = moment.job.round_number
        if result_of(moment.job, command):
            return True
        if not answered_by_launcher(moment.job, command, moment.now) and moment.now <= command.expires:
            return False
        if _agents_may_have_restarted(moment.job, command) and moment.now < read_at + AGENTS_FIRST:
            return False
        try:
            if restarts_anyway(moment.job, command, read_at, moment.now):
                detail = RESTARTING_ANYWAY
            elif reason := refusal(moment.job, command, moment.now, self._nodes.names):
                raise Refused(reason)
            else:
                detail = self._carry_out(command, moment.job)
            self._recorder.emit(ev.CommandResult(command, True, detail))
        except Refused as reason:
            self._recorder.emit(ev.CommandResult(command, False, str(reason)))
        return True

    def _carry_out(self, command: ev.Command, job: Job) -> str:
        """Carries out a command and returns a sentence on what was done, or raises Refused."""
        nodes = self._nodes
        match command.verb:
            case "scale":
                return self._scale(command.count)
            case "restart" if command.node:
                return self._restart(command.node)
            case "stop":
                self._stop = "a stop was asked for"
                return "Stopping every node."
            case "kill":
                nodes.kill(nodes.get(command.node))
                self._collect()
                return f"Killed {command.node} and its workers."
            case "drain":
                nodes.drain(nodes.get(command.node))
                return f"{command.node} is leaving."
            case "freeze" | "thaw":
                node, freeze = nodes.get(command.node), command.verb == "freeze"
                if node.frozen == freeze:
                    raise Refused(f"{node.name} is {'already' if freeze else 'not'} frozen.")
                if freeze:
                    node.freeze()
                else:
                    node.thaw()
                return f"{node.name} is {'frozen' if freeze else 'running again'}."
        if frozen := list(frozen_nodes(job)):
            raise Refused(f"No node can do that while {frozen[0]} is frozen. Thaw or restart that node.")
        raise Refused("No workers are running.")

    def _scale(self, count: int) -> str:
        """Starts or drains nodes until there are `count`.

        Frozen nodes are the first to go. Those that are needed are thawed, so that `count` take part.
        """
        staying = sorted(self._nodes.staying, key=lambda node: (node.frozen, len(node.name), node.name))
        if count == self._range[1]:  # spares can only wait while the job is full
            count += min(self._config.plan.spares, max(0, len(staying) - count))
        thawed = [node for node in staying[:count] if node.frozen]
        for node in thawed:
            node.thaw()
        for node in staying[count:]:
            self._nodes.drain(node)
        started = [self._nodes.start() for _ in range(count - len(staying))]
        changes = {
            "Thawed": [node.name for node in thawed],
            "Started": started,
            "Draining": [node.name for node in staying[count:]],
        }
        sentences = [f"{verb} {', '.join(names)}." for verb, names in changes.items() if names]
        return " ".join(sentences) or "Nothing to change."

    def _restart(self, name: str) -> str:
        node: NodeProcess | None = self._nodes.running.get(name)
        if node is None:
            if len(self._nodes.staying) >= self._range[1] + self._config.plan.spares:
                raise Refused(f"The job already has its maximum of {self._range[1]} nodes.")
            return f"Started {self._nodes.start(name)} again."
        if node.frozen:
            self._nodes.kill(node)
        else:
            self._nodes.drain(node)
        node.start_again = True
        return f"{name} is leaving and will start again."

    def _drain_all(self) -> None:
        for node in self._nodes.running.values():
            self._nodes.drain(node)
        plan = self._config.plan
        deadline = time.monotonic() + plan.stop_grace
        with contextlib.suppress(LogError):
            if save_registration(self._feed.refresh().job):
                deadline += plan.save_grace
        while self._nodes.running and time.monotonic() < deadline:
            time.sleep(POLL)
            self._nodes.collect()

    def _log_end(self) -> ev.Outcome:
        """Returns the job's outcome, and logs its end if no node has."""
        try:
            job = self._feed.refresh().job
        except LogError:
            return "succeeded" if self._codes and not any(self._codes) else "failed"
        if job.end:
            return job.end.outcome
        errors = [event.detail for event in job.all(ev.NodeExited) if event.reason == "error"]
        end = (
            ev.JobEnded("stopped", self._stop)
            if self._stop
            else ev.JobEnded("failed", errors[-1] if errors else "every node has exited")
        )
        self._recorder.emit(end)
        return end.outcome


def main() -> None:
    """Runs the cluster that stdin describes. An error at the start goes to the descriptor in argv."""
    config = msgspec.json.decode(sys.stdin.buffer.read(), type=SupervisorConfig)
    plan, gpus = config.plan, visible_gpus(config.plan.env)
    with os.fdopen(int(sys.argv[1]), "w") as error_file:
        agents = plan.nodes + plan.spares
        if gpus and agents * plan.nproc_per_node > len(gpus):
            error_file.write(
                f"{agents} nodes of {plan.nproc_per_node} need {agents * plan.nproc_per_node} GPUs, "
                "and there "
                f"are {len(gpus)}. To train on the CPU, set CUDA_VISIBLE_DEVICES to an empty string."
            )
            sys.exit(2)
    # Workers get an input that stays open and empty, so a forgotten breakpoint() waits and is reported.
    os.dup2(os.pipe()[0], 0)
    os._exit(Supervisor(config, gpus).run())  # unloading torch takes longer than all the rest


if __name__ == "__main__":
    main()
