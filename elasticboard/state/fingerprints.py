"""Collects a node's recent fingerprints from its pulses, each of which has only the latest few."""

from bisect import bisect_left
from operator import attrgetter

from elasticboard.events import Fingerprint

POSITIONS_KEPT = 12  # they are a second or more apart, and the longest that a rule looks back is 6 s
WIDE_JOB = 256  # ranks; in a wider job they are two seconds or more apart
POSITIONS_KEPT_WIDE = 7

_position = attrgetter("position")


def with_newer(
    known: tuple[Fingerprint, ...], newer: tuple[Fingerprint, ...], world_size: int = 0
) -> tuple[Fingerprint, ...]:
    """Returns the fingerprints of the latest positions. Both tuples and the result are oldest first."""
    merged = known[: bisect_left(known, newer[0].position, key=_position)] + newer
    start = len(merged)
    for _ in range(POSITIONS_KEPT_WIDE if world_size > WIDE_JOB else POSITIONS_KEPT):
        if start:
            start = bisect_left(merged, merged[start - 1].position, hi=start, key=_position)
    return merged[start:]
