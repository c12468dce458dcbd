"""Finds the file for which a thread of another process waits, from what the kernel shows in /proc.

The call and its path need the right to trace the process, which an agent has over its own workers. Without
it, a wait is still known by the kernel's function that the thread sleeps in.
"""

import contextlib
import os
import platform
from functools import partial
from pathlib import Path
from typing import NamedTuple

from agent_plugin.monitor.slow_files import without_hanging
from agent_plugin.monitor.threads import STORAGE_WAITS, stat_fields
from elasticboard.events import FileWait
from elasticboard.log.mounts import mount_of

LONGEST_PATH = 4096  # bytes
MAX_LINKS = 40  # as in the kernel


class _Call(NamedTuple):
    """A system call on a file, and which of its arguments say what file that is."""

    name: str
    x86_64: int | None
    aarch64: int | None
    descriptor: int | None = None  # of the file, or of the folder in which `path` begins
    path: int | None = None


_CALLS = (
    _Call("read", 0, 63, descriptor=0),
    _Call("read", 17, 67, descriptor=0),
    _Call("read", 19, 65, descriptor=0),
    _Call("write", 1, 64, descriptor=0),
    _Call("write", 18, 68, descriptor=0),
    _Call("write", 20, 66, descriptor=0),
    _Call("sendfile", 40, 71, descriptor=0),
    _Call("fsync", 74, 82, descriptor=0),
    _Call("fsync", 75, 83, descriptor=0),
    _Call("listdir", 217, 61, descriptor=0),
    _Call("stat", 5, 80, descriptor=0),
    _Call("open", 257, 56, descriptor=0, path=1),
    _Call("stat", 262, 79, descriptor=0, path=1),
    _Call("stat", 332, 291, descriptor=0, path=1),
    _Call("access", 269, 48, descriptor=0, path=1),
    _Call("mkdir", 258, 34, descriptor=0, path=1),
    _Call("unlink", 263, 35, descriptor=0, path=1),
    _Call("rename", 264, 38, descriptor=0, path=1),
    _Call("open", 2, None, path=0),
    _Call("stat", 4, None, path=0),
    _Call("stat", 6, None, path=0),
    _Call("access", 21, None, path=0),
    _Call("rename", 82, None, path=0),
    _Call("mkdir", 83, None, path=0),
    _Call("unlink", 87, None, path=0),
)
_BY_NUMBER = {str(getattr(call, platform.machine(), None)): call for call in _CALLS}


def _text_at(pid: int, address: int) -> str:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), LONGEST_PATH, address).partition(b"\0")[0].decode(errors="replace")


def _link(path: str) -> str:
    return os.readlink(os.fsencode(path)).decode(errors="replace")


def _call_and_path(pid: int, thread_id: int) -> tuple[str, str]:
    """Returns the call on a file that a thread is in, and that file. Each is empty where it is not known."""
    with contextlib.suppress(OSError):
        number, *words = Path(f"/proc/{pid}/task/{thread_id}/syscall").read_text().split()
        if call := _BY_NUMBER.get(number):
            arguments = [int(word, 16) for word in words]
            descriptor = -1 if call.descriptor is None else arguments[call.descriptor] & 0xFFFFFFFF
            name = ""
            if call.path is not None:  # the read waits if a fault on a mapped file holds the memory's lock
                name = without_hanging("/proc", partial(_text_at, pid, arguments[call.path]), "")
            base = f"fd/{descriptor}" if 0 <= descriptor < 1 << 31 else "cwd"
            if not name and base == "cwd":
                return call.name, ""
            start = "" if name.startswith("/") else _link(f"/proc/{pid}/{base}")
            return call.name, os.path.join(start, name) if name else start
    return "", ""


def file_wait(pid: int, thread_id: int) -> FileWait | None:
    """Returns what a thread waits for now if that is storage. A pipe, a socket, a lock or a GPU is not."""
    try:
        state = stat_fields(f"/proc/{pid}/task/{thread_id}/stat")[0]
        sleeps_in = Path(f"/proc/{pid}/task/{thread_id}/wchan").read_text()
    except (OSError, IndexError):
        return None
    in_file_system = any(name in sleeps_in for name in STORAGE_WAITS)
    if not (in_file_system or state == "D"):
        return None
    call, path = _call_and_path(pid, thread_id)
    is_file = path.startswith("/") and not path.startswith(("/dev/", "/proc/", "/sys/"))
    return FileWait(call, path) if is_file or (in_file_system and not path) else None


def relayed_wait(pid: int, thread_id: int, relay_pid: int) -> FileWait | None:
    """Returns what the output relay waits for, if a thread waits to write to one of the relay's pipes."""
    call, pipe = _call_and_path(pid, thread_id)
    if call != "write" or not pipe.startswith("pipe:") or not (wait := file_wait(relay_pid, relay_pid)):
        return None
    with contextlib.suppress(OSError):
        folder = f"/proc/{relay_pid}/fd"
        if any(_target(f"{folder}/{descriptor}") == pipe for descriptor in os.listdir(folder)):
            return wait
    return None


def _target(path: str) -> str:
    """Returns what a symbolic link points to, or "" if the path is none."""
    with contextlib.suppress(OSError):
        return _link(path)
    return ""


def _resolve_without_hanging(path: str) -> str:
    """Returns a path with its links followed, up to the first part whose file system does not answer."""
    reached, parts, links = "/", path.split("/"), 0
    while parts and links < MAX_LINKS:
        step = os.path.normpath(os.path.join(reached, parts.pop(0)))
        target = without_hanging(step, partial(_target, step), None)
        if target is None:
            return step
        if target:
            reached = "/" if target.startswith("/") else reached
            parts, links = target.split("/") + parts, links + 1
        else:
            reached = step
    return reached


def with_mount(wait: FileWait, child: int = 0) -> FileWait:
    """Returns a wait with the mount that its file is on. The first time, a hung one takes a second."""
    mount = mount_of(_resolve_without_hanging(wait.path)) if wait.path else None
    if not mount:
        return FileWait(wait.call, wait.path, child=child)
    return FileWait(wait.call, wait.path, mount.point, mount.type, mount.source, child)
