"""The socket that probes call. Its thread touches no file, so a stalled mount cannot hold it up."""

import contextlib
import itertools
import selectors
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from agent_plugin.monitor import messages
from agent_plugin.monitor.safety import harmless
from agent_plugin.monitor.worker import Worker
from elasticboard.log import Recorder

MAX_MESSAGE = 64 << 20  # bytes


@dataclass
class _Line:
    worker: Worker | None = None
    buffer: bytearray = field(default_factory=bytearray)


class Switchboard:
    def __init__(
        self,
        path: str,
        recorder: Recorder,
        find: Callable[[messages.Hello], Worker | None],
        deliver: Callable[[Worker, messages.Message], None],
    ) -> None:
        self._recorder = recorder
        self._find = find
        self._deliver = deliver
        self._ids = itertools.count(1)
        self._asked: dict[int, Future[dict[str, Any]]] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(1024)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="elasticboard-probes", daemon=True)
        self._thread.start()

    def ask(self, workers: list[Worker], patience: float) -> list[dict[str, Any] | None]:
        """Each probe's snapshot, or None where it does not answer in time."""
        deadline, requests = time.monotonic() + patience, []
        for worker in workers:
            request = next(self._ids)
            if worker.connection and not worker.silent(time.monotonic()):
                with contextlib.suppress(OSError):
                    self._asked[request] = Future()
                    worker.connection.send(b"%d\n" % request)
            requests.append(request)
        answers: list[dict[str, Any] | None] = []
        for worker, request in zip(workers, requests, strict=True):
            answer = self._asked.get(request)
            while answer and not answer.done() and worker.connection and time.monotonic() < deadline:
                with contextlib.suppress(TimeoutError):
                    answer.result(0.02)
            answers.append(answer.result() if answer and answer.done() else None)
            self._asked.pop(request, None)
        return answers

    def close(self) -> None:
        self._closed = True
        self._thread.join(1)

    def _run(self) -> None:
        while not self._closed:
            for key, _ in self._selector.select(0.25):
                with harmless(self._recorder, "read from a probe"):
                    if key.data is None:
                        connection, _ = self._listener.accept()
                        connection.setblocking(False)
                        self._selector.register(connection, selectors.EVENT_READ, _Line())
                    elif isinstance(key.fileobj, socket.socket):
                        self._read(key.fileobj, key.data)
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self._selector.close()

    def _read(self, connection: socket.socket, line: _Line) -> None:
        try:
            data = connection.recv(1 << 16)
        except OSError:
            data = b""
        line.buffer += data
        if not data or len(line.buffer) > MAX_MESSAGE:
            self._selector.unregister(connection)
            connection.close()
            if line.worker and line.worker.connection is connection:
                line.worker.connection = None
                line.worker.hung_up.set()
        elif b"\n" in data:
            *whole, line.buffer = line.buffer.split(b"\n")
            for text in whole:
                with harmless(self._recorder, "understand a probe"):
                    self._handle(messages.decoder.decode(text), connection, line)

    def _handle(self, message: messages.Message, connection: socket.socket, line: _Line) -> None:
        if isinstance(message, messages.Hello):
            line.worker = self._find(message)
            if line.worker:
                line.worker.greet(connection, message)
        elif line.worker and line.worker.connection is connection:  # else a child has taken its place
            match message:
                case messages.Tick():
                    self._recorder.dropped += max(0, message.dropped - line.worker.pace.tick.dropped)
                    line.worker.pace.add(message, time.monotonic())
                case messages.Joining():
                    line.worker.joining = message
                case messages.Script():
                    line.worker.ownership.main = message.folder
                case messages.Ending():
                    line.worker.note_ending(message)
                case messages.Evidence() if message.request:
                    if answer := self._asked.get(message.request):
                        answer.set_result(message.snapshot)
                case _:
                    self._deliver(line.worker, message)
