"""Decodes what a probe sends. `probe/messages.py` has the sender's side, and a test compares the two."""

from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from agent_plugin.monitor.gpu_share import Timed
from agent_plugin.monitor.tick import Tick
from agent_plugin.probe.frames import Place
from agent_plugin.probe.messages import Clock, Phase, ProfileStage, SaveStage, Withheld
from elasticboard import events as ev

ProbeEvent = (
    ev.CheckpointBegan
    | ev.CheckpointEnded
    | ev.CheckpointMoved
    | ev.CheckpointRemoved
    | ev.StepNumbered
    | ev.WorkerRaised
)


class GroupCall(Struct):
    """An `events.GroupCall` whose members are not packed yet."""

    name: str
    members: list[int]
    member: bool
    done: bool
    where: ev.Frame | None


class RecordedCall(Struct, frozen=True):
    """What the recorder's entries for one and the same call have in common."""

    name: str  # such as `nccl:all_reduce`
    group: str
    p2p: bool
    sizes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    timeout_ms: float
    stack: int  # an index into `Ring.stacks`
    backward_stack: int | None  # on autograd's thread: the stack that had begun the backward pass
    thread_id: str  # empty where the recorder does not tell
    thread_name: str  # the native one


class RecordedEntry(Struct, array_like=True, gc=False):
    """One entry of a recorder. Most fields are those of `events.recorder.Entry`."""

    call: int  # an index into `Ring.calls`
    position: int
    batch: int
    state: str
    retired: bool
    step: int | None  # the steps that the rank had made by then; only until the entry is retired
    captured: bool


class GroupCounters(Struct):
    """A recorder's `pg_status` for one group."""

    backend: str
    number: int  # the process's own for the group
    name: str  # empty unless the probe is sure of it
    enqueued: int
    completed: int


class Ring(Struct):
    """Everything in a rank's Flight Recorders."""

    entries: list[RecordedEntry]  # oldest first
    calls: list[RecordedCall]
    stacks: list[list[int]]  # indexes into `frames`, innermost first
    frames: list[ev.Frame]
    counters: list[GroupCounters]
    groups: dict[str, list[int]]
    from_start: bool  # no entry has been dropped
    training_thread: str  # its id
    thread_names: dict[str, str]  # Python's, by id
    root: int | None  # of the collective that the training thread is in


class Answer(Struct):
    """A rank's evidence. Most fields are those of `events.Snapshot`, with no source text yet."""

    stacks: tuple[ev.Stack, ...] = ()
    error: ev.Error | None = None
    printed: ev.Error | None = None
    evaluating: bool = False
    step: int = 0
    forwards: int = 0
    backwards: int | None = None
    backward_frames: tuple[ev.Frame, ...] = ()  # of the latest call of `backward`
    init: ev.InitCall | None = None
    left_at: ev.Frame | None = None
    group_calls: tuple[GroupCall, ...] = ()
    group_call_count: int = 0
    transfers: tuple[ev.Transfers, ...] = ()
    transfer: ev.Transfer | None = None
    ring: Ring | None = None
    withheld: Withheld = ""
    failed_threads: tuple[ev.ThreadFailure, ...] = ()
    variables: dict[str, str] = {}  # those of a polling loop that the request has named
    # The rest is for evidence that is taken from outside.
    via: Literal["probe", "signal", "py-spy", "sample"] = "probe"
    children: tuple[ev.Stack, ...] = ()
    inside: ev.Call | None = None


class _Tagged(Struct, tag_field="type", tag=str.lower):
    pass


class Hello(_Tagged):
    """The first message of a process that may be a rank."""

    worker: str
    pid: int
    stdlib: str
    placement: dict[str, str] = {}  # these two only under `watch`
    spawn_index: int | None = None
    stderr_file: tuple[str, int] | None = None  # its path and its size so far, if it is a regular file
    stdout_file: tuple[str, int] | None = None  # NCCL writes its warnings there


class Joining(_Tagged):
    """The process calls init_process_group. -1 stands for what the call leaves open."""

    rank: int
    world_size: int
    address: str
    placement: dict[str, str]


class Group(_Tagged):
    """The process becomes a member of a group."""

    name: str
    members: list[int]


class Script(_Tagged):
    """The script has begun to run."""

    folder: str


