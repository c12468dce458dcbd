"""Defines the events on the start and end of nodes, rounds and workers."""

from typing import Literal

from elasticboard.events.base import Event
from elasticboard.events.stacks import Error, Frame, OutputLine
from elasticboard.events.text import format_duration, plural

OnHang = Literal["report", "restart", "fail"]
Mode = Literal["run", "watch", "attach"]  # the command that observes a node
Outcome = Literal["succeeded", "failed", "stopped"]
Reason = Literal[
    "finished", "worker_failed", "hang", "node_lost", "node_left", "node_joined", "node_excluded", "command"
]
Action = Literal["restart", "succeed", "fail", "stop"]

DEFAULT_HANG_TIMEOUT = 300.0  # seconds; half of NCCL's own time-out, so that evidence comes first


class LauncherStarted(Event, frozen=True):
    name: str
    host: str
    pid: int
    nodes: int
    min_nodes: int
    max_nodes: int
    scenario: str = ""  # set where the job is one of the bundled scenarios
    scheduler: str = "local"  # or "slurm" or "kubernetes", where each new supervisor logs this event

    def describe(self) -> str:
        if self.scheduler != "local":
            return f"A supervisor on {self.host} runs {self.name} through {self.scheduler.capitalize()}"
        return f"Launcher starts {plural(self.nodes, 'node')} of {self.name}"


class NodeStarted(Event, frozen=True):
    name: str  # of the job
    host: str
    pid: int
    script: str = ""  # without its arguments, which may hold secrets
    backend: str = ""
    endpoint: str = ""
    min_nodes: int = 1
    max_nodes: int = 1
    nproc: int = 1
    max_restarts: int = 0
    on_hang: OnHang = "report"
    hang_timeout: float = DEFAULT_HANG_TIMEOUT
    torch: str = ""
    env: dict[str, str] = {}  # allow-listed variables only
    mode: Mode = "run"
    flags: dict[str, str] = {}  # those of `run` that have no field above, and can hold no secret

    def describe(self) -> str:
        who = "Agent" if self.mode == "run" else f"`elasticboard {self.mode}`"
        return f"{who} started on {self.host} (pid {self.pid})"


class NodeExited(Event, frozen=True):
    reason: Literal["succeeded", "failed", "stopped", "left", "error"]
    detail: str = ""

    def describe(self) -> str:
        return f"Agent exited: {self.reason}" + (f" ({self.detail})" if self.detail else "")


class NodeLost(Event, frozen=True):
    """Another process found a node dead or unresponsive. Silence in the log alone never leads to this."""

    target: str
    pid: int
    detail: str
    silent_for: float = 0.0  # seconds

    def describe(self) -> str:
        return f"{self.target} was lost: {self.detail}"


class NodeFrozen(Event, frozen=True):
    """The launcher has found a node's agent stopped, as by SIGSTOP."""

    target: str
    workers_run: bool = False  # only the agent is stopped

    def describe(self) -> str:
        if self.workers_run:
            return f"The agent of {self.target} is stopped, and its workers are not"
        return f"{self.target} is frozen"


class NodeThawed(Event, frozen=True):
    """The launcher has found a frozen node running again."""

    target: str

    def describe(self) -> str:
        return f"{self.target} is running again"


class NoNodesLeft(Event, frozen=True):
    """The launcher's last node has gone before the job's end. It waits for a command."""

    last: str  # that node

    def describe(self) -> str:
        return f"No node is running: {self.last} was the last"


class NodeResumed(Event, frozen=True):
    """A node runs again after it was suspended or frozen."""

    lasted: float  # seconds
    ago: float = 0.0  # seconds between its waking and this record
    workers_ran: bool = False  # only the agent stood still

    def describe(self) -> str:
        who = "Its agent alone was" if self.workers_ran else "It was"
        return f"{who} frozen for {format_duration(self.lasted)}"


class ClockSkewed(Event, frozen=True):
    """A writer has found its host's clock to differ from the job's, and makes up for that."""

    ahead: float  # seconds; negative if it is behind, 0 if it agrees again

    def describe(self) -> str:
        if not self.ahead:
            return "This host's clock agrees with the job's again"
        side = "ahead of" if self.ahead > 0 else "behind"
        return f"This host's clock is {format_duration(abs(self.ahead))} {side} the job's"


