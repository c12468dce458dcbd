"""Describes charts as plain data, so that views can make them and tests read them without Bokeh.

A view with charts puts `slot()` into its HTML and has a function in `board.CHARTS`. `figures.py` draws them
with Bokeh, and `still_charts.py` as SVG for the report.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from elasticboard.views.markup import Html, tag

POINTS = 400  # of one line, at most: about one for each pixel of a chart's width
LATEST_POINTS = 100  # of those, the ones that are never merged, so that zooming in on the present shows more

MarkKind = Literal["fault", "exclusion", "restart"]

# A canvas cannot follow the page's theme, so these colours suit both.
INK = "#7c8798"
PALETTE = ("#3b82d9", "#e8871e", "#12a182", "#d65db1", "#9a6fd6", "#b39b00", "#22b3d1", "#a9714b")
MARK_COLOURS: dict[MarkKind, str] = {"fault": "#d3273e", "exclusion": "#f0b429", "restart": "#9a6fd6"}


@dataclass(frozen=True)
class Line:
    """One series. It has a value for each of its chart's times, and None leaves a gap."""

    label: str
    values: tuple[float | None, ...]
    is_limit: bool = False  # a bound on the other lines, drawn dashed
    colour: int = 0  # its place in the palette, so that one thing has one colour in every chart

    @property
    def css_colour(self) -> str:
        return INK if self.is_limit else PALETTE[self.colour % len(PALETTE)]


@dataclass(frozen=True)
class Chart:
    """Lines with one unit."""

    title: str
    unit: str
    times: tuple[float, ...]  # seconds since the epoch, rising
    lines: tuple[Line, ...]
    top: float | None = None  # of the axis; None: it follows the data

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title


@dataclass(frozen=True)
class Mark:
    """Something that happened, shown across every chart."""

    time: float
    kind: MarkKind
    text: str


@dataclass(frozen=True)
class Charts:
    """The charts of one view. They share a time axis and marks."""

    subject: str = ""  # what they are about; the zoom lasts while it stays the same
    charts: tuple[Chart, ...] = ()
    marks: tuple[Mark, ...] = ()


def slot() -> Html:
    """Returns the element in which the browser shows the view's charts."""
    return tag("div", data_charts=True, data_key="charts")


def thinned(chart: Chart, keep: Callable[[Iterable[float]], float] = max) -> Chart:
    """Returns the chart with at most about `POINTS` times. Of the values that merge, `keep` picks one.

    The latest times stay as they are. The others fall into slots that are a power of two of seconds long,
    so that they stay where they are while the chart grows.
    """
    times = chart.times
    if len(times) <= POINTS:
        return chart
    old = len(times) - LATEST_POINTS
    seconds = 2 ** math.ceil(math.log2(max(1.0, (times[old] - times[0]) / (POINTS - LATEST_POINTS))))
    slots = [list(rows) for _, rows in groupby(range(old), lambda row: times[row] // seconds)]
    slots += [[row] for row in range(old, len(times))]

    def merged(values: Sequence[float | None], rows: list[int]) -> float | None:
        known = [value for row in rows if (value := values[row]) is not None]
        return keep(known) if known else None

    lines = tuple(
        replace(line, values=tuple(merged(line.values, rows) for rows in slots)) for line in chart.lines
    )
    return replace(chart, times=tuple(times[rows[-1]] for rows in slots), lines=lines)
