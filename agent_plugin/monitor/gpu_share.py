"""Works out how much of a step a rank's collectives take on its GPU, and when to ask for their times.

A collective's kernel runs until the last rank has reached it, so the rank whose collectives are shortest is
the one that the others wait for. The times come from the recorder's entries. Reading those holds the worker's
GIL and asks CUDA, so it is done rarely.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from statistics import median
from typing import NamedTuple

# Steps are judged in blocks of at least this many seconds. The host runs ahead in bursts and torch looks for
# finished collectives every 0.1 s, so the length of one short step says little.
BLOCK = 0.5
MIN_BLOCKS = 3  # blocks for one figure at least, so that their median leaves one pause out
RECENT_BLOCKS = 20  # blocks for one figure at most
CHANGE = 0.25  # of the step time; a figure from before such a change is withdrawn
CONFIRM_AFTER = 5.0  # seconds until a new figure is measured again
REFRESH_EVERY = 60.0  # seconds
RETRY_AFTER = 2.0  # seconds until the first retry where the probe gave too little; they double
CHANGE_MEMORY = 120.0  # seconds; each change in that time but the first two doubles what the next one takes


class Timed(NamedTuple):
    """One finished collective. Its times are by the host's monotonic clock."""

    issued: float
    finished: float  # when torch noticed
    duration: float  # seconds on the GPU


class Mark(NamedTuple):
    """The end of a block of steps."""

    time: float  # at which the host ended a step
    step: int


class Figure(NamedTuple):
    waiting: float
    steps: int
    since: float  # when the first of them began


def share_of_steps(marks: Sequence[Mark], collectives: Sequence[Timed], overflowed: bool) -> Figure | None:
    """Returns the median share of the blocks whose collectives are all known.

    `overflowed` says that older entries have dropped out of the recorder.
    """
    ordered = sorted(collectives)
    # A block lasts from when the GPU finished the block before until it finished this one.
    ends: list[tuple[Mark, int]] = []
    for mark in marks:
        count = bisect_right(ordered, mark.time, key=attrgetter("issued"))
        if count and (not ends or count > ends[-1][1]) and count < len(ordered):
            ends.append((mark, count))
    shares = []
    for (_, first), (_, last) in pairwise(ends):
        length = ordered[last - 1].finished - ordered[first - 1].finished
        busy = sum(collective.duration for collective in ordered[first:last])
        if length > 0:
            shares.append(min(1.0, busy / length))
    if len(shares) < (1 if overflowed else MIN_BLOCKS):
        return None
    return Figure(median(shares), ends[-1][0].step - ends[0][0].step, ends[0][0].time)


def _step_times(marks: Sequence[Mark]) -> list[float]:
    return [(later.time - sooner.time) / (later.step - sooner.step) for sooner, later in pairwise(marks)]


class GpuShare:
    def __init__(self) -> None:
        self.figure: Figure | None = None
        self.unavailable = False  # the recorder has no durations to give
        self._marks: deque[Mark] = deque(maxlen=RECENT_BLOCKS + 1)  # since the step time last changed
        self._step_time = 0.0  # when the figure was measured
        self._changes: deque[float] = deque(maxlen=4)  # so a change takes 12 blocks at most
        self._confirmed = False
        self._due = 0.0
        self._retry_after = RETRY_AFTER

    def note_step(self, step: int, ended: float) -> None:
        """Takes the latest step's number, and its end by the host's monotonic clock."""
        if self._marks and (step <= self._marks[-1].step or ended - self._marks[-1].time < BLOCK):
            return
        self._marks.append(Mark(ended, step))
        recent_changes = sum(ended - when < CHANGE_MEMORY for when in self._changes)
        needed = MIN_BLOCKS * 2 ** max(0, recent_changes - 2)
        latest = list(self._marks)[-needed - 1 :]
        if self.figure and len(latest) > needed and self._has_changed(_step_times(latest)):
            self._changes.append(ended)
            # The first of these blocks may have begun before the change.
            self._marks = deque(latest[1:], maxlen=self._marks.maxlen)
            self.figure, self._confirmed, self._due = None, False, 0.0

    def _has_changed(self, step_times: list[float]) -> bool:
        slower = min(step_times) > self._step_time * (1 + CHANGE)
        return slower or max(step_times) < self._step_time / (1 + CHANGE)

    def request(self, ended: float, now: float) -> float | None:
        """Returns from what time on collectives are wanted, if the probe is to be asked now.

        `ended` is the end of the latest step. A block is whole only once a later collective has finished.
        """
        marks = list(self._marks)
        if now < self._due or len(marks) <= MIN_BLOCKS or ended <= marks[MIN_BLOCKS].time:
            return None
        self._due = now + self._retry_after
        self._retry_after = min(2 * self._retry_after, REFRESH_EVERY)
        return marks[0].time - (marks[1].time - marks[0].time)  # a block earlier, to learn when that ended

    def add_answer(self, collectives: Sequence[Timed], overflowed: bool, now: float) -> None:
        self.unavailable = not collectives
        marks = list(self._marks)
        if figure := share_of_steps(marks, collectives, overflowed):
            self.figure, self._step_time = figure, median(_step_times(marks))
            self._due = now + (REFRESH_EVERY if self._confirmed else CONFIRM_AFTER)
            self._confirmed, self._retry_after = True, RETRY_AFTER
