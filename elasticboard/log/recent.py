"""Keeps one writer's latest records in bounded memory, so that a job can be diagnosed while its log fails."""

from collections import deque

from elasticboard import events as ev

RECENT_EVENTS = 1_000  # an incident has about ten for each rank, and a node rarely over 16 ranks
ROUNDS_KEPT = 2  # a verdict may rest on how the round before it ended

# Without these, a round's later events cannot be understood.
_OF_THE_ROUND = (ev.RoundStarted, ev.WorkerStarted, ev.TrainingBegan, ev.RoundEnded)
_OF_THE_NODE = (ev.NodeStarted, ev.GpusFound, ev.LogFailed, ev.LogRestored)


class RecentRecords:
    """Keeps the latest events, the latest pulse of each round, and what explains the latest rounds.

    It is not safe for several threads at once.
    """

    def __init__(self, limit: int = RECENT_EVENTS) -> None:
        self._events: deque[ev.Record] = deque(maxlen=limit)
        self._pinned: dict[tuple[type, int, int], ev.Record] = {}  # by type, round and rank
        self._round = 0

    def add(self, record: ev.Record) -> None:
        """Takes in a record. They must come in their writer's order."""
        if record.round > self._round:
            self._round = record.round
            self._pinned = {key: item for key, item in self._pinned.items() if self._still_matters(item)}
        if isinstance(record, ev.Pulse):
            # A pulse without ranks shows that the node is alive, and must not replace the ranks' last one.
            self._pinned[ev.Pulse, record.round, min(1, len(record.ranks))] = record
            return
        self._events.append(record)
        if isinstance(record, _OF_THE_NODE):
            self._pinned[type(record), 0, 0] = record
        elif isinstance(record, _OF_THE_ROUND):
            self._pinned[type(record), record.round, getattr(record, "rank", 0)] = record

    def _still_matters(self, record: ev.Record) -> bool:
        return isinstance(record, _OF_THE_NODE) or record.round > self._round - ROUNDS_KEPT

    def after(self, seq: int) -> list[ev.Record]:
        """Returns the records with a higher sequence number, in order."""
        found = {item.seq: item for item in (*self._pinned.values(), *self._events) if item.seq > seq}
        return [found[number] for number in sorted(found)]
