"""Keeps a `Job` up with its log, in bounded memory, and fetches what was left out when somebody looks.

A small job is read whole. Of a large one, the pulse history is thinned and replaced evidence is dropped. Of a
very large one, only the latest rounds are read in detail, and the rest from the writers' outlines.
"""

from dataclasses import replace

from elasticboard import events as ev
from elasticboard.log import Detail, DirectoryLog, FolderReader, Log, Reader
from elasticboard.reading.curves import CurveReader
from elasticboard.reading.output import OutputPages
from elasticboard.reading.past_health import FolderHealth, KeptHealth
from elasticboard.state import Job, Round

DETAILED_ROUNDS = 2  # a verdict may rest on how the round before it ended
OPENING = 1_800.0  # seconds of a round in which its workers start and load their checkpoint
CLOSING = 6 * 3_600.0  # seconds before a round's end that hold all the evidence for its verdict
STALL_RENEWED = 1_800.0  # seconds in which the evidence of a lasting stall is taken again, more than once
HISTORY_MOST = 5_000  # ranks' pulses in memory
ETCD_HISTORY_MOST = 50_000  # there a replay must read the whole job for the others
OLD_EVIDENCE_MOST = 5_000  # replaced snapshots in memory, of 2 to 20 kB each
EVENTS_MORE = 20_000  # the job is opened anew once its events have grown by this, and have doubled
EVENTS_A_RANK = 8  # and not for one incident of a wide job, which has about so many


def _last(round: Round, until: float, seconds: float) -> float:
    """Returns when the round's last so many seconds began, as it stood at `until`."""
    end = min(until, round.ending.time if round.ending else until)
    return max(round.span[0], end - seconds)


def _writers(round: Round) -> set[str]:
    return {placement.writer for placement in round.placements.values()}


def _opening_events(reader: FolderReader, round: Round, until: float) -> list[ev.Record]:
    """Returns the workers' starts and the checkpoint loads from the beginning of a round.

    A load whose end lies beyond it is left out, or it would seem to go on for ever.
    """
    if until <= round.span[0]:
        return []
    found = reader.events_between(_writers(round), round.span[0], min(until, round.span[0] + OPENING), until)
    loaded = {
        (item.rank, item.id) for item in found if type(item) is ev.CheckpointEnded and item.op == "load"
    }
    return [
        item
        for item in found
        if isinstance(item, ev.WorkerStarted)
        or (isinstance(item, ev.CheckpointBegan | ev.CheckpointEnded) and (item.rank, item.id) in loaded)
    ]


def _details(
    reader: FolderReader, round: Round, since: float, until: float, stalls_since: float
) -> list[ev.Record]:
    return _opening_events(reader, round, since) + reader.events_between(
        _writers(round), since, until, stalls_since
    )


