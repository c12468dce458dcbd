"""Inspects a process without its help, and also where ptrace is denied."""

import codecs
import contextlib
import os
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from agent_plugin.monitor import spy
from agent_plugin.probe.contract import STACK_SIGNAL
from agent_plugin.probe.frames import Place, is_ours

SIGNAL_PATIENCE = 0.3  # seconds; the handler needs no GIL, only a turn on a core
SPY_PATIENCE = 1.5  # seconds; py-spy takes 50-140 ms
KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)


def parse_dump(text: str) -> list[Place]:
    """Returns the current thread's frames in faulthandler's output, else the main one's, which is last."""
    threads = re.split(r"^(?=Current thread|Thread 0x|Stack \()", text, flags=re.M)
    threads = [part for part in threads if _FRAME.search(part)]
    if not threads:
        return []
    chosen = next((part for part in threads if part.startswith("Current thread")), threads[-1])
    return [(_unescape(file), int(line), _unescape(name)) for file, line, name in _FRAME.findall(chosen)]


def without_probe(dump: str) -> str:
    """Returns faulthandler's output without the probe's thread and the frames of its wrappers."""
    kept = []
    for block in dump.split("\n\n"):
        lines = block.split("\n")
        theirs = [line for line in lines if not ((frame := _FRAME.match(line)) and is_ours(frame[1]))]
        outermost = [match[1] for match in _FRAME.finditer(block)][-1:]
        if not (outermost and outermost[0].endswith("/probe/thread.py")):
            kept.append("\n".join(theirs))
    return "\n\n".join(kept)


def _unescape(text: str) -> str:
    escapes = r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}"
    return re.sub(escapes, lambda match: codecs.decode(match[0], "unicode_escape"), text)


def _handles_stack_signal(pid: int) -> bool:
    """Whether a process has a handler for the signal, which would otherwise kill it."""
    caught = re.search(r"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(), re.M)
    return bool(caught and int(caught[1], 16) >> (STACK_SIGNAL - 1) & 1)


def stack_by_signal(pid: int, file: str) -> list[Place]:
    """Returns the main thread's stack, even while it holds the GIL."""
    with contextlib.suppress(OSError):
        descriptors = Path(f"/proc/{pid}/fd")
        # Only a process that has our file open is sure to have our handler and not one of its own.
        if not any(_links_to(link, file) for link in descriptors.iterdir()):
            return []
        os.truncate(file, 0)
        if not _handles_stack_signal(pid):  # asked last, since an `exec` drops the handler
            return []
        os.kill(pid, STACK_SIGNAL)
        deadline, seen = time.monotonic() + SIGNAL_PATIENCE, ""
        while time.monotonic() < deadline:
            time.sleep(0.015)
            text = Path(file).read_text(errors="replace")
            if text.endswith("\n") and text == seen:
                break
            seen = text
        return parse_dump(seen)
    return []


def _links_to(link: Path, file: str) -> bool:
    try:
        return os.readlink(link) == file
    except OSError:
        return False


def stack_by_spy(pid: int) -> list[Place]:
    """Returns the main thread's stack, also of a process that is stopped or in the kernel. Needs ptrace."""
    with contextlib.suppress(spy.Unreadable):
        return [frame.place for frame in spy.read(pid, SPY_PATIENCE)[0].frames]
    return []


def is_served(address: str) -> bool | None:
    """Whether the address that the script itself is dialling accepts connections."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=0.3).close()
    except (ConnectionRefusedError, socket.gaierror):
        return False
    except (OSError, ValueError, OverflowError):
        return None
    return True


def oom_kills() -> int | None:
    """Returns how often the kernel has killed for memory in this cgroup, which the workers share."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                files = [f"/sys/fs/cgroup{folder}/memory.events" for folder in (path, "")]
            elif "memory" in controllers:
                files = [f"/sys/fs/cgroup/memory{folder}/memory.oom_control" for folder in (path, "")]
            else:
                continue
            for file in filter(os.path.exists, files):
                if count := re.search(r"^oom_kill (\d+)", Path(file).read_text(), re.M):
                    return int(count[1])
    return None


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def started_by(pid: int, thread_id: int) -> list[int]:
    """Returns the children that one thread has started, or none where the kernel does not list them."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread_id}/children", "rb", 0) as file:
        return list(map(int, file.read().split()))
    return []


def _child_pids(pid: int) -> Iterator[int]:
    """Yields a process's children. Each of its threads lists those that it has started."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            yield from started_by(pid, int(thread))


def children(process: psutil.Process) -> list[psutil.Process]:
    """Returns all descendants. psutil reads every process of the host for this, so it is the fallback."""
    if not KERNEL_LISTS_CHILDREN:
        with contextlib.suppress(psutil.Error):
            return process.children(recursive=True)
        return []
    family = [process] if process.is_running() else []
    for parent in family:
        for pid in sorted(set(_child_pids(parent.pid))):
            with contextlib.suppress(psutil.Error):
                family.append(psutil.Process(pid))
    return family[1:]
