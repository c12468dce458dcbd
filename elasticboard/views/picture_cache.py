"""Caches a job's state and its rendered views, so that all its viewers share them."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

from elasticboard.reading.feed import Feed, Moment

T = TypeVar("T")

READ_EVERY = 0.15  # seconds, at least
CALM_EVERY = 1.0  # seconds between pictures while nothing but pulses arrive
READING_SHARE = 0.2  # of a core, at most; a large job is read and drawn less often
DRAWING_SHARE = 0.25
EVENTFUL_SHARE = 0.5  # the same while events arrive


class PictureCache:
    """Limits how often a job is read and drawn, and shares the results among its viewers.

    It is safe to share between threads. Whoever comes first does the work, and the rest wait for it.
    """

    paced = True  # False: every call reads the log

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self._lock = threading.RLock()
        self._moment: Moment | None = None
        self._pictures: dict[Hashable, object] = {}
        self._read_at = self._shown_at = float("-inf")
        self._reading = self._drawing = 0.0  # seconds of CPU

    def moment(self) -> Moment:
        """Returns the moment to show, which is a new one only when one is due."""
        with self._lock:
            now, shown = time.monotonic(), self._moment
            if shown and self.paced and now - self._read_at < max(READ_EVERY, self._reading / READING_SHARE):
                return shown
            began = time.thread_time()
            latest = self.feed.refresh()
            self._read_at, self._reading = now, min(time.thread_time() - began, 0.2)
            eventful = not shown or latest.job.events is not shown.job.events
            pause = (
                self._drawing / EVENTFUL_SHARE if eventful else max(CALM_EVERY, self._drawing / DRAWING_SHARE)
            )
            if shown and self.paced and now - self._shown_at < pause:
                return shown
            self._moment, self._pictures, self._shown_at, self._drawing = latest, {}, now, 0.0
            return latest

    def picture(self, moment: Moment, key: Hashable, draw: Callable[[], T]) -> T:
        """Returns the result of `draw`, which is called once for each key while the moment is current."""
        with self._lock:
            if moment is not self._moment:
                return draw()
            if key not in self._pictures:
                began = time.thread_time()
                self._pictures[key] = draw()
                self._drawing = min(max(self._drawing, time.thread_time() - began), 1.0)
            return self._pictures[key]  # type: ignore[return-value]
