"""Signals the workers' process groups, and waits for them to end."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

import psutil

from elasticboard.system.stopwatch import Stopwatch

POLL = 0.02  # seconds
# Seconds from SIGKILL until a worker counts as stuck: torch's grace, within these bounds. A sound worker
# with much pinned memory takes many seconds to end.
REAP_TIMEOUT = 10.0, 30.0
BLOCKED_GRACE = 5.0  # seconds; a rank that is blocked in a collective cannot run its handler anyway


@dataclass(frozen=True)
class Grace:
    """The time from the signal that stops a node's workers to SIGKILL."""

    seconds: float  # torch's --shutdown-timeout
    may_shorten: bool  # the user has not set the time-out

    @property
    def to_reap(self) -> float:
        least, most = REAP_TIMEOUT
        return min(max(self.seconds, least), most)

    def is_over(self, waited: float, planned: bool, blocked: bool) -> bool:
        """Whether it is time for SIGKILL.

        After a fault, that is earlier where every rank has been `blocked` ever since the signal.
        """
        if self.may_shorten and blocked and not planned:
            return waited >= min(self.seconds, BLOCKED_GRACE)
        return waited >= self.seconds


def signal_group(pid: int, number: signal.Signals) -> None:
    """Sends a signal to a worker's process group, or to the worker alone where it leads none."""
    with contextlib.suppress(OSError):
        try:
            os.killpg(pid, number)
        except ProcessLookupError:
            os.kill(pid, number)


def _has_threads_left(process: psutil.Process) -> bool:
    """Whether any thread of the process still runs.

    A process shows as a zombie while its other threads end, and has no exit code until then. The monitor's
    `is_alive` counts that as dead.
    """
    with contextlib.suppress(psutil.Error):
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False


def live_members(workers: Collection[int]) -> list[psutil.Process]:
    """Returns the live processes among these workers and in their groups, also those that have lost their
    parent.
    """
    found = []
    for pid in psutil.pids() if workers else ():
        with contextlib.suppress(psutil.Error, OSError):
            if pid in workers or os.getpgid(pid) in workers:
                found.append(psutil.Process(pid))
    return list(filter(_has_threads_left, found))


def wait_for_groups(workers: Collection[int], is_over: Callable[[float], bool]) -> None:
    """Waits until the workers' groups are empty, or `is_over` says so, given the seconds waited.

    A wrapper script dies of a signal at once, while the Python below it may be saving its state.
    """
    waited = Stopwatch()
    while members := live_members(workers):
        while any(map(_has_threads_left, members)):
            if is_over(waited.elapsed):
                return
            time.sleep(POLL)
