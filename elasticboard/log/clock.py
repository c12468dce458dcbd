"""Keeps the job's clock, which is that of its first writer. All times in a log are on it.

One writer keeps posting the time in the log. Whoever disagrees with it watches it tick, and so learns its
own offset. File times would not do: on Lustre and GPFS they come from the client's clock, and etcd has none.
"""

import math
import secrets
import time

from elasticboard.log.protocol import Log

TICK = 0.25  # seconds between the keeper's posts
CHECK_EVERY = 2.0  # seconds, for all other writers
TOLERANCE = 2.0  # seconds of disagreement that are put down to delays
TICK_TIMEOUT = 0.45  # seconds for the next tick
STEADY = 0.15  # seconds by which two ticks in a row may differ in their delay
FARTHEST = 2 * 86_400.0  # seconds; a post that is older belongs to a job that is over


def posted_time(tick: bytes | None) -> float | None:
    """Returns the time in a tick, or None if there is none."""
    try:
        posted = float((tick or b"").split()[0])
    except (ValueError, IndexError):
        return None
    return posted if math.isfinite(posted) else None


def _uptime() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class JobClock:
    """This process's estimate of the job's clock."""

    def __init__(self, log: Log, job: str = "") -> None:
        self._log = log
        self._job = job
        self._boot = time.time() - _uptime()
        self._mark = secrets.token_hex(4).encode()
        self._stopped: bytes | None = None  # a post that was seen to stand still
        self._checked = float("-inf")
        self.offset = 0.0  # seconds that the job's clock is ahead of this host's
        self.keeps = False

    def local(self) -> float:
        """Returns this host's time, without the jumps that setting its clock would cause."""
        return self._boot + _uptime()

    def now(self) -> float:
        """Returns the time on the job's clock."""
        return self.local() + self.offset

    def follow(self) -> None:
        """Updates the offset, for a reader.

        It writes nothing, and takes half a second once if the job has gone silent.
        """
        if time.monotonic() - self._checked >= CHECK_EVERY:
            self._checked = time.monotonic()
            self._is_running(self._log.read_clock(self._job))

    def tend(self, job: str) -> None:
        """Updates the offset, for a writer, and takes the clock over if nobody keeps it.

        Call it before each write and, while this writer `keeps` the clock, once a tick.
        """
        if job != self._job:
            self._job, self._checked = job, float("-inf")
        if time.monotonic() - self._checked < (0.8 * TICK if self.keeps else CHECK_EVERY):
            return
        if (tick := self._log.read_clock(self._job)) is None:
            self._post(first=True)
            tick = self._log.read_clock(self._job)
        self.keeps = self._mark in (tick or b"") or not self._is_running(tick)
        if self.keeps:
            self._post(first=False)
        self._checked = time.monotonic()

    def _post(self, first: bool) -> None:
        self._log.write_clock(self._job, b"%017.3f %s\n" % (self.now(), self._mark), first)

    def _is_running(self, tick: bytes | None) -> bool:
        """Whether another writer keeps the clock.

        If its time differs from ours, this also measures the offset.
        """
        if (
            (posted := posted_time(tick)) is None
            or tick == self._stopped
            or abs(posted - self.now()) > FARTHEST
        ):
            return False
        if abs(posted - self.now()) < TOLERANCE:
            return True
        offsets: list[float] = []
        deadline = time.monotonic() + TICK_TIMEOUT
        while len(offsets) < 8 and time.monotonic() < deadline:
            time.sleep(0.005)
            if (latest := self._log.read_clock(self._job)) != tick and (
                posted := posted_time(latest)
            ) is not None:
                tick, deadline = latest, time.monotonic() + 2 * TICK_TIMEOUT
                offsets.append(posted - self.local())
                # One late tick would look like a slow clock, so two ticks in a row must show the same offset.
                if len(offsets) > 1 and abs(offsets[-1] - offsets[-2]) < STEADY:
                    offset = max(offsets[-2:])
                    self.offset = round(offset, 3) if abs(offset) >= TOLERANCE / 2 else 0.0
                    break
        self._stopped = None if offsets else tick
        return bool(offsets)
