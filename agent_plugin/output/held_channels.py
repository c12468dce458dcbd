"""The agent's copies of the relay's descriptors, so that a killed relay breaks no worker's pipe."""

import contextlib
import json
import os
import select
import socket
from typing import NamedTuple

LONGEST_MESSAGE = 1 << 16  # bytes


class Held(NamedTuple):
    """All that another relay needs to go on with a channel."""

    outlet: int
    destination: int
    worker: str
    stream: str
    inlet: tuple[int, int, str]  # a `channels.Inlet`, whose path names the channel


def hold(agent: socket.socket, channel: Held) -> None:
    """Gives the agent copies of a new channel's descriptors."""
    with contextlib.suppress(OSError):  # it has gone
        socket.send_fds(agent, [json.dumps(channel[2:]).encode()], channel[:2])


def release(agent: socket.socket, inlet_path: str) -> None:
    """Has the agent close its copies, without which neither the worker nor a reader would see an end."""
    with contextlib.suppress(OSError):
        agent.send(json.dumps(inlet_path).encode())


class HeldChannels:
    """The agent's side. It is for one thread."""

    def __init__(self) -> None:
        self.by_path: dict[str, Held] = {}
        self.were_used = False

    def follow(self, line: socket.socket) -> None:
        """Holds and releases what the relay says, until the line to it ends."""
        poller = select.poll()
        poller.register(line, select.POLLIN)
        while poller.poll():
            try:
                text, descriptors, _, _ = socket.recv_fds(line, LONGEST_MESSAGE, 2)
            except ConnectionResetError:  # it has left requests unread; its own messages still follow
                continue
            if not text:
                return
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            message = json.loads(text)
            if isinstance(message, str):
                self._release(message)
            elif len(descriptors) == 2:
                channel = Held(descriptors[0], descriptors[1], *message)
                self._release(channel.inlet[2])
                self.by_path[channel.inlet[2]], self.were_used = channel, True

    def _release(self, inlet_path: str) -> None:
        if channel := self.by_path.pop(inlet_path, None):
            for descriptor in channel[:2]:
                with contextlib.suppress(OSError):  # NFS reports a failed write here
                    os.close(descriptor)

    def release_all(self) -> None:
        for inlet_path in list(self.by_path):
            self._release(inlet_path)
