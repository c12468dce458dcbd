"""Reads facts about a process from /proc, which does not disturb it."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from agent_plugin.probe.contract import PLACEMENT_VARIABLES

_TRANSPORT = re.compile(r"gloo|nccl|ucc", re.I)  # in the names of a process group's threads


def _read(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""


def is_python(process: psutil.Process) -> bool:
    """Whether the process runs a Python interpreter. Its name does not tell, since scripts change that."""
    with contextlib.suppress(psutil.Error):
        return "python" in process.exe().rpartition("/")[2].lower()
    with contextlib.suppress(psutil.Error):
        return "python" in "".join(process.cmdline()[:1])
    return False


def has_torch(pid: int) -> bool:
    return "libtorch" in _read(pid, "maps")


def uses_gpu(pid: int) -> bool:
    return bool(re.search(r"/dev/(nvidia\d|kfd)", _read(pid, "maps")))


def wakeups(pid: int, thread: int | None) -> int:
    """Returns how often a thread has gone to sleep. One that is blocked, or spins, adds none."""
    status = _read(pid, f"task/{thread}/status") or _read(pid, "status")
    count = re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.M)
    return int(count[1]) if count else 0


@dataclass(frozen=True, eq=False)
class Python:
    """A Python process, as /proc showed it."""

    process: psutil.Process
    words: list[str]
    environment: dict[str, str]  # as it was started: what it has set since then cannot be seen
    ancestors: list[int]  # its parent first
    has_torch: bool
    has_process_group: bool

    @classmethod
    def of(cls, process: psutil.Process) -> "Python":
        threads = " ".join(_read(process.pid, f"task/{thread.id}/comm") for thread in process.threads())
        return cls(
            process,
            process.cmdline(),
            process.environ(),
            [parent.pid for parent in process.parents()],
            has_torch(process.pid),
            bool(_TRANSPORT.search(threads.replace(process.name()[:15], ""))),
        )

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def parent(self) -> int:
        return self.ancestors[0] if self.ancestors else 0

    @property
    def placement(self) -> dict[str, str]:
        return {name: self.environment[name] for name in PLACEMENT_VARIABLES if name in self.environment}
