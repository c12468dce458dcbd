"""What shows a silent fault: fingerprints of weights and batches, and the loss around a checkpoint."""

from typing import Literal

from elasticboard.events.base import Event, Value
from elasticboard.events.stacks import Frame

NOT_FINITE = "!"  # in `Fingerprint.parts`

# How a step's gradients reach the other replicas. "reduced": DDP averages them. "paused": DDP is under
# `no_sync`. "bypassed": the forward pass has gone round DDP. "own": by the script's own means, or not at all.
Sync = Literal["reduced", "paused", "bypassed", "own"]


class Fingerprint(Value, frozen=True):
    """The state of some ranks' training as a backward pass began. Steps are those of the process."""

    ranks: tuple[int, ...] = ()  # those of one node that agree in everything but `batches`
    # Where in training it was taken. Only fingerprints that agree in both are compared.
    reductions: int = 0  # backward passes that DDP has reduced
    local_steps: int = 0  # steps since the last of those
    step: int = 0  # steps that had been made
    seconds: float = 0.0  # since the first fingerprint
    # Two numbers that are equal on ranks that belong together, and 0 where those are not known.
    team: int = 0  # the ranks of one DDP or FSDP model, which should have one learning rate
    replicas: int = 0  # the ranks that should hold the same weights
    sync: Sync = "reduced"
    unreduced_steps: int = 0  # in all, for which DDP has not reduced the gradients
    averaged: bool = False  # local SGD: the weights have changed between steps, or there is an averager
    weights: float = 0.0  # about 1 in size, and close for close weights
    parts: str = ""  # a letter for each part of the model, or NOT_FINITE; may be empty without `replicas`
    rates: tuple[float, ...] = ()  # the learning rate of each parameter group
    batches: tuple[int, ...] = ()  # a checksum of each rank's inputs; 0 where they are not seen
    noise: bool = False  # the inputs are freshly drawn random numbers
    # For how long the weights have not changed at all, and why, if that is known.
    still_steps: int = 0
    still_seconds: float = 0.0
    has_changed: bool = True  # at some time since the first fingerprint
    no_gradients: bool = False  # the optimizers' parameters had none at their latest steps
    zero_gradients: bool = False  # a sample of their gradients was all zero, although the loss is not
    # The rest is set only while something is not finite. Each is 0 where it does not apply.
    finite_at: int = 0  # the latest step after which the weights were seen to be finite
    bad_gradient_from: int = 0  # the step from which the rank's own gradient has not been finite
    bad_loss_from: int = 0  # the same for its loss
    loss_exploded: bool = False  # it had grown by orders of magnitude before that

    @property
    def position(self) -> tuple[int, int]:
        return self.reductions, self.local_steps

    @property
    def is_finite(self) -> bool:
        return NOT_FINITE not in self.parts


class ModelSeen(Event, frozen=True):
    """Names what the fingerprints of a model stand for. The first of the ranks that share it logs this."""

    rank: int
    team: int = 0  # as in `Fingerprint`
    parts: tuple[str, ...] = ()  # the parameters behind each letter
    unreduced: tuple[str, ...] = ()  # the first few trained parameters whose gradients DDP does not average
    sharded: bool = False
    group_sizes: tuple[int, ...] = ()  # of the rank's other process groups, and its mesh's inner dimensions
    forward: Frame | None = None
    backward: Frame | None = None
    plateau: Frame | None = None  # the call of ReduceLROnPlateau's `step`

    def describe(self) -> str:
        return f"Rank {self.rank} takes fingerprints of its model in {len(self.parts)} parts"


class LossLevel(Value, frozen=True):
    """A rank's loss over some steps."""

    steps: int
    median: float
    highest: float
    spread: float  # the median distance from the median


class LossAfterLoad(Event, frozen=True):
    """Rank 0 has made its first steps after it loaded files."""

    rank: int
    step: int  # the steps that it had made before the load
    loss: LossLevel

    def describe(self) -> str:
        return f"In the {self.loss.steps} steps after the load, the loss was about {self.loss.median:.4g}"


class EarlierSave(Event, frozen=True):
    """Rank 0 has loaded a checkpoint that an earlier job of the same script has saved, by the same log."""

    path: str  # as it was loaded
    job: str
    step: int  # that job's
    world_size: int
    loss: LossLevel  # in the steps before the save

    def describe(self) -> str:
        return (
            f"Job {self.job} saved {self.path} at step {self.step:,}, with a loss of {self.loss.median:.4g}"
        )
