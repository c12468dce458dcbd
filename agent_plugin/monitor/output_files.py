"""Reads the ends of the files to which a worker prints. This is for where no relay has its output."""

import contextlib
import os

from agent_plugin.monitor.slow_files import without_hanging

TAIL = 256 << 10  # bytes; each rank that the watchdog ends prints some 10 KB of native stacks


def tail(path: str, start: int, written_since: float = 0.0) -> str:
    """Returns the end of a regular file, from `start` at the earliest. Nothing, if it is older than asked."""
    return without_hanging(path, lambda: _read_tail(path, start, written_since), "")


def _read_tail(path: str, start: int, written_since: float) -> str:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                if status.st_mtime >= written_since:
                    file.seek(max(start if start <= status.st_size else 0, status.st_size - TAIL))
                    return file.read(TAIL).decode(errors="replace")
    return ""
