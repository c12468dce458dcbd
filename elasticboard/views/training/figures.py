"""Draws `CurveCharts` as Bokeh figures that share one axis, and keeps them up to date."""

import math
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby
from typing import Any

from bokeh import models
from bokeh.models.annotations import geometry
from bokeh.plotting import figure

from elasticboard.views.charts import INK
from elasticboard.views.plotting import empty_figure, keep_in_browser, local_ms, plain, short, time_labels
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
    MarkKind,
    Point,
    Span,
    is_drawn,
    runs,
    spike,
)
from elasticboard.views.training.table import Row, Table

FIRST_HEIGHT = 290  # pixels; the first curve, usually the loss, has a row to itself
HEIGHT = 170
LEFT_BORDER = 56  # pixels; room for most labels, so that the axes of one column line up
LABEL_LENGTH = 40  # characters of another job's name in a tooltip
DOTTED = 30  # points; a curve with so few shows where they are
LEVEL_SPAN = 1.0  # of its value, on the axis of a level curve; a narrow axis would have labels like 0.002999
TOP = 0.955  # of a figure's height: restarts and NaNs are marked there, and findings a little lower

# Shape, size in pixels, height as a share of the figure, and opacity of the line. Saves are many, and quiet.
_MARKS: dict[MarkKind, tuple[str, int, float, float]] = {
    "restart": ("inverted_triangle", 10, TOP, 0.9),
    "save": ("triangle", 7, 0.02, 0.0),
    "error": ("circle", 10, TOP - 0.08, 0.7),
    "warning": ("square", 8, TOP - 0.08, 0.7),
}
# By the field of `CurveChart`, in the order in which they are drawn.
_LINE_COLOURS = {
    "discarded": DISCARDED_COLOUR,
    "rank_discarded": RANK_DISCARDED_COLOUR,
    "other": OTHER_COLOUR,
    "kept": MEAN_COLOUR,
    "rank": RANK_COLOUR,
}
_POINT_COLUMNS = (
    *("x", "y", "low", "high", "spike", "not_finite"),  # for the glyphs
    *("step", "time", "round", "mean", "min", "max", "min_rank", "max_rank"),  # for the tooltip
)
_STATE_COLUMNS = ("start", "end", "zoom_start", "zoom_end", "request", "rank", "other")
_TOOLTIP = '<div style="white-space: pre-line; max-width: min(380px, 70vw)">$x{custom}</div>'


