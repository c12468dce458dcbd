"""The Panel component on which a viewer's pictures appear.

The browser patches each picture into the one before, so scroll, selection, typing and open folds stay.
"""

import asyncio
import threading
import time
from importlib.resources import files

import msgspec
import param
from panel.custom import JSComponent
from panel.models.esm import DataEvent

from elasticboard.views.report import stylesheet
from elasticboard.views.viewer import Download, Picture, Viewer

PERIOD = 0.25  # seconds between looks for a new picture
BEAT_EVERY = 1.0  # seconds, while the picture stays the same


class Surface(JSComponent):
    html = param.String(doc="The picture.")
    beat = param.Number(0.0, doc="This process's time at the latest picture: proof of life, and a clock.")
    handled = param.Integer(0, doc="The number of the browser's latest message that the picture reflects.")
    page = param.Boolean(False, doc="It is the whole page, and so owns the URL and the title.")

    # Panel's documented hooks for a custom component. Inline text needs no route and no request.
    _esm = "\n".join(
        files("elasticboard.views").joinpath(name).read_text(encoding="utf-8")
        for name in ("patch.js", "pointer.js", "surface.js")
    )
    _stylesheets = [stylesheet()]

    def __init__(self, viewer: Viewer, *, page: bool = False) -> None:
        super().__init__(page=page, sizing_mode="stretch_width", margin=0)
        self._viewer = viewer
        self._turn = threading.RLock()
        self._async_turn = asyncio.Lock()
        self.settled = False
        self.on_msg(self._answer_async if page else self._answer)

    def _show(self, picture: Picture, number: object = None, download: Download | None = None) -> None:
        self.settled = picture.settled
        handled = number if isinstance(number, int) else self.handled
        html, now = str(picture.html), time.time()
        if (html, handled) != (self.html, self.handled) or abs(now - self.beat) >= BEAT_EVERY:
            self.param.update(html=html, beat=now, handled=handled)
        if download:
            self._send_msg(msgspec.to_builtins(download))

    def refresh(self) -> None:
        """Draw in the calling thread, as a notebook does."""
        with self._turn:
            self._show(self._viewer.draw())

    def _answer(self, event: DataEvent) -> None:
        with self._turn:
            download = self._viewer.handle(event.data)
            self._show(self._viewer.draw(), _number(event), download)

    async def refresh_async(self) -> None:
        """Draw in another thread, so that a slow log holds up no other page of the server."""
        async with self._async_turn:
            self._show(await asyncio.to_thread(self._viewer.draw))

    async def _answer_async(self, event: DataEvent) -> None:
        async with self._async_turn:
            download = await asyncio.to_thread(self._viewer.handle, event.data)
            self._show(await asyncio.to_thread(self._viewer.draw), _number(event), download)


def _number(event: DataEvent) -> object:
    return event.data.get("number") if isinstance(event.data, dict) else None
