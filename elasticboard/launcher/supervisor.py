"""The process behind every cluster: it runs the nodes through a scheduler, and carries out commands.

On this machine it ends with the job, and the job with it. Under Slurm or Kubernetes the nodes outlive it,
and a new supervisor with the same configuration takes them over.
"""

import contextlib
import os
import signal
import socket
import threading
import time

from elasticboard import events as ev
from elasticboard.alerts.announcer import Announcer
from elasticboard.launcher.config import SupervisorConfig
from elasticboard.launcher.control import Control
from elasticboard.launcher.nodes import RETRY_AFTER, Node, Nodes
from elasticboard.launcher.rendezvous import Rendezvous
from elasticboard.launcher.replacing import Replacements
from elasticboard.launcher.scheduler import Refused, Scheduler, Unreachable
from elasticboard.log import LogError, Recorder, open_log
from elasticboard.log.inbox import Inbox
from elasticboard.reading.feed import Feed
from elasticboard.state import (
    RESTARTING_ANYWAY,
    Job,
    answered_by_launcher,
    excluded_nodes,
    refusal,
    restarts_anyway,
    result_of,
    save_registration,
)

POLL = 0.05  # seconds
AGENTS_FIRST = 2.0  # seconds; the agents' answer to a restart and the end of their round come in any order
END_LOGGED_WITHIN = 3.0  # seconds for the job's end to reach the log, from which the last alert is made
STRAY_GRACE = 4.0  # seconds before a node that is still there when the job has ended is told to leave
IDLE_LIMIT = 600.0  # seconds that a job may hold a scheduler's machines with too few nodes, and none queued
CLOSE_PATIENCE = 1800.0  # seconds for which the supervisor tries to remove an ended job from its scheduler
INTERRUPTED_EXIT_CODE = 75  # the supervisor has gone and the job has not; EX_TEMPFAIL in sysexits.h


def _agents_may_have_restarted(job: Job, command: ev.Command) -> bool:
    """Whether the agents may have ended a round for this very restart."""
    ending = next((round.ending for round in job.rounds if round.number == command.round), None)
    return command.verb == "restart" and not command.node and bool(ending and ending.reason == "command")


