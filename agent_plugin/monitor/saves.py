"""Drops the events of very frequent saves, so that the log stays small and still has the newest."""

from collections import deque

from elasticboard import events as ev
from elasticboard.state.checkpoint_files import pattern_of

BURST = 200  # saves and deletions of one rank that are logged as they come
REFILL = 5.0  # seconds until one more may be logged
RELEASE_EVERY = 2.0  # seconds between the logging of those that were held back
KEPT = 2  # the latest of each kind of file: one may be unfinished
MAX_KINDS = 16  # of files, by their names without numbers

_Numbered = list[tuple[int, ev.Event]]  # the events of one save or deletion, with their order of arrival


class SaveThrottle:
    """Takes one rank's events, and gives those that are to be logged now."""

    def __init__(self) -> None:
        self._allowed, self._counted_at = float(BURST), 0.0
        self._released_at = 0.0
        self._arrivals = 0
        self._held: dict[tuple[str, str], deque[_Numbered]] = {}  # by the event's kind and the name
        self._by_id: dict[int, _Numbered] = {}
        self.dropped = 0  # saves

    def admit(self, event: ev.Event, now: float) -> list[ev.Event]:
        self._arrivals += 1
        match event:
            case ev.CheckpointBegan(op="save") | ev.CheckpointRemoved() if self._held or not self._spend(now):
                self._hold(event)
            case ev.CheckpointEnded() | ev.CheckpointMoved() if event.id in self._by_id:
                self._by_id[event.id].append((self._arrivals, event))
            case _:
                return [event]
        return []

    def _spend(self, now: float) -> bool:
        self._allowed = min(BURST, self._allowed + (now - self._counted_at) / REFILL)
        self._counted_at = now
        if self._allowed < 1:
            return False
        self._allowed -= 1
        return True

    def _hold(self, event: ev.CheckpointBegan | ev.CheckpointRemoved) -> None:
        key = event.kind, pattern_of(event.path)
        latest = self._held[key] = self._held.pop(key, deque())
        latest.append([(self._arrivals, event)])
        if isinstance(event, ev.CheckpointBegan):
            self._by_id[event.id] = latest[-1]
        surplus = [latest.popleft()] if len(latest) > KEPT else []
        if len(self._held) > MAX_KINDS:
            surplus += self._held.pop(next(iter(self._held)))
        for (_, first), *_ in surplus:
            if isinstance(first, ev.CheckpointBegan):
                del self._by_id[first.id]
                self.dropped += 1

    def is_due(self, now: float) -> bool:
        return bool(self._held) and now - self._released_at >= RELEASE_EVERY

    def release(self, now: float) -> list[ev.Event]:
        """Returns the events that have been held back, in their order."""
        numbered = dict(pair for latest in self._held.values() for events in latest for pair in events)
        self._held, self._by_id, self._released_at = {}, {}, now
        return [numbered[number] for number in sorted(numbered)]
