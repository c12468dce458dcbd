"""Reads a job's measurements, which a `Job` does not hold: as curves for charts, or value by value."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from elasticboard import events as ev
from elasticboard.log import DirectoryLog, Log, Reader
from elasticboard.state import Job, Round
from elasticboard.state.curves import CurveFolder, Curves, step_numbering
from elasticboard.system.stderr import warn

CHART_NODES = 16  # whose ranks make a chart's band; a job with more has them evenly spread
CHART_BYTES = 4_000_000  # of records that are read for a chart at first: about half a second
SPIKES_EVERY = 30.0  # seconds between looks for the spikes of all other nodes, which may be thousands
FRESH = 0.5  # seconds for which the log is not read again
CACHED = 8  # choices of ranks and times
ALWAYS = (0.0, math.inf)


class Measured(NamedTuple):
    """One value of one rank."""

    time: float
    round: int
    rank: int
    step: int  # the job's own, or what the script has given to `eb.log`
    name: str
    value: float


class _Records:
    """Follows the measurements of a log of either kind, and gives each record once."""

    def __init__(self, log: Log, job: str, between: tuple[float, float] = ALWAYS) -> None:
        self._files = log.measurements(job, *between) if isinstance(log, DirectoryLog) else None
        self._reader: Reader | None = None if self._files else log.reader(job)
        self._given: dict[tuple[str, bool], int] = {}  # the last number, by writer and kind of record

    @property
    def sampled(self) -> bool:
        return bool(self._files and self._files.sampled)

    @property
    def damaged(self) -> int:
        """The lines of a folder's measurements that were skipped. Those in etcd count among the job's own."""
        return self._files.damaged if self._files else 0

    def _new(
        self, writers: Sequence[str], most_bytes: float, spikes_of: Sequence[str]
    ) -> Iterator[ev.Record]:
        if self._reader:  # a log in etcd cannot pass anything over, so every writer's records come
            yield from self._reader.poll().records
        elif self._files:
            yield from self._files.read(writers, most_bytes)
            yield from self._files.read(spikes_of, most_bytes, only_spikes=True)

    def read(
        self, writers: Sequence[str], most_bytes: float = math.inf, spikes_of: Sequence[str] = ()
    ) -> Iterator[ev.Measurements]:
        """Yields what is new of some writers, and the new spikes of others."""
        for record in self._new(writers, most_bytes, spikes_of):
            if type(record) is ev.Measurements:
                stream = record.writer, record.has_spikes
                if record.seq > self._given.get(stream, 0):  # a writer's retry can leave duplicates
                    self._given[stream] = record.seq
                    yield record


def _writers(
    rounds: Sequence[Round], ranks: frozenset[int] | None, most_nodes: float = math.inf
) -> list[str]:
    """Returns the writers that have run these ranks, or else those of so many nodes of each round."""
    found: dict[str, None] = {}
    for round in rounds:
        key = f"writers of {most_nodes} nodes"
        if ranks is not None:
            chosen = [item.writer for item in round.placements.values() if not ranks.isdisjoint(item.ranks)]
        elif key in round.memo:
            chosen = round.memo[key]
        else:
            placements = sorted(round.placements.values(), key=lambda item: item.group_rank)
            if len(placements) > most_nodes:  # the first and the last stay, which are logged in detail
                gaps = int(most_nodes) - 1
                placements = [placements[index * (len(placements) - 1) // gaps] for index in range(gaps + 1)]
            chosen = round.memo[key] = [item.writer for item in placements]
        found.update(dict.fromkeys(chosen))
    return list(found)


def _last_pulses(job: Job, writers: Collection[str]) -> list[ev.Pulse]:
    """Returns the pulses that may have values which these writers have not logged."""
    return [
        pulse
        for round in job.rounds
        for pulse in round.pulses.values()
        if pulse.measured and pulse.writer in writers and not round.exits.keys() >= _ranks_of(pulse)
    ]


def _ranks_of(pulse: ev.Pulse) -> set[int]:
    return {rank.rank for rank in pulse.ranks}


class _Choice:
    """The curves of some ranks between two times."""

    def __init__(
        self, log: Log, job: str, ranks: frozenset[int] | None, between: tuple[float, float]
    ) -> None:
        self._records = _Records(log, job, between)
        self._folder = CurveFolder(ranks, between)
        self._ranks = ranks
        self._read_at = self._read_to = self._all_read_at = -math.inf
        self._settled = 0  # rounds up to this one have been read for good
        self._latest: tuple[Job, Curves] | None = None

    def curves(self, job: Job) -> Curves:
        if self._latest and self._latest[0] is job:
            return self._latest[1]
        if job.heard > self._read_to or time.monotonic() - self._read_at > FRESH:
            self._read(job)
        pulses = _last_pulses(job, set(_writers(job.rounds, self._ranks, CHART_NODES)))
        self._latest = job, self._folder.curves(job, pulses, self._records.sampled)
        return self._latest[1]

    def _read(self, job: Job) -> None:
        rounds = [round for round in job.rounds if round.number > self._settled]
        writers, others = _writers(rounds, self._ranks, CHART_NODES), []
        if time.monotonic() - self._all_read_at > SPIKES_EVERY:
            others = sorted(set(_writers(rounds, self._ranks)) - set(writers))
            self._all_read_at = time.monotonic()
            self._settled = max(self._settled, job.round_number - 2)  # a node may log a round's end late
        for record in self._records.read(writers, CHART_BYTES, others):
            self._folder.add(record)
        self._read_at, self._read_to = time.monotonic(), max(self._read_to, job.heard)


class CurveReader:
    """Reads one job's curves, and later only what is new. It is safe to share between threads."""

    def __init__(self, log: Log, job: str) -> None:
        self._log = log
        self._job = job
        self._lock = threading.Lock()
        self._choices: OrderedDict[object, _Choice] = OrderedDict()

    def curves(self, job: Job, ranks: Collection[int] | None, between: tuple[float, float] | None) -> Curves:
        key = None if ranks is None else frozenset(ranks), between or ALWAYS
        with self._lock:
            choice = self._choices.pop(key, None) or _Choice(self._log, self._job, *key)
            curves = choice.curves(job)  # one that fails midway is not kept
            self._choices[key] = choice
            if len(self._choices) > CACHED:
                self._choices.popitem(last=False)
            return curves

    def values(self, job: Job, ranks: Collection[int] | None, prefix: str) -> Iterator[Measured]:
        """Yields every value that the log has of these ranks, up to the job's time, in no order."""
        wanted = None if ranks is None else frozenset(ranks)
        writers = _writers(job.rounds, wanted)
        numberings = {round.number: step_numbering(job, round) for round in job.rounds}
        pulses = _last_pulses(job, set(writers))
        unfinished = {pulse.round for pulse in pulses}
        logged_to: dict[tuple[int, int, str], int] = {}  # the highest step, by round, rank and name

        def each(record: ev.Record, table: ev.Table) -> Iterator[Measured]:
            times = [record.time - ago for ago in table.ago]
            steps = (
                table.steps if table.own_steps else tuple(map(numberings[record.round], table.steps, times))
            )
            for name in (name for name in table.values if name.startswith(prefix)):
                for rank, values in table.rows(name):
                    if wanted is None or rank in wanted:
                        for at, step, value in zip(times, steps, values, strict=True):
                            yield Measured(at, record.round, rank, step, name, float(value))

        records = _Records(self._log, self._job)
        for record in records.read(writers):
            for table in record.tables if record.round in numberings else ():
                for item in each(record, table) if table.holds != "copies" else ():
                    if item.time <= job.heard:
                        yield item
                        if item.round in unfinished:
                            key = item.round, item.rank, item.name
                            logged_to[key] = max(item.step, logged_to.get(key, item.step))
        if records.damaged:
            warn(f"{records.damaged:,} damaged lines of measurements were skipped in job {self._job}.")
        for pulse in pulses:
            for table in (table for table in pulse.measured if table.holds == "values"):
                for item in each(pulse, table):
                    if item.step > logged_to.get((item.round, item.rank, item.name), -math.inf):
                        yield item
