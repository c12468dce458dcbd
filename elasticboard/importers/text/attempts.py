"""Holds what has been read from one writer's log, sorted into its attempts at running the workers."""

from collections import deque
from dataclasses import dataclass, field, fields

from elasticboard.catalogue import KnownFailure
from elasticboard.events import Error, Frame, RanksAwaited
from elasticboard.events.imports import Topic
from elasticboard.importers.limits import MAX_ROUNDS

TRAINED_ON = 10  # lines of training progress which show that the script has survived a failure


@dataclass(frozen=True, slots=True)
class Origin:
    """The line of a file at which something was read."""

    file: str
    line: int
    time: float  # the latest that the file has shown; 0 before the first

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(slots=True)
class Placement:
    """One agent's ranks, from its "Rendezvous complete" block."""

    origin: Origin
    ranks: tuple[int, ...] = ()
    group_rank: int = 0
    nodes: int = 0
    restarts: int = 0
    master: str = ""


@dataclass(slots=True)
class Raised:
    """An exception that was printed, with the rank that raised it where that is known."""

    origin: Origin
    error: Error
    rank: int | None = None
    local_rank: int | None = None
    uncaught: bool = False  # otherwise the script may have logged it and gone on
    count: int = 1  # of the same from unknown ranks
    logged: bool = False  # by code that catches it, so it ended nothing
    steps_after: int = 0  # lines of training progress that followed under the same prefix
    aborts: bool = False  # native code printed it, and then ended the process with SIGABRT
    together: int = 1  # processes whose words ran together in it


@dataclass(slots=True)
class KnownLine:
    """A line outside any exception that the catalogue knows."""

    origin: Origin
    known: KnownFailure
    text: str
    latest: int  # the line of its last repetition
    rank: int | None = None
    local_rank: int | None = None
    host: str = ""
    steps_after: int = 0  # lines of training progress that followed
    last_words: bool = True
    lost_batch: bool = False  # a loader's feeder printed it, so training stops when that batch is due


@dataclass(slots=True)
class Exit:
    """The end of a worker or a Slurm task, as its launcher printed it."""

    origin: Origin
    code: int = 0  # negative for a signal
    pid: int = 0
    rank: int | None = None
    local_rank: int = 0
    host: str = ""
    first: bool = False  # the agent saw it before it stopped the others
    agent: str = ""
    called: str = "Slurm's task"  # by the launcher, if it is a task


@dataclass(slots=True)
class WatchdogReport:
    """What NCCL's watchdog said of one rank."""

    origin: Origin
    group: str | None = None  # None: not printed
    in_subgroup: bool = False  # its rank in the group is not its global one
    position: int = 0  # of the operation that timed out; 0 if none did
    op: str = ""
    elements: int | None = None
    waited: float = 0.0  # seconds
    enqueued: int | None = None
    completed: int | None = None
    frames: list[Frame] = field(default_factory=list)


@dataclass(slots=True)
class Note:
    """A piece of text to remember, and where it was read."""

    origin: Origin
    text: str


@dataclass(slots=True)
class Stall:
    """A report of ranks that others wait for, by Horovod or monitored_barrier."""

    origin: Origin
    report: RanksAwaited
    ready: dict[frozenset[int], str] = field(default_factory=dict)  # a tensor that just these have submitted


@dataclass(slots=True)
class Attempt:
    """What one writer's log shows of one start of the workers."""

    version: int = 0  # of the rendezvous, where it is printed
    world_size: int = 0
    placements: dict[int, Placement] = field(default_factory=dict)  # by group rank
    raised: dict[object, Raised] = field(default_factory=dict)  # by rank, or else by what was raised
    watchdogs: dict[int, WatchdogReport] = field(default_factory=dict)
    known_lines: dict[object, KnownLine] = field(default_factory=dict)  # by name and rank
    stalls: dict[str, Stall] = field(default_factory=dict)
    noticed: dict[int, Exit] = field(default_factory=dict)  # by pid: the first failure that an agent saw
    exits: dict[int, Exit] = field(default_factory=dict)  # by rank: from an agent's last summary
    tasks: dict[int, Exit] = field(default_factory=dict)  # by Slurm's or MPI's number
    stopped: dict[int, Note] = field(default_factory=dict)  # by pid: the last signal that an agent sent
    interrupted: dict[int, Note] = field(default_factory=dict)  # by rank: a signal became an exception
    remarks: dict[Topic, Note] = field(default_factory=dict)  # launchers' messages, for `Remark` events
    ending: dict[str, Note] = field(default_factory=dict)  # "restart", "succeed" or "fail"

    def tables(self) -> list[dict]:
        """Returns all its dictionaries. Each of their values has an `origin`."""
        return [table for item in fields(self) if isinstance(table := getattr(self, item.name), dict)]

    @property
    def is_over(self) -> bool:
        return bool(self.noticed) or "restart" in self.ending or "rendezvous_dropped" in self.remarks

    @property
    def has_substance(self) -> bool:
        """Whether it shows anything besides the start of a save."""
        facts = sum(map(len, self.tables()))
        if "saving" in self.remarks:
            facts -= 1
        return bool(self.version) or facts > 0


@dataclass(slots=True)
class Writer:
    """The lines of one file that have one label. It may still be several agents' lines, mixed."""

    file: str
    label: str
    attempts: deque[Attempt] = field(default_factory=lambda: deque([Attempt()], MAX_ROUNDS))
    dropped: int = 0  # earlier attempts
    max_restarts: int | None = None
    is_agent: bool = False
    has_other_ranks: bool = False  # its lines name other ranks than its label, so the label is no rank
    open_placements: dict[str, Placement] = field(
        default_factory=dict
    )  # blocks that are being read, by agent
    listing: Exit | None = None  # the entry of a failure summary that is being read
    script: str = ""  # as a failure summary names it
    unfinished: Raised | None = None  # an error without a traceback, whose message may go on
    first_task: Exit | None = None  # that mpirun has named, and whose code is still to come
    in_root_cause: bool = False
    spawned: int | None = None  # the process whose traceback mp.spawn is about to repeat
    watchdog_rank: int | None = None  # the rank of the watchdog's latest line

    @property
    def current(self) -> Attempt:
        return self.attempts[-1]

    def begin(self, after: int | None = None) -> None:
        """Begins a new attempt.

        Some restarts show only later, and then what came `after` that line is moved to it.
        """
        old, new = self.current, Attempt()
        if after:
            for source, target in zip(old.tables(), new.tables(), strict=True):
                for key, fact in list(source.items()):
                    if fact.origin.line > after:
                        target[key] = source.pop(key)
        if len(self.attempts) == MAX_ROUNDS:
            self.dropped += 1
        self.attempts.append(new)

    def begin_if_repeated(self, before: Origin) -> None:
        """Begins a new attempt if an agent saw a failure since `before`.

        It is called when a rank that died there dies again, which shows that the failure led to a restart.
        """
        seen = [item.origin.line for item in (*self.current.noticed.values(), *self.current.exits.values())]
        if max(seen, default=0) > before.line:
            self.begin(max(seen))

    def undo_restart(self) -> None:
        """Merges the last two attempts: what looked like one agent's second failure was another's first."""
        later = self.attempts.pop()
        for target, source in zip(self.current.tables(), later.tables(), strict=True):
            target |= source

    def remark(self, topic: Topic, origin: Origin, text: str) -> None:
        """Keeps a launcher's message as the attempt's latest on that topic."""
        self.current.remarks[topic] = Note(origin, text[:400])
