"""The kinds of finding, and what is true of every finding of a kind. docs/findings.md describes each."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal


class _NamedByValue(str, Enum):
    """Members are their own names in lower case, as with `enum.StrEnum` from Python 3.11 on."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[object]) -> str:
        return name.lower()

    def __str__(self) -> str:
        return str(self.value)


class Kind(_NamedByValue):
    """The values of `Finding.kind`. That field is a plain string, so a kind from a later version decodes."""

    COLLECTIVE_MISMATCH = auto()
    SHARED_GROUP = auto()
    GROUP_MISMATCH = auto()
    TAG_MISMATCH = auto()
    WAIT_CYCLE = auto()
    RANK_EXITED = auto()
    RANK_LEFT_BEHIND = auto()
    MISSING_RANK = auto()
    GPU_STALLED = auto()
    TRANSPORT_STALL = auto()
    COLLECTIVE_TIMEOUT = auto()
    EXIT_BLOCKED = auto()
    ALL_POLLING = auto()
    LIVELOCK = auto()
    NO_PROGRESS = auto()
    HANG_TIMEOUT = auto()

    WORKER_EXCEPTION = auto()
    WORKER_CRASHED = auto()
    WORKER_KILLED = auto()
    OUT_OF_MEMORY = auto()
    SIZE_MISMATCH = auto()
    MODEL_MISMATCH = auto()
    COMMUNICATION_FAILED = auto()
    WATCHDOG_STUCK = auto()
    KNOWN_FAILURE = auto()
    HARDWARE_FAULT = auto()

    WORLD_SIZE_MISMATCH = auto()
    RANK_MISMATCH = auto()
    UNSERVED_ADDRESS = auto()
    MASTER_NOT_UP = auto()
    TOO_FEW_NODES = auto()
    DUPLICATE_NODE_RANK = auto()
    RENDEZVOUS_FAILED = auto()
    RENDEZVOUS_PENDING = auto()
    AGENT_FAILED = auto()
    AGENT_STOPPED = auto()
    NODE_FROZEN = auto()
    NODE_LOST = auto()
    NODE_QUEUED = auto()
    NODE_ENDED = auto()
    SCHEDULER_SILENT = auto()
    SUPERVISOR_SILENT = auto()
    NODE_EXCLUDED = auto()
    BAD_NODE_KEPT = auto()
    EXIT_BARRIER_TIMEOUT = auto()
    JOB_SIGNALLED = auto()
    CLOCK_SKEW = auto()

    CHECKPOINT_RACE = auto()
    CHECKPOINT_TRUNCATED = auto()
    CHECKPOINT_INCOMPLETE = auto()
    CHECKPOINT_CONFLICT = auto()
    CHECKPOINT_DISAGREEMENT = auto()
    CHECKPOINT_IGNORED = auto()

    GPU_DEGRADED = auto()
    PORT_DEGRADED = auto()
    MEMORY_GROWING = auto()
    MEMORY_RUNNING_OUT = auto()
    DISK_RUNNING_OUT = auto()
    STORAGE_SILENT = auto()

    STRAGGLER = auto()
    SLOWDOWN = auto()
    STEPS_SKIPPED = auto()
    NO_GRADIENT_SYNC = auto()
    NOT_FINITE = auto()
    LEARNING_RATES_DIFFER = auto()
    REPLICAS_DRIFT = auto()
    SAME_BATCHES = auto()
    WEIGHTS_UNCHANGED = auto()
    LOSS_JUMPED = auto()

    INCONCLUSIVE = auto()
    RULE_FAILED = auto()


Scope = Literal["rank", "node", "job"]
Remedy = Literal["fix the script", "fix the launch", "restart", "replace the node", "investigate", "none"]
Blame = Literal["code", "node", "network", "storage", "scheduler", "unknown"]
# Whether running the same job again can help. "elsewhere": only without the node that failed.
Retry = Literal["yes", "elsewhere", "no", "maybe"]

_BLAME_BY_REMEDY: dict[Remedy, Blame] = {"fix the script": "code", "replace the node": "node"}


@dataclass(frozen=True)
class Traits:
    """How findings of one kind behave."""

    meaning: str
    scope: Scope  # what is at fault: certain ranks, a node, or the job as a whole
    remedy: Remedy
    may_pass: bool = False  # it can end by itself, and is then remembered by what a node logged of it
    may_be_routine: bool = False  # a warning is only info while it is like an earlier one that passed
    takes_turns: bool = False  # until it is an error, it is the same trouble whichever rank is named
    tied_to_rank: bool = False  # it is the same failure in the next round only if the rank is the same
    tied_to_node: bool = False  # it is the same trouble on the same nodes, at whatever line the ranks stand
    follows_cut_save: bool = False  # it tells of the crash that cut a save short, and replaces that finding
    minor: bool = False  # it is listed after other findings of its severity
    fault_of: Blame | None = None  # where the remedy does not tell

    @property
    def blames(self) -> Blame:
        """Whose fault a finding of this kind is, unless its rule knows better."""
        return self.fault_of or _BLAME_BY_REMEDY.get(self.remedy, "unknown")


