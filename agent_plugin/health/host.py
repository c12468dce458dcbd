"""Judges the host's memory and CPU."""

import math

from agent_plugin.health.cgroups import Cgroups, Memory
from agent_plugin.health.trend import Trend
from elasticboard.events import HealthNotice, HostHealth
from elasticboard.events.text import format_bytes, format_duration

# The share of a limit from which steady growth is warned of. Start-up always grows, and then stops; and the
# host's memory is also other people's.
GROWING_FROM = 0.7  # in a cgroup, once the job trains
OTHERWISE_GROWING_FROM = 0.9
NEARLY_FULL = 0.95  # the share of a cgroup's limit from which no growth is needed
HOST_NEARLY_FULL = 0.99  # the same for the host's memory, of which the kernel keeps a reserve besides
NEARLY_FULL_ROOM = 4 * 2**30  # bytes; more than this is room enough, whatever the share
NEARLY_FULL_FOR = 1.5  # seconds, so that one reading does not decide
THROTTLED = 0.5  # the share of periods in which the CPU quota runs out
THROTTLED_FOR = 30.0  # seconds; imports use any quota up
PEAK_DROP = 0.02  # the share of the limit by which use falls after a peak that has passed
CPU_EVERY = 2.5  # seconds between readings of throttling and pressure, which are means anyway


def _is_nearly_full(memory: Memory) -> bool:
    share = NEARLY_FULL if memory.of_cgroup else HOST_NEARLY_FULL
    return memory.used >= share * memory.limit and memory.free < NEARLY_FULL_ROOM


class Host:
    """Reads the host about once a second."""

    def __init__(self, root: str) -> None:
        self._cgroups = Cgroups(root)
        self.memory: Memory | None = None
        self._trend = Trend()
        self._peak = self._passed_peak = 0  # bytes; growth up to a peak that has passed before is routine
        self._full_since = self._throttled_since = math.inf
        self._cpu_read_at = -math.inf
        self._throttled: float | None = None
        self._pressures: list[float | None] = []

    def read(self, now: float) -> HostHealth:
        before, memory = self.memory, self._cgroups.memory()
        self.memory = memory
        if memory:
            if before and before.limit != memory.limit:
                self._trend = Trend()
                self.forget_peaks()
            self._trend.add(memory.free, now)
            self._peak = max(self._peak, memory.used)
            if self._peak - memory.used > PEAK_DROP * memory.limit:
                self._passed_peak = self._peak
        is_full = memory and _is_nearly_full(memory)
        self._full_since = min(self._full_since, now) if is_full else math.inf
        if now - self._cpu_read_at >= CPU_EVERY:
            self._cpu_read_at, self._throttled = now, self._cgroups.cpu_throttled()
            self._pressures = [self._cgroups.pressure(resource) for resource in ("cpu", "memory", "io")]
            is_throttled = (self._throttled or 0) >= THROTTLED
            self._throttled_since = min(self._throttled_since, now) if is_throttled else math.inf
        cpu_pressure, memory_pressure, io_pressure = self._pressures
        return HostHealth(
            memory_used=memory.used if memory else None,
            memory_limit=memory.limit if memory else None,
            cpu_throttled=self._throttled,
            cpu_pressure=cpu_pressure,
            memory_pressure=memory_pressure,
            io_pressure=io_pressure,
        )

    def forget_peaks(self) -> None:
        """Forgets the peaks of memory use so far.

        The peak of a start does not recur, and that of the last round may be what ended it.
        """
        self._peak = self._passed_peak = 0

    def notices(self, training: bool, now: float) -> list[HealthNotice]:
        found = []
        if text := self._memory_warning(training, now):
            found.append(HealthNotice("memory", "", text, urgent=True))
        if now - self._throttled_since >= THROTTLED_FOR:
            text = f"the cgroup's CPU quota throttles the job in {self._throttled:.0%} of the periods"
            found.append(HealthNotice("cpu", "", text))
        return found

    def _memory_warning(self, training: bool, now: float) -> str:
        if not (memory := self.memory):
            return ""
        limit = "the cgroup's limit of" if memory.of_cgroup else "the host's"
        level = f"memory is at {format_bytes(memory.used)} of {limit} {format_bytes(memory.limit)}"
        growing_from = GROWING_FROM if memory.of_cgroup and training else OTHERWISE_GROWING_FROM
        is_high = memory.used >= growing_from * memory.limit and memory.used > self._passed_peak
        if is_high and (left := self._trend.seconds_left()) is not None:
            return f"{level}, and at this rate runs out in about {format_duration(left)}"
        return f"{level}, and has nearly run out" if now - self._full_since >= NEARLY_FULL_FOR else ""
