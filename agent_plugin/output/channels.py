"""The pipes and pseudo-terminals that a worker gets in place of its stdout and stderr."""

import contextlib
import errno
import fcntl
import os
import select
import stat
import termios
from collections import deque

from agent_plugin.output.transcript import Stream, Transcript
from agent_plugin.output.write_order import WriteOrder

TERMINAL_READS = 64  # of 4 KiB each; more than a pseudo-terminal holds
_OUTPUT_FLAGS = 1  # the index in the list of `termios.tcgetattr`


def identity(descriptor: int) -> tuple[int, int]:
    """Returns a value that is equal for descriptors of the same file, pipe or terminal."""
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


class Channel:
    """One of a worker's streams, or both if they go to the same place.

    The worker writes to `inlet`, the relay reads from `outlet` and passes the bytes on to `destination`.
    """

    announced = False  # whether `WriteOrder` tells of each write

    def __init__(
        self, outlet: int, inlet: int, destination: int, transcript: Transcript, stream: Stream
    ) -> None:
        self.outlet, self.inlet, self.destination = outlet, inlet, os.dup(destination)
        self.transcript = transcript
        self.stream = stream
        self.identity = identity(inlet)
        self.is_for_file = stat.S_ISREG(os.fstat(destination).st_mode)
        self.writes: deque[bytes] = deque()  # read, and not passed on yet
        self.overdue = False  # it had data at the last check, and no write has been announced since
        self.broken = False  # nobody is left to read the destination
        os.set_blocking(outlet, False)
        transcript.paths[os.readlink(f"/proc/self/fd/{inlet}")] = os.readlink(f"/proc/self/fd/{destination}")

    def fill(self) -> None:
        """Adds to `writes` what the worker has written so far."""
        raise NotImplementedError

    def follow_destination(self) -> None:
        """Takes over what has changed about the destination."""

    def pass_on(self, data: bytes) -> None:
        """Keeps the bytes and writes them to the destination. That waits whenever the worker would have."""
        self.transcript.add(self.stream, data)
        while data and not self.broken:
            try:
                data = data[os.write(self.destination, data) :]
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

    def __init__(self, destination: int, transcript: Transcript, stream: Stream) -> None:
        settings = termios.tcgetattr(destination)
        settings[_OUTPUT_FLAGS] &= ~termios.OPOST  # the real terminal turns \n into \r\n, once
        super().__init__(*os.openpty(), destination, transcript, stream)
        termios.tcsetattr(self.inlet, termios.TCSANOW, settings)
        self.follow_destination()

    def fill(self) -> None:
        with contextlib.suppress(OSError):  # it is empty, or the worker has closed it
            for _ in range(TERMINAL_READS):
                self.writes.append(os.read(self.outlet, 1 << 16))

    def follow_destination(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self.destination, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self.outlet, termios.TIOCSWINSZ, size)

    def _is_final(self, error: OSError) -> bool:
        return error.errno == errno.EIO  # it has hung up


class Pipe(Channel):
    """A pipe that stands in for a pipe, a file or a socket."""

    def __init__(self, destination: int, transcript: Transcript, stream: Stream) -> None:
        super().__init__(*os.pipe(), destination, transcript, stream)

    def fill(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.writes.append(os.read(self.outlet, 1 << 16))


class OrderedPipe(Channel):
    """A pipe whose writes are announced one by one, so that their order among all such pipes is known."""

    announced = True

    def __init__(
        self, destination: int, transcript: Transcript, stream: Stream, order: WriteOrder, size: int
    ) -> None:
        super().__init__(*os.pipe2(os.O_DIRECT | os.O_CLOEXEC), destination, transcript, stream)
        self._order = order
        with contextlib.suppress(OSError):  # this user's pipes have reached their limit
            fcntl.fcntl(self.outlet, fcntl.F_SETPIPE_SZ, size)
        order.watch(self.outlet)

    def fill(self) -> None:
        self.writes += self._order.empty(self.outlet)