def _script(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _whole(curves: CurveCharts) -> Span:
    """Returns the stretch of the axis that shows everything, with room for the marks at its ends."""
    start, end = curves.extent
    margin = 0.012 * (end - start) or 1.0
    return start - margin, end + margin


@dataclass(frozen=True)
class _Axes:
    """How places and values become Bokeh's coordinates."""

    by_time: bool
    log_scale: bool
    shift: int  # seconds from UTC to the time zone of this process

    def x(self, place: float) -> float:
        return local_ms(place, self.shift) if self.by_time else place

    def _row(self, point: Point, peak: float | None) -> Row:
        """Returns a point's row. The band of a log scale ends at the mean if its lower edge has no place."""
        cross = TOP if point.not_finite else None
        drawn: Row = (None,) * 4
        if is_drawn(point.mean, self.log_scale):
            low = point.low if is_drawn(point.low, self.log_scale) else point.mean
            peak = peak if peak is not None and is_drawn(peak, self.log_scale) else None
            drawn = point.mean, low, point.high, peak
        values = (None,) * 3 if math.isnan(point.mean) else (point.mean, point.low, point.high)
        place = point.step, local_ms(point.time, self.shift), point.round
        return self.x(point.x), *drawn, cross, *place, *values, point.low_rank, point.high_rank

    def _gap(self, point: Point) -> Row:
        """Returns a row that ends the line. Bokeh's area has no gaps, so the band goes on with no height."""
        return self.x(point.x), None, point.mean, point.mean, *(None,) * (len(_POINT_COLUMNS) - 4)

    def _parts(self, points: tuple[Point, ...]) -> Iterator[tuple[bool, list[Point]]]:
        """Splits points at restarts and gaps, and yields each part with whether it is drawn."""
        for run in runs(points):
            for shown, group in groupby(run, lambda point: is_drawn(point.mean, self.log_scale)):
                yield shown, list(group)

    def rows(self, points: tuple[Point, ...]) -> Iterator[Row]:
        """Yields a row for each point, and more at each gap."""
        last: Point | None = None  # the latest that was drawn
        for shown, part in self._parts(points):
            if shown and last:
                yield from (self._gap(last), self._gap(part[0]))
            yield from (self._row(point, spike(part, index)) for index, point in enumerate(part))
            last = part[-1] if shown else last

    def dots(self, curve: CurveChart) -> Iterator[Row]:
        """Yields a row for each point that no line would show, or for all of them if they are few."""
        are_few = len(curve.kept) + len(curve.discarded) <= DOTTED and len(curve.other) <= DOTTED
        for name, colour in _LINE_COLOURS.items():
            for shown, part in self._parts(getattr(curve, name)):
                if shown and (are_few or len(part) == 1):
                    yield from ((self.x(point.x), point.mean, colour) for point in part)

    def mark(self, mark: Mark) -> Row:
        return self.x(mark.x), MARK_COLOURS[mark.kind], *_MARKS[mark.kind], plain(mark.text), mark.label


class _Shared:
    """What the figures of one job have in common: the axis, its marks, and the tools that move along it."""

    def __init__(self, curves: CurveCharts) -> None:
        times = (point.time for curve in curves.curves for point in curve.kept[-1:])
        self.axes = _Axes(curves.by_time, curves.log_scale, time.localtime(max(times, default=0)).tm_gmtoff)
        start, end = map(self.axes.x, curves.zoom or _whole(curves))
        self.x_range = models.Range1d(start=start, end=end, min_interval=100 if curves.by_time else 2)
        self.marks = Table("x", "colour", "marker", "size", "y", "alpha", "text", "label")
        self.state: Row = ()  # with the _STATE_COLUMNS
        self.crosshair = geometry.Span(dimension="height", line_color=INK, line_alpha=0.6)
        self.zoom = models.BoxZoomTool(dimensions="width", description="Drag to zoom")
        self.pan = models.PanTool(dimensions="width", description="Drag to pan")
        self.wheel = models.WheelZoomTool(dimensions="width", modifiers="ctrl", visible=False)
        self._asked: tuple[Span | None, bool] | None = None
        self._request = 0  # it rises each time that the browser must go to `_zoom`
        self._zoom: tuple[float | None, ...] = None, None

    def show(self, curves: CurveCharts) -> None:
        asked = curves.zoom, curves.zoomed_by_hand
        if asked != self._asked and (not curves.zoomed_by_hand or self._asked is None):
            self._request += 1
            self._zoom = tuple(map(self.axes.x, curves.zoom)) if curves.zoom else (None, None)
        self._asked = asked
        labels = curves.rank_label, plain(short(curves.other_label, LABEL_LENGTH))
        self.state = *map(self.axes.x, _whole(curves)), *self._zoom, self._request, *labels
        self.marks.show([self.axes.mark(mark) for mark in curves.marks])


class _Figure:
    """One curve's figure. Its glyphs never change, so that an update is only data."""

    def __init__(self, curve: CurveChart, shared: _Shared, is_first: bool) -> None:
        self._axes = shared.axes
        self._shown: tuple[CurveChart, tuple[Span, ...]] | None = None
        self._lines = {name: Table(*_POINT_COLUMNS) for name in _LINE_COLOURS}
        self._dots = Table("x", "y", "colour")
        self._strips = Table("start", "end", "colour")
        # One row, which the scripts follow and the pointer hovers over. It is not shared, since it holds
        # this figure's scripts, which must leave the document with the figure.
        self._state = Table(*_STATE_COLUMNS, "least_span")
        self.plot = _empty_figure(curve, shared, is_first)
        self._add_lines()
        self._add_marks(shared, is_first)
        self._add_scripts(curve, shared)
        keep_in_browser(self.plot)

    def _add_lines(self) -> None:
        add = self.plot.add_glyph  # `plot.line` would make three glyphs, and each model is slow to send
        strip = models.VStrip(x0="start", x1="end", fill_color="colour", fill_alpha=0.12, line_color=None)
        add(self._strips.source, strip)
        for name in ("discarded", "kept"):
            colour = _LINE_COLOURS[name]
            band = models.VArea(x="x", y1="low", y2="high", fill_color=colour, fill_alpha=0.22)
            add(self._lines[name].source, band)
            peaks = models.Segment(x0="x", x1="x", y0="y", y1="spike", line_color=colour)
            add(self._lines[name].source, peaks)
        for name, colour in _LINE_COLOURS.items():
            width = 1.5 if name == "kept" else 1.1
            line = models.Line(x="x", y="y", line_color=colour, line_width=width, line_join="round")
            add(self._lines[name].source, line, name=name)
        dots = models.Scatter(x="x", y="y", size=5, fill_color="colour", line_color=None)
        add(self._dots.source, dots, name="dots")
        for name in ("discarded", "kept"):
            cross = models.Scatter(
                x="x", y="not_finite", marker="x", size=7, line_color=NOT_FINITE_COLOUR, line_width=1.5
            )
            add(self._lines[name].source, cross, y_range_name="marks")

    def _add_marks(self, shared: _Shared, labelled: bool) -> None:
        add, source = self.plot.add_glyph, shared.marks.source
        add(source, models.VSpan(x="x", line_color="colour", line_alpha="alpha", line_dash=[4, 3]))
        head = models.Scatter(
            x="x", y="y", marker="marker", size="size", fill_color="colour", line_color=None
        )
        add(source, head, y_range_name="marks")
        if labelled:
            label = models.Text(x="x", y="y", text="label", x_offset=8, text_color="colour")
            label.update(text_font_size="11px", text_font_style="bold", text_baseline="middle")
            add(source, label, y_range_name="marks")

    def _add_scripts(self, curve: CurveChart, shared: _Shared) -> None:
        plot, axes = self.plot, shared.axes
        lines = {name: table.source for name, table in self._lines.items()}
        args: dict[str, Any] = {"x_range": shared.x_range, "state": self._state.source, "lines": lines}

        fit_args = args | {"y_range": plot.y_range, "log_scale": axes.log_scale}
        fit = models.CustomJS(args=fit_args, code=_script("fit.js"), module=False)
        plot.js_on_change("inner_width", fit)  # which is first set when the figure is drawn
        for source in (self._state.source, *lines.values()):
            for change in ("data", "streaming", "patching"):
                source.js_on_change(change, fit)

        units = {"scale": 1000, "shift": axes.shift} if axes.by_time else {"scale": 1, "shift": 0}
        zoomed = models.CustomJS(args=args | units | {"fit": fit}, code=_script("zoomed.js"), module=False)
        for event in ("rangesupdate", "doubletap"):
            plot.js_on_event(event, zoomed)

        text_args = args | {"marks": shared.marks.source, "unit": curve.unit}
        anywhere = models.VStrip(x0="start", x1="end", fill_color=None, line_color=None)
        hover = models.HoverTool(
            renderers=[plot.add_glyph(self._state.source, anywhere, name="state")],
            tooltips=_TOOLTIP,
            formatters={"$x": models.CustomJSHover(args=text_args, code=_script("tooltip.js"))},
            point_policy="follow_mouse",
            show_arrow=False,
            visible=False,
        )
        plot.add_tools(hover, models.CrosshairTool(overlay=shared.crosshair, visible=False))

    def show(self, curve: CurveChart, redone: tuple[Span, ...], state: Row) -> None:
        self._state.show([(*state, LEVEL_SPAN if curve.is_level else curve.least_span)])
        if (curve, redone) == self._shown:
            return
        self._shown, axes = (curve, redone), self._axes
        for name, table in self._lines.items():
            table.show(list(axes.rows(getattr(curve, name))))
        self._dots.show(list(axes.dots(curve)))
        strips = [(span, REDONE_COLOUR) for span in redone]
        strips += [(span, NOT_FINITE_COLOUR) for span in curve.not_finite_spans()]
        self._strips.show([(axes.x(start), axes.x(end), colour) for (start, end), colour in strips])


def _empty_figure(curve: CurveChart, shared: _Shared, is_first: bool) -> figure:
    plot = empty_figure(
        curve.heading,
        height=FIRST_HEIGHT if is_first else HEIGHT,
        x_axis_type="datetime" if shared.axes.by_time else "linear",
        y_axis_type="log" if shared.axes.log_scale else "linear",
        x_range=shared.x_range,
        y_range=models.Range1d(start=1, end=10),  # until fit.js has run
        tools=[shared.zoom, shared.pan, shared.wheel],
        active_drag=shared.zoom,
        active_scroll=shared.wheel,
        toolbar_location="above" if is_first else None,
        min_border_left=LEFT_BORDER,
        styles={"grid-column": "1 / -1"} if is_first else {},
    )
    plot.toolbar.logo = None
    plot.extra_y_ranges = {"marks": models.Range1d(start=0, end=1)}
    plot.extra_y_scales = {"marks": models.LinearScale()}
    if shared.axes.by_time:
        plot.xaxis.formatter = time_labels()
    else:
        steps = models.BasicTicker(min_interval=1, desired_num_ticks=5 if is_first else 3)
        plot.xaxis.ticker = plot.xgrid.ticker = steps
        plot.xaxis.formatter = models.NumeralTickFormatter(format="0,0")
    plot.yaxis.formatter = models.CustomJSTickFormatter(code=_script("tick_label.js"))
    if shared.axes.log_scale:
        plot.yaxis.ticker = plot.ygrid.ticker = models.CustomJSTicker(major_code=_script("log_ticks.js"))
    return plot


class CurveFigures:
    """The figures of one document, in `layout`."""

    def __init__(self, layout: models.Column) -> None:
        self.layout = layout
        self._nothing = models.Spacer()  # Bokeh warns of a layout without children
        self._subject: Hashable = None
        self._figures: dict[tuple[str, str], _Figure] = {}

    def update(self, curves: CurveCharts) -> None:
        """Shows `curves`. Only what has changed is sent, and the browser keeps its zoom."""
        names = [(curve.name, curve.heading) for curve in curves.curves]
        subject = curves.subject, curves.by_time, curves.log_scale, tuple(names[:1])
        if subject != self._subject:
            self._subject, self._shared, self._figures = subject, _Shared(curves), {}
        self._shared.show(curves)
        for name, curve in zip(names, curves.curves, strict=True):
            if name not in self._figures:
                self._figures[name] = _Figure(curve, self._shared, is_first=name == names[0])
            self._figures[name].show(curve, curves.redone, self._shared.state)
        self._figures = {name: self._figures[name] for name in names}
        self.layout.children = [item.plot for item in self._figures.values()] or [self._nothing]
