"""Puts what is known of a node's timed steps into the form that its pulse has."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from agent_plugin.monitor.measuring.node_curves import RECENT_UP_TO, is_detailed
from agent_plugin.monitor.timing.lines import Line
from agent_plugin.probe.frames import Place
from elasticboard.events import Frame
from elasticboard.events.timing import PARTS, LineTime, StepTiming

RANKS_DIFFER = 0.05  # of a step, between two ranks, for both to be of interest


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
    return [slowest, quickest] if waits[quickest] - waits[slowest] >= RANKS_DIFFER else [slowest]


def is_told_briefly(ranks: Sequence[int], world_size: int) -> bool:
    """Whether the job is so large that reading a timing for each of these ranks would cost too much."""
    return world_size > RECENT_UP_TO and not is_detailed(ranks, world_size)


def _are_alike(timings: list[StepTiming]) -> bool:
    """Whether none has got slower, and they divide their steps in the same way."""
    if any(timing.slower for timing in timings):
        return False
    by_part = zip(*(timing.shares for timing in timings), strict=True)
    return all(max(shares) - min(shares) < RANKS_DIFFER for shares in by_part)


def timings_for_pulse(
    summaries: Mapping[int, Summary], frame_of: Callable[[Place], Frame], briefly: bool = False
) -> dict[int, StepTiming]:
    """Returns each rank's timing. To keep the pulse small, two ranks at most have their longest lines.

    With `briefly`, the first rank stands for all if they are alike.
    """

    def line_time(line: Line) -> LineTime:
        return LineTime(line.phase, frame_of(line.place), round(line.seconds, 5), round(line.before, 5))

    if briefly and summaries and _are_alike([summary.timing for summary in summaries.values()]):
        timing, lines, _ = summaries[first := min(summaries)]
        # Lines of the model are long in every job. Others may be why the whole node is slow.
        long = (line for line in lines if line.seconds >= RANKS_DIFFER * timing.seconds)
        told = tuple(line_time(line) for line in long if line.phase not in ("forward", "backward"))
        return {first: replace(timing, lines=told, for_node=True)}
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
