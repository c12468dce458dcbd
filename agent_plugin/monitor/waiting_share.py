"""Estimates from the ticks how much of its time a rank waits for other ranks."""

from bisect import bisect_left
from collections import Counter, deque
from operator import attrgetter
from typing import Literal, NamedTuple

from agent_plugin.monitor.threads import ThreadState
from agent_plugin.monitor.tick import Tick
from agent_plugin.probe.frames import Place

WINDOW = 6.0  # seconds of samples that a share is computed from, and at least WINDOW_STEPS steps
WINDOW_STEPS = 6
LONG_WINDOWS = 3  # a small difference between ranks needs this many windows of samples
WINDOWS_AGREE = 0.15  # the most by which the long window may differ from the short one, or it is out of date
MIN_SAMPLES = 16


class Share(NamedTuple):
    """How much of its time a rank waits, and where it works. The fields are those of `RankPulse`."""

    waiting: float | None
    samples: int
    busy_at: Place | None
    waiting_by: Literal["stack", "queue", "gpu"] = "stack"
    host_busy: float = 0.0


class Sample(NamedTuple):
    time: float
    step: int
    waiting: bool  # or paused: a save or an evaluation does not make a rank slow
    on_host: bool  # it is not waiting, and in a call that cannot be a wait for the GPU
    where: Place | None


def needs_thread_state(tick: Tick) -> bool:
    """Whether the stack leaves open what this sample counts as, so that the kernel has to be asked."""
    if not tick.step or tick.paused or tick.host_call:
        return False
    return not tick.in_flight if tick.asynchronous else tick.in_flight and not tick.waiting


class WaitSamples:
    def __init__(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=2_000)

    def add(self, tick: Tick, state: ThreadState, now: float) -> None:
        if tick.out_of_inputs:  # the others have more steps to make, which does not make them slow
            return
        on_host = bool(tick.host_call) or state in ("host", "child")
        if tick.asynchronous:
            waiting = tick.in_flight
        else:
            waiting = tick.waiting or (tick.in_flight and not on_host and state == "idle")
        waiting = waiting or tick.paused
        self._samples.append(Sample(now, tick.step, waiting, on_host and not waiting, tick.where))

    def recent(self, step_time: float, longest: float, now: float) -> list[Sample]:
        """Returns the samples of the long window, but of no more than `longest` seconds."""
        return self._since(now - min(longest, LONG_WINDOWS * max(WINDOW, WINDOW_STEPS * step_time)))

    def _since(self, began: float) -> list[Sample]:
        samples = list(self._samples)
        return samples[bisect_left(samples, began, key=attrgetter("time")) :]

    def share(self, step_time: float, asynchronous: bool, now: float) -> Share | None:
        """Returns the share over a long window if that agrees with a short one, else over the short one."""
        span = max(WINDOW, WINDOW_STEPS * step_time)
        short, long = self._regular(now - span), self._regular(now - LONG_WINDOWS * span)
        if not short:
            return None
        samples = long if long and abs(_waiting(short) - _waiting(long)) < WINDOWS_AGREE else short
        if not asynchronous:
            return Share(_waiting(samples), len(samples), _commonest([s for s in samples if not s.waiting]))
        place, host_busy = host_work(samples)
        return Share(_waiting(samples), len(samples), place, "queue", host_busy)

    def _regular(self, began: float) -> list[Sample]:
        """Returns the samples since that time, or none unless steps were made throughout."""
        if not self._samples or self._samples[0].time > began:
            return []
        samples = self._since(began)
        longest_step = max(Counter(sample.step for sample in samples).values(), default=0)
        return samples if len(samples) >= MIN_SAMPLES and longest_step <= len(samples) / 3 else []


def _waiting(samples: list[Sample]) -> float:
    return sum(sample.waiting for sample in samples) / len(samples)


def _commonest(samples: list[Sample]) -> Place | None:
    return next((place for place, _ in Counter(sample.where for sample in samples).most_common(1)), None)


def host_work(samples: list[Sample]) -> tuple[Place | None, float]:
    """Returns the line at which a rank on an asynchronous backend works, and its share of busy host time."""
    if on_host := [sample for sample in samples if sample.on_host]:
        place = _commonest(on_host)
        return place, sum(sample.where == place for sample in on_host) / len(samples)
    return _commonest([sample for sample in samples if not sample.waiting] or samples), 0.0
