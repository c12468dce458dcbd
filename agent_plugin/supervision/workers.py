"""One round's worker processes on this node: noting their exits, and stopping them with evidence."""

import contextlib
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator

import psutil
from msgspec.structs import replace
from torch.distributed.elastic.agent.server.api import RunResult, WorkerState
from torch.distributed.elastic.multiprocessing import PContext

from agent_plugin.compat.torch_compat import exit_codes
from agent_plugin.membership import Cause, Failure, Report, Vitals
from agent_plugin.monitor import EVIDENCE_DEADLINE, NodeMonitor
from agent_plugin.supervision.failures import failure_by_error, failure_by_exit
from agent_plugin.supervision.stopping import Grace, live_members, signal_group, wait_for_groups
from elasticboard.diagnosis import is_effect
from elasticboard.events import WorkerExited, WorkerStarted
from elasticboard.log import Recorder
from elasticboard.system.reaper import Reaper
from elasticboard.system.stopwatch import Stopwatch

FLUSH_DEADLINE = 0.5  # seconds for snapshots to reach the log
SAVE_GRACE = 10.0  # seconds for a save to finish before a restart; cutting it could cost the checkpoint
HURRIED_REAP = 2.0  # seconds that an excluded node waits for killed workers, since it starts no others
STALL_MEMORY = 3.0  # seconds; a worker that aborts so soon after a stall was in it
_TELLING = ("other", "code", "hardware")  # kinds of failure, the most telling last
_logger = logging.getLogger(PContext.__module__)  # tools look for torchrun's line about the signal


def _kill_group(pid: int) -> None:
    """Kills what a worker has left behind, such as DataLoader children, which would hold on to GPUs."""
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


