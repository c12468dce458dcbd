"""What a rank was doing at one moment, and the stalls seen across ranks."""

from typing import Literal

from elasticboard.events.base import Event, Value
from elasticboard.events.stacks import Error, Frame, OutputLine, Stack, user_frame
from elasticboard.events.text import format_duration, format_ranks

GPU_WAIT = "a wait for the GPU"  # the `op` of a `Call` that may be any collective that was queued before
MAX_PRECEDENT = 128  # calls; see `Collective.precedent`


class Collective(Value, frozen=True):
    """One operation in a Flight Recorder, as `recorder.py` interprets its entries."""

    backend: str
    group: str
    position: int  # counts the group's collectives, so it is comparable across ranks; 0 for send and recv
    op: str
    sizes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    pending: bool = False
    awaited: bool = False  # the training thread is still inside the call that issued it
    caller: str = ""  # the torch function that the script called, such as `backward`
    where: Frame | None = None
    peer: int | None = None  # global rank, for send and recv
    root: int | None = None  # within the group: the `src` or `dst`, known while the call is awaited
    # The recorder's own words, kept where it is pending or they disagree with `pending`. For a part of a
    # batch they are those of the entry that closes it. "started" appears only with GPU timing.
    state: str = ""
    retired: bool = False
    batch: int = 0  # the recorder's number for a send or receive; the parts of one batch share it
    thread: str = ""  # its name, unless it is the training thread or autograd's
    step: int | None = None  # while it is pending: the steps that the rank had made when it issued it
    timeout: float = 0.0  # while it is pending: seconds after which the backend gives up
    path: int | None = None  # an index into `Snapshot.call_paths`
    # How many calls in a row, up to and with this one, the rank has made in this group before in the same
    # order. 0: this call is new. At most `MAX_PRECEDENT`.
    precedent: int | None = None


class Transfers(Value, frozen=True):
    """How many sends and receives a rank has posted for one peer."""

    group: str
    peer: int  # global rank; -1 stands for receives from any source
    sent: int = 0
    received: int = 0


class Transfer(Value, frozen=True):
    """A rank's latest send or receive."""

    op: Literal["send", "recv"]
    group: str
    peer: int
    tag: int = 0
    size: int = 0  # bytes
    usual: int = 0  # the size of the one before, with this peer
    where: Frame | None = None


class GroupCall(Value, frozen=True):
    """One call that creates a process group."""

    name: str
    members: str  # see `pack_ranks`
    member: bool = True
    done: bool = True
    where: Frame | None = None


class InitCall(Value, frozen=True):
    """The call of `init_process_group`, with what its arguments came to."""

    rank: int
    world_size: int
    backend: str = ""
    address: str = ""  # host:port of the store, where it has one
    launcher_address: str = ""  # what the launcher had put in the environment
    done: bool = False
    served: bool | None = None  # whether anything accepts connections at `address`; None: not tried
    where: Frame | None = None


class Call(Value, frozen=True):
    """The communication that a stack is inside, where no recorder can say."""

    op: str
    peer: int | None = None  # global rank, for send and recv
    group: str = ""  # the name that `new_group` is giving
    members: str = ""  # of that group; see `pack_ranks`


class ThreadFailure(Value, frozen=True):
    """An exception that ended one of the script's other threads, or a task of a thread pool."""

    thread: str
    error: Error
    step: int = 0  # the steps that the rank had made by then


class Poll(Value, frozen=True):
    """A `while` loop in which the training thread sleeps until a condition changes."""

    condition: str  # as the source has it
    where: Frame  # the loop's first line, which may be a library's
    path: str = ""  # the file that the condition tests, where that is known


class FileWait(Value, frozen=True):
    """A wait for storage that the kernel showed at two snapshots in a row. Any field may be unknown."""

    call: str = ""  # such as "open" or "read"
    path: str = ""
    mount: str = ""  # the mount point
    type: str = ""  # of the mount, such as "nfs4"
    source: str = ""  # of the mount, such as "filer:/data"
    child: int = 0  # the process that waits, if that is a child of the rank


