"""Tracks the state of one process that writes to the log, from its start to its end."""

from operator import attrgetter
from typing import Literal

from msgspec import Struct

from elasticboard import events as ev

SILENT_AFTER = 15.0  # seconds without a pulse; pulses come every second

# dead: another process saw it go. lost: it is silent in the log. spare: it is beyond the job's maximum.
NodeState = Literal["waiting", "active", "parked", "spare", "excluded", "exited", "dead", "lost"]
RUNNING: tuple[NodeState, ...] = ("active", "waiting", "parked", "spare", "excluded")  # its agent answers

# The states of agents that wait for no round, by what they await.
_IDLE: dict[str, NodeState] = {
    "parked": "parked",
    "vacancy": "spare",
    "excluded": "excluded",
}


class WriterState(Struct, frozen=True, gc=False):
    """What is known of one agent or launcher process. A node that is started again gets a new one."""

    writer: str
    node: str  # empty for the launcher
    started: ev.NodeStarted | None = None
    exited: ev.NodeExited | None = None
    waiting: ev.RendezvousWaiting | None = None
    waiting_since: float = 0.0  # on the job's clock
    round: int = 0
    heard: float = 0.0  # the time of its newest record
    dropped: int = 0  # observations that it could not log
    unheard_for: float = 0.0  # in a replay: seconds after `heard` of which the history keeps no pulse
    health_pulse: ev.Pulse | None = None  # its newest that tells of health
    seq: int = 0  # the sequence number of its newest record

    def after(self, records: list[ev.Record]) -> "WriterState":
        """Returns the state after `records`, which are this writer's, in order."""
        started, exited, waiting, since = self.started, self.exited, self.waiting, self.waiting_since
        round, dropped = max(self.round, *map(attrgetter("round"), records)), self.dropped
        health = self.health_pulse
        for record in records:
            if type(record) is ev.Pulse:
                dropped = max(dropped, record.dropped)
                if record.health and (health is None or record.seq > health.seq):
                    health = record
            elif type(record) is ev.RoundStarted:
                waiting, since = None, 0.0
            elif type(record) is ev.RendezvousWaiting:
                was_idle = waiting and waiting.awaiting in _IDLE
                waiting = record
                if was_idle or not since:
                    since = record.time
            elif type(record) is ev.NodeStarted:
                started = record
            elif type(record) is ev.NodeExited:
                exited = record
        heard = max(self.heard, records[-1].time)
        return WriterState(
            self.writer,
            self.node,
            started,
            exited,
            waiting,
            since,
            round,
            heard,
            dropped,
            health_pulse=health,
            seq=max(self.seq, records[-1].seq),
        )

    def is_silent(self, now: float) -> bool:
        return now - self.heard > SILENT_AFTER + self.unheard_for

    def state(self, loss: ev.NodeLost | None, now: float) -> NodeState:
        """Returns the node's state at `now`. `loss` is another process's report that this one is gone."""
        if self.exited:
            return "exited"
        if loss and not loss.node:  # the launcher has seen its process end
            return "dead"
        # A node that was frozen is back once it logs a later round or waits at the rendezvous.
        if loss and self.round <= loss.round and not (self.waiting and self.heard > loss.time):
            return "dead"
        if self.is_silent(now):
            return "lost"
        if self.waiting and self.waiting.awaiting in _IDLE:
            return _IDLE[self.waiting.awaiting]
        return "waiting" if self.waiting or not self.round else "active"
