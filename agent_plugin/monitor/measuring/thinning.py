"""Chooses the values of one rank's curve that the log keeps.

Steps are divided into stretches whose length is a power of two, so ranks and nodes keep the same steps. Of
each stretch the log gets the first value, and the highest and lowest if they stand out.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from agent_plugin.monitor.measuring.samples import Name, Sample

WRITE_AT_FIRST = 1.0  # seconds between a node's records, at least
WRITE_SHARE = 1 / 60  # of the time since its first value: the gaps grow, as each record repeats the names
USUAL_FROM = 64  # latest values from which a curve's usual range is judged
JUDGE_FIRST, JUDGE_EVERY = 8, 32  # values
SPIKE_SPREADS = 2.0  # times the range of the middle 80%, beyond that range: 6.4 sigma for normal noise
SPIKE_SHARE = 0.05  # of the usual value, on top, so that a smooth curve has no spikes
TIME_SPIKE_SHARE = 0.25  # the same for a duration, which has many small ones

_time, _value = attrgetter("time"), attrgetter("value")


class Allowance(NamedTuple):
    """How much of each curve a node may keep."""

    whole: int  # steps that are kept without thinning; half as many more are kept each time the count doubles
    longest_gap: float  # seconds between kept values, at most, as long as steps are quicker than that
    edge: int  # values at the start and at the end of each round that are all kept

    def write_gap(self, age: float) -> float:
        """Returns the seconds between the records of a node that has been measuring for so long."""
        return max(WRITE_AT_FIRST, min(self.longest_gap, age * WRITE_SHARE))

    def stride(self, steps: int, seconds_a_step: float) -> int:
        """Returns the length of a stretch, once a node has seen so many steps in all its rounds."""
        by_count = 1 << (max(0, steps - 1) // self.whole).bit_length()
        by_time = int(self.longest_gap / max(seconds_a_step, 1e-9))
        return min(by_count, 1 << max(0, by_time.bit_length() - 1))


class Chosen(NamedTuple):
    """The values that go into the log."""

    ordinary: list[Sample]
    spikes: list[Sample]
    copies: list[Sample]  # ordinary values that are spikes too, for a reader that samples the ordinary ones


class _UsualRange:
    """Tells whether a value stands out from the latest ones."""

    def __init__(self, share: float) -> None:
        self._share = share
        self.low, self.high = -math.inf, math.inf

    def holds(self, samples: Sequence[Sample]) -> bool:
        """Whether all these values are finite and within the range."""
        values = list(map(_value, samples))
        return math.isfinite(sum(values)) and self.low <= min(values) and max(values) <= self.high

    def judge(self, latest: Iterable[Sample]) -> None:
        if values := sorted(filter(math.isfinite, map(_value, latest))):
            tenth = len(values) // 10
            low, usual, high = values[tenth], values[len(values) // 2], values[-1 - tenth]
            margin = SPIKE_SPREADS * (high - low) + self._share * abs(usual)
            self.low, self.high = low - margin, high + margin


class Thinner:
    """One curve of one rank in one round."""

    def __init__(self, name: Name, allowance: Allowance, earlier: int = 0) -> None:
        """`earlier` counts the steps of the node's earlier rounds."""
        self._allowance = allowance
        self._earlier = earlier
        self._by_step = name.kind == "curve"  # the script may log any number of values at any step
        self._averaged = name.is_averaged
        self.position = 0  # the latest value's step, or its number
        self.stride = 1
        self.latest: deque[Sample] = deque(maxlen=USUAL_FROM)
        self._kept: list[Sample] = []
        self._skipped: deque[tuple[int, Sample]] = deque(maxlen=allowance.edge)  # with their numbers
        # By stretch and direction, with whether each is among the ordinary values too.
        self._spikes: dict[tuple[int, str], tuple[Sample, bool]] = {}
        self._count = 0
        self._first = (0, 0.0)  # position and time
        self._stretch_end = 0  # the position at which the next stretch begins
        self._usual = _UsualRange(TIME_SPIKE_SHARE if name.is_time else SPIKE_SHARE)
        self._was_finite = True
        self._sum, self._summed = 0.0, 0

    def add(self, samples: Sequence[Sample]) -> None:
        """Takes them in runs, over each of which the usual range stays the same."""
        start = 0
        while start < len(samples):
            number = self._count + 1
            if not self._averaged and (number % JUDGE_EVERY == 0 or number == JUDGE_FIRST):
                self._usual.judge(self.latest)
            end = JUDGE_FIRST if number < JUDGE_FIRST else (number // JUDGE_EVERY + 1) * JUDGE_EVERY
            run = samples[start : start + end - number]
            is_calm = self._was_finite and self._usual.holds(run)
            if not (is_calm and self._keep_whole(run)):
                self._choose_from(run, is_calm)
            self.latest.extend(run)
            start += len(run)

    def _keep_whole(self, run: Sequence[Sample]) -> bool:
        """Keeps a run at one stroke, unless it begins the curve or thinning has begun."""
        position = run[-1].step if self._by_step else self._count + len(run)
        is_thinned = self.stride > 1 or self._earlier + position > self._allowance.whole
        if is_thinned or self._averaged or not self._count:
            return False
        self._kept += run
        self._count += len(run)
        self.position, self._stretch_end = position, position + 1
        return True

    def _choose_from(self, run: Sequence[Sample], is_calm: bool) -> None:
        for sample in run:
            self._count += 1
            self.position = sample.step if self._by_step else self._count
            begins_stretch = self.position >= self._stretch_end
            if begins_stretch:
                self._begin_stretch(sample)
            is_kept = begins_stretch or self.stride == 1 or self._count <= self._allowance.edge
            if self._averaged:
                self._sum, self._summed = self._sum + sample.value, self._summed + 1
                if is_kept:
                    self._keep_mean(sample)
            else:
                if is_kept:
                    self._kept.append(sample)
                else:
                    self._skipped.append((self._count, sample))
                if not is_calm:
                    self._look_for_spike(sample, is_kept)

    def _begin_stretch(self, sample: Sample) -> None:
        if self._count == 1:
            self._first = self.position, sample.time
        if self.stride > 1 or self._earlier + self.position > self._allowance.whole:
            steps = self.position - self._first[0]
            seconds_a_step = (sample.time - self._first[1]) / steps if steps > 0 else math.inf
            self.stride = self._allowance.stride(self._earlier + self.position, seconds_a_step)
        self._stretch_end = (self.position // self.stride + 1) * self.stride

    def _keep_mean(self, last: Sample) -> None:
        self._kept.append(Sample(last.step, last.time, self._sum / self._summed))
        self._sum, self._summed = 0.0, 0

    def _look_for_spike(self, sample: Sample, is_kept: bool) -> None:
        value, usual = sample.value, self._usual
        was_finite, self._was_finite = self._was_finite, math.isfinite(value)
        if not self._was_finite:
            if was_finite:
                self._spikes.setdefault((self._stretch_end, "not finite"), (sample, is_kept))
        elif not usual.low <= value <= usual.high:
            direction, sign = ("up", 1) if value > usual.high else ("down", -1)
            known = self._spikes.get((self._stretch_end, direction))
            if known is None or sign * value > sign * known[0].value:
                self._spikes[self._stretch_end, direction] = sample, is_kept

    def end(self) -> None:
        """Keeps the last values too, once the worker has ended."""
        if self._summed:
            self._keep_mean(self.latest[-1])
        last = [sample for number, sample in self._skipped if number > self._count - self._allowance.edge]
        self._kept = sorted([*self._kept, *last], key=_time)
        self._spikes = {key: (item, is_kept or item in last) for key, (item, is_kept) in self._spikes.items()}
        self._skipped.clear()

    def take(self) -> Chosen:
        """Returns what has been chosen since the last call."""
        spikes = sorted((sample for sample, is_kept in self._spikes.values() if not is_kept), key=_time)
        copies = sorted((sample for sample, is_kept in self._spikes.values() if is_kept), key=_time)
        chosen = Chosen(self._kept, spikes, copies)
        self._kept, self._spikes = [], {}
        if spikes:  # `end` must not keep them a second time
            skipped = (item for item in self._skipped if item[1] not in spikes)
            self._skipped = deque(skipped, self._allowance.edge)
        return chosen
