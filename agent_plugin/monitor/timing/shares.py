"""Sums up a rank's latest steps, so that the diagnosis can compare it with other ranks."""

from agent_plugin.monitor.timing.slowdown import DRIFT_CROWDED, SCALES
from agent_plugin.monitor.timing.stretch import MOST_SHARED_DELAY, Column, Stretch
from elasticboard.events.timing import PARTS, StepTiming

LUCK_ERRORS = 6.0  # standard errors; many, since there are many ranks and their peers have luck too
CORES_DIFFER = 0.25  # by which the same work may take longer on another core of an idle machine
WAITS_OF_TURNS = 0.6  # of a rank's own turn, that its waits must last to be for the turns of others


def _explained(stretch: Stretch, seconds: float, on_gpu: bool) -> float:
    """Returns how many of these seconds a busy machine or a slow core can have added."""
    drift = DRIFT_CROWDED if stretch.is_crowded else 0.0 if on_gpu else CORES_DIFFER
    running = max(stretch.running, stretch.cpu.helper_running * stretch.mean("step"))
    return stretch.delay + min(seconds, running) * drift / (1 + drift)


def _steady_collections(blocks: list[Stretch], whole: Stretch) -> float:
    """Returns the seconds of a step for which the garbage collector has had a CPU in most of the blocks."""
    seconds = min(whole.mean("gc"), sorted(block.mean("gc") for block in blocks)[1])  # one may have none
    # The collector never sleeps, so it waits for a CPU no more than the thread's other work does.
    cpu = whole.cpu
    return seconds * cpu.running / (cpu.running + cpu.delayed) if cpu.delayed else seconds


def _at_least(blocks: list[Stretch], whole: Stretch, column: Column, on_gpu: bool) -> float:
    if column == "gc":
        return _steady_collections(blocks, whole)
    seconds = min(block.mean(column) for block in blocks)
    if column in ("forward", "backward") or whole.batches_vary:
        # These follow the batch, so a rank can have bad luck for a while. Few steps understate the spread.
        errors = LUCK_ERRORS * (1 + LUCK_ERRORS / whole.count)
        seconds = min(seconds, whole.mean(column) - errors * whole.error(column))
    return max(0.0, seconds - _explained(whole, seconds, on_gpu))


def _lump(stretch: Stretch, column: Column, seconds: float) -> float:
    """Returns what `seconds` a step come to in those steps that have any, by the variance."""
    return seconds + stretch.variance(column) / seconds if seconds > 0 else 0.0


def _idle(stretch: Stretch) -> float:
    return stretch.mean("waiting") - stretch.shortest("waiting")


def _uneven(blocks: list[Stretch], whole: Stretch, on_gpu: bool) -> float:
    """Returns the seconds that a step spends between passes beyond the least, if ranks take turns at that."""
    if whole.batches_vary or whole.variance("compute") > whole.variance("between") / 4:
        return 0.0
    least = whole.shortest("between")
    seconds = sorted(block.mean("between") - least for block in blocks)[1]  # it may miss its turn in one
    lump = _lump(whole, "between", seconds)
    if lump < max(SCALES[0].growth * whole.mean("step"), 1.5 * seconds):
        return 0.0
    if _lump(whole, "waiting", _idle(whole)) < WAITS_OF_TURNS * lump:  # all ranks do it in the same steps
        return 0.0
    return max(0.0, seconds - _explained(whole, seconds, on_gpu))


def summary(blocks: list[Stretch], on_gpu: bool) -> StepTiming:
    whole = Stretch.joined(blocks)

    def share(seconds: float) -> float:
        return round(seconds / whole.mean("step"), 3)

    return StepTiming(
        seconds=round(whole.mean("step"), 5),
        shares=tuple(share(whole.mean(part)) for part in PARTS),
        at_least=tuple(share(_at_least(blocks, whole, part, on_gpu)) for part in PARTS),
        loader=share(_at_least(blocks, whole, "loader", on_gpu)),
        uneven=share(_uneven(blocks, whole, on_gpu)),
        loader_mean=share(whole.mean("loader")),
        idle=share(_idle(whole)),
        collecting=share(_lump(whole, "gc", whole.mean("gc"))),
        delayed=round(min(whole.cpu.delayed, MOST_SHARED_DELAY), 3),
        input_size=round(whole.mean("size")),
    )
