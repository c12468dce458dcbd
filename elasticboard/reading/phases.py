"""Gathers the measurements of a step's phases into one row for each rank and step."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from elasticboard.reading.curves import Measured

PREFIX = "phase/"
PHASES = ("data", "forward", "backward", "waiting", "optimizer", "gc", "save", "other")


class StepPhases(NamedTuple):
    """A rank's mean seconds a step in each phase, over the steps since its last row."""

    time: float
    round: int
    rank: int
    step: int  # the job's own; the last of those steps
    steps: int  # how many they are
    seconds: tuple[float, ...]  # in the order of PHASES


def step_phases(values: Iterable[Measured]) -> list[StepPhases]:
    """Returns the rows by round, step and rank. The values are those of `Moment.measured(ranks, PREFIX)`."""
    found: defaultdict[tuple[int, int, int], dict[str, Measured]] = defaultdict(dict)
    for item in values:
        found[item.round, item.step, item.rank][item.name.removeprefix(PREFIX)] = item
    rows = []
    last_steps: dict[tuple[int, int], int] = {}
    for (round, step, rank), by_phase in sorted(found.items(), key=lambda pair: pair[0]):
        if by_phase.keys() >= set(PHASES):  # a script may give `eb.log` a name with the same prefix
            steps = step - last_steps.get((round, rank), step - 1)
            last_steps[round, rank] = step
            seconds = tuple(by_phase[phase].value for phase in PHASES)
            rows.append(StepPhases(by_phase["data"].time, round, rank, step, steps, seconds))
    return rows
