"""Provides a clock that stops while this process is suspended, as by `scontrol suspend` or SIGSTOP.

Waits are measured by it, so that a suspension never counts towards --hang-timeout.
"""

import threading
from dataclasses import dataclass
from time import monotonic

SUSPENDED_AFTER = 2.0  # seconds without a reading; the monitor's threads take several every second
EDGE = 0.5  # seconds by which workers may be stopped later, or resumed sooner, than this process


@dataclass
class Suspension:
    began: float  # like `ended`, a time of `time.monotonic`
    ended: float
    workers_ran: bool = False  # only this process was stopped


class AwakeClock:
    """Measures time without suspensions, for any thread.

    It must be read more often than every SUSPENDED_AFTER seconds.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read = monotonic()
        self._suspended = 0.0
        self._untold: list[Suspension] = []

    def now(self) -> float:
        with self._lock:
            before, self._read = self._read, monotonic()
            if self._read - before > SUSPENDED_AFTER:
                self._suspended += self._read - before
                self._untold.append(Suspension(before, self._read))
            return self._read - self._suspended

    def note_worker_ran(self, when: float) -> None:
        """Notes that a worker ran at `when`, by `time.monotonic`, which a host's processes share."""
        with self._lock:
            for suspension in self._untold:
                suspension.workers_ran |= suspension.began + 2 * EDGE < when < suspension.ended - EDGE

    def take_suspensions(self) -> list[Suspension]:
        """Returns the new suspensions that are so old that the workers' queued messages have been read."""
        with self._lock:
            due = [item for item in self._untold if monotonic() - item.ended > EDGE]
            self._untold = self._untold[len(due) :]
            return due