class Workers:
    """Logs the starts and exits of one round's workers, and takes over how torch stops them."""

    def __init__(
        self,
        context: PContext,
        ranks: list[int],
        warm: set[int],
        monitor: NodeMonitor,
        recorder: Recorder,
        reaper: Reaper,
        vitals: Vitals,
        grace: Grace,
    ) -> None:
        self._context = context
        self._ranks = ranks
        self._monitor = monitor
        self._recorder = recorder
        self._exits: dict[int, WorkerExited] = {}
        self._evidence_taken = self._spares_siblings = False
        self._grace = grace
        self._signalled: set[tuple[int, signal.Signals]] = set()  # by pid
        self._orphaned_groups: set[int] = (
            set()
        )  # process groups whose worker has died of somebody else's SIGTERM
        self.planned = False  # they are stopped for a reason other than a fault
        self.draining = False  # the node is leaving, so a scheduler's SIGTERM to a worker is no failure
        self.abandoned = False  # the node is excluded for a fault, so they are killed at once
        self.unreaped: list[int] = []  # the pids of those that have outlived SIGKILL
        self._stalled_at = float("-inf")
        self._aborted_in_stall: set[int] = set()  # ranks
        self.pids = dict(context.pids())
        self._reaper = reaper
        reaper.watch(self.pids.values())
        self._vitals = vitals
        vitals.set_workers(recorder.round, self.pids.values())
        for local, pid in self.pids.items():
            outputs = (context.stdouts[local], context.stderrs[local])
            monitor.started(ranks[local], pid, tuple(path for path in outputs if path and path != os.devnull))
            recorder.emit(WorkerStarted(ranks[local], local, pid, socket.gethostname(), pid in warm))
        # torch stops the siblings of a failed worker before it tells the agent, so this is the one way out.
        self._close = context.close
        context.close = self._close_with_evidence  # type: ignore[method-assign]

    def note_exits(self, stopped: bool = False) -> None:
        """Logs the workers that have exited since the last call.

        `stopped` means that the agent ended them.
        """
        if self._monitor.troubled:
            self._stalled_at = time.monotonic()
        for local, code in exit_codes(self._context).items():
            self._note_exit(local, code, stopped)

    def note_result(self, result: RunResult) -> None:
        """Logs the exits in torch's own result, which is all there is where `exit_codes` does not work."""
        for local, rank in enumerate(self._ranks):
            if failure := result.failures.get(rank):
                sibling = failure.exitcode == -signal.SIGTERM and len(result.failures) > 1
                self._note_exit(local, failure.exitcode, stopped=sibling)
            elif result.state == WorkerState.SUCCEEDED:
                self._note_exit(local, 0, stopped=False)

    def _note_exit(self, local: int, code: int | None, stopped: bool) -> None:
        if code is None or local in self._exits:
            return
        rank = self._ranks[local]
        if time.monotonic() - self._stalled_at < STALL_MEMORY:
            self._aborted_in_stall.add(rank)
        told_to = stopped or (self.draining and code == -signal.SIGTERM)
        plain = WorkerExited(rank, self.pids[local], code, stopped=told_to)
        self._exits[local] = self._monitor.exited(rank, code, told_to) or plain
        if code == -signal.SIGTERM and not stopped:
            self._orphaned_groups.add(
                self.pids[local]
            )  # a scheduler signals the Python below a wrapper script too
        elif code or stopped:
            _kill_group(self.pids[local])
        self._reaper.watch([*self._running(), *self._orphaned_groups])
        self._vitals.set_workers(0 if self.failed or stopped else self._recorder.round, self._running())

    @property
    def failed(self) -> bool:
        return any(end.failed for end in self._exits.values())

    def _failures(self) -> Iterator[tuple[bool, str]]:
        """Yields, for each failure, whether it is more than an effect of a peer's, and a sentence."""
        errors = self._monitor.errors()
        for rank, error in errors.items():
            yield not is_effect(error), f"rank {rank} on {self._recorder.node} raised {error.headline}"
        for end in self._exits.values():
            if end.failed and end.rank not in errors:
                yield True, f"rank {end.rank} on {self._recorder.node} {end.how}"

    def own_failure(self) -> tuple[int, Failure] | None:
        """Returns the rank and the kind of the most telling failure that is no effect of a peer's."""
        errors, found = self._monitor.errors(), {}
        for rank, error in errors.items():
            found[rank] = failure_by_error(error, f"rank {rank} raised {error.headline}")
        for end in self._exits.values():
            if end.failed and end.rank not in errors:
                text = f"rank {end.rank} {end.how}"
                found[end.rank] = failure_by_exit(end, text, end.rank in self._aborted_in_stall)
        steps = {end.rank: end.step for end in self._exits.values()}
        steps |= {rank: self._monitor.error_step(rank) for rank in errors}
        failures = [
            (rank, replace(failure, worker_step=steps[rank]))
            for rank, failure in sorted(found.items())
            if failure
        ]
        return max(failures, key=lambda pair: _TELLING.index(pair[1].kind), default=None)

    @property
    def raised_hardware_fault(self) -> bool:
        """Whether an exception proves a hardware fault. A worker with a broken GPU may never exit."""
        own = self.own_failure() if self._monitor.errors() else None
        return own is not None and own[1].kind == "hardware"

    def wait_for_failure(self, seconds: float) -> None:
        """Waits until a worker has failed, or for so long."""
        waited = Stopwatch()
        while self._running() and not self.failed and waited.elapsed < seconds:
            time.sleep(0.02)
            self.note_exits()

    def wait_for_error_or_peers(self, seconds: float) -> None:
        """Waits until a worker has raised or failed, or all wait for other ranks, or for so long."""
        waited = Stopwatch()
        while self._running() and waited.elapsed < seconds:
            if self.failed or self._monitor.errors() or self._monitor.blocked_for(0.0):
                return
            time.sleep(0.02)
            self.note_exits()

    def failure_cause(self, otherwise: str = "") -> Cause:
        """Returns the reason to end the round for a worker's failure."""
        own = self.own_failure()
        hardware = own is not None and own[1].kind == "hardware"
        return Cause("worker_failed", self.report().failure or otherwise, hardware=hardware)

    def report(self) -> Report:
        """Returns this node's report for the joint decision, with its most telling failure."""
        primary, failure = max(self._failures(), key=lambda pair: pair[0], default=(False, ""))
        return Report(self._recorder.node, failure=failure, primary=primary)

    def take_evidence(self) -> None:
        """Logs a snapshot of the workers, at most once a round."""
        if not self._evidence_taken:
            self._evidence_taken = True
            self._monitor.take_evidence("stop", EVIDENCE_DEADLINE)
            self.note_exits()
            self._recorder.flush(FLUSH_DEADLINE)

    def let_saves_finish(self, collective: bool) -> None:
        """Waits up to SAVE_GRACE for saves in progress.

        A `collective` save can only finish while every rank is still there.
        """
        waited = Stopwatch()
        while self._monitor.saving(collective) and waited.elapsed < SAVE_GRACE:
            time.sleep(0.02)
            self.note_exits()

    def _running(self) -> list[int]:
        return [pid for local, pid in self.pids.items() if local not in self._exits]

    def _signal_once(self, number: signal.Signals) -> None:
        """Sends each worker this signal at most once.

        Many scripts take a second one as the order to quit without saving.
        """
        for pid in self._running():
            if (pid, number) in self._signalled:
                continue
            self._signalled.add((pid, number))
            _logger.warning("Sending process %s closing signal %s", pid, number.name)
            stopped = False
            with contextlib.suppress(psutil.Error):
                stopped = psutil.Process(pid).status() == psutil.STATUS_STOPPED
            # A stopped process would sit on any other signal for the whole grace.
            signal_group(pid, signal.SIGKILL if stopped else number)

    def _grace_is_over(self, waited: float) -> bool:
        return self.abandoned or self._grace.is_over(waited, self.planned, self._monitor.blocked_for(waited))

    def _kill(self) -> list[int]:
        """Kills the workers that are left, and returns those that do not end, as when stuck in a driver."""
        running = self._running()
        left = [pid for pid in running if live_members([pid])] if live_members(running) else []
        for pid in left:
            if (pid, signal.SIGKILL) not in self._signalled:
                _logger.warning("Sending process %s closing signal SIGKILL", pid)
            signal_group(pid, signal.SIGKILL)
        patience = HURRIED_REAP if self.abandoned else self._grace.to_reap
        wait_for_groups(left, lambda waited: waited >= patience)
        return [pid for pid in left if live_members([pid])]

    @contextlib.contextmanager
    def sparing_siblings(self, spare: bool) -> Iterator[None]:
        """Keeps torch from stopping the siblings of a worker that it finds dead, since one may yet save."""
        self._spares_siblings = spare
        try:
            yield
        finally:
            self._spares_siblings = False

    def prepare_signal(self) -> None:
        """Takes the evidence that stopping the workers would destroy."""
        if not self._signalled:
            self.note_exits()
            if self._running() and (self.failed or self._monitor.troubled):
                self.take_evidence()

    def _close_with_evidence(self, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        """Stops the workers. A signal to the agent can interrupt this, and then it is called again."""
        if self.unreaped or (self._spares_siblings and None in exit_codes(self._context).values()):
            return
        self.prepare_signal()
        self._monitor.stopping()
        if self._running():
            self._vitals.set_workers(0, ())
        self._signal_once(signal.SIGKILL if self.abandoned else death_sig or signal.SIGTERM)
        wait_for_groups(
            {*self._running(), *(self._orphaned_groups if self.planned else ())}, self._grace_is_over
        )
        self.unreaped = self._kill()
        self._monitor.output.catch_up()  # torch is about to stop reading the files of --tee
        if self.unreaped:  # torch would wait for them, and before 2.13 without a limit
            threading.Thread(target=self._close, args=(signal.SIGKILL, timeout), daemon=True).start()
        else:
            self._close(signal.SIGKILL, timeout)
        self.note_exits(stopped=True)
        while self._orphaned_groups:
            _kill_group(self._orphaned_groups.pop())
        self._reaper.watch(self._running())
