"""The process that stands between a node's workers and their stdout and stderr.

The main thread passes output on, another stores it, and each request has its own, so none waits for another.
The process outlives the agent for as long as anything can still write to it, such as a worker's child.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from typing import Any, cast

from agent_plugin.output.channels import Channel, Inlet, Terminal
from agent_plugin.output.forwarder import Forwarder
from agent_plugin.output.held_channels import Held, hold, release
from agent_plugin.output.store import Place, Store
from agent_plugin.output.transcript import Stream, Transcript

STORE_EVERY = 0.5  # seconds
LAST_STORE = 2.0  # seconds that the exit waits for the log's storage
ENDED_KEPT = (
    64  # workers that have ended and stay in memory, at least, for their tail or until they are stored
)
ENDED_UNSTORED = 128 << 20  # bytes of theirs, at most, that wait for storage which has failed
END_POLL = 0.02  # seconds between checks whether the last writer has gone
STARTED_AGAIN = b"[elasticboard] Lines may be missing here: the process that keeps them was killed.\n"


class Relay:
    """Answers the requests of the agent (see client.py) and of probes (see probe/output.py)."""

    def __init__(self, agent: socket.socket, listener: socket.socket) -> None:
        """The agent sends connections to `agent`, and probes call `listener`."""
        self._agent, self._listener = agent, listener
        agent.setblocking(False)  # it may be stopped
        self._forwarder = Forwarder(lambda channel: release(agent, channel.inlet.path))
        self._transcripts: dict[str, Transcript] = {}  # by the worker's token, the oldest first
        self._places: dict[str, Place] = {}
        self._stores: dict[str, Store] = {}  # by the job's folder
        self._opening = threading.Lock()
        self._storing = threading.Lock()

    def take_over(self, channels: list[Held]) -> None:
        """Goes on with the channels of a relay that was killed. The order among them is no longer exact."""
        for held in channels:
            if held.worker not in self._transcripts:
                self._transcripts[held.worker] = Transcript()
                self._transcripts[held.worker].note(STARTED_AGAIN)
            kind = Terminal if os.isatty(held.outlet) else Channel
            transcript, stream = self._transcripts[held.worker], cast(Stream, held.stream.encode())
            self._forwarder.add(kind(held.outlet, Inlet(*held.inlet), held.destination, transcript, stream))
            os.close(held.destination)

    def run(self) -> None:
        """Ends the process once the agent has gone and no channel is left."""
        for loop in (self._serve_and_exit, self._run_store):
            threading.Thread(target=loop, daemon=True).start()
        self._forwarder.run()  # on this thread, where the monitor looks for a destination that hangs

    def _serve_and_exit(self) -> None:
        try:
            self._serve(self._agent, self._listener)
        finally:
            os._exit(0)  # the store's thread may be stuck in a mount that never answers

    def _serve(self, agent: socket.socket, listener: socket.socket) -> None:
        poller = select.poll()
        for source in (agent, listener):
            poller.register(source, select.POLLIN)
        while True:
            with contextlib.suppress(OSError, RuntimeError):  # out of descriptors or threads
                if listener.fileno() in dict(poller.poll()):
                    connection = listener.accept()[0]
                elif descriptors := socket.recv_fds(agent, 1, 1)[1]:
                    connection = socket.socket(fileno=descriptors[0])
                else:
                    break
                threading.Thread(target=self._answer, args=(connection,), daemon=True).start()
        listener.close()
        while self._forwarder.channels:
            time.sleep(END_POLL)
        time.sleep(END_POLL)  # the last channel may be finishing its line
        self._store_within(LAST_STORE)

    def _answer(self, connection: socket.socket) -> None:
        """Reads one request as JSON up to the end of the input, with its descriptors, and answers it."""
        with connection, contextlib.ExitStack() as stack, contextlib.suppress(OSError, ValueError):
            start, descriptors, _, _ = socket.recv_fds(connection, 1, 2)
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
            with connection.makefile("rb") as rest:
                request = json.loads(start + rest.read())
            if request["type"] == "open":
                self._open(connection, request["worker"], *descriptors)
            else:
                connection.sendall(self._reply(request))

    def _open(self, connection: socket.socket, worker: str, stdout: int, stderr: int) -> None:
        """Sends what the worker is to write to instead, and the inodes of the pipes that stand for files."""
        with self._opening, contextlib.ExitStack() as stack:
            self._forget_ended()
            transcript = self._transcripts.setdefault(worker, Transcript())
            channels = self._forwarder.open(transcript, stdout, stderr, stack)
            for channel in channels.values():
                stream = channel.stream.decode()
                hold(self._agent, Held(channel.outlet, channel.destination, worker, stream, channel.inlet))
            files = [channel.inlet.inode for channel in channels.values() if channel.is_for_file]
            inlets = list(channels)
            socket.send_fds(connection, [json.dumps(files).encode()], [inlets[0], inlets[-1]])

    def _forget_ended(self) -> None:
        live = {channel.transcript for channel in list(self._forwarder.channels.values())}
        ended = [worker for worker, transcript in self._transcripts.items() if transcript not in live]
        kept = max([ENDED_KEPT, *(2 * place.local_ranks for place in list(self._places.values()))])
        unstored = 0
        for count, worker in enumerate(reversed(ended)):
            unstored += self._transcripts[worker].unstored
            if count >= kept or unstored > ENDED_UNSTORED:
                del self._transcripts[worker]
                self._places.pop(worker, None)

    def _reply(self, request: dict[str, Any]) -> bytes:
        transcript = self._transcripts.get(request.get("worker", ""))
        match request["type"]:
            case "place":
                self._places[request["worker"]] = Place(*request["place"])
            case "tail" if transcript:
                return b"+" + (
                    transcript.tail(request["size"]) if transcript.written >= request["since"] else b""
                )
            case "catch_up":
                is_slow = self._forwarder.catch_up(transcript, request["patience"])
                self._store_within(request["store_patience"])
                return b"slow" if is_slow else b""
            case "note" if transcript:
                transcript.note(request["text"].encode(errors="replace"))
                return json.dumps(transcript.paths).encode()
        return b""

    def _store_within(self, patience: float) -> None:
        """Starts to store what is new, and waits for that at most so many seconds."""
        thread = threading.Thread(target=self._store, args=(LAST_STORE,), daemon=True)
        thread.start()
        thread.join(patience)

    def _run_store(self) -> None:
        while True:
            time.sleep(STORE_EVERY)
            self._store(-1)

    def _store(self, lock_patience: float) -> None:
        if not self._storing.acquire(timeout=lock_patience):
            return
        try:
            for worker, place in list(self._places.items()):
                # The agent tells the user when the log fails. What is not stored stays for the next time.
                with contextlib.suppress(OSError, KeyError):
                    if place.job_folder not in self._stores:
                        self._stores[place.job_folder] = Store(place.job_folder, place.node)
                    self._stores[place.job_folder].save(place, self._transcripts[worker])
        finally:
            self._storing.release()


def main() -> None:
    """Runs a relay. The command line ends with two sockets' descriptors and the channels to take over."""
    # A scheduler signals every process of a job, and a worker that handles the signal goes on printing.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    relay = Relay(*(socket.socket(fileno=int(word)) for word in sys.argv[-3:-1]))
    relay.take_over([Held(*fields) for fields in json.loads(sys.argv[-1])])
    relay.run()
