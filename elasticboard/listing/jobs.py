"""Lists the jobs of several logs, and reads only those that can have changed."""

import contextlib
import threading
import time
import weakref
from typing import NamedTuple

from elasticboard.listing.activity import activity
from elasticboard.listing.remembered import Settled, recall, remember
from elasticboard.listing.summary import Summary, summarise
from elasticboard.log import JobEntry, Log, LogError
from elasticboard.log.clock import TICK_TIMEOUT
from elasticboard.reading.feed import Feed, Moment
from elasticboard.reading.following import Follower

LISTING_AGE = 1.0  # seconds for which the names of the jobs are not read again
LAST_WRITES = 5.0  # seconds for which nodes may go on writing after the job's end
ENDED_CHECK_EVERY = 60.0  # seconds between checks that a job which has ended is still unchanged


class _Names(NamedTuple):
    """The jobs that the logs had at one reading."""

    read_at: float
    entries: list[JobEntry]  # newest first
    homes: dict[str, Log]  # by job


class Listing:
    """The jobs of some logs. An id that two of them have is the first one's. It is safe to share.

    It keeps live jobs open, and of the others only their summaries.
    """

    def __init__(self, *logs: Log) -> None:
        self.logs = logs
        self.problems: list[str] = []  # of the logs that could not be listed, while another could
        self._names = _Names(float("-inf"), [], {})
        self._feeds: weakref.WeakValueDictionary[str, Feed] = weakref.WeakValueDictionary()
        self._opening = threading.Lock()  # guards `_feeds`
        self._summarising = threading.Lock()  # guards all that follows
        self._open: dict[str, Feed] = {}  # of the live jobs
        self._settled: dict[str, Settled] | None = None  # the jobs that are over; None until first needed
        self._checked: dict[str, float] = {}  # when each job's activity was last looked at
        self._summaries: list[Summary] = []
        self._summarised_at = float("-inf")

    def entries(self, max_age: float = LISTING_AGE) -> list[JobEntry]:
        """Returns the jobs, newest first. Raises LogError if no log can be read."""
        if time.monotonic() - self._names.read_at >= max_age:
            entries, homes, errors = [], dict[str, Log](), []
            for log in self.logs:
                try:
                    new = [entry for entry in log.jobs() if entry.id not in homes]
                except LogError as error:
                    errors.append(error)
                    continue
                entries += new
                homes.update((entry.id, log) for entry in new)
            if len(errors) == len(self.logs):
                raise errors[0]
            entries.sort(key=lambda entry: (entry.created, entry.id), reverse=True)
            self._names, self.problems = _Names(time.monotonic(), entries, homes), [*map(str, errors)]
        return self._names.entries

    def log_of(self, job: str) -> Log:
        """Returns the log that has a job. Raises LogError for an id that is not listed."""
        if job not in self._names.homes:
            self.entries(max_age=0)
        if not (log := self._names.homes.get(job)):
            raise LogError(f"There is no job {job!r} in {' or '.join(log.source for log in self.logs)}.")
        return log

    def feed(self, job: str) -> Feed:
        """Returns a job's feed, which is the same one for as long as anybody holds it."""
        feed = self._feeds.get(job) or Feed(self.log_of(job), job)
        with self._opening:
            return self._feeds.setdefault(job, feed)

    def let_go(self, job: str) -> None:
        """Forgets a job's feed, so that `feed` makes a new one, unless it is kept open as a live job."""
        with self._opening:
            if job not in self._open:
                self._feeds.pop(job, None)

    def summaries(self, max_age: float = 0.0) -> list[Summary]:
        """Returns every job, those that need the user first, and otherwise the newest."""
        with self._summarising:
            if time.monotonic() - self._summarised_at >= max_age:
                entries, before = self.entries(min(max_age, LISTING_AGE)), dict(self._recalled())
                found = self._with_losses_confirmed(entries, before)
                self._forget_all_but({entry.id for entry in entries})
                if before != self._recalled():
                    self._store()
                now = time.time()
                self._summaries = sorted(found, key=lambda item: item.urgency(now))
                self._summarised_at = time.monotonic()
            return self._summaries

    def maybe_live(self, but: str) -> list[JobEntry]:
        """Returns the jobs that show signs of life, except for one. It reads none."""
        found = []
        for entry in self.entries():
            with contextlib.suppress(LogError):
                if entry.id != but and not activity(self.log_of(entry.id), entry.id).is_idle:
                    found.append(entry)
        return found

    def summary(self, entry: JobEntry) -> Summary:
        """Returns the line for one of the `entries`."""
        with self._summarising:
            return self._summary(entry)

    def _with_losses_confirmed(self, entries: list[JobEntry], known: dict[str, Settled]) -> list[Summary]:
        """Returns the jobs' lines, after a second look at those that are newly lost.

        File times may come from a clock that is behind ours, so only a job that stands still is lost.
        """
        found = {entry: self._summary(entry) for entry in entries}
        for entry, item in found.items():
            if item.state == "lost" and entry.id in self._recalled() and entry.id not in known:
                time.sleep(max(0.0, self._checked[entry.id] + TICK_TIMEOUT - time.monotonic()))
                found[entry] = self._summary(entry)
        return list(found.values())

    def _recalled(self) -> dict[str, Settled]:
        if self._settled is None:
            known = (item for log in reversed(self.logs) for item in recall(log.source))
            self._settled = {item.summary.job: item for item in known}
        return self._settled

    def _store(self) -> None:
        for log in self.logs:
            if own := [item for item in self._recalled().values() if item.summary.source == log.source]:
                remember(log.source, own)

    def _forget_all_but(self, jobs: set[str]) -> None:
        self._settled = {job: item for job, item in self._recalled().items() if job in jobs}
        self._open = {job: feed for job, feed in self._open.items() if job in jobs}

    def _summary(self, entry: JobEntry) -> Summary:
        log = self._names.homes.get(entry.id, self.logs[0])
        try:
            return self._read(log, entry)
        except LogError as error:
            problem = str(error)
        except Exception as error:  # one job must not hide the others, and its line says what went wrong
            problem = f"Cannot read job {entry.id}: {type(error).__name__}: {error}"
        self._open.pop(entry.id, None)
        return Summary(
            job=entry.id, state="unreadable", started=entry.created, trouble=problem, source=log.source
        )

    def _read(self, log: Log, entry: JobEntry) -> Summary:
        """Returns the remembered line of a job that is unchanged, and otherwise reads the job."""
        job, now = entry.id, time.monotonic()
        known = self._recalled().get(job)
        checked_lately = now - self._checked.get(job, float("-inf")) < ENDED_CHECK_EVERY
        if known and known.summary.state != "lost" and checked_lately:
            return known.summary
        signs = activity(log, job)
        self._checked[job] = now
        if known and (known.stamp, known.summary.source) == (signs.stamp, log.source):
            return known.summary
        self._recalled().pop(job, None)
        has_moved = known is not None or job in self._open
        if signs.is_idle and not has_moved:  # a feed would wait half a second for a tick of the job's clock
            moment = Moment(Follower(log, job, "overview").advance(), time.time())
        else:
            self._open[job] = self.feed(job)
            moment = self._open[job].refresh()
        moment.require_readable()
        summary = summarise(moment, entry, log.source)
        has_ended = moment.finished and moment.now - moment.job.heard > LAST_WRITES
        if signs.stamp and (has_ended or moment.state == "lost"):
            self._recalled()[job] = Settled(signs.stamp, summary)
            self._open.pop(job, None)
        return summary
