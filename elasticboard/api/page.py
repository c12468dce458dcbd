"""Shows the full board in a notebook, from a server process, so that it works while the kernel is busy."""

import importlib.util
import os
from urllib.parse import urlsplit

from elasticboard.server.process import Dashboard
from elasticboard.views.markup import join, tag

NEEDS_PROXY = (
    "Under JupyterHub, this frame needs jupyter-server-proxy. If it shows an error, run "
    "`pip install jupyter-server-proxy` in the environment of your Jupyter server, and restart that server. "
    "The inline board needs no proxy: put the cluster or the job alone on a cell's last line."
)


def _lacks_proxy() -> bool:
    """Whether this kernel is under JupyterHub and cannot see the proxy, which its server may still have."""
    return "JUPYTERHUB_SERVICE_PREFIX" in os.environ and not importlib.util.find_spec("jupyter_server_proxy")


def _jupyter_base() -> str | None:
    """Returns the URL path of the Jupyter server that started this kernel, if it can proxy a port."""
    if prefix := os.environ.get("JUPYTERHUB_SERVICE_PREFIX"):
        return prefix
    if not importlib.util.find_spec("jupyter_server_proxy"):
        return None
    from jupyter_server.serverapp import list_running_servers

    parent = os.environ.get("JPY_PARENT_PID")
    return next(
        (server["base_url"] for server in list_running_servers() if str(server["pid"]) == parent), None
    )


class Page:
    """A running dashboard. `url` opens it on this machine; in a cell it shows itself."""

    def __init__(self, dashboard: Dashboard, proxy: bool | str | None, height: int) -> None:
        self.url = dashboard.url
        self.close = dashboard.close
        self._height = height
        base = None
        if isinstance(proxy, str):
            base = proxy
        elif proxy is not False:
            base = _jupyter_base()
        if base is None and proxy:
            base = "/"
        self._warns = base is not None and _lacks_proxy()
        parts = urlsplit(self.url)
        self._source = self.url if base is None else f"{base.rstrip('/')}/proxy/{parts.port}/?{parts.query}"

    def _repr_html_(self) -> str:
        style = f"width:100%;height:{self._height}px;border:1px solid #8884;border-radius:8px"
        return join(
            self._warns and tag("p", NEEDS_PROXY),
            tag("iframe", src=self._source, style=style, title="elasticboard"),
            tag("a", "Open in a tab of its own", href=self._source, target="_blank", rel="noopener"),
        )

    def __repr__(self) -> str:
        return f"The board is at {self.url}"
