"""Runs py-spy, without pausing its target, and says how to get the permission that it needs."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import msgspec
import psutil

from agent_plugin.monitor.outside import spy_program
from agent_plugin.probe.frames import Place
from agent_plugin.watch.errors import CannotObserve

PATIENCE = 10.0  # seconds; a dump takes 0.1 s on an idle core
ATTEMPTS = 3  # a stack that changes while it is read comes out torn
_DENIED = re.compile(r"permission denied|operation not permitted|os error (1|13)\b", re.I)
_CAP_SYS_PTRACE = 19


class Local(msgspec.Struct, frozen=True):
    name: str
    repr: str | None = None


class SpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: list[Local] | None = None  # read for ranks and peers, and never recorded

    @property
    def function(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def place(self) -> Place:
        return self.filename, self.line, self.function

    def text(self, name: str) -> str:
        return next((local.repr or "" for local in self.locals or () if local.name == name), "").strip('"')

    def number(self, name: str) -> int | None:
        """None also for a negative one, which torch uses for "not given"."""
        return int(text) if (text := self.text(name)).isdecimal() and len(text) < 10 else None


class Thread(msgspec.Struct):
    frames: list[SpyFrame]  # innermost first
    thread_name: str | None = None
    os_thread_id: int | None = None
    active: bool = False  # on a core, or ready for one
    owns_gil: bool = False

    def frame(self, function: str, file: str) -> SpyFrame | None:
        return next(
            (at for at in self.frames if at.function == function and at.filename.endswith(file)), None
        )


class Unreadable(Exception):
    """py-spy's own reason."""


def program() -> str:
    if found := spy_program():
        return found
    raise CannotObserve(
        "`attach` takes stacks with py-spy, which is not installed. Run `pip install py-spy`."
    )


def dump(pid: int) -> list[Thread]:
    """The process's threads, the main one first."""
    reason = "it has no Python stack"
    for attempt in range(ATTEMPTS):
        details = ["--locals"] * (attempt < ATTEMPTS - 1)  # one odd object can spoil them all
        command = [program(), "dump", "--nonblocking", "--json", *details, "--pid", str(pid)]
        try:
            # In a session of its own, Ctrl-C does not reach it.
            done = subprocess.run(
                command,
                capture_output=True,
                stdin=subprocess.DEVNULL,
                timeout=PATIENCE,
                start_new_session=True,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Unreadable(str(error)) from None
        if done.returncode and _DENIED.search(said := done.stderr.decode(errors="replace")) and _lives(pid):
            raise denied(pid)
        if done.returncode:
            reason = said.strip().partition("\n")[0].removeprefix("Error: ")
            continue
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            threads = [one for one in msgspec.json.decode(done.stdout, type=list[Thread]) if one.frames]
            threads.reverse()  # py-spy lists the oldest last
            if threads:
                return sorted(
                    threads, key=lambda one: (one.os_thread_id != pid, one.thread_name != "MainThread")
                )
    raise Unreadable(reason)


def _lives(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text().strip()
    return ""


def denied(pid: int) -> CannotObserve:
    bounds = re.search(r"^CapBnd:\s*(\w+)", _read("/proc/self/status"), re.M)
    capable = not bounds or bool(int(bounds[1], 16) >> _CAP_SYS_PTRACE & 1)
    owner = ""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        owner = process.username() if process.uids().effective != os.geteuid() else ""
    remedy = how_to_get_ptrace(owner, _read("/proc/sys/kernel/yama/ptrace_scope"), capable)
    return CannotObserve(
        f"No permission to read process {pid} (ptrace). {remedy} "
        "`elasticboard watch -- COMMAND` needs no permission, from the job's next start."
    )


def how_to_get_ptrace(owner: str, scope: str, capable: bool) -> str:
    """`owner` is set where that is another user; `capable` says whether root here has CAP_SYS_PTRACE."""
    sudo = 'Run `sudo -E env "PATH=$PATH" elasticboard attach PID`'
    if scope == "3":
        return "kernel.yama.ptrace_scope is 3, which forbids it to everyone until the host is rebooted."
    if not capable:
        return (
            f"It belongs to {owner}: run `attach` as that user. Else: "
            * bool(owner)
            + "SYS_PTRACE is missing here, as in most containers. For a container that is running, use "
            "`docker exec --privileged CONTAINER elasticboard attach` or `kubectl debug --profile=general "
            "--target=CONTAINER`. For the next one, `docker run --cap-add SYS_PTRACE`, or "
            "`securityContext.capabilities.add: [SYS_PTRACE]`."
        )
    if owner:
        return f"It belongs to {owner}. {sudo}."
    if scope in ("1", "2"):
        return (
            f"kernel.yama.ptrace_scope is {scope}. {sudo}, or first `sudo sysctl kernel.yama.ptrace_scope=0`."
        )
    return f"{sudo}. If that fails too, a seccomp, AppArmor or SELinux policy forbids process_vm_readv."
