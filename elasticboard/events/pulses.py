"""A node's latest state, about once a second."""

from elasticboard.events.base import Record, Value
from elasticboard.events.stacks import Frame


class RankPulse(Value, frozen=True):
    rank: int
    step: int = 0  # optimizer steps of this process
    collectives: int = 0  # enqueued; like the next two, not comparable across ranks
    completed: int = 0
    issued: int = 0  # grows with every step, collective, send, receive and group creation
    step_time: float = 0.0  # seconds, recent mean
    unsynced: int = 0  # steps since the last gradient sync
    idle: float = 0.0  # seconds since `issued` or `completed` moved
    still: float = 0.0  # seconds without progress, change of stack or I/O
    waiting: float | None = None  # share of recent training time spent waiting for other ranks
    samples: int = 0  # behind `waiting`
    busy_at: Frame | None = None  # where most of the rest went; without `waiting`, where it was last seen
    cpu: float = 0.0  # cores
    memory: int = 0  # resident bytes
    output: str = ""  # the last lines, where captured; left out of the history


class Pulse(Record, frozen=True):
    ranks: tuple[RankPulse, ...] = ()
    dropped: int = 0  # observations that this writer had to give up, in all
    kept: bool = False  # part of the thinned history
