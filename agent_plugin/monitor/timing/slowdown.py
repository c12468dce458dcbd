"""Compares a rank's latest steps with its own past.

It says only what one rank has measured. Whether that is a finding, and whose, is for the diagnosis, which
sees all ranks.
"""

from dataclasses import dataclass, replace
from statistics import median, median_low
from typing import Literal, NamedTuple

from agent_plugin.monitor.timing.history import StepHistory
from agent_plugin.monitor.timing.lines import misplaced
from agent_plugin.monitor.timing.stretch import MOST_SHARED_DELAY, Column, Stretch
from elasticboard.events.timing import OWN_WORK, Part, Slowdown


class Scale(NamedTuple):
    block_seconds: float
    growth: float  # of the step time, at least


# A large slow-down is told sooner. The longest blocks are for work that comes only every few seconds.
SCALES = (Scale(2.5, 0.07), Scale(1.0, 0.4), Scale(6.0, 0.07))
IN_EACH_BLOCK = 0.6  # of a scale's growth
LEAST_GROWTH = 0.0006  # seconds a step; less is lost among the scheduler's doings
CHANCE_ERRORS = 4.0  # standard errors by which the mean must have grown
# The same if the past is given the present's spread. Work that comes every n-th step is then new only if the
# past was long enough to have had it four times.
RARE_WORK_ERRORS = 2.0

# By how much the same work on a CPU may get slower: on an idle machine; if all passes do so together, as when
# the clock falls or a neighbour takes the memory's bandwidth; and on a busy one, whose cores are shared.
DRIFT_IDLE, DRIFT_TOGETHER, DRIFT_CROWDED = 0.1, 0.5, 1.0
DRIFT_OF_PASSES = 1.5  # times the change in a pass, by which other work on the same CPU may have changed
BUSY_HELPER = 0.5  # cores; a DataLoader's worker that uses so many may be what the step waits for
TOGETHER = 0.4  # of one pass's relative growth that the other must have, for them to have grown together
# Of a time's relative growth that the inputs must have, to be its reason. Attention outgrows them.
LARGER_BATCHES = {"step": 0.3, "between": 0.6}
STEADIER = 3.0  # times less than a whole step that the time between passes must vary, to be judged alone
MAINLY = 0.7  # of a step's growth
RISING = 0.12  # of the whole growth, by which each third of a slow-down is slower than the one before


