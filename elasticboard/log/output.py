"""Reads the files in which nodes store their workers' output. See docs/log-format.md."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from elasticboard.log.protocol import LogError

OUTPUT = "output"  # the folder, in the job's
MOST_READ = 4 << 20  # bytes of one part; nodes end theirs at 1 MiB
LONGEST_RECORD = 17 << 10  # bytes
STREAMS = {"o": "stdout", "e": "stderr", "b": "both"}
_PART = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})\..+\.log")
_RECORD = re.compile(r"([0-9]{1,11}\.[0-9]{3}) ([oeb])([ ~])")
_OPEN_RECORD = re.compile(rb"[0-9.]+ [oeb]~")
# Colours and cursor moves; titles and links; the choice of a character set.
_TERMINAL_CODES = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-Z]|[78=>])"
)


def without_codes(text: str) -> str:
    """Returns the text without the escape sequences that colour it or move a terminal's cursor."""
    return _TERMINAL_CODES.sub("", text) if "\x1b" in text else text


class Line(NamedTuple):
    """One line that a rank has printed."""

    time: float
    round: int
    rank: int
    stream: str  # stdout, stderr, or both where they went to one place; empty in a note of ours
    text: str
    position: tuple[int, int] = (0, 0)  # the number of its part, and its own in that part
    is_open: bool = False  # it has no end yet, and may be drawn again, as a progress bar is


@dataclass(frozen=True)
class Part:
    """One file of a rank's output."""

    round: int
    rank: int
    number: int
    path: str

    def read(self, start: int = 0, size: int = MOST_READ) -> tuple[str, int]:
        """Returns its whole records from a byte on, and the byte at which the finished ones end."""
        with _reading():
            if os.path.isfile(self.path):  # opening a pipe would block
                with open(self.path, "rb") as file:
                    file.seek(start)
                    data = file.read(size)
                whole = data[: data.rfind(b"\n") + 1]
                return without_codes(whole.decode(errors="replace")), start + _finished_size(whole)
        return "", start

    def version(self) -> tuple[int, int]:
        """Returns the size and the time of the last change."""
        with _reading():
            status = os.stat(self.path)
            return status.st_size, status.st_mtime_ns
        return 0, 0

    def began(self) -> float:
        """Returns the time of its first line."""
        return self.line(0, self.read(size=LONGEST_RECORD)[0]).time

    def line(self, index: int, record: str) -> Line:
        """Parses a record. A damaged one is kept as text, with no time."""
        if head := _RECORD.match(record):
            time, stream, text = float(head[1]), STREAMS[head[2]], record[head.end() :]
            return Line(time, self.round, self.rank, stream, text, (self.number, index), head[3] == "~")
        return Line(0.0, self.round, self.rank, "both", record, (self.number, index))


def _finished_size(records: bytes) -> int:
    """Returns the size without the open lines at the end, which their node will write again."""
    end = len(records)
    while end and _OPEN_RECORD.match(records, start := records.rfind(b"\n", 0, end - 1) + 1):
        end = start
    return end


def text_of(record: str) -> str:
    """Returns what was printed, without the record's time and stream."""
    head = _RECORD.match(record)
    return record[head.end() :] if head else record


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Passes over what a node has just deleted, and turns other errors into LogError."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise LogError(f"Cannot read {error.filename or 'the output'}: {error.strerror}.") from None


def _names(folder: Path) -> list[str]:
    with _reading():
        return os.listdir(folder)
    return []


class OutputFolder:
    """The stored output of one job."""

    def __init__(self, job_folder: Path) -> None:
        self._root = job_folder / OUTPUT

    def rounds(self) -> list[int]:
        """Returns the rounds that have output, in order."""
        return sorted(int(name) for name in _names(self._root) if re.fullmatch("0|[1-9][0-9]{0,8}", name))

    def parts(self, round: int, rank: int | None = None) -> dict[int, list[Part]]:
        """Returns the parts of each rank of a round, or of one, in order."""
        folder, start = self._root / str(round), "" if rank is None else f"{rank}."
        named = (_PART.fullmatch(name) for name in _names(folder) if name.startswith(start))
        parts: dict[int, list[Part]] = {}
        for owner, number, name in sorted((int(name[1]), int(name[2]), name[0]) for name in named if name):
            parts.setdefault(owner, []).append(Part(round, owner, number, f"{folder}/{name}"))
        return parts

    def _all_parts(self) -> Iterator[Part]:
        return (part for round in self.rounds() for parts in self.parts(round).values() for part in parts)

    def copy_to(self, job_folder: Path) -> None:
        """Copies it to another job's folder. Links are left out. Raises OSError."""
        for part in self._all_parts():
            if os.path.isfile(part.path) and not os.path.islink(part.path):
                target = job_folder / OUTPUT / str(part.round)
                target.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):  # rotated away this instant
                    shutil.copyfile(part.path, target / os.path.basename(part.path))

    def remove(self) -> None:
        """Deletes it. Files that somebody else has put there stay. Raises OSError."""
        for part in self._all_parts():
            Path(part.path).unlink(missing_ok=True)
        for folder in (*(self._root / str(round) for round in self.rounds()), self._root):
            if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
                folder.rmdir()
