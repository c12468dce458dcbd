"""Which line the samples of the stack may blame for a slow-down."""

import pytest

from agent_plugin.monitor.messages import TimedStep, Untimed
from agent_plugin.monitor.timing.cpu_waits import CpuUse
from agent_plugin.monitor.timing.lines import grown_line
from agent_plugin.monitor.timing.stretch import Lines, Stretch

LOG, FETCH = ("/train.py", 9, "main"), ("/train.py", 3, "fetch")


def stretch(log, fetch, running, delayed):
    """Steps of 15 ms in the passes and a gap with two lines. The arguments are milliseconds of a step."""
    seconds = [fetch / 1e3, 0.005, 0.01, 0, 0, 0, 0, log / 1e3]
    step, length = TimedStep(1, 1.0, seconds, 1, 8, False, False, False, Untimed(0, 0, 0, 0)), sum(seconds)
    cpu = CpuUse(running / 1e3 / length, delayed / 1e3 / length, 0, 0)
    return Stretch.of([step], cpu, Lines({("other", LOG): int(100 * log), ("data", FETCH): int(100 * fetch)}))


@pytest.mark.parametrize(
    ("running", "delayed", "place"),
    [(3.5, 1.0, None), (3.5, 0.0, FETCH), (1.5, 1.0, FETCH)],
    ids=["new work on busy CPUs", "new work on idle ones", "a new wait"],
)
def test_a_line_is_not_blamed_for_what_late_samples_can_have_added(running, delayed, place):
    past, recent = stretch(1.5, 0.5, 1.5, 0.1), stretch(2.2, 1.8, running, delayed)
    line = grown_line(past, recent, "between", on_gpu=False)
    assert (line and line.place) == place
