"""Follows one rank's loss: since when it has not been finite, and its level at a save and after a load."""

import threading
from collections import deque
from math import isfinite
from statistics import median

from agent_plugin.monitor.measuring.samples import Sample
from agent_plugin.probe.fingerprints.streak import BadStreak
from elasticboard.events import LossAfterLoad, LossLevel

BEFORE_SAVE = 20  # steps behind the level at a save
AFTER_LOAD = 9  # and behind that after a load; with more, a model that relearns quickly would hide its jump
FEWEST = 3  # steps behind any level
AFTER_LOAD_WITHIN = 6.0  # seconds of slow steps, after which the fewest will do
KEPT = 256  # losses; those after a save or a load may arrive before the news of it
EXPLODED = 1_000.0  # times the largest of the first losses
VANISHED = 0.001  # the same


def _level(values: list[float]) -> LossLevel:
    middle = median(values)
    return LossLevel(len(values), middle, max(values), median(abs(value - middle) for value in values))


class Losses:
    """Is given every loss of one rank, in order."""

    def __init__(self) -> None:
        self.step = 0  # of the latest loss
        self._streak = BadStreak()
        self._exploded = False
        self._recent: deque[Sample] = deque(maxlen=KEPT)  # finite ones
        self._first: list[float] = []
        self._loaded_at: int | None = None  # the step of a load whose level is still to be told
        self._telling = threading.Lock()  # losses and loads come on different threads

    @property
    def bad_from(self) -> int:
        """The step from which each has had a loss that is not finite, or 0."""
        return self._streak.since

    @property
    def exploded(self) -> bool:
        """Whether the last finite loss before that was vast."""
        return self._exploded and bool(self.bad_from)

    @property
    def is_far_from_zero(self) -> bool:
        """Whether the latest loss leaves something to learn."""
        return bool(self._recent) and abs(self._recent[-1].value) > VANISHED * max(self._first, default=0.0)

    def check(self, step: int, loss: float) -> None:
        """Takes any of a step's losses."""
        self.step = max(self.step, step)
        self._streak.add(step, loss)
        if self.bad_from == step and self._recent:
            self._exploded = abs(self._recent[-1].value) > EXPLODED * max(self._first) > 0

    def add(self, loss: Sample) -> None:
        """Takes a step's first loss."""
        self.check(loss.step, loss.value)
        if isfinite(loss.value):
            self._recent.append(loss)
            if len(self._first) < FEWEST:
                self._first.append(abs(loss.value))

    def level_at(self, step: int) -> LossLevel | None:
        """Returns the level of the steps up to that one, if there are enough."""
        values = [loss.value for loss in list(self._recent) if loss.step <= step][-BEFORE_SAVE:]
        return _level(values) if len(values) >= FEWEST and not self.bad_from else None

    def note_load(self, step: int) -> None:
        with self._telling:
            self._loaded_at = step

    def after_load(self, rank: int, round: int) -> list[LossAfterLoad]:
        """Returns the event for the latest load, once and as soon as enough steps have followed it."""
        with self._telling:
            if (step := self._loaded_at) is None:
                return []
            losses = [loss for loss in list(self._recent) if loss.step > step][:AFTER_LOAD]
            is_slow = bool(losses) and losses[-1].time - losses[0].time >= AFTER_LOAD_WITHIN
            if len(losses) < (FEWEST if is_slow else AFTER_LOAD):
                return []
            self._loaded_at = None
        return [LossAfterLoad(rank, step, _level([loss.value for loss in losses]), round=round)]
