"""Sends a node's recent records straight to the reporting node while the log fails.

Each round's roster has every node's address and secret. The records go over a connection of their own, so
they never delay a heartbeat or a decision, and they still arrive when the rendezvous store is down too.
"""

import contextlib
import hmac
import secrets
import socket
import threading
import time
import zlib
from typing import NamedTuple

import msgspec

from agent_plugin.startup.ports import ANY_PORTS, Ports
from elasticboard.events import Record
from elasticboard.events.codec import DamagedLine, decode, encode, encode_lines
from elasticboard.log import Recorder

TIMEOUT = 2.0  # seconds for each step of an exchange
REQUEST_WITHIN = 1.0  # seconds; below TIMEOUT, so a silent caller cannot make a member time out
MAX_REQUEST = 256  # bytes
MAX_REPLY = 64 << 20  # bytes, before and after compression


class Contact(NamedTuple):
    """Where a node serves its records, and the secret that it asks for."""

    host: str
    port: int
    secret: str


class Answer(NamedTuple):
    its_time: float  # the job's clock, as the other node has it
    received: float  # when that came, by time.monotonic
    records: list[Record]


class _Request(msgspec.Struct, frozen=True):
    secret: str
    after: int  # the last sequence number that the caller has
    since: float  # the time from which the caller's log lacks records


class Relay:
    """Gives this node's recent records to whoever knows its secret."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.contact: Contact | None = None

    def listen(self, host: str, ports: Ports = ANY_PORTS) -> None:
        """Starts to serve, once. A node that cannot is heard through the log alone."""
        if self.contact:
            return
        with contextlib.suppress(OSError):
            listener = ports.listen(host)
            bound, port = listener.getsockname()[:2]
            self.contact = Contact(bound, port, secrets.token_urlsafe(16))
            threading.Thread(
                target=self._run, args=(listener, self.contact.secret), name="elasticboard-relay", daemon=True
            ).start()

    def _run(self, listener: socket.socket, secret: str) -> None:
        while True:
            try:
                caller = listener.accept()[0]
            except OSError:  # out of descriptors
                time.sleep(TIMEOUT)
                continue
            with caller, contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
                self._answer(caller, secret)

    def _answer(self, caller: socket.socket, secret: str) -> None:
        # A request fits one packet. Reading more would let a slow client hold this thread for minutes.
        caller.settimeout(REQUEST_WITHIN)
        request = msgspec.json.decode(caller.recv(MAX_REQUEST), type=_Request)
        if hmac.compare_digest(request.secret.encode(), secret.encode()):
            caller.settimeout(TIMEOUT)
            caller.sendall(b"%.3f\n" % self._recorder.clock.now())
            records = [item for item in self._recorder.recent(request.after) if item.time >= request.since]
            caller.sendall(zlib.compress(encode_lines(records), 1))


def fetch(contact: Contact, after: int, since: float) -> Answer | None:
    """Returns a node's records past a sequence number and a time, or None if it gives no whole answer."""
    unpacker = zlib.decompressobj()
    try:
        with socket.create_connection((contact.host, contact.port), TIMEOUT) as connection:
            connection.sendall(encode(_Request(contact.secret, after, since)) + b"\n")
            with connection.makefile("rb") as stream:
                its_time, received = float(stream.readline(MAX_REQUEST)), time.monotonic()
                lines = unpacker.decompress(stream.read(MAX_REPLY), MAX_REPLY).splitlines()
        records = [record for line in lines for record in decode(line)]
    except (OSError, ValueError, zlib.error, DamagedLine):
        return None
    return Answer(its_time, received, records) if unpacker.eof else None
