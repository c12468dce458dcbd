"""Tracks a process whose probe has connected: which rank it is, and how it ended."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from agent_plugin.monitor.evidence import crash_report
from agent_plugin.monitor.messages import Hello
from agent_plugin.monitor.outside import is_alive
from agent_plugin.monitor.pace import Pace
from agent_plugin.monitor.worker import Worker
from agent_plugin.observer.command import int_or
from agent_plugin.observer.placement import Claim, World, launched_as, ranks_on_node, task_of
from agent_plugin.probe import contract

_FATAL = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}
_EXIT_CODE_FIELD = 49  # of /proc/PID/stat, counted from the one after the name


class WatchedProcess(Worker):
    """A Python process below the watched command.

    It may be a rank, a launcher, or a helper that has inherited a rank's environment.
    """

    def __init__(self, hello: Hello, folder: str, pace: Pace, interrupted: Callable[[], bool]) -> None:
        self.connected_at = time.monotonic()
        super().__init__(hello.worker, 0, -1, pace, pid=hello.pid)
        self._hello = hello
        self._folder = folder
        self._interrupted = interrupted
        self.ancestors: list[int] = []  # its parent first
        self.joined_at = self.died = 0.0  # when each was first seen
        self._targets = [hello.pid]
        self.attach(hello.pid)
        with contextlib.suppress(psutil.Error, OSError):
            self.ancestors = [parent.pid for parent in psutil.Process(hello.pid).parents()]
            self._targets.append(-os.getpgid(hello.pid))

    @property
    def placement(self) -> dict[str, str]:
        """Its launcher's environment variables, as they were at init_process_group or else at its start."""
        return self.joining.placement if self.joining else self._hello.placement

    @property
    def local_rank(self) -> int | None:
        if self._hello.spawn_index is not None:
            return self._hello.spawn_index
        value = self.placement.get("LOCAL_RANK", "")
        return int(value) if value.isdecimal() else None

    @property
    def launched(self) -> Claim | None:
        """The rank that its launcher has given it, if any."""
        return launched_as(self._hello.placement) if self._hello.spawn_index is None else None

    @property
    def joined(self) -> Claim | None:
        """The rank that it has passed to init_process_group, if it has got there."""
        if not (call := self.joining):
            return None
        task, tasks = task_of(call.placement) or (0, 1)  # MPI, and a store that knows, leave them open
        size = call.world_size if call.world_size > 0 else tasks
        return Claim(call.rank if call.rank >= 0 else task, World.of(size, call.placement, call.address))

    @property
    def ranks_on_node(self) -> range:
        return ranks_on_node(self._hello.placement) if self.launched else range(0)

    @property
    def restarts(self) -> int:
        return int_or(self.placement.get("TORCHELASTIC_RESTART_COUNT"), 0)

    @property
    def alive(self) -> bool:
        return bool(self.process and is_alive(self.process))

    def is_peer_of(self, other: "WatchedProcess") -> bool:
        """Whether the two are siblings, or parent and child: Lightning's first rank starts the rest."""
        mine, its = self.ancestors[:1], other.ancestors[:1]
        return mine == its or mine == [other.pid] or its == [self.pid]

    def _notes(self, what: str) -> list[int]:
        """Returns the numbers that a launcher's probe has noted under `what` for it or its group."""
        lines: list[str] = []
        for target in self._targets:
            with contextlib.suppress(OSError):
                lines += Path(contract.exit_file(self._folder, target)).read_text().splitlines()
        return [int(line.split()[1]) for line in lines if line.startswith(what + " ")]

    def dismissed(self) -> bool:
        """Whether it was asked to stop, by its launcher or by a signal to `watch`."""
        return self._interrupted() or self.signalled

    @property
    def signalled(self) -> bool:
        """Whether one of its ancestors has sent it a signal."""
        return any(sender in self.ancestors for sender in self._notes(contract.SIGNALLED))

    def reaped_returncode(self) -> int | None:
        """Returns its return code, from its launcher or, until that has asked, from the kernel."""
        with contextlib.suppress(OSError, IndexError, ValueError):
            fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
            # The kernel shows 0 to those who may not know.
            if fields[0] == "Z" and (status := int(fields[_EXIT_CODE_FIELD])):
                return os.waitstatus_to_exitcode(status)
        return next(iter(self._notes(contract.REAPED)), None)

    def reported_returncode(self) -> int | None:
        """Returns its return code by what its own probe reported, for where the parent is no Python.

        Returns None if it died too suddenly to report anything.
        """
        headline = crash_report(self, self._folder).partition("\n")[0]
        if fatal := next((number for text, number in _FATAL.items() if text in headline), None):
            return -fatal
        if self.error:
            return 1
        if not self.ending:
            return None
        return -self.ending.signal or self.ending.code or 0

    def remove_files(self) -> None:
        for path in (
            contract.exit_file(self._folder, self.pid),
            contract.crash_file(self._folder, self.pid),
            contract.stack_file(self._folder, self.token),
        ):
            Path(path).unlink(missing_ok=True)
