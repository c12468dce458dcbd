"""Sets up the logs of one server, for both `panel serve elasticboard` and `elasticboard serve`."""

import asyncio
import functools
import socket
import weakref
from collections.abc import Callable, Sequence
from urllib.parse import urlencode

import panel as pn
from bokeh.document import Document
from bokeh.server.tornado import BokehTornado
from panel.io.callbacks import PeriodicCallback
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from tornado.web import RequestHandler

from elasticboard.log import Log, LogError
from elasticboard.reading.sources import open_sources
from elasticboard.server import compat
from elasticboard.server.access import VIEW_ONLY, Access, is_loopback
from elasticboard.server.demos import Demos
from elasticboard.server.gate import gate, has_login
from elasticboard.server.metrics import metrics
from elasticboard.views.catalog import Catalog
from elasticboard.views.scene import Focus
from elasticboard.views.surface import PERIOD, Surface
from elasticboard.views.viewer import IN_URL, Viewer

DEFAULT_ADDRESS = "127.0.0.1"
_ICON = (
    "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24'%3E"
    "%3Cpath fill='%2312a182' d='M3 3h18v5H3zm0 13h18v5H3z'/%3E"
    "%3Cpath fill='%23d3273e' d='M3 9.5h11v5H3z'/%3E%3C/svg%3E"
)
# None of Panel's templates: most of them fetch fonts from other hosts.
_TEMPLATE = f"""
{{% block preamble %}}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="{_ICON}">
<style>
  body::before {{ content: "Loading the board…"; position: absolute; z-index: -1; inset: 48px 0 auto;
    text-align: center; font: 13px sans-serif; color: gray }}
</style>
{{% endblock %}}
"""


class Site:
    """Sets up access control, /metrics and pages for one or more logs.

    Making one changes how Bokeh makes servers in this process, so there is only ever one.
    """

    def __init__(self, logs: Sequence[Log], announce: Callable[[str], None], job: str | None = None) -> None:
        self.catalog = catalog = Catalog(logs[0], more=logs[1:])
        self.url = ""  # without the token; known once the server has started
        self._demos = Demos(catalog)
        self._access = Access()
        self._announce = announce
        self._job = job
        self._origin = ""
        self._login = False
        self._surfaces: weakref.WeakSet[Surface] = weakref.WeakSet()

        class Metrics(RequestHandler):
            async def get(self) -> None:
                self.set_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
                try:
                    self.write(await asyncio.to_thread(metrics, catalog))
                except LogError as error:
                    self.set_status(503)
                    self.write(f"{error}\n")

        compat.add_route("/metrics", Metrics)
        compat.bind_by_default(DEFAULT_ADDRESS, self._bound)
        compat.wrap_application(gate(self._access), self._started)
        compat.hush_closed_tabs()

    def _bound(self, sockets: list[socket.socket]) -> None:
        addresses = [item.getsockname()[:2] for item in sockets]
        self._access.loopback = all(is_loopback(host) for host, _ in addresses)
        host, port = addresses[0]
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        elif ":" in host:
            host = f"[{host}]"
        self._origin = f"{host}:{port}"

    def _started(self, application: BokehTornado) -> None:
        self._login = has_login(application.auth_provider)
        path = "/elasticboard" if "/elasticboard" in application.app_paths else min(application.app_paths)
        query = urlencode({"token": self._access.token} | ({"job": self._job} if self._job else {}))
        # A Unix socket has no origin.
        origin = f"{compat.scheme(application)}://{self._origin}" if self._origin else ""
        self.url = f"{origin}{application.prefix}{path}"
        self._announce(f"{self.url}?{query}")

    def open_page(self, document: Document) -> None:
        """Fills a new session's document. Whether it may send commands is settled here, on the server."""
        with compat.as_current(document):
            self._fill(document)

    def _fill(self, document: Document) -> None:
        arguments, access = pn.state.session_args, self._access
        # Behind Panel's login, nobody gets a session without having logged in.
        trusted = (
            self._login
            or access.accepts(arguments.get("token", []))
            or access.knows(pn.state.cookies.get(access.cookie))
        )
        wanted = {
            name: arguments[name][-1].decode(errors="replace") for name in IN_URL if arguments.get(name)
        }
        viewer = Viewer(
            self.catalog,
            Focus().changed(wanted),
            origin="page",
            locked="" if trusted else VIEW_ONLY,
            start_scenario=self._demos.start,
        )
        surface = Surface(viewer, page=True)
        self._surfaces.add(surface)
        document.template = _TEMPLATE  # type: ignore[assignment]
        document.config.notify_connection_status = False  # the board has its own banner
        surface.server_doc(document, title="elasticboard", location=False)

        async def begin() -> None:
            await surface.refresh_async()
            PeriodicCallback(callback=surface.refresh_async, period=int(1000 * PERIOD)).start()

        pn.state.onload(begin)

    async def close_pages(self) -> None:
        """Stops updating the open pages. Their timers run on while asyncio shuts down its threads."""
        await asyncio.gather(*(surface.close_async() for surface in self._surfaces))


@functools.cache
def served_site(*sources: str) -> Site:
    """Returns the one site of `panel serve`, which runs app_hooks.py twice and main.py for every visitor."""
    return Site(open_sources(sources), lambda url: print(f"The board is at {url}", flush=True))
