"""The Panel component on which a viewer's pictures appear.

The browser patches each picture into the one before, so scroll, selection, typing and open folds stay.
A picture's charts go to a pane of Bokeh figures, which the browser keeps in the picture's slot for them.
"""

import asyncio
import threading
import time
from dataclasses import replace
from importlib.resources import files
from typing import Any

import msgspec
import param
from bokeh.models import ImportedStyleSheet
from panel.custom import Child, JSComponent
from panel.models.esm import DataEvent

from elasticboard.views.chart_pane import ChartPane
from elasticboard.views.charts import Charts
from elasticboard.views.markup import Html
from elasticboard.views.report import stylesheet
from elasticboard.views.viewer import Download, Picture, Viewer

PERIOD = 0.25  # seconds between checks for a new picture
BEAT_EVERY = 1.0  # seconds, while the picture stays the same


class Surface(JSComponent):
    """Shows a `Viewer`'s pictures in a browser, and passes the browser's messages back to it."""

    html = param.String(doc="The picture.")
    figures = Child(doc="The picture's charts. It is never replaced, which would draw everything anew.")
    beat = param.Number(0.0, doc="This process's time at the latest picture: proof of life, and a clock.")
    handled = param.Integer(0, doc="The number of the browser's latest message that the picture reflects.")
    page = param.Boolean(False, doc="It is the whole page, and so owns the URL and the title.")
    still = param.String(doc="The id of the still picture that stands in for it until it is drawn.")

    # Panel's documented hooks for a custom component. Inline text needs no route and no request.
    _esm = "\n".join(
        files("elasticboard.views").joinpath(name).read_text(encoding="utf-8")
        for name in ("patch.js", "pointer.js", "surface.js")
    )
    _stylesheets = [stylesheet()]

    def __init__(self, viewer: Viewer, *, page: bool = False) -> None:
        pane = ChartPane()
        super().__init__(page=page, figures=pane, sizing_mode="stretch_width", margin=0)
        self._pane = pane
        self._viewer = viewer
        self._lock = threading.RLock()
        self._async_lock = asyncio.Lock()
        self.settled = False
        self._drawn = False
        self._closed = False
        self.on_msg(self._answer_async if page else self._answer)

    def _process_param_change(self, params: dict[str, Any]) -> dict[str, Any]:
        """Leaves out the style sheets that Panel links to, none of which the board uses.

        They point at Panel's own host whenever a web socket has made the session, as on a slow connection.
        """
        properties = super()._process_param_change(params)
        if sheets := properties.get("stylesheets"):
            properties["stylesheets"] = [item for item in sheets if not isinstance(item, ImportedStyleSheet)]
        return properties

    def _get_model(self, *arguments: Any, **options: Any) -> Any:
        """Stops a notebook from sending each picture back to the kernel. A busy kernel would queue them."""
        model: Any = super()._get_model(*arguments, **options)
        model.data.syncable = False
        return model

    def _on_msg(self, *arguments: Any) -> None:
        """Keeps a notebook's message waiting while another thread updates the view.

        Panel ends each message by dropping the document's unsent changes, and a curve would miss those rows.
        """
        with self._lock:
            super()._on_msg(*arguments)

    def _show(self, picture: Picture, number: object = None, download: Download | None = None) -> None:
        self.settled = picture.settled
        handled = number if isinstance(number, int) else self.handled
        html, now = str(picture.html), time.time()
        if (html, handled) != (self.html, self.handled) or abs(now - self.beat) >= BEAT_EVERY:
            self.param.update(html=html, beat=now, handled=handled)
        self._pane.set_charts(picture.charts)
        if download:
            self._send_msg(msgspec.to_builtins(download))

    @property
    def is_live(self) -> bool:
        """Whether a browser has drawn this inline view, and its picture can still change."""
        return self._drawn and not self.settled

    def draw_first(self) -> Picture:
        """Draws the picture that goes into a cell's output, and returns it."""
        picture = self._viewer.draw()
        self._show(picture)
        return picture

    def refresh(self) -> None:
        """Draws in the calling thread, as a notebook does."""
        with self._lock:
            if self._drawn:
                self._show(self._viewer.draw())

    def await_browser(self) -> None:
        """Holds back updates until the browser says that it has drawn.

        Panel sends an update in three parts and drops those that come before the view exists. Once it has
        dropped one, it takes every later part for another.
        """
        with self._lock:
            self._drawn = False

    def _answer(self, event: DataEvent) -> None:
        with self._lock:
            download = self._viewer.handle(event.data)
            picture = self._viewer.draw()
            if not self._drawn:
                # Only changes are sent, and a page that was reloaded has the notebook's saved picture.
                picture = replace(picture, html=Html(f"{picture.html}<!-- {time.time()} -->"))
                self._pane.set_charts(Charts())
            self._drawn = True
            self._show(picture, _number(event), download)

    async def refresh_async(self) -> None:
        """Draws in another thread, so that a slow log holds up no other page of the server."""
        async with self._async_lock:
            if not self._closed:
                self._show(await asyncio.to_thread(self._viewer.draw))

    async def close_async(self) -> None:
        """Lets the picture that is being drawn finish, and draws no more."""
        self._closed = True
        async with self._async_lock:
            pass

    async def _answer_async(self, event: DataEvent) -> None:
        async with self._async_lock:
            if self._closed:
                return
            download = await asyncio.to_thread(self._viewer.handle, event.data)
            self._show(await asyncio.to_thread(self._viewer.draw), _number(event), download)


def _number(event: DataEvent) -> object:
    return event.data.get("number") if isinstance(event.data, dict) else None
