"""What all of the board's Bokeh figures share: their look, and text that stays text."""

from typing import Any

from bokeh import models
from bokeh.models.annotations.labels import Title
from bokeh.plotting import figure

from elasticboard.events.text import printable
from elasticboard.views.charts import INK

HEADING_LENGTH = 44  # characters that fit a phone
# Bokeh never clears the first column of a transparent canvas, where its first painting leaves specks.
_COVER_EDGE = """
:host::after { content: ""; position: absolute; inset: 0 auto 0 0; width: 1px; background: var(--paper) }
.bk-Canvas { --highlight-color: transparent }
"""


def plain(text: str) -> str:
    """Returns text that can be sent, and that Bokeh will not take for TeX.

    Bokeh sets labels and tooltips as text, never as HTML. A word joiner, which has no width, breaks up the
    delimiters of TeX.
    """
    text = printable(text).encode(errors="replace").decode()
    return text.replace("$", "$\u2060").replace("\\", "\\\u2060")


def short(text: str, length: int) -> str:
    """Returns text of at most this length. The end is kept, since that tells paths apart."""
    head = length // 4
    return text if len(text) <= length else f"{text[:head]}…{text[head + 1 - length :]}"


def local_ms(seconds: float, shift: int) -> int:
    """Returns a time for Bokeh's axis, which counts milliseconds and knows no time zone."""
    return round(1000 * (seconds + shift))


def time_labels() -> models.DatetimeTickFormatter:
    return models.DatetimeTickFormatter(
        milliseconds="%M:%S.%1N",
        minutes="%H:%M",
        hours="%H:%M",
        days="%b %d",
        seconds="%H:%M:%S",
        minsec="%H:%M:%S",
        context=None,
    )


def empty_figure(heading: str, **options: Any) -> figure:
    """Returns a transparent figure with a title and quiet axes. `options` go to Bokeh's `figure`."""
    plot = figure(
        title=Title(text=plain(short(heading, HEADING_LENGTH)), text_color=INK, text_font_size="12px"),
        sizing_mode="stretch_width",
        background_fill_color=None,
        border_fill_color=None,
        outline_line_color=None,
        stylesheets=[_COVER_EDGE],
        **options,
    )
    for axis in plot.axis:
        axis.update(axis_line_color=None, major_tick_line_color=None, minor_tick_line_color=None)
        axis.update(major_label_text_color=INK)
    for ticker in plot.select(type=models.ContinuousTicker):
        ticker.update(desired_num_ticks=4)
    for grid in plot.grid:
        grid.update(grid_line_color=INK, grid_line_alpha=0.2)
    return plot


def keep_in_browser(plot: figure) -> None:
    """Stops the browser from reporting each move of a figure. A busy kernel would queue them all."""
    for model in plot.references():
        model.syncable = False
