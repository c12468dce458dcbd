"""Works out from samples of the stack how long a step spends at each line of the user's."""

from typing import NamedTuple

from agent_plugin.monitor.timing.stretch import Lines, Stretch
from agent_plugin.probe.frames import Place
from agent_plugin.probe.messages import Phase
from elasticboard.events.timing import OWN_WORK, Part

FEWEST_HITS = 3  # samples at a line before it is named
LINE_ERRORS = 2.0  # standard errors by which a line's time must have grown
LONG_LINE = 0.02  # of a step
MOST_LINES = 6  # of a rank, in a pulse
GIL_HANDOVER = 0.0006  # seconds that a sample waits for a thread that runs Python code
TIME_SLICE = 0.003  # seconds that it may wait for a CPU before that

Key = tuple[Phase, Place | None]


class Line(NamedTuple):
    """The fields are those of `LineTime`."""

    phase: Phase
    place: Place
    seconds: float
    before: float = 0.0


def part_of(phase: Phase) -> str:
    return "between" if phase in ("data", "other") else phase


class _Samples:
    """The samples of one part of a step, and the seconds that they stand for."""

    def __init__(self, stretch: Stretch, part: Part, on_gpu: bool) -> None:
        self.hits = Lines({key: count for key, count in stretch.lines.items() if part_of(key[0]) == part})
        # Samples are of the host, whose time in a part is not the GPU's. Only the whole step is the same.
        self._count = (stretch.lines if on_gpu else self.hits).total()
        self._seconds = stretch.mean("step" if on_gpu else part)

    def seconds(self, key: Key) -> float:
        return self._seconds * self.hits[key] / max(1, self._count)

    def variance(self, key: Key) -> float:
        share = (self.hits[key] + 0.5) / (self._count + 1)
        return self._seconds**2 * share * (1 - share) / max(1, self._count)


def misplaced(past: Stretch, recent: Stretch) -> float:
    """Returns the seconds of a step that samples may show at the line after new work for the CPU.

    A sample that is due during that work comes late, and may find the thread asleep at a later line.
    """
    lateness = GIL_HANDOVER + min(TIME_SLICE, recent.delay)
    return min(lateness, max(0.0, recent.running - past.running))


def grown_line(past: Stretch, recent: Stretch, part: Part, on_gpu: bool) -> Line | None:
    """Returns the line that accounts for at least half of a part's growth, if the samples show one."""
    before, now = _Samples(past, part, on_gpu), _Samples(recent, part, on_gpu)
    keys = [key for key, hits in now.hits.items() if hits >= FEWEST_HITS]
    if not keys:
        return None

    def growth(key: Key) -> float:
        return now.seconds(key) - before.seconds(key)

    def sure_growth(key: Key) -> float:
        return float(growth(key) - LINE_ERRORS * (now.variance(key) + before.variance(key)) ** 0.5)

    key = max(keys, key=sure_growth)
    least = max((recent.mean(part) - past.mean(part)) / 2, misplaced(past, recent))
    if key[1] and sure_growth(key) > 0 and growth(key) >= least:
        return Line(key[0], key[1], now.seconds(key), before.seconds(key))
    return None


def longest_lines(stretch: Stretch, on_gpu: bool) -> list[Line]:
    """Returns the lines at which the rank's own work takes the longest."""
    lines = []
    for part in OWN_WORK:
        samples = _Samples(stretch, part, on_gpu)
        for (phase, place), hits in samples.hits.items():
            seconds = samples.seconds((phase, place))
            if place and hits >= FEWEST_HITS and seconds >= LONG_LINE * stretch.mean("step"):
                lines.append(Line(phase, place, seconds))
    return sorted(lines, key=lambda line: -line.seconds)[:MOST_LINES]
