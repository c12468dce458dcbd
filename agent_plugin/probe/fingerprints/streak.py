"""Finds the step from which a value has not been finite. The monitor uses this too, for the loss."""

from math import isfinite


class BadStreak:
    """Takes values in the order of their steps. A step may have several, and is bad if one of them is."""

    def __init__(self) -> None:
        self.since = 0  # the first of the latest bad steps in a row; 0 once a good one has followed
        self._step = 0
        self._step_is_bad = False

    def add(self, step: int, value: float) -> None:
        if step > self._step:  # only now is the step before known to be complete
            if not self._step_is_bad:
                self.since = 0
            self._step, self._step_is_bad = step, False
        if not isfinite(value):
            self._step_is_bad, self.since = True, self.since or step
