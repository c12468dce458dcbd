"""The probe's line to the node monitor. Nothing here ever waits for the monitor."""

import contextlib
import json
import select
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterator

Message = dict[str, object]

BACKLOG = 256  # messages that wait while the monitor does not read
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class Channel:
    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._backlog: deque[bytes] = deque()
        self._sending = threading.Lock()
        self._warned: set[str] = set()
        self.dropped = 0

    @property
    def open(self) -> bool:
        return self._socket is not None

    def connect(self, path: str) -> bool:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            connection.connect(path)
        except OSError:
            connection.close()
            return False
        self._socket = connection
        return True

    def close(self) -> None:
        connection, self._socket = self._socket, None
        if connection:
            connection.close()

    def forget(self) -> None:
        """After a fork: the messages are the parent's, and so is the thread that may hold the lock."""
        self.close()
        self._backlog.clear()
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        """Written at once where there is room, so that it survives a SIGKILL that follows."""
        if len(self._backlog) >= BACKLOG:
            self.dropped += 1
        elif self._socket:
            self._backlog.append(_encode(message).encode(errors="replace") + b"\n")
        self.flush()

    def flush(self, patience: float = 0.0) -> None:
        # Not waiting for the lock keeps this safe in a signal handler; its holder sends our message too.
        if not self._sending.acquire(timeout=patience):
            return
        try:
            while self._backlog and (connection := self._socket):
                try:
                    sent = connection.send(self._backlog[0], getattr(socket, "MSG_NOSIGNAL", 0))
                except BlockingIOError:
                    if self._ready(connection, select.POLLOUT, patience):
                        continue
                    return
                if sent == len(self._backlog[0]):
                    self._backlog.popleft()
                else:
                    self._backlog[0] = self._backlog[0][sent:]
        except OSError:
            self.close()
        finally:
            self._sending.release()

    def requests(self, timeout: float) -> list[int]:
        connection = self._socket
        if not connection or not self._ready(connection, select.POLLIN, timeout):
            return []
        try:
            data = connection.recv(4096)
        except OSError:
            data = b""
        if not data:
            self.close()
        return [int(word) for word in data.split()]

    def wake(self) -> None:
        """End the wait in `requests`, for good."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    @staticmethod
    def _ready(connection: socket.socket, events: int, timeout: float) -> bool:
        poller = select.poll()
        poller.register(connection, events)
        return bool(poller.poll(timeout * 1000))

    @contextlib.contextmanager
    def harmless(self, what: str) -> Iterator[None]:
        """A bug in the probe, or a name that torch has moved, costs an observation and nothing else."""
        try:
            yield
        except Exception as error:
            self.dropped += 1
            if what not in self._warned:
                self._warned.add(what)
                with contextlib.suppress(Exception):  # stderr is the script's to close or replace
                    sys.stderr.write(f"[elasticboard] Cannot observe {what}: {error!r}. Training goes on.\n")