@dataclass(frozen=True)
class Comparison:
    """Steps that are slower than those of the past."""

    stretches: list[Stretch]  # the whole history
    past_run: slice
    recent_run: slice
    past: Stretch
    recent: Stretch
    blocks: list[Stretch]  # of `recent`
    on_gpu: bool
    judged_by: Literal["step", "between"]  # the latter where whole steps vary too much to show the growth

    def growth(self, column: Column) -> float:
        return self.recent.mean(column) - self.past.mean(column)

    def _relative_growth(self, column: Column) -> float:
        before = self.past.mean(column)
        return self.growth(column) / before if before else 0.0

    @property
    def has_larger_batches(self) -> bool:
        least = LARGER_BATCHES[self.judged_by] * self._relative_growth(self.judged_by)
        return self._relative_growth("size") >= least

    @property
    def part(self) -> Part | Literal["compute", "batches"]:
        """What has grown most, as in `Slowdown`."""
        if self.has_larger_batches:
            return "batches"
        if self.judged_by == "between":
            return "between"
        part = max(OWN_WORK, key=self.growth)
        passes = sorted((self._relative_growth("forward"), self._relative_growth("backward")))
        if part in ("forward", "backward") and passes[0] >= TOGETHER * passes[1] > 0:
            return "compute"
        least = self.growth("step") * (1 - MAINLY) / 3
        has_spikes = self.growth(part) > 0 and self._when_slow(part) >= self.growth("step") / 2
        return part if self.growth(part) >= least or has_spikes else "waiting"

    def _when_slow(self, column: Column) -> float:
        """Returns the growth in the steps that have any, which follows from that of the variance."""
        growth, spread = self.growth(column), self.recent.variance(column) - self.past.variance(column)
        if column in ("forward", "backward", "compute") and self.recent.batches_vary:
            spread = 0.0  # that is the batches' doing
        return growth + max(0.0, spread) / growth if growth > 0 else 0.0

    def _new_delay(self, block: Stretch) -> float:
        """Returns the seconds of a step that waiting for a CPU can have added since the past."""
        before = median_low(stretch.cpu.delayed for stretch in self.stretches[self.past_run])
        return block.delay - min(before, block.cpu.delayed, MOST_SHARED_DELAY) * self.past.mean("step")

    def _proven(self, column: Column, block: Stretch) -> float:
        """Returns a column's growth in one block, less all that a busy machine can have added."""
        past = self.past
        growth = block.mean(column) - past.mean(column)
        crowded = block.is_crowded or self.recent.is_crowded
        if column == "waiting":  # that is passed on from threads and ranks whose delays are not known here
            delay = max(block.delay, block.cpu.network_delayed * block.mean("step"))
            return 0.0 if crowded else growth - delay - past.running * DRIFT_TOGETHER * (not self.on_gpu)
        drift = DRIFT_CROWDED if crowded else DRIFT_TOGETHER if column == "compute" else DRIFT_IDLE
        if self.on_gpu and not crowded:
            drift = 0.0
        elif column != "compute":  # the passes show how the machine's speed has changed
            other_pass = self._relative_growth("forward" if column == "backward" else "backward")
            drift = max(drift, min(DRIFT_CROWDED, DRIFT_OF_PASSES * other_pass))
        more_running = max(0.0, block.running - past.running)
        slower_cpu = min(more_running, drift * min(past.mean(column), past.running))
        if column == "between" and block.cpu.helper_running >= BUSY_HELPER:
            slower_cpu = max(slower_cpu, max(drift, DRIFT_IDLE) * past.mean("step"))
        proven = growth - self._new_delay(block) - slower_cpu
        # More time on a CPU is proof however long it has waited for one, unless it spins for others.
        own_growth = sum(map(self.growth, OWN_WORK))
        if column in ("between", "gc") and not self.on_gpu and self.growth(column) >= MAINLY * own_growth:
            proven = max(proven, min(growth, more_running - 2 * drift * past.running))
        return proven

    def _onset(self) -> int:
        """Returns the index of the stretch from which on the steps have been slower."""
        margin = min(self.growth(self.judged_by) / 2, SCALES[0].growth * self.past.mean("step"))
        limit = self.past.mean(self.judged_by) + margin
        excess, most, onset = 0.0, float("-inf"), self.recent_run.start
        for at in reversed(range(self.past_run.stop, len(self.stretches))):
            excess += self.stretches[at].total(self.judged_by) - limit * self.stretches[at].count
            if excess > most:
                most, onset = excess, at
        return int(onset)

    def _is_rising(self, column: Column, onset: int) -> bool:
        slow = self.stretches[onset:]
        third = len(slow) // 3
        if not third:
            return False
        thirds = [Stretch.joined(run) for run in (slow[:third], slow[third:-third], slow[-third:])]
        # A machine that gets busier and busier is no sign that the script's work grows.
        first, second, last = (item.mean(column) - item.cpu.delayed * item.mean("step") for item in thirds)
        least = max(RISING * (last - self.past.mean(column)), 2 * thirds[-1].error(column))
        return second - first > least and last - second > least

    def with_lines(self) -> tuple[Stretch, Stretch]:
        """Returns the past and the recent steps with their samples. The past has all before the onset."""
        earlier = Stretch.joined(self.stretches[: self._onset()], with_lines=True)
        recent = Stretch.joined(self.stretches[self.recent_run], with_lines=True)
        return replace(self.past, lines=earlier.lines), recent

    def describe(self) -> Slowdown:
        """Returns the facts for a pulse, but for the line."""
        part, onset = self.part, self._onset()
        column: Column = "step" if part == "batches" else part
        rising = self._is_rising(column, onset)
        latest = Stretch.joined(
            self.blocks[-1:] if rising else self.blocks[1:]
        )  # the first may hold the onset
        phase: str = part
        if part == "between":
            # Without a DataLoader, the time for data comes from samples.
            is_sure = self.recent.mean("loader") or self.growth("data") >= misplaced(self.past, self.recent)
            phase = "data" if is_sure and self.growth("data") >= self.growth("between") / 2 else "other"
        # Judged by a part, the past's steps may have been shorter or longer by luck.
        before = latest.mean("step") - latest.mean(self.judged_by) + self.past.mean(self.judged_by)
        return Slowdown(
            since_step=self.stretches[onset].first_step,
            lasted=round(self.recent.ended - self.stretches[onset].began, 1),
            before=round(before, 5),
            now=round(latest.mean("step"), 5),
            part=part,
            phase=phase,
            growth=round(latest.mean(column) - self.past.mean(column), 5),
            proven=tuple(round(max(0.0, self._proven(column, block)), 5) for block in self.blocks),
            when_slow=round(self._when_slow(column), 5),
            waiting=round(latest.mean("waiting") - self.past.mean("waiting"), 5),
            rising=rising,
        )


