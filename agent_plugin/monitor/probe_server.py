"""Serves the socket that probes connect to. Its thread uses no file, so a hung mount cannot block it."""

import contextlib
import itertools
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from agent_plugin.monitor import messages
from agent_plugin.monitor.awake import AwakeClock
from agent_plugin.monitor.safety import harmless
from agent_plugin.monitor.tick import Tick
from agent_plugin.monitor.worker import Worker
from agent_plugin.probe.requests import Request
from elasticboard import events as ev
from elasticboard.events.text import pack_ranks
from elasticboard.log import Recorder

MAX_MESSAGE = 64 << 20  # bytes
IDS_A_PROCESS = 10**9  # keeps the ids of saves and loads apart where several processes are one rank in turn


@dataclass
class _Client:
    """One probe's connection."""

    worker: Worker | None = None
    hello: messages.Hello | None = None
    shared: list[BinaryIO] = field(default_factory=list)  # the memory of its counts, and of its values
    buffer: bytearray = field(default_factory=bytearray)


def _send(connection: socket.socket, request: Request) -> None:
    connection.send(msgspec.json.encode(request) + b"\n")


class ProbeServer:
    """Accepts the probes' connections, passes their messages on, and asks them for snapshots."""

    def __init__(
        self,
        recorder: Recorder,
        clock: AwakeClock,
        find: Callable[[messages.Hello], Worker | None],
        deliver: Callable[[Worker, messages.Message], None],
    ) -> None:
        self._recorder = recorder
        self._clock = clock
        self._find = find
        self._deliver = deliver
        self._ids = itertools.count(1)
        self._asked: dict[int, Future[messages.Answer]] = {}
        self._selector = selectors.DefaultSelector()
        self._closed = False
        threading.Thread(target=self._run, name="elasticboard-probes", daemon=True).start()

    def listen(self, path: str) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        listener.listen(1024)
        self._selector.register(listener, selectors.EVENT_READ)

    def ask(self, workers: list[Worker], patience: float) -> list[messages.Answer | None]:
        """Returns each probe's snapshot, or None where it does not answer in time."""
        deadline, requests = time.monotonic() + patience, []
        for worker in workers:
            request = next(self._ids)
            if worker.connection and not worker.silent(self._clock.now()):
                with contextlib.suppress(OSError):
                    self._asked[request] = Future()
                    wanted = worker.polling.loop.request() if worker.polling else None
                    _send(worker.connection, {"type": "snapshot", "id": request, "variables": wanted})
            requests.append(request)
        answers: list[messages.Answer | None] = []
        for worker, request in zip(workers, requests, strict=True):
            answer = self._asked.get(request)
            while answer and not answer.done() and worker.connection and time.monotonic() < deadline:
                with contextlib.suppress(futures.TimeoutError):
                    answer.result(0.02)
            answers.append(answer.result() if answer and answer.done() else None)
            self._asked.pop(request, None)
        return answers

    def send(self, worker: Worker, request: Request) -> None:
        """Sends a request whose answer, if any, comes as a message of its own."""
        if connection := worker.connection:
            with contextlib.suppress(OSError):
                _send(connection, request)

    def close(self) -> None:
        self._closed = True

    def _run(self) -> None:
        while not self._closed:
            self._clock.now()  # no other thread is sure to read it in time
            for key, _ in self._selector.select(0.25):
                assert isinstance(key.fileobj, socket.socket)
                with harmless(self._recorder, "read from a probe"):
                    if key.data is None:
                        connection, _ = key.fileobj.accept()
                        connection.setblocking(False)
                        self._selector.register(connection, selectors.EVENT_READ, _Client())
                    else:
                        self._read(key.fileobj, key.data)
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self._selector.close()

    def _read(self, connection: socket.socket, client: _Client) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 2)
        except OSError:
            data, descriptors = b"", []
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            client.shared.append(os.fdopen(descriptor, "rb", buffering=0))
        client.buffer += data
        if not data or len(client.buffer) > MAX_MESSAGE:
            self._selector.unregister(connection)
            connection.close()
            if client.worker and client.worker.connection is connection:
                client.worker.connection = None
                client.worker.hung_up.set()
        elif b"\n" in data:
            *whole, client.buffer = client.buffer.split(b"\n")
            for text in whole:
                with harmless(self._recorder, "understand a probe"):
                    self._handle(messages.decoder.decode(text), connection, client)

    def _handle(self, message: messages.Message, connection: socket.socket, client: _Client) -> None:
        now = self._clock.now()
        if isinstance(message, messages.Hello):
            worker = self._find(message)
            if worker and (not worker.is_taken or worker.rank_pid == message.pid):
                client.worker, client.hello = worker, message
                worker.greet(connection, message, client.shared, now)
            else:
                connection.shutdown(socket.SHUT_RDWR)
        elif client.worker and client.hello:
            trains = isinstance(message, Tick) and message.step and not client.worker.connection
            if client.worker.connection is not connection and (
                trains or isinstance(message, messages.Joining)
            ):
                client.worker.greet(connection, client.hello, client.shared, now)  # the child was a helper
            if client.worker.connection is connection:  # else a child has taken its place
                self._apply(message, client.worker, now)

    def _ask_for_gpu_times(self, worker: Worker, now: float) -> None:
        """Asks if they are due. A rank that has stopped making steps has no new ones."""
        tick = worker.pace.tick
        if not worker.connection or tick.blocking_wait or tick.paused:
            return
        if (since := worker.pace.gpu_share.request(tick.last_step, now)) is not None:
            with contextlib.suppress(OSError):
                _send(worker.connection, {"type": "gpu_times", "since": since})

    def _apply(self, message: messages.Message, worker: Worker, now: float) -> None:
        match message:
            case Tick():
                self._recorder.dropped += max(0, message.dropped - worker.pace.tick.dropped)
                self._clock.note_worker_ran(message.time)
                worker.add_tick(message, now)
                self._ask_for_gpu_times(worker, now)
            case messages.GpuTimes():
                worker.pace.gpu_share.add_answer(message.collectives, message.overflowed, now)
            case messages.Phases():
                if request := worker.add_phases(message, now):
                    self.send(worker, request)
            case messages.Joining():
                worker.joining = message
            case messages.Group():
                worker.groups[message.name] = pack_ranks(message.members)
            case messages.Script():
                worker.ownership.main = message.folder
            case messages.Gpus():
                worker.gpus = message
            case messages.Holders():
                worker.holders = message.holders
            case messages.Allocator():
                worker.allocator = message
            case messages.Saving():
                worker.on_save[message.stage] = message
            case messages.Fingerprinted():
                worker.fingerprints.add(message.fingerprint, now)
            case messages.Stderr():
                worker.fault_output = message.path
            case messages.Ending():
                worker.ending = message
            case messages.Evidence() if message.request:
                if answer := self._asked.get(message.request):
                    answer.set_result(message.snapshot)
            case messages.Report(ev.CheckpointBegan() | ev.CheckpointEnded() | ev.CheckpointMoved() as event):
                numbered = replace(event, id=event.id + IDS_A_PROCESS * worker.successors)
                self._deliver(worker, messages.Report(numbered))
            case _:
                self._deliver(worker, message)
