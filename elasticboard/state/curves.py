"""Folds measurements into curves of a bounded size, across ranks, for charts."""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from elasticboard import events as ev
from elasticboard.events.measurements import AVERAGED
from elasticboard.state.job import Job
from elasticboard.state.rounds import Round
from elasticboard.state.steps import job_step

POINTS = 2_000  # of one name over all rounds, at most; a screen has no more pixels


class Point(NamedTuple):
    """One step of a curve, or several steps in a row, over all the ranks that were read."""

    step: int  # the job's own; of several steps, the first
    time: float
    mean: float  # of the finite values; NaN where there is none, as for the next two
    low: float
    high: float  # a spike shows here or in `low`, however many steps the point stands for
    low_rank: int
    high_rank: int
    peak_step: int  # at which `high` was measured
    not_finite: float | None  # the first NaN or infinity among the values


@dataclass(frozen=True)
class Curve:
    """One name's values in one round. Steps that are redone after a restart are in two rounds' curves.

    A round has a further curve where the script numbers its steps anew, as with a second Trainer.
    """

    name: str
    round: int
    points: list[Point]  # by step
    own_steps: bool = False  # the script has given the steps to `eb.log`
    stride: int = 1  # the steps that one point stands for, at most


@dataclass(frozen=True)
class Curves:
    """A job's curves."""

    by_name: dict[str, list[Curve]] = field(default_factory=dict)  # each in the order of the rounds
    ranks: frozenset[int] = frozenset()  # whose values are in them; of a large job, others add only spikes
    sampled: bool = False  # the log is so long that only a sample of it was read
    # By name and rank, the mean of each phase's logged values. Only curves between two times have them.
    rank_means: dict[str, dict[int, float]] = field(default_factory=dict)


def step_numbering(job: Job, round: Round) -> Callable[[int, float], int]:
    """Returns a function from a worker's own count and its time to the job's step."""
    if any(event.counted and event.source != "optimizer" for event in round.numbered.values()):
        # The script has numbered its steps anew within the round.
        return lambda counted, time: job_step(job, round, counted, time)
    offset = job_step(job, round, 0)
    return lambda counted, _: offset + counted


@dataclass(slots=True)
class _Bin:
    """The values of some steps in a row."""

    step: int
    time: float
    total: float = 0.0
    count: int = 0
    low: float = math.inf
    high: float = -math.inf
    low_rank: int = -1
    high_rank: int = -1
    peak_step: int = 0
    not_finite: float | None = None
    drawn: Point | None = None  # until it changes

    def add(self, step: int, ranks: list[int], values: list[float], fair: bool) -> None:
        """Takes the ranks' values at one step. They count towards the mean if they are a `fair` sample."""
        self.drawn = None
        if not math.isfinite(sum(values)):
            if self.not_finite is None:
                self.not_finite = next((value for value in values if not math.isfinite(value)), None)
            ranks = [rank for rank, value in zip(ranks, values, strict=True) if math.isfinite(value)]
            if not (values := list(filter(math.isfinite, values))):
                return
        if fair:
            self.total, self.count = self.total + sum(values), self.count + len(values)
        if (low := min(values)) < self.low:
            self.low, self.low_rank = low, ranks[values.index(low)]
        if (high := max(values)) > self.high:
            self.high, self.high_rank, self.peak_step = high, ranks[values.index(high)], step

    def merge(self, other: "_Bin") -> None:
        self.drawn = None
        self.step, self.time = min((self.step, self.time), (other.step, other.time))
        self.total, self.count = self.total + other.total, self.count + other.count
        if other.low < self.low:
            self.low, self.low_rank = other.low, other.low_rank
        if other.high > self.high:
            self.high, self.high_rank, self.peak_step = other.high, other.high_rank, other.peak_step
        if self.not_finite is None:
            self.not_finite = other.not_finite

    def point(self, shift: int, mean_before: float) -> Point:
        """Returns the point. Where it has only spikes, the line of the mean goes on as it was."""
        if self.drawn and self.count and self.drawn.step == self.step + shift:
            return self.drawn
        if self.low > self.high:
            mean = low = high = math.nan
        else:
            mean = self.total / self.count if self.count else mean_before
            mean = (self.low + self.high) / 2 if math.isnan(mean) else mean
            low, high = min(self.low, mean), max(self.high, mean)
        ranks = self.low_rank, self.high_rank
        self.drawn = Point(
            self.step + shift, self.time, mean, low, high, *ranks, self.peak_step + shift, self.not_finite
        )
        return self.drawn


