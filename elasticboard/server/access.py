"""Decides who may view the board and who may send commands. `gate` applies these rules to every request."""

import hashlib
import hmac
import ipaddress
import os
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from bokeh.server.util import check_allowlist

VIEW_ONLY = "View only. The controls need the token: open the URL that the server printed."
NEEDS_TOKEN = "This board needs its token. Open the URL with ?token=… that the server printed."


def _new_token() -> str:
    return os.environ.get("ELASTICBOARD_TOKEN") or secrets.token_hex(24)


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _split(url: str) -> tuple[str, str]:
    """Returns a URL's host name, and its name and port. Both are empty for what is no URL."""
    try:
        parts = urlsplit(url)
        return parts.hostname or "", parts.netloc.lower().removesuffix(":80").removesuffix(":443")
    except ValueError:
        return "", ""


def _is_listed(host: str, allowed: Collection[str]) -> bool:
    # Bokeh completes a listed name with port 80, whatever the scheme.
    return bool(host) and check_allowlist(host, list(allowed))


@dataclass(frozen=True)
class Visit:
    """The parts of a request that decide whether it is let in."""

    host: str
    origin: str | None = None
    has_token: bool = False
    logged_in: bool | None = None  # through Panel's login; None: there is no login


@dataclass(eq=False)
class Access:
    """One server's token, and the rules that decide whether a request is let in."""

    token: str = field(default_factory=_new_token, repr=False)
    loopback: bool = False  # set once the sockets are known to be; the peer's address can be forged

    @property
    def cookie(self) -> str:
        """The cookie's name. Browsers share cookies between ports, so each token has a name of its own."""
        return f"elasticboard-{hashlib.sha256(self.token.encode()).hexdigest()[:10]}"

    @property
    def cookie_value(self) -> str:
        """A digest that stands for the token, which may have characters that a cookie cannot hold."""
        return hmac.new(self.token.encode(), b"cookie", "sha256").hexdigest()

    def knows(self, cookie: str | None) -> bool:
        """Whether a cookie's value stands for the token."""
        return hmac.compare_digest((cookie or "").encode(errors="replace"), self.cookie_value.encode())

    def accepts(self, offered: Iterable[str | bytes | None]) -> bool:
        """Whether any of these values is the token."""
        texts = (item.encode(errors="replace") if isinstance(item, str) else item for item in offered if item)
        return any(hmac.compare_digest(text, self.token.encode()) for text in texts)

    def refusal(self, visit: Visit, allowed: Collection[str] = ()) -> str | None:
        """Returns why the request is refused, or None.

        `allowed` are the hosts of --allow-websocket-origin.
        """
        name, host = _split(f"//{visit.host}")
        if visit.origin is not None:
            origin = _split(visit.origin)[1]
            if not origin or (origin != host and not _is_listed(origin, allowed)):
                return "This request comes from another site. A proxy's public name needs --allow-origin."
        if visit.has_token or visit.logged_in:
            return None
        if not self.loopback or visit.logged_in is not None:
            return NEEDS_TOKEN
        # Any site can point a name of its own at 127.0.0.1, but its visitors bring no token.
        if not is_loopback(name) and not _is_listed(host, allowed):
            return f"This board does not know itself by that host name. {NEEDS_TOKEN}"
        return None
