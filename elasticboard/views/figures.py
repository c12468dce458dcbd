"""Draws `Charts` as Bokeh figures, and keeps them up to date through their data sources."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from bokeh import models
from bokeh.core.property.vectorization import value
from bokeh.models.annotations.legends import Legend, LegendItem
from bokeh.plotting import figure

from elasticboard.views.charts import INK, MARK_COLOURS, Chart, Charts, Line, Mark, MarkKind
from elasticboard.views.parts import date_and_clock
from elasticboard.views.plotting import empty_figure, keep_in_browser, local_ms, plain, short, time_labels

HEIGHT = 190  # pixels
LEGEND_COLUMNS = 4  # as many labels as fit a phone
LABEL_LENGTH = 28  # characters in a legend; the tooltip has the whole label
_MARKERS: dict[MarkKind, tuple[str, int]] = {  # a fault is larger, since its exclusion is drawn over it
    "fault": ("circle", 14),
    "exclusion": ("square", 7),
    "restart": ("inverted_triangle", 9),
}
_FORMAT_VALUE = """
if (isNaN(value)) return "–"
return `${value.toLocaleString("en", { maximumSignificantDigits: 4 })} ${unit}`
"""


def _figure_layout(chart: Chart) -> Hashable:
    """Returns all that a figure is built from. The rest is in its data source."""
    return chart.heading, chart.top, tuple((line.label, line.css_colour) for line in chart.lines)


def _chart_data(chart: Chart, shift: int) -> dict[str, Any]:
    data: dict[str, Any] = {
        "time": [local_ms(moment, shift) for moment in chart.times],
        "floor": [0] * len(chart.times),
    }
    for index, line in enumerate(chart.lines):
        data[f"y{index}"] = [math.nan if value is None else value for value in line.values]
    return data


def _mark_data(marks: tuple[Mark, ...], shift: int) -> dict[str, Any]:
    return {
        "time": [local_ms(mark.time, shift) for mark in marks],
        "colour": [MARK_COLOURS[mark.kind] for mark in marks],
        "marker": [_MARKERS[mark.kind][0] for mark in marks],
        "size": [_MARKERS[mark.kind][1] for mark in marks],
        "when": [date_and_clock(mark.time) for mark in marks],
        "text": [plain(mark.text) for mark in marks],
    }


def _empty_figure(chart: Chart, time_axis: models.DataRange1d) -> figure:
    """Returns a figure with axes and tools. Dragging zooms and a double click resets, as on the timeline."""
    zoom = models.BoxZoomTool(dimensions="width")
    plot = empty_figure(
        chart.heading,
        height=HEIGHT,
        x_axis_type="datetime",
        x_range=time_axis,
        y_range=models.DataRange1d(
            start=0, end=1.15 * chart.top if chart.top else math.nan, range_padding=0.4
        ),
        tools=[zoom],
        active_drag=zoom,
        toolbar_location=None,
        min_border_left=44,
    )
    plot.js_on_event("doubletap", models.CustomJS(code="cb_obj.origin.reset.emit()"))
    plot.xaxis.formatter = time_labels()
    return plot


def _add_line(plot: figure, line: Line, field: str, source: models.ColumnDataSource) -> LegendItem:
    dash = "dashed" if line.is_limit else "solid"
    glyph = models.Line(x="time", y=field, line_color=line.css_colour, line_width=1.6, line_dash=dash)
    # `plot.line` would make three glyphs, and each model is slow to send.
    drawn: Any = plot.add_glyph(source, glyph)
    # A bare string could be taken for the name of a column.
    return LegendItem(label=value(plain(short(line.label, LABEL_LENGTH))), renderers=[drawn])


def _add_lines(plot: figure, chart: Chart, source: models.ColumnDataSource) -> None:
    """Adds the lines, their legend, and one tooltip with all their values at the pointer's time."""
    fields = {f"y{index}": line for index, line in enumerate(chart.lines)}
    items = [_add_line(plot, line, field, source) for field, line in fields.items()]
    plot.y_range.update(renderers=[item.renderers[0] for item in items])
    legend = Legend(
        items=items,
        ncols=LEGEND_COLUMNS,
        orientation="horizontal",
        location="left",
        click_policy="hide",
        label_text_color=INK,
        label_text_font_size="11px",
        background_fill_color=None,
        border_line_color=None,
        inactive_fill_color=INK,
        inactive_fill_alpha=0.35,
        glyph_height=12,
        glyph_width=14,
        label_height=12,
        label_standoff=3,
    )
    legend.update(margin=0, padding=0, spacing=6)
    plot.add_layout(legend, "below")
    value = models.CustomJSHover(args={"unit": chart.unit}, code=_FORMAT_VALUE)
    rows = [(plain(line.label), f"@{field}{{custom}}") for field, line in fields.items()]
    formatters: dict[str, Any] = {"@time": "datetime"} | {f"@{field}": value for field in fields}
    hover = models.HoverTool(
        renderers=[plot.add_glyph(source, models.Line(x="time", y="floor", line_alpha=0))],
        tooltips=[("Time", "@time{%b %d %H:%M:%S}"), *rows],
        formatters=formatters,
        mode="vline",
        line_policy="nearest",
        limit=1,
        visible=False,
    )
    plot.add_tools(hover)


