"""Makes an even series of the timed steps, in which the steps that were not timed have their share too."""

from collections.abc import Iterator
from math import ceil, log2
from typing import NamedTuple

from ..messages import PHASES, TimedStep

SECONDS_APART = 0.1  # of the series' values, at least; for quicker steps each is a mean over several
SAVE, OTHER = PHASES.index("save"), PHASES.index("other")


class Mean(NamedTuple):
    step: int  # the last of its steps
    time: float  # at which that ended, by the monotonic clock
    seconds: list[float]  # a step, in the order of PHASES


def _untimed_seconds(step: TimedStep) -> list[float]:
    """Returns the seconds of each phase in all the steps between the last timed one and this.

    Their time in saves and in training is known. The latter is split as in this step, and what remains, such
    as an evaluation, is "other".
    """
    _, seconds, training, saves = step["untimed"]
    saves = min(seconds, max(0.0, saves))
    training = min(seconds - saves, max(0.0, training))
    ordinary = sum(step["seconds"]) - step["seconds"][SAVE]
    phases = [training * own / ordinary if ordinary > 0 else 0.0 for own in step["seconds"]]
    phases[SAVE] = saves
    phases[OTHER] += max(0.0, seconds - sum(phases))
    return phases


class PhaseMeans:
    """Gives means over a power of two of steps, so that all ranks have their values at the same steps."""

    def __init__(self) -> None:
        self._sums = [0.0] * len(PHASES)
        self._count = 0  # of the steps in those sums
        self._step = 0  # the last of them
        self._time = 0.0  # at which that ended
        self._usual_seconds = 0.0

    def add(self, step: TimedStep) -> Iterator[Mean]:
        """Yields each mean that is complete now."""
        untimed, seconds = step["untimed"][0], sum(step["seconds"])
        self._usual_seconds += (seconds - self._usual_seconds) * (0.2 if self._usual_seconds else 1.0)
        stride = 2 ** max(0, ceil(log2(SECONDS_APART / max(self._usual_seconds, 1e-5))))
        self._step = step["step"] - untimed - 1
        self._time = step["ended"] - seconds - step["untimed"][1]
        if untimed > 0:
            yield from self._spread(untimed, _untimed_seconds(step), stride)
        yield from self._spread(1, step["seconds"], stride)

    def _spread(self, count: int, seconds: list[float], stride: int) -> Iterator[Mean]:
        last = self._step + count
        while self._step < last:
            taken = min(last - self._step, stride - self._step % stride)
            self._sums = [old + new * taken / count for old, new in zip(self._sums, seconds, strict=True)]
            self._count, self._step = self._count + taken, self._step + taken
            self._time += sum(seconds) * taken / count
            if self._step % stride == 0:
                yield from self.finish()

    def finish(self) -> Iterator[Mean]:
        """Yields the mean of the steps that are left over."""
        if self._count:
            means = [total / self._count for total in self._sums]
            self._sums, self._count = [0.0] * len(PHASES), 0
            yield Mean(self._step, self._time, means)
