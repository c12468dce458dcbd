"""Turns the health conditions of each reading into events for their start and end."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from elasticboard.events import HealthNotice

OVER_AFTER = 5.0  # seconds for which a notice must be untrue before it ends; doubled each time it comes back
RENEW_AFTER = 10.0  # seconds before its figures are brought up to date; doubled each time
LONGEST_WAIT = 1_800.0  # seconds, for either; figures that are not urgent are renewed ever more seldom
_EXACT = ("driver_silent", "disk_silent")  # a silence that has ended must not be blamed for a later hang


@dataclass
class _Entry:
    notice: HealthNotice | None = None  # as logged, while it is open
    logged_at: float = 0.0
    true_at: float = 0.0
    renew_after: float = RENEW_AFTER  # seconds
    over_after: float = OVER_AFTER  # seconds


class NoticeBook:
    """Remembers what has been logged, so that a condition that flickers does not fill the log."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], _Entry] = {}

    def update(self, true_now: list[HealthNotice], now: float) -> list[HealthNotice]:
        """Returns the events to log."""
        events = []
        for notice in true_now:
            entry = self._entries.setdefault((notice.topic, notice.subject), _Entry())
            entry.true_at = now
            if entry.notice is None:
                entry.renew_after = RENEW_AFTER
            elif notice != entry.notice and now - entry.logged_at >= entry.renew_after:
                entry.renew_after = min(LONGEST_WAIT if notice.urgent else math.inf, 2 * entry.renew_after)
            elif (notice.ranks, notice.urgent) == (entry.notice.ranks, entry.notice.urgent):
                continue
            entry.notice, entry.logged_at = notice, now
            events.append(notice)
        for entry in self._entries.values():
            if entry.notice and now - entry.true_at >= entry.over_after:
                events.append(replace(entry.notice, over=True))
                if entry.notice.topic not in _EXACT:
                    entry.over_after = min(LONGEST_WAIT, 2 * entry.over_after)
                entry.notice = None
        return events

    def begin_round(self) -> None:
        """Resets how long each condition must be absent to count as over, since the workers are new."""
        for entry in list(self._entries.values()):
            entry.over_after = OVER_AFTER