def _add_marks(plot: figure, source: models.ColumnDataSource) -> None:
    plot.extra_y_ranges = {"marks": models.Range1d(start=0, end=1)}
    plot.add_glyph(source, models.VSpan(x="time", line_color="colour", line_alpha=0.6, line_dash="dotted"))
    head = models.Scatter(
        x="time", y=0.93, marker="marker", size="size", fill_color="colour", line_color=None
    )
    heads = plot.add_glyph(source, head, y_range_name="marks")
    tooltips = [("Time", "@when"), ("Event", "@text")]
    plot.add_tools(models.HoverTool(renderers=[heads], tooltips=tooltips, attachment="above", visible=False))


@dataclass
class _Drawn:
    """A figure, its data source, and the chart whose data that holds."""

    plot: figure
    source: models.ColumnDataSource
    chart: Chart


class Figures:
    """The figures of one document, in `layout`."""

    def __init__(self, layout: models.Column) -> None:
        self.layout = layout
        self._nothing = models.Spacer()  # Bokeh warns of a layout without children
        self._begin(Charts())

    def _begin(self, charts: Charts) -> None:
        """Forgets the figures and their zoom, for another subject."""
        latest = max((chart.times[-1] for chart in charts.charts if chart.times), default=0.0)
        self._subject = charts.subject
        self._shift = time.localtime(latest).tm_gmtoff  # seconds from UTC to the time zone of this process
        self._time_axis = models.DataRange1d(range_padding=0.03, default_span=10_000)
        self._marks = charts.marks
        self._mark_source = models.ColumnDataSource(_mark_data(charts.marks, self._shift))
        self._drawn: dict[Hashable, _Drawn] = {}

    def update(self, charts: Charts) -> None:
        """Shows `charts`. Only what has changed is sent, and the zoom stays while the subject does."""
        if charts.subject != self._subject:
            self._begin(charts)
        if charts.marks != self._marks:
            self._marks, self._mark_source.data = charts.marks, _mark_data(charts.marks, self._shift)
        self._drawn = {_figure_layout(chart): self._draw(chart) for chart in charts.charts}
        self.layout.children = [drawn.plot for drawn in self._drawn.values()] or [self._nothing]

    def _draw(self, chart: Chart) -> _Drawn:
        if drawn := self._drawn.get(_figure_layout(chart)):
            if chart != drawn.chart:
                drawn.chart, drawn.source.data = chart, _chart_data(chart, self._shift)
            return drawn
        source = models.ColumnDataSource(_chart_data(chart, self._shift))
        plot = _empty_figure(chart, self._time_axis)
        _add_lines(plot, chart, source)
        _add_marks(plot, self._mark_source)
        keep_in_browser(plot)
        return _Drawn(plot, source, chart)
