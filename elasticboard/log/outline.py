"""A writer's outline: a second copy of the few records from which a long job's overview is drawn.

It has what a node says of itself, rank 0's checkpoints, each round's last pulse, and a sparse series of
rank 0's pulses. What every rank says, in every round, is left to the events file.
"""

from dataclasses import dataclass

from elasticboard import events as ev

SERIES_EVERY = 300.0  # seconds


def _is_outlined(event: ev.Record) -> bool:
    match event:
        case ev.WorkerStarted() | ev.WorkerRaised() | ev.Snapshot():
            return False
        case ev.WorkerExited():
            return event.succeeded  # it may be missed days later
        case ev.CheckpointBegan() | ev.CheckpointEnded() | ev.CheckpointMoved():
            return event.rank == 0
    return True


@dataclass
class Outliner:
    _last: ev.Pulse | None = None  # held back, as it may not be its round's last
    _sampled: float = 0.0

    def pick(self, records: list[ev.Record]) -> list[ev.Record]:
        picked: list[ev.Record] = []
        for record in records:
            idle = isinstance(record, ev.Pulse) and not record.ranks
            leaves = idle or isinstance(record, ev.RendezvousWaiting | ev.NodeExited)
            if self._last and (leaves or record.round > self._last.round):
                picked.append(self._last)
                self._last = None
            if not isinstance(record, ev.Pulse):
                picked += [record] * _is_outlined(record)
            elif record.ranks and record.ranks[0].rank == 0 and record.time - self._sampled >= SERIES_EVERY:
                picked.append(record)
                self._last, self._sampled = None, record.time
            elif record.ranks:
                self._last = record
        return picked