TRAITS: dict[Kind, Traits] = {
    Kind.COLLECTIVE_MISMATCH: Traits("Ranks made different calls in one group", "rank", "fix the script"),
    Kind.SHARED_GROUP: Traits("Two threads use one process group", "job", "fix the script"),
    Kind.GROUP_MISMATCH: Traits("Ranks disagree on a group's members", "rank", "fix the script"),
    Kind.TAG_MISMATCH: Traits("A send and its receive carry different tags", "job", "fix the script"),
    Kind.WAIT_CYCLE: Traits("Ranks wait for one another", "rank", "fix the script", may_pass=True),
    Kind.RANK_EXITED: Traits("A rank ended while others needed it", "rank", "fix the script"),
    Kind.RANK_LEFT_BEHIND: Traits(
        "A rank's GPU no longer finishes what its peers finish", "node", "replace the node", may_pass=True
    ),
    Kind.MISSING_RANK: Traits(
        "Ranks wait for one that does something else",
        "rank",
        "investigate",
        may_be_routine=True,
        may_pass=True,
        takes_turns=True,
    ),
    Kind.GPU_STALLED: Traits(
        "A GPU has not started the collective that its peers are in",
        "rank",
        "investigate",
        may_be_routine=True,
        may_pass=True,
    ),
    Kind.TRANSPORT_STALL: Traits(
        "Every rank has issued an operation that does not finish",
        "job",
        "restart",
        may_be_routine=True,
        may_pass=True,
    ),
    Kind.COLLECTIVE_TIMEOUT: Traits("Ranks timed out, and nobody can be named", "job", "investigate"),
    Kind.EXIT_BLOCKED: Traits(
        "The script has ended, and a thread keeps the process alive", "rank", "fix the script", may_pass=True
    ),
    Kind.ALL_POLLING: Traits(
        "Every rank polls for something that does not happen",
        "job",
        "investigate",
        may_be_routine=True,
        may_pass=True,
    ),
    Kind.LIVELOCK: Traits(
        "Collectives go on, and no step is made", "job", "fix the script", may_be_routine=True, may_pass=True
    ),
    Kind.NO_PROGRESS: Traits(
        "Every rank stands still", "job", "investigate", may_be_routine=True, may_pass=True
    ),
    Kind.HANG_TIMEOUT: Traits("A wait has outlasted --hang-timeout", "job", "restart", may_pass=True),
    Kind.WORKER_EXCEPTION: Traits("A worker raised an exception", "rank", "fix the script"),
    Kind.WORKER_CRASHED: Traits("A worker ended by a fatal signal or an exit code", "rank", "investigate"),
    Kind.WORKER_KILLED: Traits("A worker got SIGKILL", "rank", "restart", tied_to_rank=True),
    Kind.OUT_OF_MEMORY: Traits("A worker ran out of memory", "rank", "fix the script"),
    Kind.SIZE_MISMATCH: Traits("A rank was sent more than it expected", "rank", "fix the script"),
    Kind.MODEL_MISMATCH: Traits("Ranks gave DDP different models", "rank", "fix the script"),
    Kind.COMMUNICATION_FAILED: Traits("Ranks lost their connections", "job", "restart"),
    Kind.WATCHDOG_STUCK: Traits("NCCL's watchdog was itself held up", "job", "investigate"),
    Kind.HARDWARE_FAULT: Traits(
        "A node's hardware has failed", "node", "replace the node", tied_to_node=True
    ),
    Kind.KNOWN_FAILURE: Traits("A line of a log tells of a known failure", "job", "investigate"),
    Kind.WORLD_SIZE_MISMATCH: Traits("The script's world size is not the job's", "rank", "fix the script"),
    Kind.RANK_MISMATCH: Traits("Two workers claim one rank", "rank", "fix the script"),
    Kind.UNSERVED_ADDRESS: Traits("Workers dial an address that nobody serves", "rank", "fix the script"),
    Kind.MASTER_NOT_UP: Traits("Nodes wait for the rendezvous host", "job", "fix the launch"),
    Kind.TOO_FEW_NODES: Traits("The job is below its minimum of nodes", "job", "fix the launch"),
    Kind.DUPLICATE_NODE_RANK: Traits(
        "Two agents have one --node-rank", "job", "fix the launch", fault_of="code"
    ),
    Kind.RENDEZVOUS_FAILED: Traits("An agent gave up on the rendezvous", "job", "fix the launch"),
    Kind.RENDEZVOUS_PENDING: Traits("A log ends inside a rendezvous", "job", "fix the launch"),
    Kind.AGENT_FAILED: Traits("An agent failed", "job", "investigate"),
    Kind.AGENT_STOPPED: Traits("An agent is stopped, and its workers are not", "node", "investigate"),
    Kind.NODE_FROZEN: Traits("A node is frozen, and no other runs", "node", "restart", fault_of="node"),
    Kind.NODE_LOST: Traits("A node died or fell silent", "node", "replace the node"),
    Kind.NODE_QUEUED: Traits("Nodes wait in the scheduler's queue", "job", "none", fault_of="scheduler"),
    Kind.NODE_ENDED: Traits(
        "The scheduler has ended a node, or cannot start it",
        "node",
        "restart",
        tied_to_node=True,
        fault_of="scheduler",
    ),
    Kind.SCHEDULER_SILENT: Traits(
        "The scheduler does not answer", "job", "investigate", minor=True, fault_of="scheduler"
    ),
    Kind.SUPERVISOR_SILENT: Traits("The job's supervisor has gone", "job", "fix the launch"),
    Kind.NODE_EXCLUDED: Traits("A node is left out of the job", "node", "replace the node", minor=True),
    Kind.BAD_NODE_KEPT: Traits("A faulty node stays in the job", "node", "replace the node", minor=True),
    Kind.EXIT_BARRIER_TIMEOUT: Traits("An agent gave up waiting for the others to end", "job", "investigate"),
    Kind.JOB_SIGNALLED: Traits("The job was told to stop", "job", "restart"),
    Kind.CLOCK_SKEW: Traits("The hosts' clocks differ", "job", "fix the launch", minor=True, fault_of="node"),
    Kind.CHECKPOINT_RACE: Traits("A checkpoint was loaded while it was written", "rank", "fix the script"),
    Kind.CHECKPOINT_TRUNCATED: Traits(
        "A checkpoint file was cut short", "rank", "investigate", follows_cut_save=True
    ),
    Kind.CHECKPOINT_INCOMPLETE: Traits(
        "A checkpoint was never finished", "job", "investigate", follows_cut_save=True
    ),
    Kind.CHECKPOINT_CONFLICT: Traits("Several ranks write one file", "rank", "fix the script"),
    Kind.CHECKPOINT_DISAGREEMENT: Traits("Ranks use different checkpoints", "rank", "fix the script"),
    Kind.CHECKPOINT_IGNORED: Traits("A restart did not resume", "job", "fix the script"),
    Kind.GPU_DEGRADED: Traits(
        "A GPU is braked, has lost links, or its driver is silent",
        "node",
        "investigate",
        tied_to_node=True,
        fault_of="node",
    ),
    Kind.PORT_DEGRADED: Traits(
        "A network port has gone down or slowed", "node", "investigate", tied_to_node=True, fault_of="network"
    ),
    Kind.MEMORY_GROWING: Traits(
        "A rank's memory grows from step to step", "rank", "fix the script", takes_turns=True
    ),
    Kind.MEMORY_RUNNING_OUT: Traits(
        "A host's memory is about to run out", "node", "investigate", tied_to_node=True
    ),
    Kind.DISK_RUNNING_OUT: Traits(
        "A disk or /dev/shm is about to be full", "node", "investigate", tied_to_node=True, fault_of="storage"
    ),
    Kind.STORAGE_SILENT: Traits(
        "The checkpoints' file system does not answer",
        "node",
        "investigate",
        tied_to_node=True,
        fault_of="storage",
    ),
    Kind.STRAGGLER: Traits("A slow rank holds the others back", "rank", "investigate", may_pass=True),
    Kind.SLOWDOWN: Traits(
        "Steps lose time on every rank, or on one after another",
        "job",
        "investigate",
        may_pass=True,
        minor=True,
    ),
    Kind.STEPS_SKIPPED: Traits("GradScaler skips every step", "job", "fix the script"),
    Kind.NO_GRADIENT_SYNC: Traits(
        "Steps are made without a gradient sync", "rank", "fix the script", may_be_routine=True, may_pass=True
    ),
    Kind.NOT_FINITE: Traits("Training goes on with NaN or infinity", "rank", "fix the script", may_pass=True),
    Kind.LEARNING_RATES_DIFFER: Traits(
        "The ranks of one model use different learning rates", "rank", "fix the script", may_pass=True
    ),
    Kind.REPLICAS_DRIFT: Traits("Replicas hold different weights", "rank", "fix the script", may_pass=True),
    Kind.SAME_BATCHES: Traits(
        "Data-parallel ranks train on the same batches", "job", "fix the script", may_pass=True
    ),
    Kind.WEIGHTS_UNCHANGED: Traits("Steps change no weight", "job", "fix the script", may_pass=True),
    Kind.LOSS_JUMPED: Traits("The loss is far higher after a resume", "job", "fix the script"),
    Kind.INCONCLUSIVE: Traits("The files show no trouble, which proves nothing", "job", "investigate"),
    Kind.RULE_FAILED: Traits("One of elasticboard's rules raised an exception", "job", "none", minor=True),
}

_UNKNOWN = Traits("A kind from a later version", "job", "investigate")
_BY_NAME = {kind.value: traits for kind, traits in TRAITS.items()}


def traits_of(kind: str) -> Traits:
    """Returns a kind's traits, or neutral ones for a kind that this version does not know."""
    return _BY_NAME.get(kind, _UNKNOWN)
