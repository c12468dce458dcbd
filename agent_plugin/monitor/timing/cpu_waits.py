"""Asks the kernel how long a rank's threads have run, and how long they have waited for a CPU.

That tells a script's own slowness from that of a machine on which too much is running.
"""

import contextlib
import os
from typing import NamedTuple

HELPERS_EVERY = 2.5  # seconds between readings of all threads and children, each of which takes 15 µs
MOST_HELPERS = 256


class CpuUse(NamedTuple):
    """Shares of the time since the last reading."""

    running: float  # these two are the training thread's
    delayed: float
    helper_running: float  # the most of any other thread or child, such as a DataLoader's worker
    helper_delayed: float


UNKNOWN = CpuUse(running=1.0, delayed=0.5, helper_running=0.0, helper_delayed=0.0)  # so it is taken for busy


def _read(path: str) -> list[bytes]:
    with open(path, "rb", buffering=0) as file:
        return file.read(8192).split()


def _seconds(task: str) -> tuple[float, float]:
    """Returns the seconds for which a task in /proc has run, and has waited for a CPU."""
    running, delayed = _read(f"{task}/schedstat")[:2]
    return int(running) / 1e9, int(delayed) / 1e9


def _helpers(pid: int, thread_id: int) -> dict[str, tuple[float, float]]:
    threads = [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    tasks = [f"/proc/{pid}/task/{thread}" for thread in threads if thread != thread_id]
    with contextlib.suppress(OSError):  # not every kernel lists children
        tasks[:0] = [f"/proc/{int(child)}" for child in _read(f"/proc/{pid}/task/{thread_id}/children")]
    found = {}
    for task in tasks[:MOST_HELPERS]:
        with contextlib.suppress(OSError, ValueError):  # it has ended
            found[task] = _seconds(task)
    return found


class CpuMeter:
    def __init__(self) -> None:
        self._own: tuple[float, float, float] | None = None  # when it was read, and the two counts
        self._helpers: dict[str, tuple[float, float]] = {}
        self._helpers_read = 0.0
        self._helper_shares = (0.0, 0.0)

    def read(self, pid: int, thread_id: int, now: float) -> CpuUse:
        try:
            running, delayed = _seconds(f"/proc/{pid}/task/{thread_id}")
            if now - self._helpers_read >= HELPERS_EVERY:
                self._read_helpers(pid, thread_id, now)
        except (OSError, ValueError):
            return UNKNOWN
        last, self._own = self._own, (now, running, delayed)
        if not last or not running or now <= last[0]:  # a kernel that keeps no counts gives zeros
            return UNKNOWN
        seconds = now - last[0]
        ran, waited = (
            min(1.0, max(0.0, spent / seconds)) for spent in (running - last[1], delayed - last[2])
        )
        return CpuUse(ran, waited, *self._helper_shares)

    def _read_helpers(self, pid: int, thread_id: int, now: float) -> None:
        last, self._helpers = self._helpers, _helpers(pid, thread_id)
        seconds, self._helpers_read = now - self._helpers_read, now
        if last:
            running, delayed = (
                max(
                    (own[at] - last.get(task, (0.0, 0.0))[at] for task, own in self._helpers.items()),
                    default=0,
                )
                for at in (0, 1)
            )
            self._helper_shares = running / seconds, delayed / seconds
