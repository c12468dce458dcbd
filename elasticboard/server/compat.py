"""Wraps every name of Bokeh's and Panel's that the board needs and that they do not promise to keep.

`panel serve` offers no hook for the address, for extra routes or for a check on every request.
"""

import functools
import logging
import socket
import threading
from collections.abc import Callable
from typing import Any

import bokeh.server.server
import bokeh.server.urls
from bokeh.server.tornado import BokehTornado
from bokeh.settings import settings
from panel.io.server import DocHandler, RootHandler
from panel.io.state import set_curdoc
from panel.viewable import Viewable
from tornado.httputil import HTTPServerRequest
from tornado.web import RequestHandler
from tornado.websocket import WebSocketClosedError

PAGE_HANDLERS = (DocHandler, RootHandler)  # these send a visitor who is not logged in to the login page
as_current = set_curdoc  # `pn.state` answers for the current document's session


def allowed_origins(application: BokehTornado) -> set[str]:
    """Returns what --allow-websocket-origin or $BOKEH_ALLOW_WS_ORIGIN names."""
    return set(settings.allowed_ws_origin() or application.websocket_origins)


def add_route(path: str, handler: type[RequestHandler]) -> None:
    """Adds a route to the servers that are made from now on, under their prefix."""
    bokeh.server.urls.toplevel_patterns.insert(0, (path, handler))


def bind_by_default(address: str, bound: Callable[[list[socket.socket]], None]) -> None:
    """Makes servers listen on `address` unless they are given one, and passes their sockets to `bound`.

    Bokeh listens on every interface unless told otherwise, while it logs "localhost".
    """
    bind = bokeh.server.server.bind_sockets

    def bind_sockets(given: str | None, port: int) -> tuple[list[socket.socket], int]:
        sockets, port = bind(given or address, port)
        bound(sockets)
        return sockets, port

    bokeh.server.server.bind_sockets = bind_sockets  # type: ignore[assignment]


def wrap_application(
    guard: Callable[[type[RequestHandler]], type[RequestHandler]], started: Callable[[BokehTornado], None]
) -> None:
    """Makes future servers pass each request's handler through `guard`, and call `started`."""

    class GuardedTornado(BokehTornado):
        def get_handler_delegate(
            self, request: HTTPServerRequest, target_class: type[RequestHandler], *args: Any, **kwargs: Any
        ) -> Any:
            return super().get_handler_delegate(request, guard(target_class), *args, **kwargs)

        def start(self) -> None:
            super().start()
            started(self)

    bokeh.server.server.BokehTornado = GuardedTornado  # type: ignore[misc]


def _is_not_of_a_closed_tab(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], WebSocketClosedError))


def hush_closed_tabs() -> None:
    """Drops asyncio's traceback for an update that was on its way to a tab when that closed.

    Panel does not always await its writes, so no code of ours can catch the error.
    """
    logging.getLogger("asyncio").addFilter(_is_not_of_a_closed_tab)


def scheme(application: BokehTornado) -> str:
    return "https" if str(application._absolute_url).startswith("https") else "http"


def is_shown(component: Viewable) -> bool:
    """Whether a document still has the component. None has once a cell's output was cleared."""
    return bool(component._models)


def before_connecting(component: Viewable, action: Callable[[], None]) -> None:
    """Calls `action` whenever a browser connects to a component that a notebook shows, as after a reload."""
    for _, from_browser in component._comms.values():
        from_browser._on_open = functools.partial(_preceded, action, from_browser._on_open)


def _preceded(action: Callable[[], None], on_open: Callable[[object], None], message: object) -> None:
    action()
    on_open(message)


@functools.cache
def send_whole_messages() -> None:
    """Puts a lock around Panel's updates to a notebook.

    Panel sends a notebook's update in three parts, and two threads' parts must not mix.
    """
    from panel.io import notebook

    send, lock = notebook.send, threading.RLock()

    def locked(*args: Any, **kwargs: Any) -> None:
        with lock:
            send(*args, **kwargs)

    notebook.send = locked
