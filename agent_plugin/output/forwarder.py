"""Passes workers' output on to its destinations. It never waits for the log or for the agent."""

import contextlib
import os
import queue
import select
import stat
import threading
import time
from collections.abc import Callable, Iterable

from agent_plugin.output.channels import (
    Channel,
    Inlet,
    OrderedPipe,
    Terminal,
    identity,
    open_packet_pipe,
    open_terminal,
)
from agent_plugin.output.transcript import Stream, Transcript
from agent_plugin.output.write_order import PIPE_SIZE, WriteOrder

CHECK_EVERY = 0.25  # seconds between checks of the window's size, and for writes that were not announced
# Waking up is most of what a line costs. The pipes keep the order meanwhile, so lines are fetched together.
REST = 0.02  # seconds after a line in which no other wakes the relay
BURST = 100  # writes at once; pipes hold 256, so a worker that prints like this might have to wait for a rest
NO_REST_FOR = 60.0  # seconds after such a burst
LARGE_PIPES = 16  # later ones are smaller: Linux makes all pipes of a user tiny once they add up to 64 MiB


class Forwarder:
    """Reads all channels on one thread. `open` and `catch_up` are for other threads."""

    def __init__(self, on_close: Callable[[Channel], None]) -> None:
        self._on_close = on_close
        self.channels: dict[int, Channel] = {}  # by outlet
        self._by_destination: dict[int, Channel] = {}  # those whose destination is a pipe
        self._is_resting = self._may_rest = False
        self._last_burst = float("-inf")
        self._closed = 0  # channels so far
        self._poller = select.epoll()
        self._requests: queue.SimpleQueue[tuple[Transcript | None, threading.Event]] = queue.SimpleQueue()
        self._wake = os.eventfd(0)
        self._poller.register(self._wake, select.EPOLLIN)
        self._order: WriteOrder | None = None
        with contextlib.suppress(OSError):
            self._order = WriteOrder()
            self._poller.register(self._order.descriptor, select.EPOLLIN)

    def open(
        self, transcript: Transcript, stdout: int, stderr: int, inlets: contextlib.ExitStack
    ) -> dict[int, Channel]:
        """Returns the channels that lead to these destinations, by their inlets, which `inlets` closes."""
        stdout, stderr = self._behind(stdout), self._behind(stderr)
        is_one = identity(stdout) == identity(stderr)
        wanted: dict[Stream, int] = {b"b": stdout} if is_one else {b"o": stdout, b"e": stderr}
        channels = {}
        for stream, destination in wanted.items():
            kind, outlet, inlet = self._stand_in_for(destination)
            inlets.callback(os.close, inlet)
            channels[inlet] = kind(outlet, Inlet.of(inlet), destination, transcript, stream)
            self.add(channels[inlet])
        return channels

    def _behind(self, descriptor: int) -> int:
        """Returns the real destination, also for a rank that has inherited another rank's channel."""
        known = {channel.inlet[:2]: channel.destination for channel in list(self.channels.values())}
        return known.get(identity(descriptor), descriptor)

    def _stand_in_for(self, destination: int) -> tuple[type[Channel], int, int]:
        """Returns the kind of channel that suits a destination, with a new outlet and inlet."""
        if os.isatty(destination):
            return Terminal, *open_terminal(destination)
        if self._order:
            size = PIPE_SIZE if len(self.channels) < LARGE_PIPES else PIPE_SIZE // 8
            return OrderedPipe, *open_packet_pipe(size)
        return Channel, *os.pipe()

    def add(self, channel: Channel) -> None:
        """Begins to read a channel."""
        channel.follow_destination()
        if self._order and isinstance(channel, OrderedPipe):
            channel.announce_to(self._order)
        self.channels[channel.outlet] = channel
        self._poller.register(channel.outlet, 0 if channel.announced else select.EPOLLIN)
        if stat.S_ISFIFO(os.fstat(channel.destination).st_mode):  # its reader's exit is reported as an error
            self._by_destination[channel.destination] = channel
            self._poller.register(channel.destination, 0)

    def catch_up(self, transcript: Transcript | None, patience: float) -> bool:
        """Waits until what one worker, or every worker, has written so far is passed on.

        Returns whether it is worth waiting longer: the time is up, but a slow reader has taken some.
        """
        done, passed = (
            threading.Event(),
            {channel: channel.passed for channel in list(self.channels.values())},
        )
        self._requests.put((transcript, done))
        os.eventfd_write(self._wake, 1)
        return not done.wait(patience) and any(channel.passed > before for channel, before in passed.items())

    def run(self) -> None:
        checked = time.monotonic()
        while True:
            # A worker whose channel nobody reads would block, so no error may end this loop.
            with contextlib.suppress(Exception):
                for descriptor, events in self._wait():
                    closed = self._closed
                    self._handle(descriptor, events)
                    if self._closed != closed:  # the other events may name descriptors that are reused by now
                        break
                if time.monotonic() - checked >= CHECK_EVERY:
                    checked = time.monotonic()
                    self._check()

    def _wait(self) -> list[tuple[int, int]]:
        """Returns the next events. During a rest, those are all but the writes to pipes."""
        if not (order := self._order):
            return self._poller.poll(CHECK_EVERY)
        if self._is_resting or order.announced:
            self._pass_announced()
        if order.announced:
            return self._poller.poll(0)
        if self._may_rest != self._is_resting:
            self._is_resting = self._may_rest
            self._poller.modify(order.descriptor, 0 if self._is_resting else select.EPOLLIN)
        return self._poller.poll(REST if self._is_resting else CHECK_EVERY)

    def _handle(self, descriptor: int, events: int) -> None:
        if self._order and descriptor == self._order.descriptor:
            self._pass_announced()
        elif descriptor == self._wake:
            os.eventfd_read(self._wake)
            self._answer_requests()
        elif channel := self.channels.get(descriptor):
            if events & select.EPOLLHUP:  # the worker and all its children have closed it
                self._close(channel)
            else:
                if self._is_resting:
                    self._pass_announced()
                self._empty(channel)
                if channel.broken:
                    self._close(channel)
        elif channel := self._by_destination.get(descriptor):
            self._close(channel)

    def _pass_announced(self) -> None:
        """Passes on the writes that have been announced so far, in the order in which they were made."""
        if not self._order:
            return
        self._order.listen()
        announced, writes = self._order.announced, []
        for _ in range(len(announced)):
            if channel := self.channels.get(announced[0]):
                channel.overdue = False
                if not channel.writes:
                    channel.fill()
                if channel.writes:
                    writes.append((channel, channel.writes.popleft()))
            announced.popleft()
        _pass_on(writes)
        if len(writes) >= BURST or len(self.channels) > LARGE_PIPES:
            self._last_burst = time.monotonic()
        # Within a line it does not rest, or another node's output would come between the halves.
        ends_line = bool(writes) and writes[-1][1].endswith(b"\n")
        self._may_rest = ends_line and time.monotonic() - self._last_burst > NO_REST_FOR

    def _empty(self, channel: Channel) -> None:
        channel.fill()
        writes, channel.overdue = [(channel, data) for data in channel.writes], False
        channel.writes.clear()
        _pass_on(writes)

    def _answer_requests(self) -> None:
        while not self._requests.empty():
            transcript, done = self._requests.get()
            self._pass_announced()
            for channel in list(self.channels.values()):
                if transcript in (None, channel.transcript):
                    self._empty(channel)
            done.set()

    def _check(self) -> None:
        for channel in list(self.channels.values()):
            channel.follow_destination()
            if channel.broken:
                self._close(channel)
            elif channel.overdue:
                self._pass_announced()
                if channel.overdue:
                    self._empty(channel)
            elif channel.announced:
                if not channel.writes:
                    channel.fill()
                channel.overdue = bool(channel.writes)

    def _close(self, channel: Channel) -> None:
        self._pass_announced()
        self._empty(channel)
        self._poller.unregister(channel.outlet)
        if self._by_destination.pop(channel.destination, None):
            self._poller.unregister(channel.destination)
        del self.channels[channel.outlet]
        self._closed += 1
        self._on_close(channel)
        channel.close()


def _pass_on(writes: Iterable[tuple[Channel, bytes]]) -> None:
    """Joins consecutive writes to one channel, as far as a shared pipe still takes them in one piece."""
    last, joined = None, b""
    for channel, data in writes:
        if last and joined and (channel is not last or len(joined) + len(data) > select.PIPE_BUF):
            last.pass_on(joined)
            joined = b""
        last, joined = channel, joined + data
    if last and joined:
        last.pass_on(joined)
