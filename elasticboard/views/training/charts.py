"""The Training view's charts as plain data, which `figures.py` draws with Bokeh and `still.py` as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

MarkKind = Literal["restart", "save", "error", "warning"]
Span = tuple[float, float]

SPIKE_WIDTHS = 3.0  # of the neighbours' band, by which a spike stands out from it

# A canvas cannot follow the page's theme, so these colours suit both.
MEAN_COLOUR = "#3b82d9"
DISCARDED_COLOUR = "#8b95a3"
RANK_COLOUR = "#e8871e"
RANK_DISCARDED_COLOUR = "#a9714b"
OTHER_COLOUR = "#12a182"
REDONE_COLOUR = "#9a6fd6"
NOT_FINITE_COLOUR = "#d3273e"
MARK_COLOURS: dict[MarkKind, str] = {
    "restart": REDONE_COLOUR, "save": MEAN_COLOUR, "error": NOT_FINITE_COLOUR, "warning": "#f0b429",
}  # fmt: skip


class Point(NamedTuple):
    """One measurement at one step, or at several steps that thinning has merged."""

    x: float  # its place on the axis: the step, or seconds since the epoch
    step: int
    time: float
    round: int
    mean: float  # over the ranks. It is NaN if no value was finite, as are `low` and `high`
    low: float
    high: float
    low_rank: int = -1  # the rank that had `low`
    high_rank: int = -1
    not_finite: bool = False  # some value was NaN or infinite


@dataclass(frozen=True)
class CurveChart:
    """One measurement over a job. Each of its lines is in the order in which it was measured."""

    name: str
    title: str
    unit: str = ""
    kept: tuple[Point, ...] = ()  # the steps that led to the present weights
    discarded: tuple[Point, ...] = ()  # the steps that a restart has thrown away
    rank: tuple[Point, ...] = ()  # the chosen rank alone, in the steps of `kept`
    rank_discarded: tuple[Point, ...] = ()  # the same in the steps of `discarded`
    other: tuple[Point, ...] = ()  # the job that is laid over this one
    latest: Point | None = None
    least_span: float = 0.001  # of the vertical axis, as a share of the values

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    @property
    def points(self) -> tuple[Point, ...]:
        return self.kept + self.discarded + self.rank + self.rank_discarded + self.other

    @property
    def is_level(self) -> bool:
        """Whether all its finite values are the same, as with a learning rate that has no schedule."""
        values = (value for point in self.points for value in (point.low, point.high) if math.isfinite(value))
        first = next(values, None)
        return all(value == first for value in values)

    def not_finite_spans(self) -> list[Span]:
        """Returns the stretches of the axis in which every point has a NaN or an infinity."""
        spans: list[Span] = []
        for run in (*runs(self.kept), *runs(self.discarded)):
            for before, point in zip((None, *run), run, strict=False):
                if point.not_finite and before and before.not_finite:
                    spans[-1] = spans[-1][0], point.x
                elif point.not_finite:
                    spans.append((point.x, point.x))
        return spans


class Mark(NamedTuple):
    """Something that happened, shown across every curve."""

    x: float
    kind: MarkKind
    text: str
    label: str = ""  # a few letters that are drawn beside it


@dataclass(frozen=True)
class CurveCharts:
    """The curves on the screen. They share one axis and its marks."""

    subject: str  # the job; the figures last while it stays the same
    curves: tuple[CurveChart, ...]
    marks: tuple[Mark, ...] = ()
    redone: tuple[Span, ...] = ()  # where steps were made for a second time
    by_time: bool = False
    log_scale: bool = False
    zoom: Span | None = None
    zoomed_by_hand: bool = False  # the browser has told of `zoom`, and may have moved on since
    rank_label: str = ""
    other_label: str = ""

    @property
    def extent(self) -> Span:
        """The stretch of the axis that has every point and mark."""
        places = [point.x for curve in self.curves for point in curve.points]
        places += [mark.x for mark in self.marks]
        return min(places, default=0.0), max(places, default=0.0)


def runs(points: tuple[Point, ...]) -> Iterator[tuple[Point, ...]]:
    """Splits points at each restart. No line joins the parts, so a jump between them stands out."""
    first = 0
    for index in range(1, len(points) + 1):
        if index == len(points) or points[index].round != points[first].round:
            yield points[first:index]
            first = index


def spike(part: Sequence[Point], index: int) -> float | None:
    """Returns the edge of the band at a point, if that stands far out from the points beside it.

    A band that is one pixel wide is too pale to notice, so such a value gets a line of its own.
    """
    point, beside = part[index], [*part[max(0, index - 1) : index], *part[index + 1 : index + 2]]
    if not beside or point.low == point.high:
        return None
    low, high = min(item.low for item in beside), max(item.high for item in beside)
    margin = SPIKE_WIDTHS * (high - low)
    if point.high > high + margin:
        return point.high
    return point.low if point.low < low - margin else None


def is_drawn(value: float, log_scale: bool) -> bool:
    """Whether a value has a place on the vertical axis."""
    return math.isfinite(value) and (value > 0 or not log_scale)


def format_value(value: float) -> str:
    """Returns a measurement with four significant digits."""
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
