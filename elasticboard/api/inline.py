"""Shows live views in a notebook. One thread updates them all, since a running cell blocks the kernel."""

import logging
import secrets
import threading
import time

import panel as pn

from elasticboard.api import cells
from elasticboard.api.still import still_picture, with_still_charts
from elasticboard.server.compat import before_connecting, is_shown, send_whole_messages
from elasticboard.views.surface import Surface
from elasticboard.views.viewer import Viewer

PERIOD = 1.0  # seconds between updates

_log = logging.getLogger("elasticboard")


class Ticker:
    """Refreshes the notebook's views in one thread, which runs only while some view can still change."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._surfaces: set[Surface] = set()
        self._running = False

    def add(self, surface: Surface) -> None:
        with self._lock:
            self._surfaces.add(surface)
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="elasticboard-views", daemon=True).start()

    def discard(self, surface: Surface) -> None:
        with self._lock:
            self._surfaces.discard(surface)

    def _run(self) -> None:
        while True:
            time.sleep(PERIOD)
            with self._lock:
                self._surfaces = {item for item in self._surfaces if item.is_live and is_shown(item)}
                if not (surfaces := list(self._surfaces)):
                    self._running = False
                    return
            for surface in surfaces:
                try:
                    surface.refresh()
                except Exception:  # the other views go on, and this one says that it is disconnected
                    _log.exception("A view could not be updated")
                    self.discard(surface)


_ticker = Ticker()
_loaded_by: cells.Run | None = None


def _load_panel() -> None:
    """Puts Panel's scripts into one cell's output, inline so that no other host is asked for them.

    They are sent again when that cell runs again, and when the page has been loaded anew: the output that
    held them may have been cleared, or never saved.
    """
    global _loaded_by
    run, last = cells.current_run(), _loaded_by
    if not run or not last or run.page != last.page or (run.cell == last.cell and run != last):
        pn.extension(inline=True)
        _loaded_by = run


def show(viewer: Viewer, summary: str) -> None:
    """Displays a viewer in the cell's output and keeps it live.

    `summary` is for front ends that run no scripts.
    """
    from IPython.display import display

    _load_panel()
    send_whole_messages()
    surface = Surface(viewer)
    surface.still = f"elasticboard-{secrets.token_hex(8)}"
    first = surface.draw_first()
    # Registered after the surface's own answer, which decides whether it is live.
    surface.on_msg(lambda _: _ticker.add(surface))
    data, metadata = surface._repr_mimebundle_()
    if "text/html" in data:
        still = still_picture(surface.still, with_still_charts(first), summary)
        data["text/html"] = str(still) + data["text/html"]  # `Html` would escape what is added to it
    before_connecting(surface, surface.await_browser)
    display(data, metadata=metadata, raw=True)
    cells.own("view", surface.await_browser)
