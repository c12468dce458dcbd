"""Where a rank's steps have spent their time lately, and how that compares with its own past."""

from typing import Literal, get_args

from elasticboard.events.base import Value
from elasticboard.events.stacks import Frame

# The parts of a step that are compared. "between" is data and other together, since only a DataLoader
# marks the turn from one to the other. Steps with a save are left out.
Part = Literal["between", "forward", "backward", "optimizer", "gc", "waiting"]
PARTS: tuple[Part, ...] = get_args(Part)
OWN_WORK = PARTS[:-1]


class LineTime(Value, frozen=True):
    """The time that a step spends at one line of the user's, by samples of the stack."""

    phase: str
    frame: Frame
    seconds: float  # a step
    before: float = 0.0  # the same before a slow-down


class Slowdown(Value, frozen=True):
    """A rank's steps have taken longer than they used to, for some time. Times are in seconds a step."""

    since_step: int  # by the rank's own count
    lasted: float  # seconds since then
    before: float
    now: float
    # The part that has grown most, of those that the rank spends on its own work, or else "waiting".
    # "compute" is forward and backward together. With "batches", the model's inputs have grown too.
    part: Part | Literal["compute", "batches"]
    phase: str  # the same, except that "between" is "data" or "other"
    growth: float  # of that part
    # The growth that a busy machine cannot explain, in each of a few stretches of time, oldest first.
    proven: tuple[float, ...]
    when_slow: float  # the growth in those steps that have any; more than `growth` if that is only some
    waiting: float  # the growth of the time that it waits for other ranks
    rising: bool = False  # it gets slower still
    line: LineTime | None = None  # that has grown most


class StepTiming(Value, frozen=True):
    """A rank's latest steps. Shares are of the step time, and those in a tuple follow the order of PARTS."""

    seconds: float = 0.0  # a step; 0 until there are enough steps for the shares
    shares: tuple[float, ...] = ()
    at_least: tuple[float, ...] = ()  # all the time, and without what chance or a busy machine may explain
    loader: float = 0.0  # the same for the time that it waits for a DataLoader
    # The same for what only some steps spend between passes, if it waits as long in others.
    uneven: float = 0.0
    loader_mean: float = 0.0  # the share that it waits for a DataLoader, as measured
    idle: float = 0.0  # the share that it waits beyond its shortest wait, so not for the transfer itself
    delayed: float = 0.0  # the share that it waits for a CPU, as far as that compares between ranks
    input_size: int = 0  # elements in the tensors that its model gets in a step
    in_pipeline: bool = False  # it sends or receives, so its work may rightly differ from other ranks'
    lines: tuple[LineTime, ...] = ()  # the longest; only for the slowest and the quickest rank of a node
    slower: Slowdown | None = None
    for_node: bool = False  # in a very large job: the other ranks of its node are alike, and have no timing
    collecting: float = 0.0  # the share of garbage collection in those steps that have any
