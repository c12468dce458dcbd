"""Turns a step's marks into the seconds of each phase, and gives each sample of the stack its phase."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ..frames import Place, is_ours
from ..messages import PHASES, Phase, TimedStep
from .timer import MarkedStep, Stage

GAP_SAMPLES = 48  # behind the split of a gap; about 20 s of ticks


class Sample(NamedTuple):
    time: float
    stack: Sequence[Place]  # innermost first
    after_collection: bool  # it had to wait for the garbage collector, so it shows what set that off
    weight: int = 1  # the samples that it stands for, itself included


def is_before(stack: Sequence[Place], forward: Sequence[Place]) -> bool:
    """Whether a stack is at a line of the training loop that lies above the call of the model."""
    forward = [place for place in forward if not is_ours(place[0])]
    for own, other in zip(reversed(stack), reversed(forward), strict=False):
        if own != other:
            # Another function from the same line is an argument, as in `train(next(batches))`.
            return (own[0], own[2]) != (other[0], other[2]) or own[1] < other[1]
    return True


class GapSplit:
    """Tells data from the rest where no DataLoader does, in the gap before a forward pass.

    The gap begins with the end of the loop's body, such as logging, and goes on with the loop's top, which
    gets the next batch. No call marks the turn, so it is estimated from where in the gap samples have fallen.
    """

    def __init__(self) -> None:
        self._samples: deque[tuple[float, bool]] = deque(maxlen=GAP_SAMPLES)
        self.turn = 0.0  # seconds into the gap

    def add(self, seconds_into_gap: float, is_data: bool) -> None:
        self._samples.append((seconds_into_gap, is_data))
        offsets = sorted(offset for offset, _ in self._samples)
        before_turn = sum(not is_data for _, is_data in self._samples)
        if before_turn == len(offsets):
            self.turn = float("inf")
        else:
            self.turn = (offsets[before_turn - 1] + offsets[before_turn]) / 2 if before_turn else 0.0


def _phases(step: MarkedStep) -> list[Phase | None]:
    """Returns the phase of each stretch between two marks. None stands for a gap that has to be split."""
    phases: list[Phase | None] = []
    upcoming: Stage = "gap"  # the next stage of those that tell what came before
    for stage, *_ in reversed(step.marks[:-1]):
        if stage == "gap":
            phases.append(None if upcoming == "forward" else "other")
        elif stage == "loaded":  # a model that is no module shows only by its backward pass
            phases.append("forward" if upcoming == "backward" else "data")
        else:
            phases.append(stage)
        if stage not in ("waiting", "optimizer"):
            upcoming = stage
    return phases[::-1]


class Splitter:
    def __init__(self) -> None:
        self._gap = GapSplit()

    def place_samples(
        self, step: MarkedStep, samples: list[Sample], forward_stack: Sequence[Place]
    ) -> list[Phase]:
        """Returns the phase of each of the samples that were taken during a step, and learns from them."""
        if not samples:
            return []
        phases = _phases(step)
        times = [mark[1] for mark in step.marks]
        sampled: list[Phase] = []
        for sample in samples:
            index = min(bisect_right(times, sample.time), len(phases)) - 1
            phase = phases[index]
            if sample.after_collection:
                phase = "gc"
            elif phase is None:
                phase = "data" if is_before(sample.stack, forward_stack) else "other"
                self._gap.add(sample.time - times[index], phase == "data")
            sampled.append(phase)
        return sampled

    def split(self, step: MarkedStep) -> TimedStep:
        earlier, began = step.earlier, step.began
        return {
            "step": began.step + 1,
            "ended": step.marks[-1][1],
            "seconds": self._seconds(step),
            "backward_passes": step.backward_passes,
            "input_size": step.input_size,
            "has_loader": any(mark[0] == "data" for mark in step.marks),
            "without_gradients": step.without_gradients,
            "disturbed": step.is_disturbed,
            "untimed": (
                began.step - earlier.step,
                round(began.time - earlier.time, 6),
                round(began.training - earlier.training, 6),
                round(began.saves - earlier.saves, 6),
            ),
        }

    def _seconds(self, step: MarkedStep) -> list[float]:
        seconds = dict.fromkeys(PHASES, 0.0)
        clock = step.gpu_seconds or [mark[1] for mark in step.marks]
        for phase, (first, second), (began, ended) in zip(
            _phases(step), pairwise(step.marks), pairwise(clock), strict=True
        ):
            left = max(0.0, ended - began)
            saving = min(left, max(0.0, second[2] - first[2]))
            collecting = min(left - saving, max(0.0, second[3] - first[3])) if first[3] >= 0 else 0.0
            left -= saving + collecting
            seconds["save"] += saving
            seconds["gc"] += collecting
            if phase:
                seconds[phase] += left
            else:  # a GPU that runs out of work does so at the end of the host's gap
                data = min(left, max(0.0, second[1] - first[1] - saving - collecting - self._gap.turn))
                seconds["data"] += data
                seconds["other"] += left - data
        return [round(seconds[phase], 6) for phase in PHASES]
