"""Follows the processes below a foreign launcher, and tells the monitor who they are."""

import contextlib
import os
import queue
import signal
import socket
import threading
import time

import psutil
from msgspec.structs import replace

from agent_plugin.monitor import EVIDENCE_DEADLINE, NodeMonitor
from agent_plugin.monitor.messages import Hello
from agent_plugin.monitor.pace import Pace
from agent_plugin.monitor.safety import harmless
from agent_plugin.observer.command import read_launch
from agent_plugin.observer.node import LAST_WRITES, ObserverNode, round_to_join
from agent_plugin.observer.options import Options
from agent_plugin.observer.placement import Claim, World, round_started, task_of
from agent_plugin.reporting.alerting import NodeAlerts
from agent_plugin.reporting.reporter import Reporter
from agent_plugin.watch import assignment, endings
from agent_plugin.watch.process import WatchedProcess
from elasticboard import events as ev
from elasticboard.log import Recorder

POLL = 0.05  # seconds; torchrun stops a failed worker's peers after 0.1
REAPING = 0.5  # seconds for a launcher to collect a dead rank's exit code
STRAGGLERS = 3.0  # seconds for ranks to end after the command has; Lightning does not wait for its own
TASK_CHECK_EVERY = 5.0  # seconds between a silent task's checks for a round that lacks it
_STOPPING = (-signal.SIGTERM, -signal.SIGKILL, -signal.SIGINT, None)


