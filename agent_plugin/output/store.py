"""Writes a node's output to the job's folder, and deletes old parts to stay within a limit.

The files are `output/ROUND/RANK.PART.NODE.log`; see docs/log-format.md. Any call may block or raise OSError.
"""

import contextlib
import os
import re
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from agent_plugin.output.transcript import LONGEST_LINE, Piece, Transcript, last_drawn

SMALLEST_PART = 16 << 10  # bytes; a smaller file counts as this much, which also bounds their number
LARGEST_PART = 1 << 20  # bytes; a reader takes a part into memory whole
PARTS_A_RANK = 32  # that fit into a rank's share of the limit
KEPT_PARTS = 3  # the first shows how a rank was set up, and the last two how it ended
KEPT_ROUNDS = 200
_NAME = re.compile(r"(\d+)\.(\d+)\.(.+)\.log")


class Place(NamedTuple):
    """Where one worker's output is stored, and how much."""

    job_folder: str
    node: str  # as it can stand in a file's name
    round: int
    rank: int
    local_ranks: int
    limit: int  # bytes for all output of the node
    clock_offset: float  # seconds to add to this host's time


def records(pieces: list[Piece], clock_offset: float, mark: bytes = b" ") -> list[bytes]:
    """Returns the lines of a file. `mark` follows the stream's letter."""
    found = []
    for when, stream, text in pieces:
        head = b"%.3f %b%b" % (when + clock_offset, stream, mark)
        for line in text.split(b"\n"):
            line = last_drawn(line)
            found.append(head + line[:LONGEST_LINE] + b"\n")
            for start in range(LONGEST_LINE, len(line), LONGEST_LINE):
                found.append(head + line[start : start + LONGEST_LINE] + b"\n")
    return found


@dataclass
class _Files:
    """The parts of one rank in one round."""

    sizes: dict[int, int] = field(default_factory=dict)  # bytes of finished lines, by part, in order
    unwritten: deque[bytes] = field(default_factory=deque)
    unfinished: bytes = b""
    is_behind: bool = False  # the last attempt to write has failed

    @property
    def size(self) -> int:
        return sum(max(size, SMALLEST_PART) for size in self.sizes.values())

    @property
    def spare_parts(self) -> list[int]:
        return list(self.sizes)[1 : 1 - KEPT_PARTS]


class Store:
    """One node's files in one job. It is for one thread."""

    def __init__(self, job_folder: str, node: str) -> None:
        self._root = os.path.join(job_folder, "output")
        self._node = node
        self._files: dict[tuple[int, int], _Files] = {}  # by round and rank
        self._adopt()

    def _rounds(self) -> list[int]:
        with contextlib.suppress(FileNotFoundError):
            return [int(name) for name in os.listdir(self._root) if name.isdecimal()]
        return []

    def _adopt(self) -> None:
        """Counts what earlier agents of this node have stored, so that the limit holds across them."""
        found = []
        for round in self._rounds():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                names = map(_NAME.fullmatch, os.listdir(f"{self._root}/{round}"))
                found += [
                    (round, int(name[1]), int(name[2])) for name in names if name and name[3] == self._node
                ]
        for round, rank, part in sorted(found):
            with contextlib.suppress(FileNotFoundError):
                size = os.path.getsize(self._path(round, rank, part))
                self._files.setdefault((round, rank), _Files()).sizes[part] = size

    def _path(self, round: int, rank: int, part: int) -> str:
        return f"{self._root}/{round}/{rank}.{part}.{self._node}.log"

    def save(self, place: Place, transcript: Transcript) -> None:
        """Stores what is new. After an error, the next call goes on where this one has stopped."""
        files = self._files.setdefault((place.round, place.rank), _Files())
        if files.is_behind:
            self._write(place, files)
        if transcript.changed:
            finished, unfinished = transcript.take()
            files.unwritten += records(finished, place.clock_offset)
            files.unfinished = b"".join(records(unfinished, place.clock_offset, b"~"))
            self._write(place, files)

    def _write(self, place: Place, files: _Files) -> None:
        files.is_behind = True
        part_size = min(max(place.limit // (PARTS_A_RANK * place.local_ranks), SMALLEST_PART), LARGEST_PART)
        while True:
            part = next(reversed(files.sizes), 0)
            if files.sizes.get(part, 0) >= part_size:
                part += 1
            if part not in files.sizes:
                files.sizes[part] = 0
                self._make_room(place, part_size)
            lines, size = [], files.sizes[part]
            for line in files.unwritten:
                if size >= part_size:
                    break
                lines.append(line)
                size += len(line)
            is_full = size >= part_size  # and then never changes again, so open lines go to the next
            data = b"".join(lines) + (b"" if is_full else files.unfinished)
            start = self._replace_end(self._path(place.round, place.rank, part), files.sizes[part], data)
            files.sizes[part] = start + size - files.sizes[part]
            for _ in lines:
                files.unwritten.popleft()
            if not (is_full and (files.unwritten or files.unfinished)):
                files.is_behind = False
                return

    def _replace_end(self, path: str, start: int, data: bytes) -> int:
        """Writes in place of the open lines, or of a write that has failed. Returns where it has begun."""
        if not start or not os.path.exists(path):
            for folder in (self._root, os.path.dirname(path)):  # not the job's own: it may have been pruned
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder)
        with open(path, "ab") as file:  # opened anew each time, or NFS would hide it from other hosts
            if file.tell() > start:
                file.truncate(start)
            start = min(start, file.tell())
            file.write(data)
        return start

    def _make_room(self, place: Place, part_size: int) -> None:
        """Deletes the middle of the longest output first. Past rounds' ends may fill half of the limit."""
        if place.rank == 0 and self._files[place.round, 0].sizes == {0: 0}:
            self._forget_rounds(place.round - KEPT_ROUNDS)
        room = place.limit - part_size * place.local_ranks  # each rank may yet fill its last part
        while sum(files.size for files in self._files.values()) > room:
            past = {key: files for key, files in self._files.items() if key[0] < place.round}
            ends = sum(files.size for files in past.values() if not files.spare_parts)
            long = [key for key, files in self._files.items() if files.spare_parts]
            if long and ends <= room / 2:
                key = max(long, key=lambda key: self._files[key].size)
                self._delete(*key, self._files[key].spare_parts[:1])
            elif past:
                self._delete_round(min(past)[0])
            else:
                return

    def _delete(self, round: int, rank: int, parts: list[int]) -> None:
        for part in parts:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(round, rank, part))
            del self._files[round, rank].sizes[part]

    def _delete_round(self, round: int) -> None:
        for key in [key for key in self._files if key[0] == round]:
            self._delete(*key, list(self._files[key].sizes))
            del self._files[key]
        with contextlib.suppress(OSError):  # other nodes have files in it
            os.rmdir(f"{self._root}/{round}")

    def _forget_rounds(self, up_to: int) -> None:
        """Deletes very old rounds of all nodes, since a node that has left no longer deletes its own."""
        for round in (round for round in self._rounds() if round <= up_to):
            with contextlib.suppress(OSError):
                for name in filter(_NAME.fullmatch, os.listdir(f"{self._root}/{round}")):
                    os.unlink(f"{self._root}/{round}/{name}")
            self._delete_round(round)