def step_spread(blocks: list[Stretch], column: Column = "step") -> float:
    """Returns the standard deviation of a step's time, without the change from one block to the next."""
    return float(median(block.variance(column) for block in blocks) ** 0.5)


def compare(history: StepHistory, on_gpu: bool) -> Comparison | None:
    """Returns the comparison with the past, if the steps have been slower in each of the latest blocks.

    Batches of varying length can drown a loss in the whole step's time, but not in that between the passes.
    """
    by_steps = _compare(history, on_gpu, "step")
    if by_steps and not by_steps.has_larger_batches:
        return by_steps
    by_part = _compare(history, on_gpu, "between")
    return by_part if by_part and _is_drowned_loss(by_part) else by_steps


def _is_drowned_loss(comparison: Comparison) -> bool:
    """Whether the growth between passes is not due to the batches, and only noise hides it in the step."""
    blocks, past, recent = comparison.blocks, comparison.past, comparison.recent
    spread = step_spread(blocks)
    chance = CHANCE_ERRORS * spread * (1 / past.count + 1 / recent.count) ** 0.5
    may_cost_time = comparison.growth("step") + chance >= comparison.growth("between")
    is_steadier = STEADIER * step_spread(blocks, "between") <= spread
    return may_cost_time and is_steadier and not comparison.has_larger_batches


def _compare(history: StepHistory, on_gpu: bool, column: Literal["step", "between"]) -> Comparison | None:
    """Returns the comparison if that column has grown by a share of the step, and by more than chance."""
    quickest_ever = min(stretch.mean(column) for stretch in history.stretches)
    quickest_step = min(stretch.mean("step") for stretch in history.stretches)
    for scale in SCALES:
        blocks, start = history.blocks(scale.block_seconds)
        least = min((block.mean(column) for block in blocks), default=0.0)
        if least < quickest_ever + IN_EACH_BLOCK * scale.growth * quickest_step:
            continue
        spread = step_spread(blocks, column)
        if not (run := history.quickest(start, spread, column)):
            continue
        past, recent = Stretch.joined(history.stretches[run]), Stretch.joined(blocks)
        before, growth = past.mean(column), scale.growth * past.mean("step")
        needed = max(
            LEAST_GROWTH,
            growth,
            CHANCE_ERRORS * (past.error(column) ** 2 + spread**2 / recent.count) ** 0.5,
            RARE_WORK_ERRORS * spread / past.count**0.5,
        )
        if recent.mean(column) - before >= needed and least - before >= IN_EACH_BLOCK * growth:
            return Comparison(
                history.stretches, run, slice(start, None), past, recent, blocks, on_gpu, column
            )
    return None
