"""A made-up data-parallel job whose steps go through the real monitor's judgement and the real rules."""

import random
from collections import Counter
from functools import partial

from agent_plugin.monitor.messages import Phases, TimedStep, Untimed
from agent_plugin.monitor.timing.cpu_waits import CpuUse
from agent_plugin.monitor.timing.summary import timings_for_pulse
from agent_plugin.monitor.timing.watch import StepWatch
from agent_plugin.probe.messages import PHASES
from elasticboard import events as ev
from tests.stories import Story

# The share of a healthy step at each line.
USUAL = {
    ("data", 10): 0.05,
    ("forward", 20): 0.3,
    ("backward", 30): 0.5,
    ("optimizer", 40): 0.05,
    ("other", 50): 0.1,
}
REPORT_EVERY, JUDGE_EVERY = 0.46, 1.8  # seconds
TICK_RATE, LOOK_RATE = 4.3, 50.0  # samples a second
TIMED_RATE, TIMED_IN_LOOK = 2.5, 30.0  # steps a second, where the probe times only some


class Work:
    """One rank's step, which a test's function changes. Its times are shares of a healthy step."""

    def __init__(self, rank, step, time, chance):
        self.rank, self.step, self.time, self.chance = rank, step, time, chance
        self.lines = Counter({key: share * chance.gauss(1, 0.02) for key, share in USUAL.items()})
        self.size, self.delay, self.helper_delay, self.network = 1000, 0.0, 0.0, 0.02
        self.passes, self.disturbed, self.network_delay = 1, False, 0.0

    def add(self, phase, share, line=99):
        self.lines[phase, line] += share

    def scale(self, factor, phases=("forward", "backward")):
        for key in self.lines:
            self.lines[key] *= factor if key[0] in phases else 1


class TimedJob:
    """`change(work)` is called for each rank's step. `running` is the share of its work that needs a CPU.

    With `sampled`, only as many steps are timed as the probe would time.
    """

    def __init__(
        self, change, ranks=3, step=0.1, clock="host", running=0.05, seed=0, pipeline=False, sampled=False
    ):
        self._change, self._step, self._clock, self._running = change, step, clock, running
        self._pipeline, self._sampled = pipeline, sampled
        self._untimed = [[] for _ in range(ranks)]  # the seconds of each step since the last timed one
        self._chance = random.Random(seed)
        self._watches = [StepWatch() for _ in range(ranks)]
        self._look_until = [3.0] * ranks
        self.time, self.count, self.looks = 0.0, 0, 0
        self.findings = []

    def run(self, until):
        """Returns the first finding above `info`, or None at that time. `time` then tells when it came."""
        while self.time < until:
            judged = self.time
            while self.time - judged < JUDGE_EVERY:
                self._report()
            self.findings = self.story().findings
            if warnings := [item for item in self.findings if item.severity != "info"]:
                [finding] = warnings
                return finding
        return None

    def story(self, **fields):
        """Returns a story of the latest pulses, with a node for each rank. `fields` are lists by rank."""
        story = Story(len(self._watches))
        for rank in range(len(self._watches)):
            own = {name: values[rank] for name, values in fields.items()}
            story.pulse([rank], step=self.count, timing=self.timings([rank]).get(rank), **own)
        return story

    def timings(self, ranks, briefly=False):
        """Returns what the pulse of a node with these ranks would have."""
        summaries = {rank: summary for rank in ranks if (summary := self._watches[rank].summary)}
        return timings_for_pulse(summaries, _frame, briefly)

    def _report(self):
        began, steps = self.time, []
        while self.time - began < REPORT_EVERY:
            self.count += 1
            works = [Work(rank, self.count, self.time, self._chance) for rank in range(len(self._watches))]
            for work in works:
                self._change(work)
            length = max(work.lines.total() + work.network for work in works)
            for work in works:
                work.add("waiting", length - work.lines.total(), 30)
            self.time += length * self._step
            steps.append((self.count, self.time, works))
        for rank, watch in enumerate(self._watches):
            own = [works[rank] for _, _, works in steps]
            timed = [self._timed(count, ended, works[rank]) for count, ended, works in steps]
            seconds = self.time - began
            if self._sampled:
                timed = list(self._some_of(timed, rank))
                seconds = sum(sum(step.seconds) for step in timed)
            message = Phases(self._clock, timed, self._samples(own, rank, seconds))
            sends = self.count if self._pipeline else 0
            if request := watch.add(message, self._cpu_use(own), sends, self.time + 1000):
                self._look_until[rank] = self.time + request["seconds"]
                self.looks += 1

    def _some_of(self, steps, rank):
        rate = TIMED_IN_LOOK if self.time < self._look_until[rank] else TIMED_RATE
        untimed = self._untimed[rank]
        for step in steps:
            if self._chance.random() < rate * self._step:
                step.untimed = Untimed(len(untimed), sum(untimed), sum(untimed), 0.0)
                untimed.clear()
                yield step
            else:
                untimed.append(sum(step.seconds))

    def _timed(self, count, ended, work):
        seconds = dict.fromkeys(PHASES, 0.0)
        for (phase, _), share in work.lines.items():
            seconds[phase] += share * self._step
        return TimedStep(
            count, ended, list(seconds.values()), work.passes, work.size, True, False, work.disturbed,
            Untimed(0, 0.0, 0.0, 0.0),
        )  # fmt: skip

    def _samples(self, works, rank, seconds):
        shares = sum((work.lines for work in works), Counter())
        count = round(seconds * (LOOK_RATE if self.time < self._look_until[rank] else TICK_RATE))
        hits = Counter(self._chance.choices(list(shares), list(shares.values()), k=count))
        return [(phase, ("/project/train.py", line, "main"), count) for (phase, line), count in hits.items()]

    def _cpu_use(self, works):
        share = partial(_share_of, works)
        waiting = share(lambda work: work.lines["waiting", 30])
        delayed = share(lambda work: work.delay)
        of_others = share(lambda work: work.helper_delay), share(lambda work: work.network_delay)
        return CpuUse(self._running * (1 - waiting - delayed), delayed, 0.0, *of_others)


def _share_of(works, part):
    return sum(map(part, works)) / sum(work.lines.total() for work in works)


def _frame(place):
    return ev.Frame(*place, user=True)
