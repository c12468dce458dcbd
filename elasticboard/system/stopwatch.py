"""A stopwatch for time-outs that a suspended job must not use up."""

import time

LONGEST_GAP = 5.0  # seconds; no loop that reads a stopwatch sleeps for much longer


class Stopwatch:
    """Measures the time in which this process ran, provided that it is read every few seconds.

    A long gap between readings is shortened, not dropped as by the monitor's `AwakeClock`. The polls of a
    large job are seconds apart, and their time-outs must still expire.
    """

    def __init__(self) -> None:
        self._read = time.monotonic()
        self._elapsed = 0.0

    @property
    def elapsed(self) -> float:
        now = time.monotonic()
        gap, self._read = now - self._read, now
        self._elapsed += min(gap, LONGEST_GAP)
        return self._elapsed
