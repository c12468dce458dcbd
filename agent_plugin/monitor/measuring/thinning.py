"""Chooses the values of one rank's curve that the log keeps.

Steps are divided into stretches whose length is a power of two, so ranks and nodes keep the same steps. Of
each stretch the log gets the first value, and the highest and lowest if they stand out.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from agent_plugin.monitor.measuring.samples import Sample

USUAL_FROM = 64  # latest values from which a curve's usual range is judged
JUDGE_EVERY = 16  # values
SPIKE_SPREADS = 2.0  # times the range of the middle 80%, beyond that range: 6.4 sigma for normal noise
SPIKE_SHARE = 0.05  # of the usual value, on top, so that a smooth curve has no spikes


class Allowance(NamedTuple):
    """How much of each curve a node may keep."""

    whole: int  # steps that are kept without thinning; as many again are kept each time the count quadruples
    longest_gap: float  # seconds between kept values, at most, as long as steps are quicker than that
    edge: int  # values at the start and at the end of each round that are all kept

    def stride(self, steps: int, seconds_a_step: float) -> int:
        """Returns the length of a stretch, once a node has seen so many steps in all its rounds."""
        by_count = 1 << (max(0, steps - 1) // self.whole).bit_length()
        by_time = int(self.longest_gap / max(seconds_a_step, 1e-9))
        return min(by_count, 1 << max(0, by_time.bit_length() - 1))


class Thinner:
    """One curve of one rank in one round."""

    def __init__(self, allowance: Allowance, earlier: int, by_step: bool, averaged: bool) -> None:
        """`earlier` counts the steps of earlier rounds. Without `by_step`, each value counts as a step."""
        self._allowance = allowance
        self._earlier = earlier
        self._by_step = by_step
        self._averaged = averaged
        self.position = 0  # the latest value's step, or its number
        self.stride = 1
        self.latest: deque[Sample] = deque(maxlen=max(USUAL_FROM, allowance.edge))
        self._kept: list[Sample] = []
        self._skipped: deque[tuple[int, Sample]] = deque(maxlen=allowance.edge)  # with their numbers
        self._spikes: dict[tuple[int, str], Sample] = {}  # by stretch and direction
        self._count = 0
        self._first = (0, 0.0)  # position and time
        self._stretch_end = 0  # the position at which the next stretch begins
        self._low, self._high = -math.inf, math.inf  # of what is usual
        self._was_finite = True
        self._sum, self._summed = 0.0, 0

    def add(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self._count += 1
            self.position = sample.step if self._by_step else self._count
            if self._count == 1:
                self._first = self.position, sample.time
            begins_stretch = self.position >= self._stretch_end
            if begins_stretch:
                self._begin_stretch(sample)
            is_kept = begins_stretch or self.stride == 1 or self._count <= self._allowance.edge
            if self._averaged:
                self._sum, self._summed = self._sum + sample.value, self._summed + 1
                if is_kept:
                    self._keep_mean(sample)
            elif is_kept:
                self._kept.append(sample)
                self._was_finite = math.isfinite(sample.value)
            else:
                self._skip(sample)
            self.latest.append(sample)

    def _begin_stretch(self, sample: Sample) -> None:
        steps = self.position - self._first[0]
        seconds_a_step = (sample.time - self._first[1]) / steps if steps > 0 else 0.0
        self.stride = self._allowance.stride(self._earlier + self.position, seconds_a_step)
        self._stretch_end = (self.position // self.stride + 1) * self.stride
        if self.stride > 1 and not self._averaged and self._count % JUDGE_EVERY < self.stride:
            self._judge()

    def _judge(self) -> None:
        values = sorted(sample.value for sample in self.latest if math.isfinite(sample.value))
        if values:
            tenth = len(values) // 10
            low, usual, high = values[tenth], values[len(values) // 2], values[-1 - tenth]
            margin = SPIKE_SPREADS * (high - low) + SPIKE_SHARE * abs(usual)
            self._low, self._high = low - margin, high + margin

    def _keep_mean(self, last: Sample) -> None:
        self._kept.append(last._replace(value=self._sum / self._summed))
        self._sum, self._summed = 0.0, 0

    def _skip(self, sample: Sample) -> None:
        value = sample.value
        self._skipped.append((self._count, sample))
        if self._count % USUAL_FROM == 0:  # a long stretch may outlast what was usual at its start
            self._judge()
        was_finite, self._was_finite = self._was_finite, math.isfinite(value)
        if not self._was_finite:
            if was_finite:
                self._spikes.setdefault((self._stretch_end, "not finite"), sample)
        elif not self._low <= value <= self._high:
            direction, sign = ("up", 1) if value > self._high else ("down", -1)
            known = self._spikes.get((self._stretch_end, direction))
            if known is None or sign * value > sign * known.value:
                self._spikes[self._stretch_end, direction] = sample

    def end(self) -> None:
        """Keeps the last values too, once the worker has ended."""
        if self._summed:
            self._keep_mean(self.latest[-1])
        last = [sample for number, sample in self._skipped if number > self._count - self._allowance.edge]
        self._kept = sorted([*self._kept, *last], key=lambda sample: sample.time)
        self._spikes = {key: sample for key, sample in self._spikes.items() if sample not in last}
        self._skipped.clear()

    def take(self) -> tuple[list[Sample], list[Sample]]:
        """Returns the ordinary values and the spikes that have been chosen since the last call."""
        kept, spikes = self._kept, sorted(self._spikes.values(), key=lambda sample: sample.time)
        self._kept, self._spikes = [], {}
        if spikes:
            self._skipped = deque(
                (item for item in self._skipped if item[1] not in spikes), self._skipped.maxlen
            )
        return kept, spikes
