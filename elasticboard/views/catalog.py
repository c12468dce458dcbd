"""The jobs of one or more logs, each read once for all viewers."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from elasticboard.listing import Listing
from elasticboard.listing.jobs import LISTING_AGE
from elasticboard.log import JobEntry, Log, LogError
from elasticboard.reading.feed import Feed, Moment
from elasticboard.views.picture_cache import PictureCache

OPEN_JOBS = 32  # kept in memory besides the live ones; one that is dropped is read again when somebody looks


@dataclass(frozen=True)
class Listed:
    """A job now, or why it cannot be read."""

    entry: JobEntry
    moment: Moment | None
    error: str = ""


class Catalog:
    """Lists the jobs of `log` and of `more` logs, and keeps the recently used ones open.

    It is safe to share between threads.
    """

    def __init__(self, log: Log, *known: Feed, more: Sequence[Log] = ()) -> None:
        self.log = log
        self.listing = Listing(log, *more)
        self._lock = threading.Lock()
        self._feeds = OrderedDict((feed.job_id, PictureCache(feed)) for feed in known)

    def entries(self, max_age: float = LISTING_AGE) -> list[JobEntry]:
        """Returns the jobs, newest first."""
        return self.listing.entries(max_age)

    def feed(self, job: str) -> Feed:
        return self.cache(job).feed

    def cache(self, job: str) -> PictureCache:
        """Returns a job's picture cache, opening the job if needed. Raises LogError for an unknown id."""
        with self._lock:
            if job in self._feeds:
                self._feeds.move_to_end(job)
                return self._feeds[job]
        cache = PictureCache(self.listing.feed(job))  # it opens only listed ids, and `job` comes from a URL
        with self._lock:
            cache = self._feeds.setdefault(job, cache)
            while len(self._feeds) > OPEN_JOBS:
                self.listing.let_go(self._feeds.popitem(last=False)[0])
            return cache

    def listed(self, entries: list[JobEntry], max_age: float) -> list[Listed]:
        """Reads each of these jobs, unless that was done within `max_age` seconds."""
        found = []
        for entry in entries:
            try:
                found.append(Listed(entry, self.feed(entry.id).refresh(max_age)))
            except LogError as error:
                found.append(Listed(entry, None, str(error)))
        return found