@dataclass
class _Bins:
    """One name's bins, by round and by their step over `stride`."""

    stride: int = 1
    bins: dict[tuple[int, int], _Bin] = field(default_factory=dict)
    rounds: set[int] = field(default_factory=set)

    def at(self, round: int, step: int, time: float) -> _Bin:
        key = round, step // self.stride
        known = self.bins.get(key)
        if known is None:
            self.rounds.add(round)
            known = self.bins[key] = _Bin(step, time)
        elif step < known.step:
            known.step, known.time = step, time
        return known

    def shrink(self, most: int) -> None:
        while len(self.bins) > max(most, 2 * len(self.rounds)):
            self.stride *= 2
            bins, self.bins = self.bins, {}
            for (round, number), item in sorted(bins.items(), key=lambda pair: pair[0]):
                known = self.bins.setdefault((round, number // 2), item)
                if known is not item:
                    known.merge(item)


class CurveFolder:
    """Takes in measurements in any order, in bounded memory. It is for one thread at a time."""

    def __init__(
        self, ranks: Collection[int] | None = None, between: tuple[float, float] = (0.0, math.inf)
    ) -> None:
        """It leaves out the values of other ranks than these, and those outside these two times."""
        self._wanted = ranks
        self._between = between
        self._names: dict[tuple[str, bool], _Bins] = {}  # by name, and whether the steps are the script's
        self._ranks: set[int] = set()
        self._sums: dict[str, dict[int, tuple[float, int]]] = {}  # with their counts, by name and rank

    def add(self, record: ev.Measurements) -> None:
        for table in record.tables:
            for name, step, time, ranks, values in self._columns(table, record.time):
                bins = self._names.get((name, table.own_steps))
                if bins is None:
                    bins = self._names[name, table.own_steps] = _Bins()
                bins.at(record.round, step, time).add(step, ranks, values, not table.has_spikes)
                if len(bins.bins) > POINTS:
                    bins.shrink(POINTS)
                if self._between[0] and name.startswith(AVERAGED) and table.holds != "spikes":
                    sums = self._sums.setdefault(name, {})
                    for rank, value in zip(ranks, values, strict=True):
                        total, count = sums.get(rank, (0.0, 0))
                        sums[rank] = total + value, count + 1

    def _columns(
        self, table: ev.Table, now: float
    ) -> Iterator[tuple[str, int, float, list[int], list[float]]]:
        """Yields each name and step of a table that is wanted, with its time, and the ranks' values."""
        rows = [row for row, rank in enumerate(table.ranks) if self._wanted is None or rank in self._wanted]
        if not rows:
            return
        ranks, count = [table.ranks[row] for row in rows], len(table.steps)
        if not table.has_spikes:
            self._ranks.update(ranks)
        start, end = self._between
        for index, step in enumerate(table.steps):
            if not start <= (time := now - table.ago[index]) <= end:
                continue
            for name, numbers in table.values.items():
                values = list(map(float, numbers[index::count]))
                if len(values) < len(table.ranks):
                    values *= len(ranks)
                elif len(rows) < len(values):
                    values = [values[row] for row in rows]
                yield name, step, time, ranks, values

    def _recent(self, pulses: Iterable[ev.Pulse]) -> dict[tuple[str, bool, int], dict[int, _Bin]]:
        """Returns the values in the nodes' latest pulses, by name, kind of step, round and step."""
        found: dict[tuple[str, bool, int], dict[int, _Bin]] = {}
        for pulse in pulses:
            for table in pulse.measured:
                for name, step, time, ranks, values in self._columns(table, pulse.time):
                    bins = found.setdefault((name, table.own_steps, pulse.round), {})
                    bins.setdefault(step, _Bin(step, time)).add(step, ranks, values, fair=True)
        return found

    def curves(self, job: Job, pulses: Iterable[ev.Pulse] = (), sampled: bool = False) -> Curves:
        """Returns the curves up to the job's time. The pulses add what the nodes have not logged yet."""
        recent, rounds = self._recent(pulses), {round.number: round for round in job.rounds}
        logged: dict[tuple[str, bool, int], list[_Bin]] = {key: [] for key in recent}
        for (name, own_steps), bins in self._names.items():
            for (number, _), item in sorted(bins.bins.items(), key=lambda pair: pair[0]):
                if item.time <= job.heard:
                    logged.setdefault((name, own_steps, number), []).append(item)
        by_name: dict[str, list[Curve]] = {}
        first_not_finite = self._first_not_finite(job)
        for key, items in sorted(logged.items(), key=lambda pair: (pair[0][0], pair[0][2])):
            name, own_steps, number = key
            if number not in rounds:
                continue
            stride = self._names[name, own_steps].stride if (name, own_steps) in self._names else 1
            logged_to = (items[-1].step // stride + 1) * stride if items else -math.inf
            items += (item for step, item in sorted(recent.get(key, {}).items()) if step >= logged_to)
            if event := first_not_finite.get(key):  # its node may not be among those that were read
                items = _with_not_finite(items, event)
            numbering = (lambda step, _: step) if own_steps else step_numbering(job, rounds[number])
            for points in _runs(items, numbering):
                by_name.setdefault(name, []).append(Curve(name, number, points, own_steps, stride))
        means = {
            name: {rank: total / count for rank, (total, count) in sums.items()}
            for name, sums in self._sums.items()
        }
        return Curves(by_name, frozenset(self._ranks), sampled, means)

    def _first_not_finite(self, job: Job) -> dict[tuple[str, bool, int], ev.NonFiniteValue]:
        """Returns the first NaN or infinity of the wanted ranks, by name, kind of step and round."""
        found: dict[tuple[str, bool, int], ev.NonFiniteValue] = {}
        for event in job.all(ev.NonFiniteValue):
            in_time = self._between[0] <= event.time - event.ago <= self._between[1]
            if in_time and (self._wanted is None or event.rank in self._wanted):
                key = event.name, event.own_step, event.round
                if key not in found or event.step < found[key].step:
                    found[key] = event
        return found


def _with_not_finite(items: list[_Bin], event: ev.NonFiniteValue) -> list[_Bin]:
    """Returns the bins with the event's value in the one that has its step."""
    index = max(0, bisect_right(items, event.step, key=attrgetter("step")) - 1)
    if not items or items[index].not_finite is not None:
        return items
    marked = replace(items[index], not_finite=float(event.value), drawn=None)
    return [*items[:index], marked, *items[index + 1 :]]


def _runs(items: list[_Bin], numbering: Callable[[int, float], int]) -> list[list[Point]]:
    """Returns the bins' points, in runs whose steps go up."""
    runs: list[list[Point]] = []
    last: Point | None = None
    for item in items:
        point = item.point(numbering(item.step, item.time) - item.step, last.mean if last else math.nan)
        if last is None or point.step <= last.step:
            runs.append([])
        runs[-1].append(last := point)
    return runs