class RendezvousWaiting(Event, frozen=True):
    """A node waits for its next round. Logged again whenever the picture changes."""

    # "seat": in a static rendezvous, another agent still holds the node rank of this one.
    awaiting: Literal["store", "nodes", "vacancy", "seat", "parked", "excluded"]
    endpoint: str = ""
    present: int = 0
    needed: int = 0
    missing: tuple[int, ...] = ()  # node ranks, where the rendezvous is static
    detail: str = ""

    def describe(self) -> str:
        match self.awaiting:
            case "store":
                return f"Waiting for the rendezvous host {self.endpoint}: {self.detail}"
            case "vacancy":
                return "Standing by as a spare: the job has its maximum number of nodes"
            case "parked":
                return "Parked until the job is scaled up"
            case "excluded":
                return f"Excluded until it is readmitted: {self.detail}"
            case "seat":
                return f"Waiting for its place: {self.detail}"
        return f"In the rendezvous: {plural(self.present, 'node')} present, {self.needed} needed"


class RoundStarted(Event, frozen=True):
    """A node's place in a completed rendezvous."""

    group_rank: int
    nodes: int
    world_size: int
    ranks: tuple[int, ...]
    duration: float = 0.0  # seconds that this node spent in the rendezvous
    restarts: int = 0  # of the job-wide budget, spent so far
    master: str = ""
    members: tuple[str, ...] = ()  # by group rank; only group rank 0 lists them

    def describe(self) -> str:
        return (
            f"Joined rendezvous version {self.round} as node {self.group_rank} of {self.nodes}, "
            f"world size {self.world_size}, after {format_duration(self.duration)}"
        )


class WorkerStarted(Event, frozen=True):
    rank: int
    local_rank: int
    pid: int
    host: str = ""
    warm: bool = False

    def describe(self) -> str:
        pid = f" (pid {self.pid})" if self.pid else ""
        return f"Rank {self.rank} started{pid}" + (" from a warm spare" if self.warm else "")


class TrainingBegan(Event, frozen=True):
    """The first optimizer step on a node in this round."""

    ago: float = 0.0  # seconds between the end of that step and this record

    def describe(self) -> str:
        return "First step"


class WorkerRaised(Event, frozen=True):
    """An exception has reached the top of a worker, which may take long to exit."""

    rank: int
    error: Error
    step: int = 0

    def describe(self) -> str:
        return f"Rank {self.rank} raised {self.error.headline}"


class WorkerExited(Event, frozen=True):
    rank: int
    pid: int
    code: int | None = None  # None: ended by a signal
    signal: str = ""
    stopped: bool = False  # the agent ended it
    own_signal: bool = False  # it sent the signal to itself
    step: int = 0
    frames: tuple[Frame, ...] = ()  # where it ended, innermost first
    exact: bool = True  # False: `frames` is only the last place that was seen
    memory: tuple[tuple[float, int], ...] = ()  # (seconds before the exit, resident bytes), oldest first
    oom_kills: int | None = None  # in its cgroup during its life; None: not readable
    output: str = ""  # its last lines, where they are captured
    first: bool = False  # imported: torchrun gave it as the first failure that it saw
    printed: Error | None = None  # what native code wrote to stderr before it ended the process
    known_line: OutputLine | None = None  # printed at or after its last progress

    @property
    def failed(self) -> bool:
        return not self.stopped and self.code != 0

    @property
    def succeeded(self) -> bool:
        return not self.stopped and self.code == 0

    @property
    def how(self) -> str:
        if self.stopped:
            return "was stopped by its agent"
        return f"was killed by {self.signal}" if self.signal else f"exited with code {self.code}"

    def describe(self) -> str:
        return f"Rank {self.rank} {self.how}"


class RoundEnded(Event, frozen=True):
    """The nodes' joint decision on a round. Every node that learns of it logs it."""

    reason: Reason
    action: Action
    detail: str = ""  # for a hang, the text of the finding that was acted on
    spent: bool = False  # it costs one of --max-restarts
    restarts: int = 0  # spent so far, this one included
    gone: tuple[str, ...] = ()  # nodes that were lost or left
    noticed_ago: float = 0.0  # seconds between this node's first knowledge and the decision
    alone: bool = False  # this node could not reach the rendezvous store, and decided by itself
    excluded: tuple[str, ...] = ()  # nodes that are left out from now on
    repeated: bool = False  # --stop-on-repeat ends the job
    vetoed: bool = False  # torch forbids a node to start workers again, and the job cannot do without it

    def describe(self) -> str:
        verb = {"restart": "Restarting", "succeed": "Done", "fail": "Failing", "stop": "Stopping"}
        cost = f" (restart {self.restarts} of the budget)" if self.spent else ""
        return f"{verb[self.action]}: {self.detail or self.reason.replace('_', ' ')}{cost}"


class JobEnded(Event, frozen=True):
    outcome: Outcome
    cause: str = ""
    repeated: bool = False  # by --stop-on-repeat

    def describe(self) -> str:
        return f"Job {self.outcome}" + (f": {self.cause}" if self.cause else "")
