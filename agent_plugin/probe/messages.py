"""Defines what the probe sends. `monitor/messages.py` decodes it, and a test compares the two.

The worker's Python may be older than the agent's, so optional keys use `total=False`, not `NotRequired`.
"""

from typing import Literal, TypedDict, get_args


class Frame(TypedDict):
    file: str
    line: int
    function: str
    user: bool


class Stack(TypedDict):
    frames: list[Frame]
    thread: str
    daemon: bool


class Error(TypedDict):
    type: str
    message: str
    frames: list[Frame]
    causes: "list[Error]"


class ThreadFailure(TypedDict):
    thread: str
    error: Error
    step: int


class InitCall(TypedDict):
    rank: int
    world_size: int
    backend: str
    address: str
    launcher_address: str
    done: bool
    where: Frame | None


class GroupCall(TypedDict):
    name: str
    members: list[int]
    member: bool
    done: bool
    where: Frame | None


class Transfers(TypedDict):
    group: str
    peer: int
    sent: int
    received: int


class Transfer(TypedDict):
    op: str
    group: str
    peer: int
    tag: int
    size: int
    usual: int
    where: Frame | None


class RecordedCall(TypedDict):
    name: str
    group: str
    p2p: bool
    sizes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    timeout_ms: float
    stack: int
    backward_stack: int | None
    thread_id: str
    thread_name: str


# call, position, batch, state, retired, step, captured
RecordedEntry = tuple[int, int, int, str, bool, int | None, bool]


class GroupCounters(TypedDict):
    backend: str
    number: int
    name: str
    enqueued: int
    completed: int


class Ring(TypedDict):
    entries: list[RecordedEntry]
    calls: list[RecordedCall]
    stacks: list[list[int]]
    frames: list[Frame]
    counters: list[GroupCounters]
    groups: dict[str, list[int]]
    from_start: bool
    training_thread: str
    thread_names: dict[str, str]
    root: int | None


Withheld = Literal["", "graph_capture", "blocking_wait", "no_recorder"]


class Answer(TypedDict):
    stacks: list[Stack]
    error: Error | None
    printed: Error | None
    evaluating: bool
    step: int
    forwards: int
    backwards: int | None
    backward_frames: list[Frame]
    init: InitCall | None
    left_at: Frame | None
    group_calls: list[GroupCall]
    group_call_count: int
    transfers: list[Transfers]
    transfer: Transfer | None
    ring: Ring | None
    withheld: Withheld
    failed_threads: list[ThreadFailure]
    variables: dict[str, str]


class Hello(TypedDict):
    type: Literal["hello"]
    worker: str
    pid: int
    stdlib: str
    placement: dict[str, str]
    spawn_index: int | None
    stderr_file: tuple[str, int] | None
    stdout_file: tuple[str, int] | None


class Joining(TypedDict):
    type: Literal["joining"]
    rank: int
    world_size: int
    address: str
    placement: dict[str, str]


class Group(TypedDict):
    type: Literal["group"]
    name: str
    members: list[int]


class Script(TypedDict):
    type: Literal["script"]
    folder: str


class Gpus(TypedDict):
    type: Literal["gpus"]
    visible: str | None
    local_rank: int | None
    uuids: list[str] | None


class Allocator(TypedDict):
    type: Literal["allocator"]
    allocated: int
    reserved: int


class SavePlan(TypedDict):
    type: Literal["save_plan"]
    folder: str
    size: int


class Fingerprinted(TypedDict):
    type: Literal["fingerprinted"]
    fingerprint: dict[str, object]  # the fields of `events.Fingerprint`


class Described(TypedDict):
    type: Literal["described"]
    model: dict[str, object]  # the fields of `events.ModelSeen`


class Stderr(TypedDict):
    type: Literal["stderr"]
    path: str


class Evidence(TypedDict):
    type: Literal["snapshot"]
    request: int
    reason: str
    snapshot: Answer


class GpuTimes(TypedDict):
    type: Literal["gpu_times"]
    collectives: list[tuple[float, float, float]]  # issued, finished, duration
    overflowed: bool


Phase = Literal["data", "forward", "backward", "waiting", "optimizer", "gc", "save", "other"]
PHASES: tuple[Phase, ...] = get_args(Phase)
# "host": all work is done on the CPU. "gpu": CUDA events. "launch": the host's times, though it only queues
# the work of an accelerator.
Clock = Literal["host", "gpu", "launch"]


class TimedStep(TypedDict):
    step: int
    ended: float
    seconds: list[float]
    backward_passes: int
    input_size: int
    has_loader: bool
    without_gradients: bool
    disturbed: bool
    untimed: tuple[int, float, float, float]


class Phases(TypedDict):
    type: Literal["phases"]
    clock: Clock
    steps: list[TimedStep]
    lines: list[tuple[Phase, tuple[str, int, str] | None, int]]


class Ending(TypedDict):
    type: Literal["ending"]
    frames: list[Frame]
    signal: int
    code: int | None


SaveNews = Literal["registered", "terminated", "exiting"]  # that a rank tells by itself
# stay: keep standing still. release: train on. end, fail: the workers are stopped, as planned or for a fault.
SaveStage = Literal[SaveNews, "hold", "meet", "call", "offer", "rescue", "stay", "release", "end", "fail"]


class Saving(TypedDict):
    type: Literal["saving"]
    stage: SaveStage
    token: str
    count: int
    trouble: str
    survivor_saves: bool
    start: int
    certainty: int
    duration: float  # seconds
    files: dict[str, float]


ProfileStage = Literal["starting", "recording", "writing", "written", "failed"]


class Profiling(TypedDict):
    type: Literal["profiling"]
    command: str
    stage: ProfileStage
    steps: int
    path: str
    detail: str


class Holder(TypedDict):
    name: str
    files: list[str]
    host_bytes: int
    gpu_bytes: int
    keeps_graphs: bool


class Holders(TypedDict):
    type: Literal["holders"]
    holders: list[Holder]


class Setup(TypedDict):
    type: Literal["setup"]
    versions: dict[str, str]
    settings: dict[str, str]
    env: dict[str, str]
    script: str


class EventFields(TypedDict, total=False):
    """The fields of the log's events that a probe fills in. Each kind of event has some of them."""

    kind: str
    rank: int
    id: int
    op: str
    api: str
    path: str
    step: int
    size: int | None
    where: Frame | None
    content: str
    own_step: int | None
    background: bool
    attempt: str
    outcome: str
    duration: float  # seconds
    inode: int
    error: Error | str
    counted: int
    source: str


class Report(TypedDict):
    type: Literal["event"]
    event: EventFields
