"""The share of its time for which a rank waits: by its stack, by its queue, and by the GPU's own times."""

import itertools
import random

import pytest

from agent_plugin.monitor.gpu_share import Timed
from agent_plugin.monitor.pace import Pace
from agent_plugin.monitor.tick import Tick

FETCH, LOG = ("/train.py", 3, "fetch"), ("/train.py", 9, "log")


def share(*samples, **fields):
    """Returns the share of a rank whose ticks go round these (fields, thread's state)."""
    pace = Pace(0.0)
    for count, (own, state) in zip(range(1, 101), itertools.cycle(samples)):
        pace.add(Tick(step=count, importing=False, **fields, **own), count / 4, state)
    return pace.share_waiting(25.1)


@pytest.mark.parametrize(
    ("fields", "state", "waiting"),
    [
        ({"waiting": True}, "", 1),
        ({"in_flight": True}, "idle", 1),  # such as `work.wait()`
        ({"in_flight": True}, "running", 0),
        ({"in_flight": True}, "host", 0),
        ({"in_flight": True, "host_call": "loader"}, "", 0),
        ({}, "idle", 0),
    ],
)
def test_on_gloo_an_idle_thread_waits_while_a_collective_is_pending(fields, state, waiting):
    found = share((fields, state))
    assert (found.waiting, found.waiting_by) == (waiting, "stack")


def test_a_rank_that_is_out_of_inputs_does_not_wait_for_a_straggler():
    works, joined = ({}, "running"), ({"waiting": True, "out_of_inputs": True}, "")
    assert share(works, works, works, joined).waiting == 0


@pytest.mark.parametrize(
    ("fields", "state", "host_busy"),
    [
        ({}, "host", 0.75),
        ({"host_call": "loader"}, "", 0.75),
        ({}, "running", 0),  # the driver spins while it waits
        ({}, "idle", 0),
        ({"waiting": True}, "idle", 0),
    ],
)
def test_on_a_gpu_only_what_cannot_wait_for_it_is_work_of_the_host(fields, state, host_busy):
    queued = {"in_flight": True, "user_frames": (LOG,)}, ""
    found = share(queued, *[({"user_frames": (FETCH,), **fields}, state)] * 3, asynchronous=True)
    assert found == (0.25, 72, FETCH, "queue", host_busy)


def test_there_is_no_share_under_blocking_wait():
    assert share(({}, "host"), asynchronous=True, blocking_wait=True) is None


class TimedRank:
    """A rank with one collective a step, whose probe answers every request."""

    def __init__(self, recorder_size=2_000):
        self.pace, self.now, self.step = Pace(0.0), 0.0, 0
        self.recorder_size = recorder_size
        self.collectives, self.asked = [], []
        self._next_tick = 0.0

    def train(self, seconds, step_time, share):
        end = self.now + seconds
        while self.now < end:
            self.make_step(step_time, share)
        found = self.pace.share_waiting(self.now)
        return found and round(found.waiting, 2)

    def make_step(self, step_time, share):
        issued, self.now, self.step = self.now + step_time / 10, self.now + step_time, self.step + 1
        self.collectives.append(Timed(issued, self.now, share * step_time))
        if self.now >= self._next_tick:
            self._next_tick = self.now + 0.2
            self.tick()

    def tick(self):
        fields = {"importing": False, "asynchronous": True, "gpu_timed": True, "user_frames": (LOG,)}
        self.pace.add(Tick(time=self.now, step=self.step, last_step=self.now, **fields), self.now)
        if (since := self.pace.gpu_share.request(self.now, self.now)) is not None:
            self.asked.append(self.now)
            recorded = self.collectives[-self.recorder_size :] if self.recorder_size else []
            overflowed = (
                len(recorded) < len(self.collectives) and bool(recorded) and recorded[0].issued > since
            )
            self.pace.gpu_share.add_answer([c for c in recorded if c.issued >= since], overflowed, self.now)


@pytest.mark.parametrize("step_time", [0.01, 0.2, 3.0])
def test_gpu_times_are_read_twice_at_first_and_then_once_a_minute(step_time):
    rank = TimedRank()
    assert rank.train(200, step_time, 0.4) == 0.4
    found = rank.pace.share_waiting(rank.now)
    assert (found.waiting_by, found.busy_at, len(rank.asked)) == ("gpu", LOG, 5)
    assert found.samples * step_time > 5


@pytest.mark.parametrize("healthy", [0.5, 1.5, 2.5, 3.5, 30])
@pytest.mark.parametrize("after", [0.02, 0.9])
def test_a_slow_down_shows_within_five_seconds(healthy, after):
    rank = TimedRank()
    rank.train(healthy, 0.025, 0.3)
    assert rank.train(5, 0.2, after) == after


def test_a_figure_from_before_a_change_is_withdrawn():
    rank = TimedRank()
    rank.train(30, 0.1, 0.3)
    seen = [rank.train(0.1, 0.2, 0.9) for _ in range(60)]
    assert [figure for figure, _ in itertools.groupby(seen)] == [0.3, None, 0.9]
    assert len([when for when in rank.asked if when > 30]) == 2


def test_one_long_pause_neither_moves_the_figure_nor_costs_a_reading():
    rank = TimedRank()
    rank.train(55, 0.1, 0.3)
    rank.make_step(8.0, 0.99)
    assert rank.train(10, 0.1, 0.3) == 0.3
    assert len(rank.asked) == 3


def test_erratic_steps_are_not_read_often():
    rank, lengths = TimedRank(), random.Random(0)
    while rank.now < 600:
        rank.train(3, lengths.choice([0.1, 0.2, 0.4]), 0.5)
    assert len(rank.asked) <= 50


def test_a_recorder_that_holds_few_steps_still_gives_a_figure():
    assert TimedRank(recorder_size=4).train(30, 1.0, 0.4) == 0.4


def test_without_durations_the_queue_is_all_there_is():
    rank = TimedRank(recorder_size=0)
    rank.train(200, 0.1, 0.4)
    assert rank.pace.share_waiting(rank.now).waiting_by == "queue"
    assert len(rank.asked) <= 8