class Supervisor:
    """The main loop of a cluster's supervisor."""

    def __init__(
        self,
        config: SupervisorConfig,
        scheduler: Scheduler,
        rendezvous: Rendezvous,
        node_range: tuple[int, int] | None = None,
    ) -> None:
        self._config = config
        self._rendezvous = rendezvous
        self._range = node_range or config.plan.node_range(gpus=0)
        log = open_log(config.source)
        self._recorder = Recorder(log, node="")
        self._recorder.attach(config.job)
        self._feed = Feed(log, config.job, replays=False)
        self._job = Job(config.job)  # as it was last read
        self._inbox = Inbox(self._recorder)
        self._unanswered: dict[ev.Command, float] = {}  # when each was read, on the job's clock
        self._nodes = Nodes(scheduler, self._recorder)
        self._control = Control(self._nodes, self._range[1], config.plan.spares)
        self._replacements = Replacements(self._nodes, config.plan, self._range[1])
        self._stop = ""  # why the job is to be stopped
        self._failure = ""  # why it cannot go on
        self._interrupted = False  # this process is to end, and the job is not
        self._handing_over = False  # and the nodes are to save and leave first
        self._codes: list[int] = []  # of the nodes that ended by themselves
        self._over_since: float | None = None
        self._enough_nodes_at = time.monotonic()
        self._changes_seen = 0
        self._board_url = config.board_url
        self._alerts = Announcer(self._recorder, config.receivers, self._read_board_url, self._send_alerts)

    def run(self) -> int:
        """Runs the cluster until the job ends or is stopped, and returns the exit code.

        Under a scheduler, a signal ends only this process, with INTERRUPTED_EXIT_CODE.
        """
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        if self._config.receivers:
            self._alerts.start()
        threading.Thread(target=self._beat, name="elasticboard-pulse", daemon=True).start()
        try:
            self._begin()
            self._supervise()
            if self._interrupted and not self._is_ending:
                if self._handing_over:
                    self._drain_all(requeue=True)
                self._recorder.emit(ev.SupervisorInterrupted())
                self._recorder.close()
                return INTERRUPTED_EXIT_CODE
            self._drain_all()
        except BaseException:
            if not self._nodes.queues:  # a scheduler's nodes wait for the next supervisor
                self._finish()
            raise
        outcome = self._finish()
        if ev.REPEAT_EXIT_CODE in self._codes or (self._job.end and self._job.end.repeated):
            return ev.REPEAT_EXIT_CODE
        return 0 if outcome == "succeeded" else 1

    def stop(self, why: str) -> None:
        """Has the job stopped. A signal handler may call this."""
        self._stop = why

    def hand_over(self) -> None:
        """Has the nodes save and leave, and this process end. The next supervisor submits them again.

        A signal handler may call this.
        """
        self._interrupted = self._handing_over = True

    def _beat(self) -> None:
        """Shows that this process is alive, also while it waits for a slow scheduler."""
        while True:
            time.sleep(1)
            self._recorder.pulse(ev.Pulse())

    def _on_signal(self, *_: object) -> None:
        if self._nodes.queues:
            self._interrupted = True
        else:
            self._stop = "its owner closed it"

    @property
    def _is_ending(self) -> bool:
        return bool(self._stop or self._failure)

    def _owner_has_gone(self) -> bool:
        return bool(self._config.owner) and os.getppid() != self._config.owner

    def _read(self) -> Job:
        """Returns the job as the log has it now, or as it last had it if it cannot be read."""
        with contextlib.suppress(LogError):
            self._job = self._feed.refresh().job
        return self._job

    def _begin(self) -> None:
        """Takes over what an earlier supervisor has left, starts the missing nodes and the rendezvous."""
        plan, nodes = self._config.plan, self._nodes
        # An error here must end this process: with an unread log, it would start every node a second time.
        job = self._job = self._feed.refresh().job if nodes.queues else self._job
        nodes.excluded = set(excluded_nodes(job))
        nodes.resume(job)
        self._replacements.resume(job)
        self._recorder.round = job.round_number
        if job.end:
            self._stop = "the job has ended"
            return
        if any(result.done and result.command.verb == "stop" for result in job.all(ev.CommandResult)):
            self._stop = "a stop was asked for"
            return
        host, scheduler = socket.gethostname(), nodes.scheduler.name
        self._recorder.emit(
            ev.LauncherStarted(
                plan.job_name, host, os.getpid(), plan.nodes, *self._range, plan.scenario, scheduler
            )
        )
        if not plan.master_delay:
            self._rendezvous.listen()
        missing = plan.nodes + plan.spares - len(nodes.names)
        try:
            while missing > 0:
                nodes.start()
                missing -= 1
        except Refused as reason:
            self._failure = str(reason)
            return
        except Unreachable:
            for _ in range(missing):
                nodes.to_start.append(nodes.free_name())
        due = time.monotonic() + plan.master_delay
        while time.monotonic() < due and not self._stop and not self._owner_has_gone():
            time.sleep(POLL)
        self._rendezvous.serve(job)
        self._announce()

    def _finish(self) -> ev.Outcome:
        """Removes what is left of the nodes, logs the job's end, and returns its outcome."""
        self._read_board_url()  # before its folder goes
        self._nodes.poller.close()
        deadline = time.monotonic() + CLOSE_PATIENCE
        while time.monotonic() < deadline:
            try:
                self._nodes.scheduler.close()
                break
            except (Unreachable, Refused):
                time.sleep(RETRY_AFTER)
        outcome = self._log_end()
        if self._config.receivers:
            self._alerts.close(lambda: self._send_alerts(last_look=True))
        self._recorder.close()
        return outcome

    def _read_board_url(self) -> str:
        if self._config.scratch:
            with contextlib.suppress(OSError):
                self._board_url = self._config.board_file.read_text(encoding="utf-8")
        return self._board_url

    def _send_alerts(self, last_look: bool = False) -> None:
        if last_look:
            self._recorder.flush(END_LOGGED_WITHIN)
        moment = self._feed.refresh()
        self._alerts.send(self._alerts.due(moment, last_look=last_look), moment)

    def _announce(self) -> None:
        live = sum(map(self._is_expected, self._nodes.staying))
        self._rendezvous.announce(live, self._replacements.reserve)

    def _is_expected(self, node: Node) -> bool:
        """Whether the next round should wait for this node."""
        if self._nodes.is_frozen(node) or node.replaces:
            return False
        if not self._nodes.queues:
            return True
        if node.asked_to_go:
            return False
        if node.agent(self._job):  # the log learns of a start or an end long before the scheduler does
            return self._job.node_states(self._job.heard)[node.name] not in ("exited", "dead")
        return node.status.phase == "running"

    def _supervise(self) -> None:
        nodes, followed = self._nodes, 0.0
        while not self._is_ending and not self._interrupted:
            time.sleep(POLL)
            now = time.monotonic()
            if self._owner_has_gone():
                self._stop = "its owner has gone"
            self._collect()
            if self._codes and not nodes.running and self._over_since:
                return
            if now - followed >= 1:
                followed = now
                self._follow(now)
            if not self._over_since:
                self._replacements.replace_excluded(self._rendezvous.exclusions(self._job))
            nodes.catch_up()
            self._read_commands()
            self._announce()

    def _follow(self, now: float) -> None:
        nodes, job = self._nodes, self._read()
        self._recorder.round = job.round_number
        self._recorder.emit(*nodes.scheduler.observe(job))
        for node in nodes.running.values():
            if agent := node.agent(job):
                node.replaces &= not (agent.round or agent.waiting)
        if job.end:
            self._over_since = self._over_since or now
            nodes.to_start.clear()
            if now - self._over_since > STRAY_GRACE:  # a node is frozen or queued, or came too late
                self._stop = "the job has ended"
        if nodes.queues:
            self._follow_scheduled(job, now)

    def _follow_scheduled(self, job: Job, now: float) -> None:
        nodes = self._nodes
        changes = sum(len(job.all(kind)) for kind in (ev.NodeStarted, ev.NodeExited, ev.NodeLost))
        if changes != self._changes_seen:
            self._changes_seen = changes
            nodes.poller.hurry()
        self._replacements.keep_away(job)
        nodes.kill_overdue(self._config.plan.stop_grace + self._config.plan.save_grace)
        if len(nodes.staying) + len(nodes.to_start) >= self._range[0]:
            self._enough_nodes_at = now
        elif now - self._enough_nodes_at > IDLE_LIMIT:
            self._failure = f"it has had too few nodes for {IDLE_LIMIT / 60:.0f} minutes, and none is queued"

    def _collect(self) -> None:
        """Logs the nodes that have ended, and starts those again that are restarted or requeued."""
        nodes, gone = self._nodes, self._nodes.collect()
        for node in gone:
            goes_on = not self._is_ending and not (nodes.queues and self._read().end)
            if node.asked_to_go:
                again = goes_on and node.start_again
            else:
                again = (
                    goes_on and node.name not in nodes.excluded and self._replacements.grants_requeue(node)
                )
            self._log_node_end(node, again)
            if again:
                nodes.to_start.append(node.name)
            elif not node.asked_to_go and (nodes.queues or node.status.cause == "exited"):
                self._codes.append(1 if node.status.exit_code is None else node.status.exit_code)
                if not nodes.running and not nodes.to_start:
                    self._over_since = time.monotonic()
        if gone and not (nodes.running or nodes.to_start or self._over_since or self._is_ending):
            self._recorder.emit(ev.NoNodesLeft(gone[-1].name))

    def _log_node_end(self, node: Node, requeued: bool) -> None:
        status, asked = node.status, node.asked_to_go
        if not self._nodes.queues:
            if status.cause == "killed":
                detail = "it was killed by a command" if asked else status.reason
                self._recorder.emit(ev.NodeLost(node.name, int(node.id), detail))
            return
        ended = ev.NodeEnded(
            target=node.name,
            id=node.id,
            cause=status.cause,
            reason=status.reason,
            host=status.host,
            exit_code=status.exit_code,
            asked=asked,
            requeued=requeued,
            output=status.output,
        )
        agent = node.agent(self._job)
        if agent and agent.started and not agent.exited and (status.cause != "exited" or status.exit_code):
            detail = "it was killed by a command" if asked else f"it {ended.how}"
            self._recorder.emit(ev.NodeLost(node.name, agent.started.pid, detail))
        self._recorder.emit(ended)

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
            elif command.verb == "stop":
                self._stop, detail = "a stop was asked for", "Stopping every node."
            elif command.verb == "readmit" and self._nodes.queues:  # no agent is running that could do it
                self._rendezvous.readmit(moment.job, command.node)
                self._recorder.emit(ev.NodeReadmitted(command.node))
                detail = "Nothing is held against it any more."
            else:
                detail = self._control.carry_out(command, moment.job)
                self._collect()
            self._recorder.emit(ev.CommandResult(command, True, detail))
        except Refused as reason:
            self._recorder.emit(ev.CommandResult(command, False, str(reason)))
        except Unreachable as error:
            self._recorder.emit(ev.CommandResult(command, False, f"The scheduler did not answer: {error}"))
        return True

    def _drain_all(self, requeue: bool = False) -> None:
        """Has every node leave, and waits for that. With `requeue`, they are left to the next supervisor."""
        nodes, plan = self._nodes, self._config.plan
        wanted = {node.name for node in nodes.staying} if requeue else set()
        nodes.to_start.clear()
        nodes.drain(list(nodes.running.values()))
        deadline = time.monotonic() + plan.stop_grace
        if save_registration(self._read()):
            deadline += plan.save_grace
        while nodes.running and time.monotonic() < deadline:
            time.sleep(POLL)
            nodes.catch_up()
            for node in nodes.collect():
                if requeue:
                    self._log_node_end(node, requeued=node.name in wanted)
            if (
                nodes.queues and not requeue and self._have_agents_left()
            ):  # the scheduler takes longer to tell
                return

    def _have_agents_left(self) -> bool:
        agents = (node.agent(self._read()) for node in self._nodes.running.values())
        return all(agent.exited for agent in agents if agent)

    def _log_end(self) -> ev.Outcome:
        """Returns the job's outcome, and logs its end if no node has."""
        if self._nodes.queues:
            self._recorder.flush(END_LOGGED_WITHIN)
        try:
            job = self._job = self._feed.refresh().job
        except LogError:
            return "succeeded" if self._codes and not any(self._codes) else "failed"
        if job.end:
            return job.end.outcome
        end = ev.JobEnded("stopped", self._stop) if self._stop else _unplanned_end(job, self._failure)
        self._recorder.emit(end)
        return end.outcome


def _unplanned_end(job: Job, failure: str) -> ev.JobEnded:
    """Returns the end of a job that no node has ended and no command has stopped."""
    if failure:
        return ev.JobEnded("failed", failure)
    last = next((event for event in reversed(job.all(ev.NodeEnded)) if event.failed), None)
    if last and last.cause == "cancelled":
        return ev.JobEnded("stopped", last.describe())
    errors = [event.detail for event in job.all(ev.NodeExited) if event.reason == "error"]
    if last and not (errors and last.cause == "exited"):
        return ev.JobEnded("failed", last.describe())
    return ev.JobEnded("failed", errors[-1] if errors else "every node has exited")
