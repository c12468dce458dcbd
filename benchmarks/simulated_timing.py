"""What the pulses of a healthy simulated job say of its timed steps, as the monitor's own code sums it up."""

import random
from functools import cache

from agent_plugin.monitor.timing.lines import MOST_LINES, Line
from agent_plugin.monitor.timing.summary import Summary, is_told_briefly, timings_for_pulse
from agent_plugin.probe.frames import Place
from elasticboard import events as ev
from elasticboard.events.timing import StepTiming

SHARES = (0.009, 0.21, 0.405, 0.025, 0.001, 0.35)  # of a step, in the order of PARTS


def _frame(place: Place) -> ev.Frame:
    return ev.Frame(*place, user=True, source="hidden = hidden + self.attention(self.norm(hidden), mask)")


def _summary(rank: int, step_time: float) -> Summary:
    chance = random.Random(rank)
    shares = tuple(round(share * chance.uniform(0.98, 1.02), 3) for share in SHARES)
    timing = StepTiming(
        seconds=round(step_time * chance.uniform(0.999, 1.001), 5),
        shares=shares,
        at_least=tuple(round(0.9 * share, 3) for share in shares),
        loader=0.004,
        loader_mean=0.005,
        idle=0.012,
        input_size=32_768,
    )
    places = (("/home/me/project/model.py", 100 + number, "forward") for number in range(MOST_LINES))
    return Summary(timing, [Line("forward", place, 0.03 * step_time) for place in places], None)


@cache
def timings(ranks: range, world_size: int, step_time: float) -> dict[int, StepTiming]:
    """Returns the timings of a node's ranks."""
    summaries = {rank: _summary(rank, step_time) for rank in ranks}
    return timings_for_pulse(summaries, _frame, is_told_briefly(ranks, world_size))
