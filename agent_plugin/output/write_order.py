"""Learns in which order several pipes were written to.

Reading cannot tell: by the time that the reader wakes, a worker may have written to stdout, to stderr and
to stdout again. But Linux can send a signal for each write to a pipe, and real-time signals are queued in
order, each with its descriptor. In packet mode a pipe also keeps its writes apart, so the two fit together.

This only decides the order. Bytes for which no signal comes are passed on all the same, a little later.
"""

import ctypes
import fcntl
import mmap
import os
import signal
import struct
from collections import deque

PIPE_SIZE = 1 << 20  # bytes; the most that Linux gives by default, and room for 256 writes
BATCH = 256  # signals in one read
_SIGNAL_INFO = struct.Struct("20xi104x")  # a `signalfd_siginfo`, of which only `ssi_fd` is of use
_SIGNAL_SET_SIZE = 128  # bytes in a `sigset_t`


class WriteOrder:
    """The queue of announced writes. Every thread of the process must block SIGRTMIN and SIGIO."""

    def __init__(self) -> None:
        """Raises OSError where the kernel does not announce each write, as in some sandboxes."""
        libc, signals = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(_SIGNAL_SET_SIZE)
        libc.sigaddset(signals, int(signal.SIGRTMIN))
        self.descriptor: int = libc.signalfd(-1, signals, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), "signalfd has failed")
        self.announced: deque[int] = deque()  # the pipe of each write that has not been dealt with
        self._own_outlet, self._own_inlet = os.pipe()
        fcntl.fcntl(self._own_inlet, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        self.watch(self._own_outlet)
        # A read that ends within a packet loses its rest. Pages that are never touched cost nothing.
        self._buffer = mmap.mmap(-1, 64 * PIPE_SIZE, flags=mmap.MAP_PRIVATE)
        self._try_out()

    def _try_out(self) -> None:
        outlet, inlet = os.pipe2(os.O_DIRECT)
        try:
            self.watch(outlet)
            os.write(inlet, b"1")
            os.write(inlet, b"2")
            if self.empty(outlet) != [b"1", b"2"] or list(self.announced) != [outlet, outlet]:
                raise OSError("writes to a pipe are not announced one by one")
            self.announced.clear()
        finally:
            os.close(outlet)
            os.close(inlet)

    def watch(self, outlet: int) -> None:
        """Has each write to this pipe announced."""
        fcntl.fcntl(outlet, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(outlet, fcntl.F_SETSIG, int(signal.SIGRTMIN))
        fcntl.fcntl(outlet, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)

    def _signals(self) -> list[int]:
        outlets: list[int] = []
        while len(outlets) % BATCH == 0:
            try:
                signals = os.read(self.descriptor, BATCH * _SIGNAL_INFO.size)
            except BlockingIOError:
                break
            outlets += [outlet for (outlet,) in _SIGNAL_INFO.iter_unpack(signals)]
        return outlets

    def listen(self) -> None:
        """Adds the writes since the last call to `announced`."""
        self.announced += self._signals()

    def empty(self, outlet: int) -> list[bytes]:
        """Returns the writes that a pipe holds, and an empty one for each announcement that has none.

        A writer that finds the pipe full is announced twice. To tell, the pipe is emptied at one stroke
        into a pipe of our own, whose announcement marks that moment in the queue.
        """
        try:
            size = os.splice(outlet, self._own_inlet, len(self._buffer), flags=os.SPLICE_F_NONBLOCK)
        except OSError:  # it is empty
            return []
        outlets = self._signals()
        mark = outlets.index(self._own_outlet) if self._own_outlet in outlets else len(outlets)
        expected = self.announced.count(outlet) + outlets[:mark].count(outlet)
        self.announced += outlets[:mark] + outlets[mark + 1 :]
        writes = self._read_writes(size)
        return writes + [b""] * (expected - len(writes))

    def _read_writes(self, size: int) -> list[bytes]:
        writes, pages = [], []
        while size:
            length = os.readv(self._own_outlet, [self._buffer])
            size -= length
            pages.append(self._buffer[:length])
            if length != mmap.PAGESIZE or not size:  # a longer write is cut into pages
                writes.append(b"".join(pages))
                pages = []
        return writes
