"""Which courses of a rank's memory count as growth, on made-up readings."""

import math
import random
from types import SimpleNamespace

import pytest

from agent_plugin.health.cgroups import Memory
from agent_plugin.monitor.measuring.samples import Sample
from agent_plugin.monitor.memory import watch
from agent_plugin.monitor.memory.gpu import GpuMemoryReadings
from agent_plugin.monitor.memory.usage import Usage
from agent_plugin.monitor.pace import Pace
from agent_plugin.monitor.tick import Tick
from agent_plugin.monitor.worker import Worker

MIB, GIB = 2**20, 2**30


@pytest.fixture
def follow(monkeypatch):
    """Returns the events for ranks whose memory, in MiB, is a function of the seconds since the start."""

    def follow(*courses, seconds=120, step_time=0.05, free=20 * GIB, on_gpu=False, preallocated=False):
        events, now = [], SimpleNamespace(value=0.0)

        def size(rank):
            return int((300 + courses[rank](now.value)) * MIB)

        def usage(pids):
            if not pids or on_gpu:
                return None
            return Usage(size(pids[0] - 1), 99 * GIB if preallocated else size(pids[0] - 1))

        monkeypatch.setattr(watch, "usage", usage)
        workers = [Worker("", 1, rank, Pace(0), pid=rank + 1) for rank in range(len(courses))]
        memory = watch.MemoryWatch(
            lambda event: events.append((now.value, event)),
            lambda *_: None,
            lambda: Memory(GIB, GIB + free, of_cgroup=True),
            lambda _: 80 * GIB,
        )
        while now.value < seconds:
            now.value += watch.READ_EVERY
            for worker in workers:
                worker.pace.tick = Tick(step=(step := 1 + int(now.value / step_time)))
                if on_gpu:
                    GpuMemoryReadings().see(
                        worker, {"gpu_memory": [Sample(step, now.value, size(worker.rank))]}
                    )
            memory.read(workers, now.value)
        return events

    return follow


def noise(mib, t):
    return random.Random(t).uniform(0, mib)


def flat(_):
    return 0


def test_a_leak_is_told_with_its_rank_and_rate(follow):
    (when, first), *later = follow(flat, lambda t: 60 * max(0, t - 20))
    assert when - 20 <= 12
    assert (first.rank, first.place, first.free, first.of_cgroup) == (1, "rank", 20 * GIB, True)
    assert (first.per_step, first.per_second) == pytest.approx((3 * MIB, 60 * MIB), rel=0.01)
    assert len(later) == 3 and not any(event.over for _, event in later)


def test_a_small_leak_is_told_as_soon_as_it_has_added_up(follow):
    when, _ = follow(flat, flat, lambda t: 5 * t)[0]
    assert when <= 14


def test_ranks_that_leak_alike_are_told_together(follow):
    events = follow(lambda t: 6.2 * t, lambda t: 5.8 * t, flat, seconds=15)
    assert [event.rank for _, event in events] == [0, 1]
    assert events[0][0] == events[1][0]


def test_a_gpus_leak_counts_against_that_gpu(follow):
    _, first = follow(lambda t: 100 * t, on_gpu=True)[0]
    assert (first.place, first.limit, first.free + first.size) == ("gpu", 80 * GIB, 80 * GIB)


@pytest.mark.parametrize(
    ("course", "options"),
    [
        (lambda t: 0.2 * t + noise(20, t), {"seconds": 700}),
        (lambda t: 5 * t + noise(400, t), {"seconds": 200}),
        (lambda t: 200 * (t // 30), {"seconds": 400}),
        (lambda t: 100 * (t // 10), {"step_time": 10}),
        (lambda t: 10 * t + (5_000 if 3 < t < 6 else 0), {}),
    ],
    ids=["slow", "under-activations", "each-epoch", "slow-steps", "after-a-peak"],
)
def test_other_leaks_are_found_and_stand(follow, course, options):
    events = follow(course, **options)
    assert events and not events[-1][1].over


@pytest.mark.parametrize(
    ("course", "options"),
    [
        (lambda t: 2_000 * (1 - math.exp(-t / 5)), {}),
        (lambda t: 500 * math.log(1 + t), {}),
        (lambda t: 4_000 * (t > 1) + 4_000 * (t > 3), {}),
        (lambda t: 900 * (t > 30) + 900 * (t > 32) + 900 * (t > 34), {}),
        (lambda t: 200 * (t % 7), {}),
        (lambda t: noise(2_000, t), {"seconds": 1_000}),
        (lambda t: 50 * t, {"preallocated": True}),
        (lambda t: 0.3 * t, {"seconds": 400, "free": 2_000 * GIB}),
    ],
    ids=["warm-up", "fragments", "optimizer", "loads", "sawtooth", "activations", "buffer", "harmless"],
)
def test_healthy_courses_get_nothing(follow, course, options):
    assert follow(course, **options) == []


def test_a_cache_that_levels_off_is_cleared_for_good(follow):
    *_, (when, last) = events = follow(lambda t: 30 * min(t, 40), seconds=400)
    assert (last.over, when <= 48, sum(event.over for _, event in events)) == (True, True, 1)


def test_a_long_sawtooth_is_told_of_only_the_first_time(follow):
    assert max(when for when, _ in follow(lambda t: 30 * (t % 40), seconds=400)) < 50
