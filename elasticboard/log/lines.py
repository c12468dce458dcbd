"""Following a file of lines that another process, perhaps on another host, appends to."""

import codecs
import os
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from elasticboard.events.codec import DamagedLine

T = TypeVar("T")

MAX_LINE = 16 << 20  # bytes; a longer line counts as damaged and is never held in memory
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class LineFollower(Generic[T]):
    def __init__(self, path: str, decode: Callable[[bytes], T | None]) -> None:
        self._path = path
        self._decode = decode
        self._offset = 0
        self._inode = 0
        self._overlong = False
        self.damaged = 0

    def read(self) -> Iterator[T]:
        """The items that are new. The file is opened each time, which makes NFS look for appends."""
        try:
            with open(self._path, "rb") as file:
                status = os.fstat(file.fileno())
                if status.st_ino != self._inode or status.st_size < self._offset:
                    self._inode, self._offset = status.st_ino, 0
                if status.st_size == self._offset:
                    return
                if self._offset == 0 and file.read(2) in _UTF16:  # saved again by an editor: it grows no more
                    self._offset = status.st_size
                    file.seek(0)
                    with open(file.fileno(), encoding="utf-16", errors="replace", closefd=False) as text:
                        text.seek(0)
                        for decoded in text:
                            yield from self._parse(decoded.encode())
                    return
                file.seek(self._offset)
                while line := file.readline(MAX_LINE):
                    if self._overlong or len(line) == MAX_LINE:
                        self.damaged += not self._overlong
                        self._overlong = not line.endswith(b"\n")
                    elif line.endswith(b"\n"):
                        yield from self._parse(line)
                    elif b"\r" in line.strip():  # an editor has changed the line ends
                        for part in line.split(b"\r"):
                            yield from self._parse(part)
                    elif whole := self._parse(line, count=False):
                        yield from whole
                    else:
                        return  # torn, or still being written
                    self._offset += len(line)
        except FileNotFoundError:
            return

    def _parse(self, line: bytes, count: bool = True) -> list[T]:
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        try:
            item = self._decode(line) if line else None
        except DamagedLine:
            self.damaged += count
            return []
        return [] if item is None else [item]
