"""Follows a file of lines that another process, perhaps on another host, appends to."""

import codecs
import json
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, Generic, TypeVar

from elasticboard.events.codec import DamagedLine

T = TypeVar("T")

CHUNK = 1024 * 1024  # bytes
MAX_LINE = 16 << 20  # bytes; a longer line counts as damaged and is never held in memory


class LineFollower(Generic[T]):
    """Decodes the lines that are appended to a file, and counts and skips damaged ones."""

    def __init__(self, path: str, decode: Callable[[bytes], list[T]], offset: int = 0) -> None:
        """Takes a file to follow. `decode` is called with one line, or with several at once."""
        self._path = path
        self._decode = decode
        self._offset = offset
        self._inode: int | None = None
        self._overlong = False
        self.damaged = 0

    def read(self) -> Iterator[T]:
        """Yields the items that are new. The file is opened each time, which makes NFS look for appends."""
        try:
            if self._is_unchanged():
                return
            with open(self._path, "rb") as file:
                status = os.fstat(file.fileno())
                if self._inode not in (None, status.st_ino) or status.st_size < self._offset:
                    self._offset = 0
                self._inode = status.st_ino
                if status.st_size == self._offset:
                    return
                if self._offset == 0 and json.detect_encoding(file.read(4)) == "utf-16":
                    self._offset = status.st_size  # an editor has saved it again, so it grows no more
                    with open(self._path, encoding="utf-16", errors="replace") as text:
                        for decoded in text:
                            yield from self._parse(decoded.encode())
                    return
                yield from self._read_clean(file)
                file.seek(self._offset)
                while line := file.readline(MAX_LINE):
                    if self._overlong or len(line) == MAX_LINE:
                        if not self._overlong:
                            self.damaged += 1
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

    def _is_unchanged(self) -> bool:
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        return (status.st_ino, status.st_size) == (self._inode, self._offset)

    def _read_clean(self, file: BinaryIO) -> Iterator[T]:
        """Decodes many lines at a time, up to the first that needs a closer look."""
        while not self._overlong:
            file.seek(self._offset)
            data = file.read(min(CHUNK, MAX_LINE))
            size = data.rfind(b"\n") + 1
            items = self._parse(data[:size], count=False) if size else []
            if not items:
                return
            yield from items
            self._offset += size

    def _parse(self, line: bytes, count: bool = True) -> list[T]:
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        try:
            return self._decode(line) if line else []
        except DamagedLine:
            if count:
                self.damaged += 1
            return []
