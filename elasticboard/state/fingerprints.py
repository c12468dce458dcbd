"""Collects a node's recent fingerprints from its pulses, each of which has only the latest few."""

from elasticboard.events import Fingerprint

POSITIONS_KEPT = 12  # they are a second or more apart, and the longest that a rule looks back is 6 s


def with_newer(known: tuple[Fingerprint, ...], newer: tuple[Fingerprint, ...]) -> tuple[Fingerprint, ...]:
    """Returns the fingerprints of the latest positions. Both arguments and the result are oldest first."""
    start = newer[0].position
    merged = [item for item in known if item.position < start] + list(newer)
    oldest = sorted({item.position for item in merged})[-POSITIONS_KEPT:][0]
    return tuple(item for item in merged if item.position >= oldest)
