"""Samples give each line its share of a step, also a line that holds the GIL and so keeps them waiting."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest

from agent_plugin.probe.ticks import until_next_tick
from agent_plugin.probe.timing import reporting

SORTING, SLEEPING = ("train.py", 21, "<module>"), ("train.py", 22, "<module>")


def sampled_share(monkeypatch, sorts, *, close_look, uses_cpu=True):
    """Returns the share of the samples at a line that takes each of `sorts` seconds, with a sleep between."""
    spans = [span for sort, sleep in sorts for span in ((SORTING, sort), (SLEEPING, sleep))]
    ends = list(itertools.accumulate(seconds for _, seconds in spans))
    now = SimpleNamespace(time=0.0, place=SLEEPING)

    def requests(pause):
        now.time += pause
        index = next((index for index, end in enumerate(ends) if end > now.time), -1)
        now.place = spans[index][0]
        if now.place == SORTING:
            now.time = ends[index]
        return []

    monkeypatch.setattr(reporting, "monotonic", lambda: now.time)
    monkeypatch.setattr(reporting, "process_time", lambda: now.time * uses_cpu)
    monkeypatch.setattr(reporting.sampling, "stack_of", lambda _: [now.place])
    timer = SimpleNamespace(
        is_timing_a_step=True,
        collector=SimpleNamespace(total=[0.0]),
        close_look_until=ends[-1] * close_look,
        look_closely=lambda _: None,
    )
    channel, steps = SimpleNamespace(open=True, requests=requests), SimpleNamespace(thread=1)
    reporter = reporting.PhaseReporter(channel, None, steps, None, timer)
    if close_look:
        reporter.look_closely(10.0, 500)
    while now.time < ends[-1]:
        reporter.wait_for_requests(until_next_tick(now.time))
    reporter.end_close_look()
    hits = Counter()
    for sample in reporter._take_samples(0.0, ends[-1]):
        hits[sample.stack[0]] += sample.weight
    return hits[SORTING] / hits.total()


@pytest.mark.parametrize(
    ("sort", "sleep", "close_look"),
    [(0.1, 0.05, True), (0.1, 0.3, True), (0.005, 0.045, True), (2.0, 1.0, False), (0.05, 0.1, False)],
)
def test_a_line_that_holds_the_gil_gets_its_share(monkeypatch, sort, sleep, close_look):
    sorts = [(sort, sleep)] * round((10 if close_look else 150) / (sort + sleep))
    share = sampled_share(monkeypatch, sorts, close_look=close_look)
    assert share == pytest.approx(sort / (sort + sleep), abs=0.06)


def test_a_single_long_call_is_not_taken_for_a_lasting_loss(monkeypatch):
    assert sampled_share(monkeypatch, [(0, 4), (2, 4)], close_look=True) < 0.01


def test_a_process_that_is_stopped_again_and_again_blames_no_line(monkeypatch):
    assert sampled_share(monkeypatch, [(1, 1)] * 5, close_look=True, uses_cpu=False) < 0.03
