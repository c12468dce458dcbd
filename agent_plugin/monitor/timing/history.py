"""Keeps a rank's ordinary steps of this round in bounded memory, the latest ones in the most detail."""

from collections import deque
from itertools import accumulate
from statistics import median

from agent_plugin.monitor.messages import TimedStep
from agent_plugin.monitor.timing.cpu_waits import CpuUse
from agent_plugin.monitor.timing.stretch import Column, Lines, Stretch
from agent_plugin.probe.messages import PHASES

WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second one
PAUSE = 1.0  # seconds; a step that is so much longer than those before is a pause, until that is the rule
USUAL_OF = 5  # steps, by which that is judged
CHANGED_AFTER = 6  # steps in a row of another make-up, after which the old ones no longer compare
DETAILED = 64  # stretches of about half a second that are never merged
MOST_STRETCHES = 96
BLOCKS = 4  # of recent time, in each of which a thing must hold before it counts
BLOCK_STEPS = 2  # at least
PAST_SECONDS, PAST_STEPS = 1.2, 4  # at least, for a past to compare with
PAST_STARTS = 8  # that are tried for it
PAST_ERRORS = 3.0  # standard errors that are added to a candidate, so that a lucky short one is not taken


class StepHistory:
    def __init__(self) -> None:
        self.stretches: list[Stretch] = []
        self._lengths: deque[float] = deque(maxlen=USUAL_OF)
        self._make_up: tuple[int, bool] | None = None
        self._unlike = 0

    def add(self, steps: list[TimedStep], cpu: CpuUse, lines: Lines) -> bool:
        """Takes newly timed steps, and returns whether any of them was an ordinary one."""
        ordinary = [step for step in steps if self._is_ordinary(step)]
        if ordinary:
            # The samples do not say which step they are from.
            self.stretches.append(Stretch.of(ordinary, cpu, lines if ordinary == steps else Lines()))
            self._merge_old()
        return bool(ordinary)

    def _is_ordinary(self, step: TimedStep) -> bool:
        """Whether a step has no warm-up, save, compilation, pause or extra pass. It notes what is usual."""
        if step.step <= WARM_UP_STEPS or step.disturbed or step.seconds[PHASES.index("save")]:
            return False
        make_up = step.backward_passes, step.without_gradients
        self._unlike = 0 if make_up == self._make_up else self._unlike + 1
        if self._make_up is None or self._unlike >= CHANGED_AFTER:  # such as more accumulation
            self.stretches, self._make_up, self._unlike = [], make_up, 0
            self._lengths.clear()
        if self._unlike:
            return False
        length = sum(step.seconds)
        usual = median(self._lengths) if self._lengths else length
        self._lengths.append(length)
        return 0 < length < 2 * usual + PAUSE

    def _merge_old(self) -> None:
        """Joins the two neighbours that are the shortest for their age."""
        stretches = self.stretches
        if len(stretches) <= MOST_STRETCHES:
            return
        now = stretches[-1].ended

        def coarseness(at: int) -> float:
            return (stretches[at].seconds + stretches[at + 1].seconds) / (now - stretches[at].began)

        at = min(range(len(stretches) - DETAILED - 1), key=coarseness)
        stretches[at : at + 2] = [Stretch.joined(stretches[at : at + 2], with_lines=True)]

    def blocks(self, seconds: float) -> tuple[list[Stretch], int]:
        """Returns the latest BLOCKS blocks of that length, or none, and the index at which they begin."""
        blocks: list[Stretch] = []
        end, length, count = len(self.stretches), 0.0, 0
        for at in reversed(range(end)):
            length, count = length + self.stretches[at].seconds, count + self.stretches[at].count
            if length >= seconds and count >= BLOCK_STEPS:
                blocks.insert(0, Stretch.joined(self.stretches[at:end]))
                end, length, count = at, 0.0, 0
                if len(blocks) == BLOCKS:
                    return blocks, at
        return [], 0

    def quickest(self, before: int, spread: float, column: Column = "step") -> slice | None:
        """Returns the run of stretches before an index in which the steps were surely the quickest.

        `spread` is the standard deviation of one step's time in that column.
        """
        stretches = self.stretches[:before]
        counts = [0, *accumulate(stretch.count for stretch in stretches)]
        totals = [0.0, *accumulate(stretch.total(column) for stretch in stretches)]
        seconds = [0.0, *accumulate(stretch.seconds for stretch in stretches)]
        runs = [
            ((totals[end] - totals[start]) / count + PAST_ERRORS * spread / count**0.5, start, end)
            for start in range(0, before, max(1, before // PAST_STARTS))
            for end in range(start + 1, before + 1)
            if (count := counts[end] - counts[start]) >= PAST_STEPS
            if seconds[end] - seconds[start] >= PAST_SECONDS
        ]
        return slice(*min(runs)[1:]) if runs else None
