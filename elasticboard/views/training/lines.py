"""Turns a job's measurements into lines: placed on the axis, split at restarts, and thinned."""

import bisect
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby

from elasticboard import state
from elasticboard.reading.feed import Moment
from elasticboard.views.training.charts import Point, Span

OWN_STEPS_AGREE = 0.05  # of the job's steps; a script's own numbers that are further off count something else
TIME_SLOTS = 32  # a zoom's times are rounded to about this part of it


def resumed_steps(job: state.Job) -> dict[int, int]:
    """Returns the job's step at which each round began, for those that have made a step."""
    offsets = state.step_offsets(job)
    return {round.number: offsets[round.number] for round in job.rounds if round.steps}


def _rounded(value: float) -> float:
    """Returns a value with the digits of a 32-bit float, which halves what is sent."""
    return float(f"{value:.7g}") if math.isfinite(value) else math.nan


def _merge(points: list[Point]) -> Point:
    """Returns one point for several. It has their extremes, so no spike and no NaN is lost."""
    finite = [point for point in points if not math.isnan(point.mean)]
    not_finite = any(point.not_finite for point in points)
    if not finite:
        return points[0]._replace(not_finite=not_finite)
    lowest, highest = min(finite, key=lambda point: point.low), max(finite, key=lambda point: point.high)
    mean = _rounded(sum(point.mean / len(finite) for point in finite))
    extremes = _rounded(lowest.low), _rounded(highest.high), lowest.low_rank, highest.high_rank
    return Point(*points[0][:4], mean, *extremes, not_finite)


def thinned(points: Sequence[Point], most: int, zoom: Span | None) -> tuple[Point, ...]:
    """Returns about `most` points, and as many again within the zoom.

    They merge in slots whose width is a power of two, so that the earlier ones stay while a curve grows.
    """
    start, end = zoom or (math.inf, math.inf)

    def width(places: list[float]) -> float:
        extent = max(places) - min(places) if len(places) > most else 0
        return 2.0 ** math.ceil(math.log2(extent / most)) if extent else 0

    wide = width([point.x for point in points])
    narrow = width([point.x for point in points if start <= point.x <= end])

    def slot(point: Point) -> tuple[int, float, float]:
        size = narrow if start - wide <= point.x <= end + wide else wide
        return point.round, size, point.x // size if size else point.x

    return tuple(_merge(list(group)) for _, group in groupby(points, slot))


class Lines:
    """The lines of one job, over all ranks or over some."""

    def __init__(self, moment: Moment, by_time: bool, ranks: Sequence[int] | None = None) -> None:
        self.moment = moment
        self.by_time = by_time
        self.whole = moment.curves(ranks)
        self._ranks = ranks
        self._finer = state.Curves()

    @cached_property
    def _clocks(self) -> dict[int, list[state.Point]]:
        """For each round, points that tie the job's steps to times."""
        curves = (curve for own in self.whole.by_name.values() for curve in own if not curve.own_steps)
        return {curve.round: curve.points for curve in sorted(curves, key=lambda curve: len(curve.points))}

    @property
    def first_time(self) -> float:
        """When the first value was measured."""
        curves = (curve for own in self.whole.by_name.values() for curve in own)
        return min((curve.points[0].time for curve in curves if curve.points), default=0.0)

    def step_at(self, round: int, time: float) -> float | None:
        """Returns the job's step at a time in a round, or None if no step of it was measured."""
        if not (points := self._clocks.get(round)):
            return None
        index = bisect.bisect_left(points, time, key=lambda point: point.time)
        if index in (0, len(points)):
            return points[max(0, index - 1)].step
        before, after = points[index - 1], points[index]
        return before.step + (after.step - before.step) * (time - before.time) / (after.time - before.time)

    def time_at(self, round: int, step: float) -> float | None:
        """Returns about when a round made a step, or its latest time if it has not got so far."""
        if not (points := self._clocks.get(round)):
            return None
        return points[min(len(points) - 1, bisect.bisect_left(points, step, key=lambda p: p.step))].time

    def read_finer(self, zoom: Span) -> None:
        """Reads a part of the axis in more detail, if the log can have more of it."""
        strides = (curve.stride for own in self.whole.by_name.values() for curve in own)
        if (self.whole.sampled or max(strides, default=1) > 1) and (times := self.times_of(zoom)):
            self._finer = self.moment.curves(self._ranks, times)

    def times_of(self, zoom: Span) -> Span | None:
        """Returns the times around a part of the axis. The second is infinite if that reaches the present.

        They are rounded, since the reader starts afresh for each pair that it has not seen.
        """
        times = zoom if self.by_time else self._times_of_steps(zoom)
        if not times or times[1] <= times[0]:
            return None
        start, end = times
        if end >= self.moment.job.heard:
            return start, math.inf
        slot = 2.0 ** math.floor(math.log2((end - start) / TIME_SLOTS))
        return start // slot * slot, (end // slot + 1) * slot

    def _times_of_steps(self, steps: Span) -> Span | None:
        """Returns times between which all these steps were made, in whichever round."""
        times: list[float] = []
        for number, points in self._clocks.items():
            first = bisect.bisect_left(points, steps[0], key=lambda point: point.step)
            last = bisect.bisect_right(points, steps[1], key=lambda point: point.step)
            is_latest = number == max(self._clocks)
            if last and (first < len(points) or is_latest):
                times.append(points[max(0, first - 1)].time)
                times.append(math.inf if is_latest and last == len(points) else points[: last + 1][-1].time)
        return (min(times), max(times)) if times else None

    def _detailed(self, curve: state.Curve) -> list[state.Point]:
        """Returns a curve's points, with the finer ones in place of those that they cover."""
        for finer in self._finer.by_name.get(curve.name, ()):
            if (finer.round, finer.own_steps) == (curve.round, curve.own_steps) and finer.points:
                first, last = finer.points[0].step, finer.points[-1].step
                before = [point for point in curve.points if point.step < first]
                return [*before, *finer.points, *(point for point in curve.points if point.step > last)]
        return curve.points

    def _steps(self, curve: state.Curve, points: list[state.Point]) -> Iterable[float]:
        """Returns the job's step at each point.

        A script's own step may count epochs or tokens. Its values then go where the job was at their time.
        """
        if curve.own_steps and points and (step := self.step_at(curve.round, points[-1].time)) is not None:
            gap = self._clocks[curve.round][-1].step / len(self._clocks[curve.round])
            if abs(points[-1].step - step) > max(2 * gap, OWN_STEPS_AGREE * step):
                return (self.step_at(curve.round, point.time) or 0 for point in points)
        return (point.step for point in points)

    def of(self, name: str, scale: float = 1.0, delay: float = 0.0) -> tuple[list[Point], list[Point]]:
        """Returns a name's points that led to the present weights, and those that a restart threw away.

        Values are multiplied by `scale`, and on an axis of time they are moved by `delay` seconds.
        """
        kept: list[Point] = []
        discarded: list[Point] = []
        resumed = resumed_steps(self.moment.job)
        for curve in self.whole.by_name.get(name, ()):
            later = (step for number, step in resumed.items() if number > curve.round)
            last_kept, points = min(later, default=math.inf), self._detailed(curve)
            for step, item in zip(self._steps(curve, points), points, strict=True):
                x = item.time + delay if self.by_time else step
                values = item.mean * scale, item.low * scale, item.high * scale
                ranks, not_finite = (item.low_rank, item.high_rank), item.not_finite is not None
                point = Point(x, item.step, item.time, curve.round, *values, *ranks, not_finite)
                (kept if step <= last_kept else discarded).append(point)
        return kept, discarded
