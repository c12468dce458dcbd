"""Parses the URLs that receive alerts, and sends a message to each kind of receiver.

A receiver's URL is a secret. Libraries put it into their exceptions and logs, so none of those is passed on.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from msgspec import Struct

from elasticboard.events.codec import encode

if TYPE_CHECKING:
    from apprise import Apprise

    from elasticboard.alerts.messages import Message

VARIABLE = "ELASTICBOARD_ALERT"
BOARD_VARIABLE = "ELASTICBOARD_URL"
TIMEOUT = 10.0  # seconds to connect, and again for an answer
_SCHEME = re.compile(r"([a-z0-9]{1,20})://", re.I)
_BETWEEN_URLS = re.compile(r"[\s,]+(?=[a-z0-9]{1,20}://)", re.I)
_TALKATIVE = ("apprise", "urllib3", "oauthlib", "requests_oauthlib")  # loggers that name URLs


class BadReceiver(ValueError):
    """An alert URL cannot be used. The message says which one and why, without quoting it."""


@dataclass(frozen=True)
class Failure:
    """Why one try did not deliver."""

    reason: str
    may_pass: bool = True
    retry_after: float = 0.0  # seconds, as the receiver asked


class Receiver(Struct, frozen=True):
    """One alert URL. It prints as its place among those given and its scheme."""

    url: str
    number: int  # from 1

    def __repr__(self) -> str:
        return f"alert URL {self.number}" + (f" ({self.scheme}://…)" if self.scheme else "")

    __rich_repr__ = None  # type: ignore[assignment]  # msgspec's would list the fields in a traceback

    @property
    def scheme(self) -> str:
        match = _SCHEME.match(self.url)
        return match[1].lower() if match else ""

    @property
    def fingerprint(self) -> str:
        """A short hash of the URL. It tells a few receivers apart, but cannot confirm a guessed password."""
        return _fingerprint(self.url)

    def send(self, message: "Message") -> Failure | None:
        """Tries once, and returns what went wrong."""
        for name in _TALKATIVE:
            logging.getLogger(name).propagate = False
            logging.getLogger(name).handlers = [logging.NullHandler()]
        try:
            return (_post if self.scheme in ("http", "https") else _notify)(self.url, message)
        except Exception as error:  # its text would have the URL
            return Failure(type(error).__name__)


@functools.cache
def _fingerprint(url: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(url), b"elasticboard", 50_000, 2).hex()


def _post(url: str, message: "Message") -> Failure | None:
    import requests
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    headers = {"Content-Type": "application/json", "User-Agent": "elasticboard"}
    try:
        # A redirect would turn the POST into a GET, and the answer's body is of no use.
        answer = requests.post(
            url,
            encode(message.as_json()),
            headers=headers,
            timeout=TIMEOUT,
            allow_redirects=False,
            stream=True,
        )
    except requests.Timeout:
        return Failure(f"no answer within {TIMEOUT:g} s")
    except requests.exceptions.SSLError:
        return Failure("the TLS handshake failed")
    except requests.ConnectionError:
        return Failure("no connection")
    answer.close()
    if (status := answer.status_code) < 300:
        return None
    if status == 413 and message.finding:  # too large: a finding lists every rank, and the text is short
        return _post(url, replace(message, finding=None))
    wait = 0.0
    with contextlib.suppress(InvalidHeader):
        wait = Retry().parse_retry_after(answer.headers.get("Retry-After", "0"))
    return Failure(f"HTTP status {status}", may_pass=status in (408, 429) or status >= 500, retry_after=wait)


def _service(url: str) -> "Apprise | None":
    """Returns Apprise's sender for a URL, or None if it does not accept it."""
    from apprise import Apprise, AppriseAsset
    from apprise.logger import quiet_logs

    # With a time limit, Apprise would send on a thread of a pool that holds the process's exit up.
    asset = AppriseAsset(
        app_id="elasticboard",
        app_desc="elasticboard",
        async_mode=False,
        interpret_emojis=False,
        service_timeout=0,
    )
    with quiet_logs(), contextlib.suppress(Exception):
        if plugin := Apprise.instantiate(url, asset):
            return Apprise(plugin, asset=asset)
    return None


def _notify(url: str, message: "Message") -> Failure | None:
    from apprise import NotifyFormat, NotifyType

    if message.event == "resolved" or (message.event == "ended" and message.state == "succeeded"):
        tone = NotifyType.SUCCESS
    elif message.state == "failed" or (message.finding and message.finding.severity == "error"):
        tone = NotifyType.FAILURE
    else:
        tone = NotifyType.WARNING if message.finding else NotifyType.INFO
    # Told that it is text, Apprise escapes it for services that take HTML or Markdown.
    service = _service(url)
    if service and service.notify(message.body, message.title, tone, body_format=NotifyFormat.TEXT):
        return None
    return Failure("the service did not take it")


def _problem_with(receiver: Receiver) -> str:
    """Returns what is wrong with a URL, or nothing. It contacts nobody."""
    if not receiver.scheme:
        return "is not a URL. It must begin with https:// or with one of Apprise's schemes, such as slack://"
    if receiver.scheme not in ("http", "https"):
        known = _service(receiver.url)
        return "" if known else "is not one that Apprise accepts: its scheme is unknown, or a part is missing"
    import requests

    try:
        requests.Request("POST", receiver.url).prepare()
    except ValueError:
        return "has no valid host and port"
    return ""


def receivers_of(urls: str | Iterable[str] | None) -> tuple[Receiver, ...]:
    """Returns the receivers for these URLs, or with None for those of $ELASTICBOARD_ALERT.

    Raises BadReceiver for one that cannot be used.
    """
    if urls is None:
        urls = os.environ.get(VARIABLE, "").split()
    given = [urls] if isinstance(urls, str) else list(urls)
    if not all(isinstance(url, str) for url in given):
        raise BadReceiver("Each alert URL must be a string.")
    # Taken for one URL, a list would hand the second one's secret to the first one's server.
    apart = (url.strip() for item in given for url in _BETWEEN_URLS.split(item))
    unique = dict.fromkeys(filter(None, apart))
    receivers = tuple(Receiver(url, number) for number, url in enumerate(unique, 1))
    for receiver in receivers:
        if complaint := _problem_with(receiver):
            raise BadReceiver(f"The {receiver} {complaint}.")
    return receivers


def take_receivers(urls: list[str] | None, program: str = "") -> tuple[Receiver, ...]:
    """Returns a command's receivers, and unsets the variable, which a script might print with the others.

    `program` is what the command is to run. After `--alert A B` that is B, which would become the job's name.
    """
    if _SCHEME.match(program):
        raise BadReceiver("A URL stands in place of the program to run. Give each URL its own --alert.")
    receivers = receivers_of(urls)
    os.environ.pop(VARIABLE, None)
    return receivers
