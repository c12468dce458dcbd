"""Connects the probe to the node monitor. Nothing here ever waits for the monitor."""

import contextlib
import json
import socket
import sys
from _thread import allocate_lock
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from select import POLLIN, POLLOUT, poll

from .descriptor import Descriptor
from .messages import EventFields, Report
from .requests import Request

Message = Mapping[str, object]  # a tick, or one of those in messages.py

BACKLOG = 256  # messages that wait while the monitor does not read; the oldest are dropped
_encoder = json.JSONEncoder(ensure_ascii=False, check_circular=False)


def _encode(message: Message) -> bytes:
    return _encoder.encode(message).encode(errors="replace") + b"\n"


def _ready(connection: socket.socket, events: int, timeout: float) -> bool:
    poller = poll()
    poller.register(connection, events)
    return bool(poller.poll(timeout * 1000))


def is_from_signal_handler(error: Exception) -> bool:
    """Whether a signal handler has raised it. Python may run one in the middle of the probe's code.

    A handler is the one function that is passed the frame of its caller.
    """
    caller = error.__traceback__
    while caller and (called := caller.tb_next):
        for value in called.tb_frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if any(argument is caller.tb_frame for argument in arguments):
                return True
        caller = called
    return False


class Channel:
    def __init__(self) -> None:
        self._line: tuple[socket.socket, Descriptor] | None = None
        self._path = ""
        self._hello: Message = {}
        self._backlog: deque[bytes] = deque(maxlen=BACKLOG)
        self._unsent = b""  # the rest of the message that is on its way
        self._unread = b""  # the start of a request
        self._sending = allocate_lock()
        self._warned: set[str] = set()
        self.open = False
        self.dropped = 0

    def connect(self, path: str, hello: Message, descriptors: Sequence[int] = ()) -> bool:
        """Connects to the monitor, and passes it these file descriptors."""
        self._path, self._hello, self._unsent = path, hello, b""
        self._unread = b""
        try:
            descriptor = Descriptor(socket.socket(socket.AF_UNIX).detach())
            connection = socket.socket(fileno=descriptor.number)
            self._line = connection, descriptor
            connection.setblocking(False)
            connection.connect(path)
            rights = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
            attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if rights else []
            connection.sendmsg([_encode(hello)], attached, socket.MSG_NOSIGNAL)
            self.open = True
        except OSError:
            self.close()
        return self.open

    def close(self) -> None:
        self.open = False
        self._hang_up()

    def _hang_up(self) -> None:
        line, self._line = self._line, None
        if line:
            line[0].detach()  # the number may be the script's by now
            line[1].close()

    def forget(self) -> None:
        """Drops the parent's connection, messages and lock after a fork."""
        self.close()
        self._backlog.clear()
        self._sending = allocate_lock()

    def send(self, message: Message) -> None:
        """Writes a message at once if there is room, so that it survives a SIGKILL that follows."""
        if not self.open:
            return
        # While the monitor does not read, ticks would crowd out the events. The next one makes up for them.
        if message["type"] != "tick" or not self._backlog:
            self.dropped += len(self._backlog) == BACKLOG
            self._backlog.append(_encode(message))
        self.flush()

    def send_event(self, kind: str, fields: EventFields) -> None:
        """Sends an event of the log's, in which the monitor fills in the rank."""
        self.send(Report(type="event", event={"kind": kind, "rank": 0, **fields}))

    def flush(self, patience: float = 0.0) -> None:
        # Not waiting for the lock keeps this safe in a signal handler; its holder sends our message too.
        if not self._sending.acquire(timeout=patience):
            return
        try:
            if self._line and not self._line[1].is_ours():  # the script has closed it
                self._hang_up()
                self.connect(self._path, self._hello)
            while (self._unsent or self._backlog) and (line := self._line):
                self._unsent = self._unsent or self._backlog.popleft()
                try:
                    self._unsent = self._unsent[line[0].send(self._unsent, socket.MSG_NOSIGNAL) :]
                except BlockingIOError:
                    if not _ready(line[0], POLLOUT, patience):
                        return
        except OSError as error:
            if is_from_signal_handler(error):  # such as a TimeoutError
                raise
            if self._line and self._line[1].is_ours():
                self.close()
        finally:
            self._sending.release()

    def requests(self, timeout: float) -> list[Request]:
        """Waits for the monitor's requests, and returns them."""
        line = self._line
        if not line or not _ready(line[0], POLLIN, timeout) or not line[1].is_ours():
            return []
        try:
            data = line[0].recv(4096)
        except OSError:
            data = b""
        if not data and line[1].is_ours():
            self.close()
        *whole, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(text) for text in whole]

    def wake(self) -> None:
        """Ends the wait in `requests`, for good."""
        if (line := self._line) and line[1].is_ours():
            with contextlib.suppress(OSError):
                line[0].shutdown(socket.SHUT_RD)

    def complain(self, what: str, error: Exception) -> None:
        """Counts an observation as lost, and says so the first time."""
        self.dropped += 1
        self.warn(what, repr(error))

    def warn(self, what: str, reason: str) -> None:
        """Says on stderr, once, that something cannot be observed."""
        if what not in self._warned:
            self._warned.add(what)
            with contextlib.suppress(Exception):  # stderr is the script's to close or replace
                sys.stderr.write(f"[elasticboard] Cannot observe {what}: {reason}. Training goes on.\n")

    @contextlib.contextmanager
    def harmless(self, what: str) -> Iterator[None]:
        """Catches a bug in the probe, or a name that torch has moved, at the cost of one observation."""
        try:
            yield
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self.complain(what, error)
