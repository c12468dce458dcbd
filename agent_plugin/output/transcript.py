"""What one worker has printed, in memory until it is stored. docs/log-format.md describes the records."""

import threading
import time
from collections import deque
from typing import Literal

Stream = Literal[b"o", b"e", b"b"]  # stdout, stderr, or both together
Piece = tuple[float, Stream, bytes]  # the time, and one or more lines without the last one's end

TAIL = 256 << 10  # bytes that the monitor may ask for; a rank that the watchdog ends prints some 10 KB
LONGEST_LINE = 16 << 10  # bytes; the rest of a longer one is stored as further lines
UNSTORED = 16 << 20  # bytes of memory for what the log has not taken yet; then the oldest give way
PIECE_OVERHEAD = 150  # bytes of memory that a piece takes besides its text


def last_drawn(line: bytes) -> bytes:
    """Returns a line as a progress bar leaves it: what follows the last carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


class Transcript:
    """Cuts a worker's bytes into lines, and holds them for the store. Any thread may use it."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}  # of each destination, by that of the channel in its place
        self.changed = False  # since the last `take`
        self.written = 0.0  # the time of the last write
        self._lock = threading.Lock()
        self._tail = bytearray()
        self._pieces: deque[Piece] = deque()
        self._size = 0
        self._dropped = 0  # lines
        self._unfinished: dict[Stream, tuple[float, bytes]] = {}

    @property
    def unstored(self) -> int:
        """The bytes of memory that its finished lines take."""
        return self._size

    def add(self, stream: Stream, data: bytes) -> None:
        now = time.time()
        with self._lock:
            self.changed, self.written = True, now
            self._tail += data
            if len(self._tail) > 2 * TAIL:
                del self._tail[:-TAIL]
            if begun := self._unfinished.pop(stream, None):
                data = begun[1] + data
            lines, newline, rest = data.rpartition(b"\n")
            if newline:
                self._keep((now, stream, lines))
            if b"\r" in rest:
                rest = last_drawn(rest) + (b"\r" if rest.endswith(b"\r") else b"")
            if len(rest) > LONGEST_LINE:
                cut = (len(rest) - 1) // LONGEST_LINE * LONGEST_LINE
                self._keep((now, stream, rest[:cut]))
                rest = rest[cut:]
            if rest:
                self._unfinished[stream] = now, rest

    def _keep(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self._size += len(piece[2]) + PIECE_OVERHEAD
        while self._size > UNSTORED:
            lines = self._pieces.popleft()[2]
            self._size -= len(lines) + PIECE_OVERHEAD
            self._dropped += lines.count(b"\n") + 1

    def end(self, stream: Stream) -> None:
        """Finishes the line that a stream has left open."""
        with self._lock:
            if begun := self._unfinished.pop(stream, None):
                self.changed = True
                self._keep((time.time(), stream, begun[1]))

    def note(self, text: bytes) -> None:
        """Adds lines that the agent has printed for the worker, such as the stacks of a segfault."""
        with self._lock:
            streams = list(self._unfinished)
        for stream in streams:
            self.end(stream)
        self.add(b"e", text)

    def tail(self, size: int) -> bytes:
        """Returns the last bytes as they were written, from the start of a line if there is one."""
        with self._lock:
            tail, is_cut = bytes(self._tail[-size:]), len(self._tail) > size
        return (tail.partition(b"\n")[2] or tail) if is_cut else tail

    def take(self) -> tuple[list[Piece], list[Piece]]:
        """Returns the lines that were finished since the last call, and those that are still open."""
        with self._lock:
            pieces, dropped = list(self._pieces), self._dropped
            self._pieces.clear()
            self._size, self._dropped, self.changed = 0, 0, False
            unfinished = [(when, stream, text) for stream, (when, text) in self._unfinished.items()]
        if dropped:
            text = f"[elasticboard] {dropped:,} lines are missing here: the log did not take them in time."
            pieces.insert(0, (pieces[0][0] if pieces else time.time(), b"e", text.encode()))
        return pieces, unfinished
