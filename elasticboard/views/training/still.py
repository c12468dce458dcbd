"""Draws `CurveCharts` as SVG, for the report and for a saved notebook, where Bokeh does not run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import when
from elasticboard.views.training.charts import (
    DISCARDED_COLOUR,
    MARK_COLOURS,
    MEAN_COLOUR,
    NOT_FINITE_COLOUR,
    OTHER_COLOUR,
    RANK_COLOUR,
    RANK_DISCARDED_COLOUR,
    REDONE_COLOUR,
    CurveChart,
    CurveCharts,
    Mark,
    Point,
    Span,
    format_value,
    is_drawn,
    runs,
    spike,
)

WIDTH, HEIGHT = 2000, 500  # of the picture's own grid, which is stretched to fit
SAVE_HEIGHT = 20  # of a save's tick below the picture, in that grid


@dataclass(frozen=True)
class _Frame:
    """The part of a curve that is in the picture."""

    start: float
    end: float
    low: float
    high: float
    log_scale: bool

    def x(self, place: float) -> int:
        return round(WIDTH * (place - self.start) / (self.end - self.start))

    def place(self, point: Point, value: float) -> str:
        scale = math.log if self.log_scale else float
        low, high = scale(self.low), scale(self.high)
        share = (scale(max(value, self.low)) - low) / (high - low) if high > low else 0.5
        return f"{self.x(point.x)},{HEIGHT * (1 - share):.0f}"

    def shows(self, point: Point) -> bool:
        return self.start <= point.x <= self.end and is_drawn(point.mean, self.log_scale)

    def unbroken(self, points: tuple[Point, ...]) -> Iterator[list[Point]]:
        for run in runs(points):
            yield from (list(part) for shown, part in groupby(run, self.shows) if shown)


def _frame(curve: CurveChart, span: Span, log_scale: bool) -> _Frame:
    inside = (point for point in curve.points if span[0] <= point.x <= span[1])
    values = [value for point in inside for value in (point.low, point.high) if is_drawn(value, log_scale)]
    low, high = min(values, default=1.0), max(values, default=1.0)
    room = max(0.0, curve.least_span * max(-low, high) - (high - low)) / 2 if high > low else 0.0
    return _Frame(*span, low - room, high + room, log_scale)


def _line(frame: _Frame, points: tuple[Point, ...], colour: str, banded: bool = False) -> Iterator[Html]:
    """Yields a line, in which a point with no neighbour shows as a dot, and its band."""
    for part in frame.unbroken(points):
        if banded and any(point.low != point.high for point in part):
            edge = [frame.place(point, point.high) for point in part]
            edge += [frame.place(point, point.low) for point in reversed(part)]
            yield tag("polygon", points=" ".join(edge), fill=colour)
            peaks = [(point, spike(part, index)) for index, point in enumerate(part)]
            lines = (
                f"M{frame.place(point, point.mean)}L{frame.place(point, peak)}"
                for point, peak in peaks
                if peak is not None
            )
            yield tag("path.spikes", d="".join(lines), stroke=colour)
        outline = " ".join(frame.place(point, point.mean) for point in part)
        yield tag("path", d=f"M{outline}h0", stroke=colour)


def _strips(frame: _Frame, spans: list[Span], colour: str, tip: str) -> Iterator[Html]:
    for start, end in spans:
        if end >= frame.start and start <= frame.end:
            left, right = max(0, frame.x(start)), min(WIDTH, frame.x(end))
            outline = f"M{left},0H{right}V{HEIGHT}H{left}Z"
            yield tag("path.strip", tag("title", tip), d=outline, color=colour)


def _mark(frame: _Frame, mark: Mark) -> Html:
    is_save = mark.kind == "save"
    outline = f"M{frame.x(mark.x)},{HEIGHT + SAVE_HEIGHT if is_save else 0}V{HEIGHT}"
    spec = "path" if is_save else "path.moment"
    return tag(spec, tag("title", mark.text), d=outline, stroke=MARK_COLOURS[mark.kind])


def _figure(curve: CurveChart, curves: CurveCharts, span: Span, now: float) -> Html:
    frame = _frame(curve, span, curves.log_scale)
    picture = tag(
        "svg",
        _strips(frame, list(curves.redone), REDONE_COLOUR, "Steps that were redone"),
        _strips(frame, curve.not_finite_spans(), NOT_FINITE_COLOUR, "NaN or infinite"),
        _line(frame, curve.discarded, DISCARDED_COLOUR, banded=True),
        _line(frame, curve.rank_discarded, RANK_DISCARDED_COLOUR),
        _line(frame, curve.other, OTHER_COLOUR),
        _line(frame, curve.kept, MEAN_COLOUR, banded=True),
        _line(frame, curve.rank, RANK_COLOUR),
        (_mark(frame, mark) for mark in curves.marks if frame.start <= mark.x <= frame.end),
        viewBox=f"0 0 {WIDTH} {HEIGHT}",
        preserveAspectRatio="none",
        role="img",
        aria_label=curve.heading,
    )
    values: list[float] = [frame.high, frame.low] if frame.high > frame.low else [frame.high]
    ends = (when(x, now) if curves.by_time else tag("span", f"step {x:,.0f}") for x in span)
    return tag(
        "figure",
        tag("figcaption", curve.heading),
        tag(
            "div.values" if len(values) > 1 else "div.values.level",
            any(map(frame.shows, curve.points)) and (tag("span", format_value(value)) for value in values),
        ),
        picture,
        tag("div.times", ends),
    )


def still_curves(curves: CurveCharts, now: float) -> Html:
    """Returns the curves as pictures. Times of another day than `now` get their date."""
    start, end = curves.zoom or curves.extent
    span = start, max(end, start + 1)
    return tag("div.still-charts.still-curves", (_figure(item, curves, span, now) for item in curves.curves))
