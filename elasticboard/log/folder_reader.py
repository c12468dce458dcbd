"""Follows one job's folder. For a large job, it can leave out what no overview needs."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Literal

from elasticboard.events import Record
from elasticboard.events.codec import DamagedLine, decode
from elasticboard.log.lines import MAX_LINE, LineFollower
from elasticboard.log.protocol import Batch, LogError
from elasticboard.log.seeking import offset_of, records_between, sampled_records

EVENTS, PULSES, OUTLINE, LATEST = ".events.jsonl", ".pulses.jsonl", ".outline.jsonl", ".latest.json"
MEASUREMENTS, SPIKES = ".measurements.jsonl", ".spikes.jsonl"  # `measurement_files.py` reads these two
STREAMS = EVENTS, PULSES, OUTLINE, LATEST, MEASUREMENTS, SPIKES
HISTORY_LIMIT = 8 * 1024 * 1024  # bytes of pulses, of all writers, that are read whole
EVENTS_LIMIT = 32 * 1024 * 1024  # the same for events
SIZE_EVERY = 10  # polls

# What must be read however large the job is: nothing more than an overview needs, every event, or all.
Detail = Literal["overview", "events", "all"]


class FolderReader:
    """Reads what is new in a job's folder, at the `Detail` that was asked for."""

    def __init__(self, folder: Path, detail: Detail) -> None:
        self._folder = os.path.join(folder, "")
        self._detail = detail
        self._streams: dict[str, LineFollower[Record]] = {}
        self._latest: dict[str, bytes] = {}
        self._polls = 0
        self._thinned = False
        self._was_thinned = False  # at the last poll that succeeded
        self._batch = Batch()  # what a poll that failed midway has read is given with the next

    @contextlib.contextmanager
    def _reading(self) -> Iterator[list[str]]:
        try:
            yield sorted(os.listdir(self._folder))
        except FileNotFoundError:
            raise LogError(f"The job's folder {self._folder[:-1]} does not exist.") from None
        except OSError as error:
            raise LogError(f"Cannot read {error.filename or self._folder}: {error.strerror}.") from None

    def _exceeds(self, names: list[str], suffix: str, limit: int) -> bool:
        """Whether the files with this suffix are larger than `limit` together.

        It is False for a job with a writer that keeps no outline, which has to be read whole.
        """
        present, size = set(names), 0
        for name in names:
            if name.endswith(EVENTS) and name.removesuffix(EVENTS) + OUTLINE not in present:
                return False
            if name.endswith(suffix):
                with contextlib.suppress(FileNotFoundError):
                    size += os.path.getsize(self._folder + name)
        return size > limit

    def poll(self) -> Batch:
        """Returns what is new. Of a large job, that may be only its outline, or lack most pulses."""
        batch = self._batch
        with self._reading() as names:
            if not self._polls:
                batch.outline = self._detail == "overview" and self._exceeds(names, EVENTS, EVENTS_LIMIT)
            if self._detail != "all" and not self._thinned and self._polls % SIZE_EVERY == 0:
                self._thinned = batch.outline or self._exceeds(names, PULSES, HISTORY_LIMIT)
            self._polls += 1
            # Pulses are read first: no pulse is then newer than the events that came with it.
            for name in names:
                if name.endswith(LATEST):
                    self._read_latest(name, batch)
                elif name.endswith(PULSES) and not self._thinned:
                    self._follow(name, batch)
            for name in (name for name in names if name.endswith(EVENTS)):
                grew = not batch.outline and self._follow(name, batch)
                if self._thinned and (grew or not self._was_thinned):
                    self._follow(name.removesuffix(EVENTS) + OUTLINE, batch)
        batch.thinned = self._was_thinned = self._thinned
        self._batch = Batch()
        return batch

    def resume(self, since: float) -> None:
        """Makes the next poll return every event from this time on.

        Call it after a batch that was an outline.
        """
        with self._reading() as names:
            for name in names:
                if name.endswith(EVENTS):
                    path = self._folder + name
                    self._streams[name] = LineFollower(path, decode, offset_of(path, since))

    def events_between(
        self, writers: Collection[str], start: float, end: float, stalls_since: float
    ) -> list[Record]:
        """Returns these writers' events between two times, without the snapshots of stalls before
        `stalls_since`.
        """
        with self._reading() as names:
            paths = [self._folder + name for name in names if name.removesuffix(EVENTS) in writers]
            return [
                item
                for path in paths
                for item in records_between(path, start, end, stalls_since)
                if item.time >= start
            ]

    def pulses_at(self, writers: Collection[str], time: float) -> list[Record]:
        """Returns each writer's last few pulses before that time."""
        with self._reading() as names:
            paths = [self._folder + name for name in names if name.removesuffix(PULSES) in writers]
            return [item for path in paths for item in records_between(path, time, time)]

    def sampled_pulses(
        self, writers: Collection[str], end: float, wanted: Callable[[Record], bool], most: int, recent: float
    ) -> list[Record]:
        """Returns these writers' wanted pulses up to a time.

        Those of the last `recent` seconds are all there, and about `most` stand for the earlier ones.
        """
        found: list[Record] = []
        with self._reading() as names:
            paths = [self._folder + name for name in names if name.removesuffix(PULSES) in writers]
            for path in paths:
                found += sampled_records(path, end - recent, wanted, max(1, most // len(paths)))
                found += filter(wanted, records_between(path, end - recent, end))
        return found

    def _follow(self, name: str, batch: Batch) -> bool:
        """Adds a file's new records to the batch, and returns whether there were any."""
        if name not in self._streams:
            self._streams[name] = LineFollower(self._folder + name, decode)
        stream, count = self._streams[name], len(batch.records)
        before = stream.damaged
        batch.records.extend(stream.read())
        batch.damaged += stream.damaged - before
        return len(batch.records) > count

    def _read_latest(self, name: str, batch: Batch) -> None:
        try:
            descriptor = os.open(self._folder + name, os.O_RDONLY)
            try:
                data = os.read(descriptor, min(os.fstat(descriptor).st_size, MAX_LINE))
            finally:
                os.close(descriptor)
        except OSError:  # replaced this instant, which NFS reports as a stale handle
            return
        if data != self._latest.get(name):
            self._latest[name] = data
            try:
                batch.records += decode(data.removeprefix(b"\xef\xbb\xbf"))
            except DamagedLine:
                batch.damaged += 1
