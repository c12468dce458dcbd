"""Views in a notebook's output. One thread updates them all: a kernel's own loop stops while a cell runs."""

import logging
import threading
import time

import panel as pn

from elasticboard.api import cells
from elasticboard.server.compat import is_shown, send_whole_messages
from elasticboard.views.surface import Surface
from elasticboard.views.viewer import Viewer

PERIOD = 1.0  # seconds; the browser needs a moment after `display` before it can take an update

_log = logging.getLogger("elasticboard")


class Ticker:
    """Its thread lives only while some view can still change."""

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
                self._surfaces = {item for item in self._surfaces if not item.settled and is_shown(item)}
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
    """Panel's scripts go into one cell's output, inline so that no other host is asked for them."""
    global _loaded_by
    run = cells.current_run()
    cleared = _loaded_by and run and _loaded_by.cell == run.cell and _loaded_by != run
    if _loaded_by is None or cleared:
        pn.extension(inline=True)
        _loaded_by = run


def show(viewer: Viewer) -> None:
    from IPython.display import display

    _load_panel()
    send_whole_messages()
    surface = Surface(viewer)
    surface.refresh()
    display(surface)
    surface.on_msg(lambda _: _ticker.add(surface))  # a click can wake a view that had settled
    cells.own("view", lambda: _ticker.discard(surface))
    _ticker.add(surface)
