"""Defines the pulse, in which a node reports its latest state about once a second."""

from typing import Literal

from msgspec.structs import replace

from elasticboard.events.base import Record, Value
from elasticboard.events.fingerprints import Fingerprint
from elasticboard.events.health import NodeHealth
from elasticboard.events.measurements import Table
from elasticboard.events.stacks import Frame
from elasticboard.events.timing import StepTiming

KEPT_AT_LEAST_EVERY = 30.0  # seconds between the pulses of a node's history


MOVES_DATA = 100_000  # bytes a second; a logger or a progress bar stays far below it


class StepDrought(Value, frozen=True):
    """A long stretch in which a rank has issued collectives but made no step."""

    seconds: float  # since its last step or graph replay
    usual: float  # the longest time between two steps before, in seconds
    collectives: int  # issued in that time
    where: Frame | None = None  # the user's line at which it was seen most often
    loop: Frame | None = None  # the first line of the loop that it stays in, if that is the user's
    # "open": a `while` loop, or one over an endless iterator. "counted": any other `for` loop, or a `while`
    # loop that counts up to its end.
    # "training": it is in no loop but those in which it made its steps.
    loop_kind: Literal["open", "counted", "training"] = "training"
    evaluating: bool = False  # a model is in eval mode, or the whole loop runs without gradients


class RankPulse(Value, frozen=True):
    """One rank's part of a pulse."""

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
    busy_at: Frame | None = None  # where it works when it is not waiting; without `waiting`, where last seen
    cpu: float = 0.0  # cores
    memory: int = 0  # resident bytes
    output: str = ""  # the last lines, where captured; left out of the history
    skipped: int = 0  # of its steps, by GradScaler
    skipped_in_a_row: int = 0  # the latest ones
    uncounted: float = 0.0  # seconds since its set-up, once they are many and no step has been seen
    # What `waiting` rests on. "stack": where the training thread is. "queue": whether a collective is in
    # flight, which on a GPU is no proof of a wait. "gpu": how long the collectives ran on the GPU.
    waiting_by: Literal["stack", "queue", "gpu"] = "stack"
    # With "queue" and "gpu": the share of its time spent at `busy_at` with no collective in flight, in a
    # call that cannot be a wait for the GPU, such as a DataLoader's.
    host_busy: float = 0.0
    io_rate: int = 0  # bytes a second through files, pipes and sockets; measured only while it stands still
    drought: StepDrought | None = None
    timing: StepTiming | None = None  # left out of the history

    @property
    def under_way(self) -> bool:
        """Whether the script has got past its start."""
        return bool(self.step or self.completed or self.uncounted)


class TimeSpent(Value, frozen=True):
    """What a rank has done with its time in this round, in seconds by its own clock."""

    steps: int = 0
    training: float = 0.0  # seconds in steps, without saves, evaluations and unusual pauses
    saves: float = 0.0  # seconds in which a save held the training thread up
    since_step: float = 0.0  # seconds from the end of its latest step to the pulse


class Pulse(Record, frozen=True):
    ranks: tuple[RankPulse, ...] = ()
    dropped: int = 0  # observations that this writer had to give up, in all
    kept: bool = False  # part of the thinned history
    spent: TimeSpent | None = None  # by the first of the ranks that makes steps; `saves` is the most of any
    failed_ago: float | None = None  # seconds since one of the ranks first raised or died
    health: NodeHealth | None = None
    health_kept: bool = False  # the history has `health` too, which it does less often than the rest
    measured: tuple[Table, ...] = ()  # the ranks' recent measurements: see `state/measurements.py`
    measured_kept: bool = False  # the history has `measured` too, which it does at a round's end
    fingerprints: tuple[Fingerprint, ...] = ()  # the latest few; the history has them with `measured`

    def for_history(self) -> "Pulse":
        """Returns the pulse in the smaller form that the history keeps, without output and timings.

        Where none of the ranks is held up, a source line is named only by the first rank that is at it.
        """
        calm = all(rank.waiting is not None and rank.busy_at for rank in self.ranks)
        places = [rank.busy_at for rank in self.ranks]
        ranks = (
            replace(
                rank,
                output="",
                timing=None,
                busy_at=None if calm and rank.busy_at in places[:index] else rank.busy_at,
            )
            for index, rank in enumerate(self.ranks)
        )
        return replace(
            self,
            ranks=tuple(ranks),
            health=self.health if self.health_kept else None,
            measured=self.measured if self.measured_kept else (),
            fingerprints=self.fingerprints if self.measured_kept else (),
        )
