"""The pipes and pseudo-terminals that a worker gets in place of its stdout and stderr."""

import contextlib
import errno
import fcntl
import os
import select
import stat
import termios
from collections import deque
from typing import NamedTuple

from agent_plugin.output.transcript import Stream, Transcript
from agent_plugin.output.write_order import WriteOrder

MOST_READS = 256  # of at least 4 KiB or one write each; as much as a pipe or a pseudo-terminal holds
LONGEST_WRITE = 1 << 16  # bytes, so that a slow reader's progress shows
_OUTPUT_FLAGS = 1  # the index in the list of `termios.tcgetattr`


def identity(descriptor: int) -> tuple[int, int]:
    """Returns a value that is equal for descriptors of the same file, pipe or terminal."""
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


class Inlet(NamedTuple):
    """What is known of the end that a worker writes to. Only the worker keeps that end open."""

    device: int
    inode: int
    path: str  # as /proc shows it

    @classmethod
    def of(cls, descriptor: int) -> "Inlet":
        return cls(*identity(descriptor), os.readlink(f"/proc/self/fd/{descriptor}"))


def open_terminal(like: int) -> tuple[int, int]:
    """Returns the outlet and the inlet of a new pseudo-terminal that has the settings of a terminal."""
    settings = termios.tcgetattr(like)
    settings[_OUTPUT_FLAGS] &= ~termios.OPOST  # the real terminal turns \n into \r\n, once
    outlet, inlet = os.openpty()
    termios.tcsetattr(inlet, termios.TCSANOW, settings)
    return outlet, inlet


def open_packet_pipe(size: int) -> tuple[int, int]:
    """Returns the outlet and the inlet of a new pipe that keeps its writes apart."""
    outlet, inlet = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)
    with contextlib.suppress(OSError):  # this user's pipes have reached their limit
        fcntl.fcntl(outlet, fcntl.F_SETPIPE_SZ, size)
    return outlet, inlet


class Channel:
    """One of a worker's streams, or both if they go to the same place.

    The worker writes to `inlet`, the relay reads from `outlet` and passes the bytes on to `destination`.
    This class is for a plain pipe, which stands in for a pipe, a file or a socket.
    """

    announced = False  # whether `WriteOrder` tells of each write

    def __init__(
        self, outlet: int, inlet: Inlet, destination: int, transcript: Transcript, stream: Stream
    ) -> None:
        self.outlet, self.inlet, self.destination = outlet, inlet, os.dup(destination)
        self.transcript = transcript
        self.stream = stream
        self.is_for_file = stat.S_ISREG(os.fstat(destination).st_mode)
        self.writes: deque[bytes] = deque()  # read, and not passed on yet
        self.overdue = False  # it had data at the last check, and no write has been announced since
        self.passed = 0  # bytes so far
        self.broken = False  # nobody is left to read the destination
        os.set_blocking(outlet, False)
        transcript.paths[inlet.path] = os.readlink(f"/proc/self/fd/{destination}")

    def fill(self) -> None:
        """Adds to `writes` what the worker has written so far."""
        with contextlib.suppress(OSError):  # it is empty, or the worker has closed its terminal
            for _ in range(MOST_READS):
                if not (data := os.read(self.outlet, 1 << 16)):
                    return
                self.writes.append(data)

    def follow_destination(self) -> None:
        """Takes over what has changed about the destination."""

    def pass_on(self, data: bytes) -> None:
        """Keeps the bytes and writes them to the destination. That waits whenever the worker would have."""
        self.transcript.add(self.stream, data)
        while data and not self.broken:
            try:
                size = os.write(self.destination, data[:LONGEST_WRITE])
                self.passed, data = self.passed + size, data[size:]
            except BlockingIOError:  # another process has made the destination non-blocking
                poller = select.poll()
                poller.register(self.destination, select.POLLOUT)
                poller.poll()
            except OSError as error:
                self.broken = self._is_final(error)
                return  # otherwise it may pass, as a full disk does

    def _is_final(self, error: OSError) -> bool:
        return isinstance(error, ConnectionError)

    def close(self) -> None:
        """Closes it, so that a worker which still writes gets the error that the destination has given."""
        self.transcript.end(self.stream)
        for descriptor in (self.outlet, self.destination):
            with contextlib.suppress(OSError):  # NFS reports a failed write here
                os.close(descriptor)


class Terminal(Channel):
    """A pseudo-terminal that stands in for a terminal, so that `isatty` and the window's size are kept."""

    def follow_destination(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self.destination, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self.outlet, termios.TIOCSWINSZ, size)

    def _is_final(self, error: OSError) -> bool:
        return error.errno == errno.EIO  # it has hung up


class OrderedPipe(Channel):
    """A pipe whose writes are announced one by one, so that their order among all such pipes is known."""

    announced = True

    def announce_to(self, order: WriteOrder) -> None:
        self._order = order
        order.watch(self.outlet)

    def fill(self) -> None:
        self.writes += self._order.empty(self.outlet)
