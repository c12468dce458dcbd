"""Keeps a writer's outline: a second copy of the few records from which a long job's overview is drawn.

It has what a node says of itself, rank 0's checkpoints, any save that went wrong, each round's last pulse,
and a sparse series of rank 0's pulses. What every rank says, in every round, is left to the events file.
"""

from dataclasses import dataclass, field

from elasticboard import events as ev

SERIES_EVERY = 300.0  # seconds


def _is_outlined(event: ev.Record) -> bool:
    match event:
        case ev.WorkerStarted() | ev.WorkerRaised() | ev.Snapshot() | ev.Measurements():
            return False
        case ev.MemoryGrowing():
            return False
        case ev.WorkerExited():
            return event.succeeded  # it may be missed days later
        case ev.NonFiniteValue():
            return event.rank == 0
        case ev.CheckpointBegan() | ev.CheckpointEnded() | ev.CheckpointMoved() | ev.CheckpointRemoved():
            return event.rank == 0
    return True


@dataclass
class Outliner:
    """Chooses the records of one writer that go into its outline."""

    _last: ev.Pulse | None = None  # held back, as it may not be its round's last
    _sampled: float = 0.0
    _saving: dict[tuple[int, int], ev.CheckpointBegan] = field(default_factory=dict)  # by rank and id

    def _failed_save(self, record: ev.Record) -> list[ev.Record]:
        """Returns both events of a failed save by a rank other than 0, which spoils the whole checkpoint."""
        if isinstance(record, ev.CheckpointBegan) and record.rank and record.op == "save":
            self._saving[record.rank, record.id] = record
        elif isinstance(record, ev.CheckpointEnded):
            began = self._saving.pop((record.rank, record.id), None)
            if began and record.outcome != "ok":
                return [began, record]
        return []

    def pick(self, records: list[ev.Record]) -> list[ev.Record]:
        """Returns what to append to the outline for these records."""
        picked: list[ev.Record] = []
        for record in records:
            idle = isinstance(record, ev.Pulse) and not record.ranks
            leaves = idle or isinstance(record, ev.RendezvousWaiting | ev.NodeExited)
            if self._last and (leaves or record.round > self._last.round):
                picked.append(self._last)
                self._last = None
            if not isinstance(record, ev.Pulse):
                picked += [record] if _is_outlined(record) else self._failed_save(record)
            elif record.ranks and record.ranks[0].rank == 0 and record.time - self._sampled >= SERIES_EVERY:
                picked.append(record)
                self._last, self._sampled = None, record.time
            elif record.ranks:
                self._last = record
        return picked
