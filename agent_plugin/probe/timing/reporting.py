"""Samples the training thread's lines, and tells the monitor of them and of the steps that were timed."""

import sys
from collections import Counter, deque
from collections.abc import Iterable
from time import monotonic, process_time

from .. import messages, sampling
from ..channel import Channel
from ..frames import Ownership, Place
from ..measuring.meter import Meter
from ..requests import Request
from ..steps import Steps
from ..ticks import TICK
from .averaging import Mean, PhaseMeans
from .splitting import Sample, Splitter
from .timer import GOLDEN_RATIO, PhaseTimer
from .weights import SampleWeights

NAMES = tuple(f"phase/{phase}" for phase in messages.PHASES)
REPORT_EVERY = 0.4  # seconds at least, which is every second tick
FIRST_LOOK_SECONDS, FIRST_LOOK_SAMPLES = 3.0, 150  # at the start of training, to have lines to compare with
MOST_SAMPLES = 1_000  # that wait for the end of their step
# Python hands the GIL over after 5 ms, or when a call releases it. So without a shorter wait, a sample would
# land on the next such call and not on the Python code that took the time.
SWITCH_SECONDS = 0.0005
LONG_COLLECTION = 0.001  # seconds; a sample that comes so late after so long a collection has waited for it


class PhaseReporter:
    """Runs on the probe's thread. It samples before each tick, and far more often during a close look."""

    def __init__(
        self, channel: Channel, ownership: Ownership, steps: Steps, meter: Meter, timer: PhaseTimer
    ) -> None:
        self._meter = meter
        self._means = PhaseMeans()
        self._channel = channel
        self._ownership = ownership
        self._steps = steps
        self._timer = timer
        self._splitter = Splitter()
        self._samples: deque[Sample] = deque(maxlen=MOST_SAMPLES)
        self._weights = SampleWeights()
        self._reported = 0.0
        self._seconds_apart = 0.0  # of a close look's samples
        self._taken = 0
        self._switch_seconds: tuple[float, float] | None = None  # the script's and ours, during a close look

    def attach(self) -> None:
        self._meter.on_step.append(self._timer.step_ended)
        self._meter.on_optimizer.append(self._timer.optimizer_ended)
        self._meter.on_backward.append(self._timer.backward_began)
        self._meter.on_tick.append(self._tick)

    def after_fork(self) -> None:
        self._timer.after_fork()
        self.end_close_look()

    def before_exit(self) -> None:
        self._timer.stop()
        self._report()
        self._record(self._means.finish())

    def look_closely(self, seconds: float, samples: int) -> None:
        self._seconds_apart = seconds / samples
        self._timer.look_closely(seconds)
        if not self._switch_seconds:
            usual = sys.getswitchinterval()
            sys.setswitchinterval(min(usual, SWITCH_SECONDS))
            self._switch_seconds = usual, sys.getswitchinterval()

    def end_close_look(self) -> None:
        if self._switch_seconds:
            (usual, ours), self._switch_seconds = self._switch_seconds, None
            if sys.getswitchinterval() == ours:
                sys.setswitchinterval(usual)

    def wait_for_requests(self, timeout: float) -> list[Request]:
        """Like `Channel.requests`, but takes a sample at the end, and those of a close look meanwhile."""
        deadline = monotonic() + timeout
        while (now := monotonic()) < self._timer.close_look_until and self._channel.open:
            self._taken += 1
            pause = self._seconds_apart * (0.5 + self._taken * GOLDEN_RATIO % 1)
            if now + pause > deadline:
                break
            if requests := self._sample_after(pause):
                return requests
        else:
            self.end_close_look()
        return self._sample_after(max(0.0, deadline - monotonic()))

    def _sample_after(self, pause: float) -> list[Request]:
        """Waits, and then takes a sample. Returns the requests instead, if any come first."""
        due, cpu, collected = monotonic() + pause, process_time(), self._timer.collector.total[0]
        if (requests := self._channel.requests(pause)) or not self._timer.is_timing_a_step:
            return requests
        now, stack = monotonic(), sampling.stack_of(self._steps.thread)
        held = min(now - due, process_time() - cpu)  # a process that was stopped has not held the GIL
        collecting = min(now - due, self._timer.collector.total[0] - collected)
        if self._switch_seconds:
            seconds_apart, after_collection = self._seconds_apart, collecting > LONG_COLLECTION
        else:  # a sample is often a little late, and a collection may have come at any time in the pause
            seconds_apart, after_collection = TICK, collecting > 2 * sys.getswitchinterval()
        weight = self._weights.weigh(stack[0], held, seconds_apart) if stack else 1
        self._samples.append(Sample(now, stack, after_collection, weight))
        return []

    def _tick(self) -> None:
        if not self._timer.finished:
            return
        if not self._reported:  # the first report waits for samples, by which its gaps are split
            self._reported = monotonic()
            self.look_closely(FIRST_LOOK_SECONDS, FIRST_LOOK_SAMPLES)
        elif monotonic() - self._reported >= REPORT_EVERY:
            self._reported = monotonic()
            self._report()

    def _record(self, means: Iterable[Mean]) -> None:
        for step, time, seconds in means:
            for name, value in zip(NAMES, seconds, strict=True):
                self._meter.record(name, value, step, time=time)

    def _report(self) -> None:
        timer = self._timer
        steps = [timer.finished.popleft() for _ in range(len(timer.finished))]
        lines: Counter[tuple[messages.Phase, Place | None]] = Counter()
        for step in steps:
            samples = self._take_samples(step.marks[0][1], step.marks[-1][1])
            phases = self._splitter.place_samples(step, samples, timer.forward_stack)
            for phase, sample in zip(phases, samples, strict=True):
                lines[phase, self._own_line(sample)] += sample.weight
        timed = list(map(self._splitter.split, steps))
        for times in timed:
            self._record(self._means.add(times))
        timer.forward_stack_wanted = bool(lines) or timer.forward_stack_wanted
        counted = [(phase, place, count) for (phase, place), count in lines.items()]
        if timed:
            self._channel.send(messages.Phases(type="phases", clock=timer.clock, steps=timed, lines=counted))

    def _take_samples(self, began: float, ended: float) -> list[Sample]:
        taken = []
        while self._samples and self._samples[0].time < ended:
            taken.append(self._samples.popleft())
        return [sample for sample in taken if sample.time >= began]

    def _own_line(self, sample: Sample) -> Place | None:
        return next((place for place in sample.stack if self._ownership.is_user(place[0])), None)
