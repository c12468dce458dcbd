"""Works out how one round's workers spent their time."""

from typing import NamedTuple

from elasticboard.state.rounds import Round
from elasticboard.state.spans import Span, clipped, length


class RoundTime(NamedTuple):
    """When a round trained, and how many seconds went into steps and saves."""

    began: float  # when its first step began
    last_step: float  # when its latest step ended
    training: float  # seconds, like `saves`
    saves: float


def stall_spans(round: Round, end: float, expected: bool = False) -> list[Span]:
    """Returns when ranks waited for others. `expected` adds the waits for a save or an evaluation."""
    return [
        (stall.began.time - stall.began.waited, min(stall.ended.time, end) if stall.ended else end)
        for stall in round.stalls.values()
        if expected or not stall.began.expected
    ]


def _from_events(round: Round, first_step: float) -> RoundTime:
    """Estimates a round's time from its events, for a log whose pulses lack the workers' own timings."""
    last = max(first_step, round.last_progress)
    blocking = (save for save in round.saves() if not save.rank and save.began.api != "dcp.async_save")
    saves = [(save.ended.time - save.ended.duration, save.ended.time) for save in blocking if save.ended]
    pauses = clipped(saves + stall_spans(round, last, expected=True), first_step, last)
    return RoundTime(first_step, last, last - first_step - length(pauses), length(saves))


def round_time(round: Round) -> RoundTime:
    """Returns how a round's time was spent, by the timings of the node that has reported the most steps."""
    if "time" not in round.memo:
        round.memo["time"] = _round_time(round)
    spent: RoundTime = round.memo["time"]
    return spent


def _round_time(round: Round) -> RoundTime:
    accounts = [(pulse, pulse.spent) for pulse in round.pulses.values() if pulse.spent]
    saves = max((spent.saves for _, spent in accounts), default=0.0)
    first_step = round.first_step
    if first_step is None:
        return RoundTime(round.started, round.started, 0.0, saves)
    if not accounts:
        return _from_events(round, first_step)
    pulse, spent = max(accounts, key=lambda pair: (pair[1].steps, -pair[0].ranks[0].rank))
    steps = max(spent.steps, 1)
    step_time = spent.training / steps
    later = max(0, round.steps - steps) * step_time  # the steps that only an event reports
    last_step = min(pulse.time - spent.since_step + later, round.span[1])
    return RoundTime(first_step - step_time, max(first_step, last_step), spent.training + later, saves)