class Watcher:
    """Assigns ranks to the processes that connect, and logs their rounds and exits."""

    def __init__(self, recorder: Recorder, name: str, keys: list[str], options: Options) -> None:
        self._recorder = recorder
        self.monitor = NodeMonitor(recorder, self._admit)
        self.monitor.keep_output(not options.no_output)
        self.reporter = Reporter(recorder, self.monitor, "report")
        self._node = ObserverNode(
            recorder,
            self.reporter,
            name,
            "watch",
            lambda: self.monitor.troubled,
            lambda: self.monitor.take_evidence("request", EVIDENCE_DEADLINE),
            lambda command: self.monitor.profiles.order(command, self.monitor.workers),
        )
        self._connected: queue.SimpleQueue[WatchedProcess] = queue.SimpleQueue()
        self._waiting: list[WatchedProcess] = []
        self._assigned: dict[int, WatchedProcess] = {}
        self._exits: dict[int, ev.WorkerExited] = {}
        self._world: World | None = None
        self._placement: ev.RoundStarted | None = None
        self._returncodes: dict[int, int] = {}
        self._interruption: signal.Signals | None = None
        self._evidence_taken = False
        self._asked = time.monotonic()
        self._done = threading.Event()
        self._node.open(keys)
        self._alerts: NodeAlerts | None = None
        if options.receivers:
            self._alerts = NodeAlerts(
                recorder, self.reporter, options.receivers, options.board_url, self._speaks
            )
        self._thread = threading.Thread(target=self._run, name="elasticboard-watcher", daemon=True)
        self._thread.start()

    @property
    def saw_ranks(self) -> bool:
        return self._placement is not None

    def _speaks(self) -> bool:
        """Whether this node sends the alerts. At the end several may report, and so they take turns."""
        return self.reporter.speaks and not self._done.is_set()

    def interrupt(self, number: signal.Signals) -> None:
        """Notes that `watch` has received a signal that ends the job."""
        self._interruption = number

    def finish(self, pid: int, returncode: int) -> None:
        """Logs the end of the command, and of the job if this node is the last.

        Returns within seconds, whatever the log does.
        """
        self._returncodes[pid] = returncode
        self._done.set()
        self._thread.join(STRAGGLERS + 4 * EVIDENCE_DEADLINE)
        node, failure = self._recorder.node, self._failure()
        outcome: ev.Outcome = "succeeded" if not returncode else "failed"
        cause = endings.how(returncode) if returncode else ""
        if self._interruption and not failure:
            outcome, cause = "stopped", f"it received {self._interruption.name}"
        restarts = self._placement.restarts if self._placement else 0
        if self._placement and outcome == "failed":
            detail = failure or cause  # the other nodes' launchers may yet restart
            self._recorder.emit(ev.RoundEnded("worker_failed", "fail", detail, restarts=restarts, alone=True))
        self.monitor.close()
        logged = self._node.close(ev.NodeExited("left" if outcome == "stopped" else outcome, cause))
        if not logged and not self._placement:  # there is nothing to tell or to keep
            self._close_alerts()
            return
        moment = self._node.moment() if logged else None
        if logged:
            last = not moment or endings.last_to_leave(moment.job, node, moment.now)
        else:  # nothing tells whether other nodes go on, so only a node with all ranks ends the job
            last = self._placement is not None and len(self._placement.ranks) >= self._placement.world_size
        outcome = endings.joint_outcome(moment.job, outcome) if moment else outcome
        if last and self._placement and outcome == "succeeded":
            self._recorder.emit(ev.RoundEnded("finished", "succeed", restarts=restarts))
        speak = outcome != "stopped" and (last or bool(failure))
        cause = self.reporter.end_job(speak, failed=outcome == "failed") or cause
        if last:
            self._recorder.emit(ev.JobEnded(outcome, cause))
        self._close_alerts()
        self._recorder.close(LAST_WRITES if logged else 0.0)

    def _close_alerts(self) -> None:
        if self._alerts:
            self._alerts.close(end_is_agreed=False)

    def _admit(self, hello: Hello) -> WatchedProcess:
        process = WatchedProcess(
            hello, self.monitor.folder, Pace(self.monitor.clock.now()), lambda: self._interruption is not None
        )
        self._connected.put(process)
        return process

    def _failure(self) -> str:
        return endings.first_failure(self.monitor.errors(), list(self._exits.values()))

    def _run(self) -> None:
        deadline = float("inf")
        while time.monotonic() < deadline:
            over = self._done.is_set()
            with harmless(self._recorder, "follow the workers"):
                self._poll()
            if over:
                deadline = min(deadline, time.monotonic() + STRAGGLERS)
                if all(worker.exited for worker in self._assigned.values()):
                    return
            time.sleep(POLL)

    def _poll(self) -> None:
        while not self._connected.empty():
            self._waiting.append(self._connected.get())
        self._note_exits()
        for process in self._waiting:
            if process.joining and not process.joined_at:
                process.joined_at = time.monotonic()
        claims = assignment.claims(self._waiting, self._assigned, self._world, time.monotonic())
        self._assign(claims or self._missing_task())
        for process in [process for process in self._waiting if not process.alive]:
            process.died = process.died or time.monotonic()
            if time.monotonic() - process.died > 10 * assignment.WAIT_FOR_PEERS:  # its peers may yet miss it
                self._waiting.remove(process)
                process.remove_files()

    def _missing_task(self) -> dict[WatchedProcess, Claim]:
        """Returns a claim for a scheduler's task with no peer on this node, if the other nodes lack just that
        rank.
        """
        if self._placement or not self._waiting or time.monotonic() - self._asked < TASK_CHECK_EVERY:
            return {}
        self._asked, process = time.monotonic(), self._waiting[-1]
        task = task_of(process.placement)
        if not task:
            return {}
        moment = self._node.moment()
        round = moment.job.round if moment else None
        if not round or round.world_size != task[1]:
            return {}
        placements = list(round.placements.values())
        if any(len(other.ranks) > 1 or task[0] in other.ranks for other in placements):
            return {}
        return {process: Claim(task[0], World(task[1], placements[0].master))}

    def _assign(self, claims: dict[WatchedProcess, Claim]) -> None:
        """Gives these processes their ranks, in a new round if they begin one."""
        if not claims:
            return
        first, claim = next(iter(claims.items()))
        fresh = assignment.begins_round(first, claim, self._assigned, self._world)
        assigned = {} if fresh else self._assigned
        batch = assignment.ranks_for(claims, assigned)
        ranks = {*assigned, *batch.values(), *first.ranks_on_node}
        placement = round_started(claim.world, sorted(ranks), first.placement, first.restarts)
        if fresh:
            self._begin_round(first, claim.world, placement, {rank: one.pid for one, rank in batch.items()})
        elif self._placement and placement.ranks != self._placement.ranks:
            self._log_placement(self._recorder.round, placement)
        for process, rank in batch.items():
            self._waiting.remove(process)
            self._assigned[rank] = process
            local = sorted(ranks).index(rank) if process.local_rank is None else process.local_rank
            self._recorder.emit(ev.WorkerStarted(rank, local, process.pid, socket.gethostname()))
            self.monitor.assign_rank(process, self._recorder.round, rank)
            self.monitor.output.store(
                process.token, self._recorder.round, rank, placement.ranks, claim.world.size
            )
        self._assign(assignment.claims(self._waiting, self._assigned, self._world, time.monotonic()))

    def _log_placement(self, round: int, placement: ev.RoundStarted) -> None:
        self._placement = replace(placement, round=round)
        self._node.start_round(round, self._placement)

    def _begin_round(
        self, first: WatchedProcess, world: World, placement: ev.RoundStarted, pids: dict[int, int]
    ) -> None:
        self._note_exits(reaping=0.0)
        moment = self._node.join(world, len(placement.ranks) >= world.size, _rendezvous_key(first))
        job = moment.job if moment else None
        if self._placement and self._exits:
            ending = endings.restarted(
                job, self._recorder.node, self._failure(), self._exits.values(), self._placement, placement
            )
            self._recorder.emit(ending)
            self.reporter.end_round(speak=0 in placement.ranks and ending.action == "restart")
        own = self._recorder.round
        round = round_to_join(job.round if job else None, own, world, pids, socket.gethostname())
        self._assigned, self._exits, self._world = {}, {}, world
        self._evidence_taken, self._interruption = False, None
        self.monitor.expect(round, [])
        self._log_placement(round, placement)

    def _note_exits(self, reaping: float = REAPING) -> None:
        """Logs the ranks that have ended. `reaping` is how many seconds to wait for an exit code."""
        now = time.monotonic()
        live = {rank: worker for rank, worker in self._assigned.items() if not worker.exited}
        ended: dict[int, int | None] = {}
        for rank, worker in live.items():
            if not worker.alive:
                worker.died = worker.died or now
                code = self._returncodes.get(worker.pid, worker.reaped_returncode())
                if code is not None or now - worker.died >= reaping:
                    worker.hung_up.wait(0.3)
                    ended[rank] = worker.reported_returncode() if code is None else code
        if any(worker.signalled for worker in live.values()):
            self.monitor.stopping()
        elif (self.monitor.errors() or any(ended.values())) and not self._evidence_taken:
            self._evidence_taken = True  # the launcher is about to stop the rest
            self.monitor.take_evidence("stop", EVIDENCE_DEADLINE)
        for rank in sorted(ended, key=lambda rank: live[rank].died):
            worker, code = live[rank], ended[rank]
            stopped = not worker.error and (worker.dismissed() or self._stopped_unseen(worker, code))
            if stopped and worker.ending and worker.ending.signal:
                worker.ending = None
            plain = ev.WorkerExited(rank, worker.pid, code, stopped=stopped)
            self._exits[rank] = self.monitor.exited(rank, code, stopped) or plain
            worker.remove_files()

    def _stopped_unseen(self, worker: WatchedProcess, code: int | None) -> bool:
        """Whether a rank was stopped after a peer's failure, by a signal that no probe saw being sent.

        The sender is then a launcher that is no Python, or the rank itself, as with Lightning's first.
        """
        unseen = worker.reaped_returncode() is None or bool(worker.ending and worker.ending.signal)
        return code in _STOPPING and unseen and any(end.failed for end in self._exits.values())


def _rendezvous_key(worker: WatchedProcess) -> str | None:
    """Returns the job's key from the command line of the worker's launcher.

    The watched command may be only a script around that.
    """
    for pid in worker.ancestors:
        with contextlib.suppress(psutil.Error):
            if pid == os.getpid():
                break
            launcher = psutil.Process(pid)
            if key := read_launch(launcher.cmdline(), launcher.environ()).key:
                return key
    return None
