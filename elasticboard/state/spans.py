"""Merges, clips and measures stretches of time that may overlap."""

from collections.abc import Iterable

Span = tuple[float, float]  # start, end


def merged(spans: Iterable[Span]) -> list[Span]:
    """Returns the same times, in order and with no overlap."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        elif end > start:
            joined.append((start, end))
    return joined


def clipped(spans: Iterable[Span], start: float, end: float) -> list[Span]:
    """Returns the spans cut to `start` and `end`. One that lies outside them ends before it starts."""
    return [(max(first, start), min(last, end)) for first, last in spans]


def length(spans: Iterable[Span]) -> float:
    """Returns the seconds that lie in at least one of the spans."""
    return sum(end - start for start, end in merged(spans))
