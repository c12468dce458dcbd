"""Reading the measurements in a job's folder. Of a large job, a sample of them stands for the rest."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from elasticboard.events import Measurements, Record
from elasticboard.events.codec import decode
from elasticboard.log.folder_reader import MEASUREMENTS, SPIKES
from elasticboard.log.lines import LineFollower
from elasticboard.log.protocol import LogError
from elasticboard.log.seeking import offset_of, records_spread


def _size(path: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        return os.path.getsize(path)
    return 0


class MeasurementFiles:
    """Follows some writers' measurements, of the whole job or between two times."""

    def __init__(self, folder: Path, start: float = 0.0, end: float = math.inf) -> None:
        self._folder = folder
        self._start, self._end = start, end
        self._streams: dict[str, LineFollower[Record] | None] = {}  # None once it is past the end
        self.sampled = False  # some records have been passed over

    @property
    def damaged(self) -> int:
        """The lines that could not be read."""
        return sum(stream.damaged for stream in self._streams.values() if stream)

    def _path(self, writer: str, suffix: str) -> str:
        return os.path.join(self._folder, os.path.basename(writer) + suffix)

    def read(
        self, writers: Sequence[str], most_bytes: float = math.inf, only_spikes: bool = False
    ) -> Iterator[Measurements]:
        """Yields these writers' records that are new, and a few from around the two times.

        What a writer had logged before it was first asked for is sampled, so that about `most_bytes` are read
        in all. Spikes have files of their own, and as many bytes again.
        """
        try:
            for suffix in (SPIKES,) if only_spikes else (MEASUREMENTS, SPIKES):
                paths = [self._path(writer, suffix) for writer in writers]
                spans = {path: self._span(path) for path in paths if path not in self._streams}
                size = sum(end - start for start, end in spans.values())
                share = min(1.0, most_bytes / size) if size else 1.0
                for path in paths:
                    records = self._begin(path, *spans[path], share) if path in spans else self._follow(path)
                    yield from (item for item in records if type(item) is Measurements)
        except OSError as error:
            raise LogError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def _span(self, path: str) -> tuple[int, int]:
        """Returns the offsets of lines a little before the two times."""
        if not _size(path):
            return 0, 0
        return offset_of(path, self._start) if self._start else 0, offset_of(path, self._end)

    def _begin(self, path: str, start: int, end: int, share: float) -> Iterator[Record]:
        if share < 1 and end > start:
            self.sampled = True
            yield from records_spread(path, start, end, share)
            start = end
        self._streams[path] = LineFollower(path, decode, start)
        yield from self._follow(path)

    def _follow(self, path: str) -> Iterator[Record]:
        stream = self._streams[path]
        for record in stream.read() if stream else ():
            yield record
            if record.time > self._end:  # it may have values from before the end, but the next has none
                self._streams[path] = None
                return