class Snapshot(Event, frozen=True):
    """Evidence from one rank."""

    rank: int
    reason: Literal["stall", "request", "crash", "exit", "stop"]
    # `sample`: the last place that was seen. The last three are imported, and have no thread's stack.
    via: Literal["probe", "signal", "py-spy", "sample", "dump", "cut-dump", "text"] = "probe"
    step: int = 0
    issued: int = 0  # these two are the rank's pulse counters at that moment
    completed: int = 0
    forwards: int = 0  # DDP forward passes that expect a backward
    idle: float = 0.0  # seconds since the counters moved
    repeats: int = 0  # earlier snapshots in a row with the same counters and stack
    silent: float = 0.0  # seconds since the probe's thread last ran, where it no longer answers
    process: Literal["running", "sleeping", "stopped", "disk-sleep"] = "sleeping"
    cpu: float = 0.0  # of the training thread since the last snapshot, in cores
    stacks: tuple[Stack, ...] = ()  # the training thread first
    children: tuple[Stack, ...] = ()
    error: Error | None = None  # being handled or unwound by the training thread
    printed: Error | None = None  # caught and printed or logged since the last step
    evaluating: bool = False  # a model has been put into eval mode since the last step
    collectives: tuple[Collective, ...] = ()  # the pending and the latest ones, oldest first
    positions: dict[str, int] = {}  # "backend:group" -> position of the latest collective
    groups: dict[str, str] = {}  # name -> members, see `pack_ranks`
    transfers: tuple[Transfers, ...] = ()
    transfer: Transfer | None = None
    group_calls: tuple[GroupCall, ...] = ()  # the latest ones, oldest first
    group_call_count: int = 0
    init: InitCall | None = None
    jumps: tuple[Frame, ...] = ()  # break, continue and return in the loop around the latest backward pass
    left_at: Frame | None = None  # the call of destroy_process_group
    inside: Call | None = None  # only from `attach`
    backwards: int | None = None  # backward passes begun; None where they were not counted
    replays: int = 0  # of CUDA graphs
    asynchronous: bool = False  # it has a group on a backend other than gloo
    gpu_timed: bool = False  # its recorder notes when a collective starts on the GPU
    # Why `collectives` and `positions` are empty although the probe answered.
    withheld: Literal["", "graph_capture", "blocking_wait", "no_recorder"] = ""
    # Where there are no entries: group -> (enqueued, completed) at the last tick. Sends and receives put
    # their own numbers into these counters.
    last_counters: dict[str, tuple[int, int]] = {}
    # The frames outside torch, innermost first, of calls that came through more than one such frame.
    call_paths: tuple[tuple[Frame, ...], ...] = ()
    known_line: OutputLine | None = None  # printed since it last made progress
    failed_threads: tuple[ThreadFailure, ...] = ()  # the latest ones, oldest first
    poll: Poll | None = None
    io_rate: int = 0  # as in `RankPulse`
    file_wait: FileWait | None = None

    @property
    def frames(self) -> tuple[Frame, ...]:
        return self.stacks[0].frames if self.stacks else ()

    @property
    def where(self) -> Frame | None:
        return user_frame(self.frames)

    def callers(self, call: Collective) -> tuple[Frame, ...]:
        """Returns the frames outside torch through which one of its operations was issued."""
        if call.path is not None and 0 <= call.path < len(self.call_paths):
            return self.call_paths[call.path]
        return (call.where,) if call.where else ()

    def describe(self) -> str:
        at = f" at {self.where.place}" if self.where else ""
        return f"Evidence from rank {self.rank}{at} ({self.reason})"


class StallBegan(Event, frozen=True):
    """An operation has waited unusually long, which need not be a fault."""

    group: str
    op: str
    position: int
    arrived: tuple[int, ...] = ()
    missing: tuple[int, ...] = ()
    waited: float = 0.0  # seconds
    expected: bool = False  # the missing ranks are saving or evaluating

    def describe(self) -> str:
        return (
            f"Stall in {self.op} of group {self.group}: {format_ranks(self.arrived)} arrived, "
            f"{format_ranks(self.missing)} missing"
        )


class StallEnded(Event, frozen=True):
    group: str
    op: str
    position: int
    lasted: float = 0.0  # seconds
    resumed: bool = True  # False: the round ended instead

    def describe(self) -> str:
        how = "ended" if self.resumed else "ended with the round"
        return f"Stall in {self.op} of group {self.group} {how} after {format_duration(self.lasted)}"
