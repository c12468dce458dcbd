"""Splits the time between steps into training and the rest."""

from collections import deque

WINDOW = 50  # steps from which a step's usual length is judged
LONG_SHARE = 0.1  # of the steps; pauses that come more often than this are part of training
PAUSE_FACTOR = 1.5  # times a long step, plus PAUSE_MARGIN, before a gap counts as a pause
PAUSE_MARGIN = 0.05  # seconds; less is the scheduler's doing
ROUTINE_EVAL = 0.9  # of the steps; a model that is put into eval mode so often is part of training
JUDGE_EVERY = 8  # steps


class StepTimes:
    """The gap between two steps, less its saves, is training unless it has an evaluation or is very long.

    Of such a gap, only a usual step's length is training. So is that much of the time before the first step.
    """

    def __init__(self) -> None:
        self.first_step = self.last_step = 0.0  # when they ended, by the monotonic clock
        self.saves = 0.0  # seconds for which the training thread was inside saves that have ended
        self._measured = 0.0  # seconds in gaps that were all training
        self._estimated = 0.0  # seconds of training in the other gaps
        self._recent: deque[float] = deque(maxlen=WINDOW)  # gaps with no evaluation, less their saves
        self._usual = 0.0
        self._longest = float("inf")  # of a gap that is no pause
        self._gaps = 0
        self._saves_at_last_step = 0.0
        self._evaluated = False  # since the last step
        self._with_eval: deque[bool] = deque(maxlen=WINDOW)  # the same for the recent gaps
        self.background_save_ended = 0.0
        self.had_evaluation = False  # the latest gap

    @property
    def training(self) -> float:
        """The seconds spent in training so far."""
        return self._measured + self._estimated + self._usual

    @property
    def evaluating(self) -> bool:
        """Whether a model has been put into eval mode since the last step, which most steps do not do."""
        return self._evaluated and sum(self._with_eval) < ROUTINE_EVAL * len(self._with_eval)

    def note_evaluation(self) -> None:
        self._evaluated = True

    def add_save(self, began: float, seconds: float) -> None:
        self.saves += seconds
        if began < self.last_step:  # it is known only after its gap has been judged
            self._saves_at_last_step += seconds

    def is_paused(self, now: float) -> bool:
        return self.evaluating or now - self.last_step > self._longest

    def add(self, now: float) -> None:
        """Takes the time at which a step has ended."""
        gap = max(0.0, now - self.last_step - (self.saves - self._saves_at_last_step))
        evaluating = self.had_evaluation = self.evaluating
        if not self.last_step:
            self.first_step = now
        elif evaluating or gap > self._longest:
            self._estimated += min(gap, self._usual)
            if not evaluating:  # a pause in which a save ends has been a wait for that
                self.saves += max(0.0, min(gap - self._usual, self.background_save_ended - self.last_step))
        else:
            self._measured += gap
        if self.last_step:
            self._with_eval.append(self._evaluated)
            if not evaluating:
                self._judge(gap)
        self.last_step, self._saves_at_last_step, self._evaluated = now, self.saves, False

    def _judge(self, gap: float) -> None:
        self._recent.append(gap)
        self._gaps += 1
        if self._gaps < 2 * JUDGE_EVERY or self._gaps % JUDGE_EVERY == 0 or gap > self._longest:
            ordered = sorted(self._recent)
            long = ordered[int((1 - LONG_SHARE) * (len(ordered) - 1))]
            self._longest = PAUSE_FACTOR * long + PAUSE_MARGIN
            usual = [length for length in ordered if length <= self._longest]
            self._usual = sum(usual) / len(usual)