class Gpus(_Tagged):
    """What the process knows of its GPUs."""

    visible: str | None  # its CUDA_VISIBLE_DEVICES
    local_rank: int | None
    uuids: list[str] | None  # of those on which it has a context; None until that is known


class Allocator(_Tagged):
    """The bytes that torch holds on the GPU whose memory has just run out."""

    allocated: int
    reserved: int


class SavePlan(_Tagged, tag="save_plan"):
    """What is known of the script's checkpoints before the first."""

    folder: str  # that its arguments name
    size: int  # bytes of the parameters that it trains


class Fingerprinted(_Tagged):
    """A fingerprint, which still lacks its rank and what the loss says."""

    fingerprint: ev.Fingerprint


class Described(_Tagged):
    """What the fingerprints stand for, still without the rank and the source text."""

    model: ev.ModelSeen


class Stderr(_Tagged):
    """The script has asked faulthandler to write to its stderr."""

    path: str  # of that stream


class Evidence(_Tagged, tag="snapshot"):
    """A snapshot that the monitor has asked for, or that the probe sends as the script ends."""

    request: int  # 0 where nobody asked
    reason: Literal["request", "crash", "exit"]
    snapshot: Answer


class Report(_Tagged, tag="event"):
    """An event for the log, which still lacks its rank, its round and its source text."""

    event: ProbeEvent


class GpuTimes(_Tagged, tag="gpu_times"):
    """How long the latest collectives took on the GPU."""

    collectives: list[Timed]
    overflowed: bool  # the recorder has dropped some of those that were asked for


class Untimed(NamedTuple):
    """The steps between two that were timed."""

    steps: int
    seconds: float
    training: float  # these two as in `TimeSpent`
    saves: float


class TimedStep(Struct):
    """Where one step's time went."""

    step: int
    ended: float  # by the host's monotonic clock
    seconds: list[float]  # in the order of PHASES
    backward_passes: int
    input_size: int  # elements in the tensors that the model was called with
    has_loader: bool  # its data came from a DataLoader, so that phase is no estimate
    without_gradients: bool  # a forward pass began under `no_grad`
    disturbed: bool  # torch.compile made a graph during it, or it was profiled
    untimed: Untimed  # since the last one


class Phases(_Tagged):
    """The steps that the probe has timed lately."""

    clock: Clock
    steps: list[TimedStep]
    lines: list[tuple[Phase, Place | None, int]]  # how many samples fell on each line of the user's


class Ending(_Tagged):
    """The script ends, at these frames."""

    frames: tuple[ev.Frame, ...]
    signal: int = 0
    code: int | None = None


class Saving(_Tagged):
    """A rank's report on its save function, or its answer to an order to save."""

    stage: SaveStage
    token: str
    count: int  # of its steps
    trouble: str
    survivor_saves: bool
    start: int  # these two are a `numbering.Start`
    certainty: int
    duration: float  # seconds
    files: dict[str, float]  # that a call has written, or with a start, that the script has loaded


class Profiling(_Tagged):
    """A rank has reached a stage of a profile. The fields are those of `events.ProfileProgress`."""

    command: str
    stage: ProfileStage
    steps: int
    path: str  # of the trace in the monitor's folder, once it is "written"
    detail: str


class Holder(Struct):
    """A variable of the script's that grows from step to step."""

    name: str
    files: list[str]  # in which the line that adds to it may be, the likeliest first
    host_bytes: int  # a step, by the size of its newest items
    gpu_bytes: int
    keeps_graphs: bool


class Holders(_Tagged):
    """The variables that grow from step to step, in answer to a `HoldersRequest`."""

    holders: list[Holder]


class Setup(_Tagged):
    """What the rank runs with. Most fields are those of `events.NodeSetup`."""

    versions: dict[str, str]
    settings: dict[str, str]
    env: dict[str, str]
    script: str  # its path


Message = (
    Hello
    | Setup
    | Holders
    | Profiling
    | Saving
    | Joining
    | Group
    | Script
    | Gpus
    | Allocator
    | SavePlan
    | Fingerprinted
    | Described
    | Stderr
    | Tick
    | Evidence
    | GpuTimes
    | Phases
    | Report
    | Ending
)
decoder: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)
