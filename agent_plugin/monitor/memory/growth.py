"""Tells steady growth of memory from warm-up, single allocations and a sawtooth.

Time is cut into parts, and only the lowest reading of each counts, so passing peaks are ignored. Memory grows
if that floor has risen evenly, step for step, through several parts in a row. The same test runs on parts of
twice the length, four times and so on, which finds ever slower leaks in constant memory.
"""

from collections import deque
from itertools import pairwise
from statistics import median
from typing import NamedTuple

PART_SECONDS = 2.0  # of the shortest part
PART_STEPS = 2  # at least, so that a part has a whole step however slow that is
SCALES = 13  # the longest parts last over two hours
RISES = 4  # from part to part at least, so that up to three allocations in a row are no trend
REMEMBERED = 32  # parts of each length
EVEN_SHARE = 0.35  # of the mean rise, which each one reaches
LATEST_SHARE = 0.5  # the same for the latest one
KEEPS_UP = 0.75  # the share of the earlier rate below which growth is levelling off
SMALL_KEEPS_UP = 0.95  # the same for growth so small that it needs more than RISES parts
MAPPED_SHARE = 0.25  # of the growth; if less is newly mapped, a buffer of fixed size is being filled
OVER_BELOW = 0.25  # of the rate that was found
FALL = 16 << 20  # bytes by which a floor falls after a peak that has passed


class Part(NamedTuple):
    time: float  # these two are of its first reading
    step: int
    size: int  # these two are the lowest, in bytes
    mapped: int

    def merged(self, later: "Part") -> "Part":
        return Part(self.time, self.step, min(self.size, later.size), min(self.mapped, later.mapped))


class Growth(NamedTuple):
    first: Part
    last: Part

    @property
    def grown(self) -> int:
        return self.last.size - self.first.size

    @property
    def per_step(self) -> float:
        return self.grown / (self.last.step - self.first.step)

    @property
    def per_second(self) -> float:
        return self.grown / (self.last.time - self.first.time)


class _Scale:
    """The latest parts of one length."""

    def __init__(self) -> None:
        self.parts: deque[Part] = deque(maxlen=REMEMBERED)
        self.unpaired: Part | None = None  # the first half of the next longer part
        self._peak: int | None = None
        self._passed_peak: int | None = None  # growth up to a level that it has come down from is routine

    def add(self, part: Part) -> None:
        self.parts.append(part)
        if self._peak is None or part.size > self._peak:
            self._peak = part.size
        elif self._peak - part.size > FALL:
            self._passed_peak = self._peak

    def growth(self, least: float, rises: int) -> Growth | None:
        """Returns the growth over the latest rises, if it is steady and at least so many bytes."""
        parts = list(self.parts)[-rises - 1 :]
        if len(parts) <= rises:
            return None
        whole = Growth(parts[0], parts[-1])
        is_new = self._passed_peak is None or whole.last.size - self._passed_peak >= least
        is_allocated = whole.last.mapped - whole.first.mapped >= MAPPED_SHARE * whole.grown
        if whole.grown < least or not is_new or not is_allocated:
            return None
        rates = [Growth(*pair).per_step for pair in pairwise(parts)]
        is_even = min(rates) >= EVEN_SHARE * whole.per_step and rates[-1] >= LATEST_SHARE * whole.per_step
        usual = median(Growth(*pair).per_step for pair in pairwise(self.parts))
        keeps_up = SMALL_KEEPS_UP if rises > RISES else KEEPS_UP
        if not is_even or sum(rates[-2:]) < KEEPS_UP * sum(rates[:2]) or whole.per_step < keeps_up * usual:
            return None
        return Growth(parts[1], parts[-1])  # it may have begun at any time in the first part


class GrowthDetector:
    """Takes the readings of one figure. `growth` is set for as long as that grows."""

    def __init__(self) -> None:
        self.growth: Growth | None = None
        self.size = 0  # the latest reading
        self._scales = [_Scale() for _ in range(SCALES)]
        self._part: Part | None = None  # the shortest one that is under way
        self._found_on = 0  # the scale of `growth`
        self._found_rate = 0.0  # bytes a step
        self._finest = 0  # growth that has once stopped has to go on for longer the next time

    def add(self, reading: Part, least: float) -> None:
        """Takes a reading. Growth counts once it amounts to `least` bytes."""
        self.size, part = reading.size, self._part
        if part and (reading.time - part.time < PART_SECONDS or reading.step - part.step < PART_STEPS):
            self._part = part.merged(reading)
            return
        self._part = reading
        for index, scale in enumerate(self._scales):
            if not part:
                return
            scale.add(part)
            if not self.growth:
                self._look(index, least, RISES)
            elif index == self._found_on and not self._goes_on(self.growth):
                return
            part, scale.unpaired = (scale.unpaired.merged(part), None) if scale.unpaired else (None, part)

    def look_again(self, least: float) -> None:
        """Looks with less proof, since another rank grows. Ranks that leak alike are then named together."""
        for index in range(SCALES):
            if not self.growth:
                self._look(index, least / 2, RISES - 1)

    def _look(self, index: int, least: float, rises: int) -> None:
        if index < self._finest:
            return
        # A leak that is too slow for so few parts need not wait for as many of twice the length.
        for count in range(rises, 2 * RISES):
            if growth := self._scales[index].growth(least, count):
                self.growth, self._found_on, self._found_rate = growth, index, growth.per_step
                return

    def _goes_on(self, growth: Growth) -> bool:
        parts = self._scales[self._found_on].parts
        if Growth(parts[-3], parts[-1]).per_step >= OVER_BELOW * self._found_rate:
            self.growth = Growth(growth.first, parts[-1])
            return True
        self.growth, self._finest = None, min(self._found_on + 1, SCALES - 1)
        for scale in self._scales:  # or the longer parts would find the growth that has just stopped
            scale.parts.clear()
            scale.unpaired = None
        return False
