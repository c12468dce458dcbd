"""Runs the board's own server. Run as a module, this is the child process of a `Dashboard`."""

import asyncio
import errno
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence

import msgspec
from bokeh.application.handlers.function import FunctionHandler
from panel.io.application import Application
from panel.io.server import Server

from elasticboard.alerts.log_alerter import LogAlerter
from elasticboard.alerts.receivers import Receiver
from elasticboard.log import Log, LogError
from elasticboard.reading.sources import open_sources
from elasticboard.server.process import Answer, Request, ServeError
from elasticboard.server.site import DEFAULT_ADDRESS, Site

DEFAULT_PORT = 5006


def _listen(site: Site, address: str, port: int | None, prefix: str, origins: Sequence[str]) -> Server:
    if port is not None and not 0 <= port <= 65535:
        raise ServeError(f"{port} is not a port: they run from 0 to 65535.")
    try:
        return Server(
            {"/": Application(FunctionHandler(site.open_page))},
            address=address,
            port=DEFAULT_PORT if port is None else port,
            prefix=prefix,
            allow_websocket_origin=list(origins) or None,
            websocket_compression_level=1,  # pictures are repetitive text, and tunnels are slow
        )
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(site, address, 0, prefix, origins)
        where = address if port is None else f"{address}, port {port}"
        raise ServeError(f"Cannot serve on {where}: {error.strerror or error}.") from None
    except ValueError as error:
        raise ServeError(f"Cannot serve: {error}") from None


def serve(
    logs: Sequence[Log],
    *,
    announce: Callable[[str], None],
    job: str | None = None,
    port: int | None = None,
    address: str | None = None,
    prefix: str = "",
    origins: Sequence[str] = (),
    receivers: Sequence[Receiver] = (),
    board_url: str = "",
) -> None:
    """Serves the board until SIGINT or SIGTERM. `announce` gets the URL once the server listens.

    `receivers` get alerts, which link to `board_url` or else to this server.
    """
    logging.getLogger("tornado.access").setLevel(logging.ERROR)  # it would print URLs, tokens and all
    logging.getLogger("bokeh.server.util").setLevel(logging.ERROR)

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        site = Site(logs, announce, job)
        server = _listen(site, address or DEFAULT_ADDRESS, port, prefix, origins)
        server.start()
        alerter = LogAlerter(site.catalog.listing, receivers, board_url or site.url)
        if receivers:
            threading.Thread(target=alerter.run, name="elasticboard-alerter", daemon=True).start()
        await stop.wait()
        server.unlisten()
        await site.close_pages()
        alerter.close()

    asyncio.run(run())


def _serve_for_owner(request: Request) -> int:
    """Serves as a `Dashboard`'s child, and writes the URL or an error to its owner."""
    # The owner reads one line and no more, so nothing else may ever write to its pipe.
    pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)

    def answer(line: Answer) -> None:
        pipe.write(msgspec.json.encode(line) + b"\n")

    try:
        serve(
            open_sources(os.environ["ELASTICBOARD_LOG"]),  # only a named source may be dumps or text logs
            job=request.job,
            port=request.port,
            address=request.address,
            announce=lambda url: answer(Answer(url=url)),
        )
    except (ServeError, LogError) as error:
        answer(Answer(error=str(error)))
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(_serve_for_owner(msgspec.json.decode(sys.argv[1], type=Request)))
