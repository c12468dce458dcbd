"""Puts what is known of a node's timed steps into the form that its pulse has."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from agent_plugin.monitor.timing.lines import Line
from agent_plugin.probe.frames import Place
from elasticboard.events import Frame
from elasticboard.events.timing import PARTS, LineTime, StepTiming

WAITS_DIFFER = 0.05  # of a step, between two ranks, for the lines of both to be of interest


class Summary(NamedTuple):
    """One rank's latest steps. Its lines still lack their source text."""

    timing: StepTiming
    lines: list[Line]  # the longest
    grown: Line | None  # in a slow-down


def _ranks_with_lines(summaries: Mapping[int, Summary]) -> list[int]:
    """Returns the rank that waits least, and the one that waits most if that is far more."""
    waits = {
        rank: summary.timing.shares[PARTS.index("waiting")]
        for rank, summary in summaries.items()
        if summary.timing.shares
    }
    if not waits:
        return []
    slowest, quickest = min(waits, key=waits.__getitem__), max(waits, key=waits.__getitem__)
    return [slowest, quickest] if waits[quickest] - waits[slowest] >= WAITS_DIFFER else [slowest]


def timings_for_pulse(
    summaries: Mapping[int, Summary], frame_of: Callable[[Place], Frame]
) -> dict[int, StepTiming]:
    """Returns each rank's timing. To keep the pulse small, two ranks at most have their longest lines."""

    def line_time(line: Line) -> LineTime:
        return LineTime(line.phase, frame_of(line.place), round(line.seconds, 5), round(line.before, 5))

    with_lines, timings = _ranks_with_lines(summaries), {}
    for rank, (timing, lines, grown) in summaries.items():
        timings[rank] = replace(
            timing,
            lines=tuple(map(line_time, lines)) if rank in with_lines else (),
            slower=replace(timing.slower, line=line_time(grown))
            if timing.slower and grown
            else timing.slower,
        )
    return timings