class Follower:
    """Reads one job's log into a `Job`.

    `advance` is for one thread at a time; the other methods are for any.
    """

    def __init__(self, log: Log, job: str, detail: Detail, replays: bool = True) -> None:
        self._replays = replays
        self._log = log
        self._id = job
        self._detail = detail
        self.output = OutputPages(log.output(job) if isinstance(log, DirectoryLog) else None)
        self._details: tuple[tuple[int, float], list[ev.Record]] | None = None
        self.curves = CurveReader(log, job)  # it reads nothing until it is asked
        self._open()

    def _open(self) -> None:
        log = self._log
        self._folder = log.reader(self._id, self._detail) if isinstance(log, DirectoryLog) else None
        self._reader: Reader = self._folder or log.reader(self._id)
        self._health = FolderHealth(self._folder) if self._folder else KeptHealth()
        self._job = Job(self._id)
        self._history = self._old_evidence = 0
        self._events_at_first: int | None = None

    def advance(self) -> Job:
        """Reads what is new, drops what a large job cannot keep, and returns the job."""
        overview = self._detail == "overview"
        if overview and self._folder and self._should_reopen():
            self._open()
        batch, job = self._reader.poll(), self._job
        if self._detail != "all":
            self._history += sum(
                len(item.ranks) for item in batch.records if type(item) is ev.Pulse and item.kept
            )
            if self._replays and isinstance(self._health, KeptHealth):
                self._health.add(batch.records)
            most = HISTORY_MOST if self._folder else ETCD_HISTORY_MOST
            if (batch.thinned and not job.thinned) or self._history > most:
                job, self._history = job.thin(), 0
        job = job.extended(batch.records, batch.damaged)
        if batch.outline and self._folder:
            try:
                job = self._with_latest_rounds(job, self._folder)
            except BaseException:
                self._open()  # the outline is not given twice
                raise
        most_old = OLD_EVIDENCE_MOST if self._replays else 0
        if overview and batch.records and job.old_evidence - self._old_evidence > most_old:
            job = job.without_old_evidence()
            self._old_evidence = job.old_evidence
        if job.history and not self._replays:
            job = replace(job, history={})
        if self._events_at_first is None:
            self._events_at_first = len(job.events)
        self._job = job
        return job

    def _should_reopen(self) -> bool:
        if (at_first := self._events_at_first) is None:
            return False
        incident = EVENTS_A_RANK * self._job.world_size
        return len(self._job.events) - at_first > max(at_first, incident, EVENTS_MORE)

    def _with_latest_rounds(self, job: Job, reader: FolderReader) -> Job:
        """Adds the details of the latest rounds to a job that was read as an outline."""
        rounds = job.rounds[-DETAILED_ROUNDS:]
        since = _last(rounds[-1], job.heard, STALL_RENEWED) if rounds else 0.0
        records = [item for round in rounds[:-1] for item in self._round(reader, round, round.span[1])]
        if rounds and since > rounds[-1].span[0]:
            records += _details(reader, rounds[-1], _last(rounds[-1], job.heard, CLOSING), since, since)
        reader.resume(since)
        batch = reader.poll()
        outlined = frozenset(round.number for round in job.rounds[:-DETAILED_ROUNDS])
        return replace(job, outlined=outlined, whole_since=since).extended(
            records + batch.records, batch.damaged
        )

    def _round(self, reader: FolderReader, round: Round, until: float) -> list[ev.Record]:
        if not (known := self._details) or known[0] != (round.number, until):
            records = _details(
                reader, round, _last(round, until, CLOSING), until, _last(round, until, STALL_RENEWED)
            )
            known = self._details = (round.number, until), records
        return known[1]

    def with_round(self, job: Job, number: int) -> Job:
        """Returns the job with one round's per-rank events, if they were left out."""
        if not self._folder or number not in job.outlined:
            return job
        round = next((item for item in job.rounds if item.number == number), None)
        records = self._round(self._folder, round, min(job.heard, round.span[1] + 60)) if round else []
        return replace(job, outlined=job.outlined - {number}).extended(records)

    def health_pulses(self, job: Job, node: str) -> list[ev.Pulse]:
        """Returns a node's pulses that tell of its health, or a sample of them, which `job` may lack."""
        return self._health.pulses(job, node) if job.thinned else []

    def at(self, job: Job, past: float) -> Job:
        """Returns the job as it was at a past time, reading again what has been dropped since."""
        job, reader = job.until(past), self._folder
        if not (job.thinned or job.whole_since):
            return job
        if not reader:  # etcd has no way to look a time up
            recent = (
                item
                for item in self._log.reader(self._id).poll().records
                if 0 <= past - item.time < STALL_RENEWED
            )
            return job.extended(recent)
        alive = {state.writer for state in job.writers.values() if not state.exited}
        records = reader.pulses_at(alive, past)
        if past < job.whole_since:
            trains = job.round and job.round.first_steps  # so the trouble before it is history
            for round in job.rounds[-1 if trains else -DETAILED_ROUNDS :]:
                records += self._round(
                    reader, round, past if round is job.round else min(past, round.span[1] + 60)
                )
                job = replace(job, outlined=job.outlined - {round.number})
        return job.extended(records)
