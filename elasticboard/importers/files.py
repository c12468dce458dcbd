"""Finds the files to import, tells their kind by their content, and decompresses them."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import chardet

from elasticboard.importers.limits import MAX_FILES, MAX_FOLDER_DEPTH, Unreadable

Progress = Callable[[int, int], None]  # bytes read and in all, as they are on disk
Kind = Literal["pickle", "json", "text", "other"]

HEAD = 4096  # bytes that decide what a file is
SAMPLE = 1 << 20  # bytes that decide its encoding
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
BROKEN_STREAM = (OSError, EOFError, zlib.error, lzma.LZMAError)
_PACKERS = ((rb"\x1f\x8b", gzip.open), (rb"BZh\d1AY", bz2.open), (rb"\xfd7zXZ\0", lzma.open))
_ARCHIVE = re.compile(rb"PK\x03\x04|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar[\0 ]", re.S)
_DUMP_KEY = re.compile(r'\s*\{.*"(entries|pg_config|pg_status|nccl_comm_state)"\s*:', re.S)
# In a folder, these quote error messages.
_NOT_LOGS = (".py", ".pyc", ".ipynb", ".cpp", ".cc", ".h", ".hpp", ".html")
_OUR_EVENTS = ".events.jsonl"


@dataclass(frozen=True)
class File:
    path: Path
    name: str  # as it is cited
    kind: Kind
    size: int = 0
    modified: float = 0.0  # seconds since the epoch
    trouble: str = ""  # why it is left out; completes a sentence that begins with its name


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[tuple[io.BufferedIOBase, io.BufferedReader]]:
    """Yields a file's decompressed content, and the file on disk, whose position shows the progress."""
    with path.open("rb") as disk:
        start = disk.peek(8)
        opener = next((opener for magic, opener in _PACKERS if re.match(magic, start)), None)
        with opener(disk) if opener else contextlib.nullcontext(disk) as content:
            yield cast(io.BufferedIOBase, content), disk


def encoding_of(head: bytes) -> str:
    """Returns the encoding of a file that begins with these bytes. ASCII may go on as UTF-8."""
    found = chardet.detect(head, include_encodings=_ENCODINGS, max_bytes=SAMPLE)["encoding"]
    return found if found and found != "ascii" else "utf-8"


def _kind(head: bytes) -> tuple[Kind, str]:
    if not head:
        return "other", "is empty."
    if re.match(rb"\x80[\x02-\x05]", head):
        return "pickle", ""
    if _ARCHIVE.match(head):
        return "other", "is an archive. Unpack it first; gzip, bzip2 and xz of one file are read as they are."
    text = head.decode(encoding_of(head), errors="replace").strip("\0")  # log rotation leaves a hole of zeros
    if _DUMP_KEY.match(text):
        return "json", ""
    if len(re.findall(r"[\x00-\x06\x0e-\x1a]", text)) > len(text) / 20:
        return "other", "is neither text nor a dump."
    return "text", ""


def _inspect(path: Path, name: str) -> File:
    try:
        status = path.stat()
        if path.is_fifo():  # it can be read only once
            return File(path, name, "text", 0, status.st_mtime)
        if path.is_dir():
            return File(
                path, name, "other", trouble="is a job of elasticboard's own. Give it, or its log, alone."
            )
        if not path.is_file():
            return File(path, name, "other", trouble="is not a regular file.")
        with unpacked(path) as (content, _):
            kind, trouble = _kind(content.read1(HEAD) if status.st_size else b"")
    except BROKEN_STREAM as error:
        return File(path, name, "other", trouble=f"cannot be read: {getattr(error, 'strerror', 0) or error}.")
    return File(path, name, kind, status.st_size, status.st_mtime, trouble)


def _walk(folder: Path) -> Iterator[Path]:
    """Yields a folder's files. For a job in an elasticboard log, it yields the job's folder instead."""

    def refuse(error: OSError) -> None:
        if error.filename == str(folder):
            raise Unreadable(f"Cannot read {folder}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        deep = len(Path(parent).relative_to(folder).parts) >= MAX_FOLDER_DEPTH
        folders[:] = [] if deep else [name for name in folders if not name.startswith(".")]
        if any(name.endswith(_OUR_EVENTS) for name in names):
            yield Path(parent)
            continue
        for name in names:
            if not name.startswith(".") and not name.endswith(_NOT_LOGS) and Path(parent, name).is_file():
                yield Path(parent, name)


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def find_files(paths: Sequence[Path]) -> list[File]:
    """Returns the files at and below these paths, in the order of their names."""
    found: dict[str, Path] = {}
    for given in paths:
        if not os.path.exists(given):
            raise Unreadable(f"Cannot read {given}: there is no such file or folder.")
        for path in _walk(given) if given.is_dir() else [given]:
            found[os.path.abspath(path)] = path
            if len(found) > MAX_FILES:
                raise Unreadable(f"{given} has more than {MAX_FILES:,} files. Name those of one job.")
    base = os.path.commonpath([os.path.dirname(name) for name in found] or ["/"])
    return [_inspect(found[name], os.path.relpath(name, base)) for name in sorted(found, key=_natural)]
