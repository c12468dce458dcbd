"""Parses the address of an etcd cluster, and the credentials for it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from elasticboard.etcd.errors import EtcdError

DEFAULT_PORT = 2379
# The names are those of torch's own etcd backend, where it has them.
VARIABLES = {
    "user": "ELASTICBOARD_ETCD_USER",
    "password": "ELASTICBOARD_ETCD_PASSWORD",
    "ca_cert": "ELASTICBOARD_ETCD_CA_CERT",
    "ssl_cert": "ELASTICBOARD_ETCD_SSL_CERT",
    "ssl_cert_key": "ELASTICBOARD_ETCD_SSL_CERT_KEY",
}
OPTIONS = ("protocol", *VARIABLES)


@dataclass(frozen=True)
class Address:
    """The endpoints of a cluster, with the credentials for it."""

    endpoints: tuple[tuple[str, int], ...]
    tls: bool = False
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    ca_cert: str = ""
    ssl_cert: str = ""
    ssl_cert_key: str = ""

    def __str__(self) -> str:
        return ",".join(f"{bracketed(host)}:{port}" for host, port in self.endpoints)


def bracketed(host: str) -> str:
    """Returns the host with brackets around an IPv6 address."""
    return f"[{host}]" if ":" in host else host


def _endpoint(text: str) -> tuple[str, int]:
    """Parses HOST[:PORT]. The text is not repeated in an error: a mistyped URL can put a password here."""
    try:
        parts = urlsplit(f"//{text.strip()}")
        host, port = parts.hostname, parts.port
    except ValueError:
        raise EtcdError("An etcd endpoint is HOST or HOST:PORT, with a port from 1 to 65535.") from None
    if not host or port == 0 or parts.netloc != text.strip() or "@" in text or " " in host:
        raise EtcdError("An etcd endpoint is HOST or HOST:PORT; several are separated by commas.")
    return host, port or DEFAULT_PORT


def parse_address(endpoints: str, options: Mapping[str, object]) -> Address:
    """Parses comma-separated endpoints and their options.

    What `options` leave open comes from the environment.
    """
    given = {key: str(options.get(key) or os.environ.get(name, "")) for key, name in VARIABLES.items()}
    protocol = str(options.get("protocol") or "").lower()
    if protocol not in ("", "http", "https"):
        raise EtcdError("etcd's protocol must be http or https.")
    for one, other in (("user", "password"), ("ssl_cert", "ssl_cert_key")):
        if bool(given[one]) != bool(given[other]):
            raise EtcdError(
                f"etcd needs both {one} and {other} (${VARIABLES[one]}, ${VARIABLES[other]}), or neither."
            )
    for key in ("ca_cert", "ssl_cert", "ssl_cert_key"):
        given[key] = given[key] and os.path.abspath(os.path.expanduser(given[key]))
    tls = protocol == "https" or (not protocol and bool(given["ca_cert"] or given["ssl_cert"]))
    return Address(tuple(map(_endpoint, endpoints.split(","))), tls, **given)
