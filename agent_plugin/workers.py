"""One round's worker processes on this node: noting their exits, and stopping them with evidence."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Iterator

import psutil
from torch.distributed.elastic.agent.server.api import RunResult, WorkerState
from torch.distributed.elastic.multiprocessing import PContext

from agent_plugin.membership import Report
from agent_plugin.monitor import EVIDENCE_DEADLINE, NodeMonitor
from agent_plugin.monitor.outside import is_alive
from agent_plugin.torch_compat import exit_codes
from elasticboard.diagnosis import is_effect
from elasticboard.events import WorkerExited, WorkerStarted
from elasticboard.log import Recorder
from elasticboard.reaper import Reaper

FLUSH_DEADLINE = 0.5  # seconds for snapshots to reach the log
SAVE_GRACE = 10.0  # seconds for a save to finish before a restart; cutting it could cost the checkpoint


class Workers:
    def __init__(
        self,
        context: PContext,
        ranks: list[int],
        warm: set[int],
        monitor: NodeMonitor,
        recorder: Recorder,
        reaper: Reaper,
    ) -> None:
        self._context = context
        self._ranks = ranks
        self._monitor = monitor
        self._recorder = recorder
        self._exits: dict[int, WorkerExited] = {}
        self._evidence_taken = False
        self.grace: int | None = None  # seconds, in place of torch's 30 where torch itself stops them
        self.pids = dict(context.pids())
        self._reaper = reaper
        reaper.watch(self.pids.values())
        for local, pid in self.pids.items():
            outputs = (context.stdouts[local], context.stderrs[local])
            monitor.started(ranks[local], pid, tuple(path for path in outputs if path and path != os.devnull))
            recorder.emit(WorkerStarted(ranks[local], local, pid, socket.gethostname(), pid in warm))
        # torch stops the siblings of a failed worker before it tells the agent, so this is the one way out.
        self._close = context.close
        context.close = self._close_with_evidence  # type: ignore[method-assign]

    def note_exits(self, stopped: bool = False) -> None:
        for local, code in exit_codes(self._context).items():
            self._note_exit(local, code, stopped)

    def note_result(self, result: RunResult) -> None:
        """torch's own account, which is all there is where `exit_codes` cannot look."""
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
        plain = WorkerExited(rank, self.pids[local], code, stopped=stopped)
        self._exits[local] = self._monitor.exited(rank, code, stopped) or plain
        if code or stopped:  # what it left behind, such as DataLoader children, would hold on to GPUs
            with contextlib.suppress(OSError):
                os.killpg(self.pids[local], signal.SIGKILL)
        self._reaper.watch(pid for other, pid in self.pids.items() if other not in self._exits)

    @property
    def failed(self) -> bool:
        return any(end.failed for end in self._exits.values())

    def _failures(self) -> Iterator[tuple[bool, str]]:
        errors = self._monitor.errors()
        for rank, error in errors.items():
            yield not is_effect(error), f"rank {rank} on {self._recorder.node} raised {error.headline}"
        for end in self._exits.values():
            if end.failed and end.rank not in errors:
                yield True, f"rank {end.rank} on {self._recorder.node} {end.how}"

    def report(self) -> Report:
        primary, failure = max(self._failures(), key=lambda pair: pair[0], default=(False, ""))
        return Report(self._recorder.node, failure=failure, primary=primary)

    def take_evidence(self) -> None:
        if not self._evidence_taken:
            self._evidence_taken = True
            self._monitor.take_evidence("stop", EVIDENCE_DEADLINE)
            self.note_exits()
            self._recorder.flush(FLUSH_DEADLINE)

    def let_saves_finish(self, collective: bool) -> None:
        """A `collective` save can only finish while every rank is still there."""
        deadline = time.monotonic() + SAVE_GRACE
        while self._monitor.saving(collective) and time.monotonic() < deadline:
            time.sleep(0.02)
            self.note_exits()

    def _family(self) -> list[psutil.Process]:
        """The live workers' descendants that a signal to their process groups reaches."""
        found = []
        for local, pid in self.pids.items():
            with contextlib.suppress(psutil.Error, OSError):
                below = psutil.Process(pid).children(recursive=True) if local not in self._exits else []
                found += [child for child in below if os.getpgid(child.pid) == pid]
        return found

    def _close_with_evidence(self, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        self.note_exits()
        if len(self._exits) < len(self.pids) and (self.failed or self._monitor.troubled):
            self.take_evidence()
        self._monitor.stopping()
        for local, pid in self.pids.items():
            with contextlib.suppress(psutil.Error):
                if local not in self._exits and psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                    os.kill(pid, signal.SIGKILL)  # it would sit on any other signal for the whole time-out
        grace = timeout if self.grace is None else min(timeout, self.grace)
        deadline, family = time.monotonic() + grace, self._family()
        self._close(death_sig, grace)
        # A wrapper script dies at once, while the Python below it may be saving its state.
        while any(map(is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.02)
        self.note_exits(stopped=True)
