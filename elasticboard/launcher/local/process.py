"""One node on this machine: an agent's process, and all that descends from it."""

import contextlib
import signal
import subprocess
from collections.abc import Collection
from dataclasses import dataclass

import psutil

from elasticboard.events import NodeFrozen, NodeThawed
from elasticboard.system.reaper import REAPER_NAME

FROZEN_AFTER = 2  # checks; when everything is suspended and resumed, the launcher may be the first to wake


def _status(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return psutil.STATUS_DEAD


@dataclass
class NodeProcess:
    """One running agent and its descendants."""

    name: str
    agent: subprocess.Popen[bytes]
    stopped_checks: int = 0  # in a row, at which the launcher has found its agent stopped
    logged_freeze: NodeFrozen | None = None  # what the log says of it

    def family(self) -> list[psutil.Process]:
        """Returns the agent and its descendants. The agent is first, so that it cannot see its workers go."""
        try:
            agent = psutil.Process(self.agent.pid)
            return [agent, *agent.children(recursive=True)]
        except psutil.Error:
            return []

    def send_all(self, number: signal.Signals) -> None:
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    @property
    def frozen(self) -> bool:
        return _status(self.agent.pid) == psutil.STATUS_STOPPED

    def check_frozen(self, workers: Collection[int]) -> NodeFrozen | NodeThawed | None:
        """Returns the event to log if anybody has stopped or continued it. `workers` are its own, by pid."""
        self.stopped_checks = self.stopped_checks + 1 if self.frozen else 0
        if not self.stopped_checks and self.logged_freeze:
            self.logged_freeze = None
            return NodeThawed(self.name)
        if self.stopped_checks >= FROZEN_AFTER:
            states = set(map(_status, workers)) - {psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD}
            freeze = NodeFrozen(self.name, workers_run=bool(states) and psutil.STATUS_STOPPED not in states)
            if freeze != self.logged_freeze:
                self.logged_freeze = freeze
                return freeze
        return None

    def freeze(self) -> None:
        self.send_all(signal.SIGSTOP)
        self.logged_freeze = NodeFrozen(self.name)  # by the command's result

    def thaw(self) -> None:
        self.send_all(signal.SIGCONT)

    def kill(self) -> None:
        """Kills its processes at once, as a power cut would. Its reaper stays, to clear up."""
        frozen = self.frozen
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                if REAPER_NAME not in process.cmdline():
                    process.kill()
                elif frozen:
                    process.resume()
        self.agent.wait()
