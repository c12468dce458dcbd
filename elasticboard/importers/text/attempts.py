"""What one writer's log has told so far, sorted into its attempts at running the workers."""

from collections import deque
from dataclasses import dataclass, field, fields

from elasticboard.events import Error, Frame, RanksAwaited
from elasticboard.events.imports import Topic
from elasticboard.importers.limits import MAX_ROUNDS


@dataclass(frozen=True, slots=True)
class Spot:
    file: str
    line: int
    time: float  # the latest that the file has told; 0 before the first

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(slots=True)
class Seat:
    spot: Spot
    ranks: tuple[int, ...] = ()
    group_rank: int = 0
    nodes: int = 0
    restarts: int = 0
    master: str = ""


@dataclass(slots=True)
class Raised:
    spot: Spot
    error: Error
    rank: int | None = None
    local_rank: int | None = None
    uncaught: bool = False  # otherwise the script may have logged it and gone on
    count: int = 1  # of the same from unknown ranks
    logged: bool = False  # by code that catches it, so it ended nothing
    steps_after: int = 0  # lines of training progress that followed under the same prefix


@dataclass(slots=True)
class Exit:
    spot: Spot
    code: int = 0  # negative for a signal
    pid: int = 0
    rank: int | None = None
    local_rank: int = 0
    host: str = ""
    first: bool = False  # the agent saw it before it stopped the others
    agent: str = ""


@dataclass(slots=True)
class Watch:
    """What NCCL's watchdog said of one rank."""

    spot: Spot
    group: str | None = None  # None: not told
    in_subgroup: bool = False  # its rank in the group is not its global one
    position: int = 0  # of the operation that timed out; 0 if none did
    op: str = ""
    elements: int | None = None
    waited: float = 0.0
    enqueued: int | None = None
    completed: int | None = None
    frames: list[Frame] = field(default_factory=list)


@dataclass(slots=True)
class Told:
    spot: Spot
    what: str


@dataclass(slots=True)
class Stall:
    spot: Spot
    report: RanksAwaited
    ready: dict[frozenset[int], str] = field(default_factory=dict)  # a tensor that just these have submitted


@dataclass(slots=True)
class Attempt:
    version: int = 0  # of the rendezvous, where it is told
    world_size: int = 0
    seats: dict[int, Seat] = field(default_factory=dict)  # by group rank
    raised: dict[object, Raised] = field(default_factory=dict)  # by rank, or else by what was raised
    watches: dict[int, Watch] = field(default_factory=dict)
    stalls: dict[str, Stall] = field(default_factory=dict)
    noticed: dict[int, Exit] = field(default_factory=dict)  # by pid: the first failure that an agent saw
    exits: dict[int, Exit] = field(default_factory=dict)  # by rank: from an agent's last summary
    tasks: dict[int, Exit] = field(default_factory=dict)  # by Slurm's task number
    stopped: dict[int, Told] = field(default_factory=dict)  # by pid: the last signal that an agent sent
    interrupted: dict[int, Told] = field(default_factory=dict)  # by rank: a signal became an exception
    remarks: dict[Topic, Told] = field(default_factory=dict)
    ending: dict[str, Told] = field(default_factory=dict)  # "restart", "succeed" or "fail"

    def tables(self) -> list[dict]:
        return [table for item in fields(self) if isinstance(table := getattr(self, item.name), dict)]

    @property
    def is_over(self) -> bool:
        return bool(self.noticed) or "restart" in self.ending or "rendezvous_dropped" in self.remarks

    @property
    def has_substance(self) -> bool:
        return bool(self.version) or sum(map(len, self.tables())) > ("saving" in self.remarks)


@dataclass(slots=True)
class Writer:
    """The lines of one file that have one label. It may still be several agents' lines, mixed."""

    file: str
    label: str
    attempts: deque[Attempt] = field(default_factory=lambda: deque([Attempt()], MAX_ROUNDS))
    dropped: int = 0  # earlier attempts
    max_restarts: int | None = None
    is_agent: bool = False
    has_other_ranks: bool = False  # than its label, which therefore is no rank
    seating: dict[str, Seat] = field(default_factory=dict)  # blocks that are being read, by agent
    listing: Exit | None = None  # the entry of a failure summary that is being read
    in_root_cause: bool = False
    spawned: int | None = None  # the process whose traceback mp.spawn is about to repeat
    watched: int | None = None  # the rank of the watchdog's latest line

    @property
    def now(self) -> Attempt:
        return self.attempts[-1]

    def begin(self, after: int | None = None) -> None:
        """A new attempt. Some restarts show only later, and then what came `after` that line is moved."""
        old, new = self.now, Attempt()
        for source, target in zip(old.tables(), new.tables(), strict=True) if after else ():
            target |= {key: source.pop(key) for key, fact in list(source.items()) if fact.spot.line > after}
        self.dropped += len(self.attempts) == MAX_ROUNDS
        self.attempts.append(new)

    def begin_if_repeated(self, before: Spot) -> None:
        """A rank that died at that spot dies again, so the failure that an agent saw since was a restart."""
        seen = [item.spot.line for item in (*self.now.noticed.values(), *self.now.exits.values())]
        if max(seen, default=0) > before.line:
            self.begin(max(seen))

    def undo_restart(self) -> None:
        """What looked like one agent's second failure was another agent's first."""
        later = self.attempts.pop()
        for target, source in zip(self.now.tables(), later.tables(), strict=True):
            target |= source

    def remark(self, topic: Topic, spot: Spot, text: str) -> None:
        self.now.remarks[topic] = Told(spot, text[:400])
