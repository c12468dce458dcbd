"""Asks the kernel how long a rank's threads have run, and how long they have waited for a CPU.

That tells a script's own slowness from that of a machine on which too much is running.
"""

import contextlib
import os
from typing import NamedTuple

HELPERS_EVERY = 2.5  # seconds between readings of all threads and children, each of which takes 15 µs
MOST_HELPERS = 256
# In the names of the backends' threads. They yield their CPU again and again, so they wait for one far longer
# than other threads do, and that holds up only the collectives.
NETWORK_THREADS = (b"gloo", b"nccl")
# Shares of the time. A thread that runs and waits for a CPU less than this, as the probe's does while it
# samples, does no work that a step waits for.
IDLE_RUNNING, IDLE_DELAYED = 0.02, 0.1


class CpuUse(NamedTuple):
    """Shares of the time since the last reading."""

    running: float  # these two are the training thread's
    delayed: float
    helper_running: float  # the most of any other thread or child, such as a DataLoader's worker
    helper_delayed: float
    network_delayed: float = 0.0  # the same of the backends' threads, which do not count as helpers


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


def _is_thread(task: str) -> bool:
    return "/task/" in task


def _is_for_network(task: str) -> bool:
    try:
        name = b" ".join(_read(f"{task}/comm")).lower()
    except OSError:
        return False
    return _is_thread(task) and any(word in name for word in NETWORK_THREADS)


class CpuMeter:
    def __init__(self) -> None:
        self._own: tuple[float, float, float] | None = None  # when it was read, and the two counts
        self._helpers: dict[str, tuple[float, float]] = {}
        self._for_network: dict[str, bool] = {}
        self._helpers_read = 0.0
        self._helper_shares = (0.0, 0.0, 0.0)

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
        known = self._for_network
        self._for_network = {
            task: known[task] if task in known else _is_for_network(task) for task in self._helpers
        }
        if not last:
            return
        running = delayed = network_delayed = 0.0
        for task, counts in self._helpers.items():
            before = last.get(task, (0.0, 0.0))
            ran, waited = (counts[0] - before[0]) / seconds, (counts[1] - before[1]) / seconds
            if self._for_network[task]:
                network_delayed = max(network_delayed, waited)
            elif not _is_thread(task) or ran >= IDLE_RUNNING or waited >= IDLE_DELAYED:
                running, delayed = max(running, ran), max(delayed, waited)
        self._helper_shares = running, delayed, network_delayed
