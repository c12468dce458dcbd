"""Finds a time in a stream's file, whose lines are in the order of their times."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import BinaryIO

from elasticboard.events import Record
from elasticboard.events.codec import DamagedLine, decode
from elasticboard.log.lines import MAX_LINE

CLOSE_ENOUGH = 8192  # bytes
SAMPLE_WITHIN = 16  # records after a sampled place among which a wanted one is looked for
_STALL = re.compile(rb'(\{"kind":"snapshots","of":\[)?\{"kind":"snapshot","rank":\d+,"reason":"stall"')


def _records(file: BinaryIO, stalls_from: int = 0) -> Iterator[Record]:
    while line := file.readline(MAX_LINE):
        if _STALL.match(line) and file.tell() <= stalls_from:
            continue
        with contextlib.suppress(DamagedLine):
            yield from decode(line)


def _seek(file: BinaryIO, time: float) -> int:
    """Seeks to a line a little before that time, or to the file's start, and returns the offset."""
    low, high = 0, os.fstat(file.fileno()).st_size
    while high - low > CLOSE_ENOUGH:
        file.seek(middle := (low + high) // 2)
        start = middle + len(file.readline(MAX_LINE))
        if start < high and next((record.time for record in _records(file)), math.inf) < time:
            low = start
        else:
            high = middle
    return file.seek(low)


def offset_of(path: str, time: float) -> int:
    """Returns the offset of a line a little before that time."""
    with open(path, "rb") as file:
        return _seek(file, time)


def records_between(path: str, start: float, end: float, stalls_since: float = 0.0) -> Iterator[Record]:
    """Yields a file's records between two times, and a few from before `start`, including the last such.

    The snapshots of stalls before `stalls_since`, which can be most of a file, are passed over undecoded.
    """
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        stalls_from = _seek(file, stalls_since) if stalls_since > start else 0
        _seek(file, start)
        for record in _records(file, stalls_from):
            if record.time > end:
                return
            yield record


def sampled_records(path: str, end: float, wanted: Callable[[Record], bool], most: int) -> Iterator[Record]:
    """Yields at most about `most` wanted records, evenly spread over a file's lines up to a time.

    The places are a power of two of bytes apart, so most of them stay the same while the file grows.
    """
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        size = _seek(file, end) + CLOSE_ENOUGH
        stride = 1 << (size // most).bit_length()
        file.seek(0)
        for offset in range(0, size, stride):
            if offset > file.tell():
                file.seek(offset)
                file.readline(MAX_LINE)
            record = next(filter(wanted, islice(_records(file), SAMPLE_WITHIN)), None)
            if record and record.time <= end:
                yield record


def records_spread(path: str, start: int, end: int, share: float) -> Iterator[Record]:
    """Yields the records of about this share of the lines between two offsets, evenly spread."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(start)
        while file.tell() < end and (line := file.readline(MAX_LINE)):
            with contextlib.suppress(DamagedLine):
                yield from decode(line)
            # It lands within a line, of which the rest is passed over too.
            file.seek(max(0, int(len(line) * (1 / share - 1.5))), os.SEEK_CUR)
            file.readline(MAX_LINE)
