"""One agent process, from its start to its end."""

from dataclasses import dataclass, replace
from typing import Literal

from elasticboard import events as ev

SILENT_AFTER = 15.0  # seconds without a pulse; pulses come every second

# dead: another process saw it go. lost: it is silent in the log.
NodeState = Literal["waiting", "active", "parked", "exited", "dead", "lost"]


@dataclass(frozen=True)
class Life:
    writer: str
    node: str  # empty for the launcher
    started: ev.NodeStarted | None = None
    exited: ev.NodeExited | None = None
    waiting: ev.RendezvousWaiting | None = None
    waiting_since: float = 0.0
    round: int = 0
    heard: float = 0.0
    dropped: int = 0

    def after(self, record: ev.Record) -> "Life":
        life = replace(self, heard=max(self.heard, record.time), round=max(self.round, record.round))
        match record:
            case ev.Pulse():
                return replace(life, dropped=max(life.dropped, record.dropped))
            case ev.NodeStarted():
                return replace(life, started=record)
            case ev.NodeExited():
                return replace(life, exited=record)
            case ev.RendezvousWaiting():
                was_parked = life.waiting and life.waiting.awaiting == "parked"
                since = record.time if was_parked else life.waiting_since or record.time
                return replace(life, waiting=record, waiting_since=since)
            case ev.RoundStarted():
                return replace(life, waiting=None, waiting_since=0.0)
        return life

    def state(self, loss: ev.NodeLost | None, now: float) -> NodeState:
        if self.exited:
            return "exited"
        # A node that was frozen is back once it speaks of a later round or knocks at the rendezvous.
        if loss and self.round <= loss.round and not (self.waiting and self.heard > loss.time):
            return "dead"
        if now - self.heard > SILENT_AFTER:
            return "lost"
        if self.waiting and self.waiting.awaiting == "parked":
            return "parked"
        return "waiting" if self.waiting or not self.round else "active"
