"""Reads a process through py-spy, or says how to get the permission that this needs."""

import contextlib
import os
import re
from pathlib import Path

import psutil

from agent_plugin.monitor import spy
from agent_plugin.monitor.outside import is_alive
from agent_plugin.observer.errors import CannotObserve

DUMP_TIMEOUT = 5.0  # seconds; a dump takes 0.1 s on an idle core
ATTEMPTS = 3  # a stack that changes while it is read comes out inconsistent
_DENIED = re.compile(r"permission denied|operation not permitted|os error (1|13)\b", re.I)
_CAP_SYS_PTRACE = 19


def require() -> None:
    """Raises CannotObserve if py-spy is not installed."""
    if not spy.program():
        raise CannotObserve(
            "`attach` takes stacks with py-spy, which is not installed. Run `pip install py-spy`."
        )


def dump(pid: int) -> list[spy.Thread]:
    """Returns the process's threads, the main one first."""
    for attempt in range(ATTEMPTS):
        try:  # the last is without variables: one odd object can spoil them all
            return spy.read(pid, DUMP_TIMEOUT, with_locals=attempt < ATTEMPTS - 1)
        except spy.Unreadable as error:
            reason = str(error)
        with contextlib.suppress(psutil.Error):
            if _DENIED.search(reason) and is_alive(psutil.Process(pid)):
                raise denied(pid)
    raise spy.Unreadable(reason.partition("\n")[0])


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text().strip()
    return ""


def denied(pid: int) -> CannotObserve:
    """Returns the error for a process that may not be read, with the remedy for this host."""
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
    """Returns advice on how to get permission to read a process.

    `owner` is set where that is another user; `capable` says whether root here has CAP_SYS_PTRACE.
    """
    sudo = 'Run `sudo -E env "PATH=$PATH" elasticboard attach PID`'
    if scope == "3":
        return "kernel.yama.ptrace_scope is 3, which forbids it to everyone until the host is rebooted."
    if not capable:
        as_owner = f"It belongs to {owner}: run `attach` as that user. Else: " if owner else ""
        return (
            f"{as_owner}SYS_PTRACE is missing here, as in most containers. "
            "For a container that is running, use "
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
