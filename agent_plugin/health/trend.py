"""Predicts when a resource that shrinks steadily will be used up."""

from collections import deque

SPANS = (6.0, 30.0, 150.0, 750.0, 3_750.0)  # seconds over which a trend is looked for
PARTS = 3  # of a span; the room must shrink from each to the next, so that one jump is no trend
MAX_EXTRAPOLATION = 5  # a trend is extrapolated for at most so many times its span
LONGEST_FORESIGHT = 3_600.0  # seconds
SOONEST = 1.0  # seconds; readings are no closer than that
EVENNESS = 0.5  # the latest fall is at least this share of the largest; less is levelling off


class Trend:
    """Takes readings of the room that is left, in any unit."""

    def __init__(self) -> None:
        # For each span: when each part began, and the most room in it, which ignores passing peaks of use.
        self._parts: dict[float, deque[tuple[float, int]]] = {span: deque(maxlen=PARTS + 2) for span in SPANS}
        self._room = 0

    def add(self, room: int, now: float) -> None:
        self._room = room
        for span, parts in self._parts.items():
            if parts and now - parts[-1][0] < span / PARTS:
                parts[-1] = parts[-1][0], max(parts[-1][1], room)
            else:
                parts.append((now, room))

    def seconds_left(self) -> float | None:
        """Returns the seconds until nothing is left, if that can be predicted."""
        for span, parts in self._parts.items():
            if len(parts) < PARTS + 2:
                continue
            *whole, _ = parts
            falls = [whole[index][1] - whole[index + 1][1] for index in range(PARTS)]
            if min(falls) <= 0 or falls[-1] < EVENNESS * max(falls) or self._room >= whole[-1][1]:
                continue
            left = self._room * (whole[-1][0] - whole[0][0]) / sum(falls)
            if left <= min(MAX_EXTRAPOLATION * span, LONGEST_FORESIGHT):
                return max(left, SOONEST)
        return None
