"""Follows one rank's timed steps, and decides when its probe is to take a close look at the lines."""

from msgspec.structs import replace

from agent_plugin.monitor.messages import Phases
from agent_plugin.monitor.timing import shares, slowdown
from agent_plugin.monitor.timing.cpu_waits import CpuMeter, CpuUse
from agent_plugin.monitor.timing.history import StepHistory
from agent_plugin.monitor.timing.lines import Line, grown_line, longest_lines, part_of
from agent_plugin.monitor.timing.stretch import Lines, Stretch
from agent_plugin.monitor.timing.summary import Summary
from agent_plugin.probe.requests import CloseLookRequest
from elasticboard.events.timing import Slowdown, StepTiming

LOOK_SECONDS, LOOK_STEPS = 10.0, 10  # that a close look lasts at least
LOOK_SAMPLES = 500
SUSPICIOUS = 1.05  # times the past's step time, in the latest second or two
LOOK_AGAIN_AFTER = 30.0  # seconds; it doubles with each look, so that a noisy job does not pay for many
LOOK_AGAIN_AT_MOST = 3_600.0
ENOUGH_SAMPLES = 80  # to look for a line that takes a tenth of the step
JUDGE_EVERY = 2.0  # seconds, unless steps seem slower
MOST_STRETCHES_FOR_LINES = 64  # that are added to the latest blocks to get enough samples


class StepWatch:
    def __init__(self) -> None:
        self.summary: Summary | None = None
        self.cpu = CpuMeter()
        self._history = StepHistory()
        self._judged = 0.0
        self._suspicious = False
        self._shares = StepTiming()
        self._lines: list[Line] = []
        self._grown: Line | None = None
        self._grown_share = 0.0  # of its part's growth
        self._has_lines_for: str | None = None  # the part of the present slow-down, once samples were enough
        self._look_ends = 0.0
        self._next_look = 0.0
        self._look_again_after = LOOK_AGAIN_AFTER
        self._sends = 0

    def add(self, message: Phases, cpu: CpuUse, sends: int, now: float) -> CloseLookRequest | None:
        """Takes newly timed steps and the rank's count of sends and receives. May return a request for it."""
        if message.clock == "launch":  # a host's waiting for its accelerator would be blamed on any line
            return None
        lines = Lines({(phase, place): count for phase, place, count in message.lines})
        is_news = self._history.add(message.steps, cpu, lines)
        if not is_news or (now - self._judged < JUDGE_EVERY and not self._suspicious):
            return None
        self._judged = now
        in_pipeline, self._sends = sends > self._sends > 0, sends
        lacks_lines = self._judge(message.clock == "gpu", in_pipeline, now)
        seems_slower = self._seems_slower()
        is_told = bool(self.summary and self.summary.timing.slower)
        self._suspicious = seems_slower and now < self._look_ends + JUDGE_EVERY
        if now > self._look_ends and (
            lacks_lines or (seems_slower and not is_told and now > self._next_look)
        ):
            return self._look(now)
        return None

    def _look(self, now: float) -> CloseLookRequest:
        seconds = max(LOOK_SECONDS, LOOK_STEPS * self._history.stretches[-1].mean("step"))
        self._suspicious, self._look_ends = True, now + seconds
        self._next_look = self._look_ends + self._look_again_after
        self._look_again_after = min(2 * self._look_again_after, LOOK_AGAIN_AT_MOST)
        return {"type": "close_look", "seconds": seconds, "samples": LOOK_SAMPLES}

    def _seems_slower(self) -> bool:
        blocks, start = self._history.blocks(0.25)
        run = self._history.quickest(start, slowdown.step_spread(blocks)) if blocks else None
        if not run:
            return False
        before = Stretch.joined(self._history.stretches[run]).mean("step")
        return Stretch.joined(blocks).mean("step") > SUSPICIOUS * before

    def _judge(self, on_gpu: bool, in_pipeline: bool, now: float) -> bool:
        """Renews the summary. Returns whether a slow-down is held back until there are enough samples."""
        comparison = slowdown.compare(self._history, on_gpu)
        slower = self._with_line(comparison, now > self._look_ends) if comparison else None
        if not comparison:
            self._grown = None
        is_held_back = bool(comparison) and not slower
        # The shares stay as they were while a change is looked into, or it would pass for an old trouble.
        is_changing = is_held_back or (self._suspicious and not slower)
        if not is_changing:
            self._renew_shares(on_gpu)
        timing = replace(self._shares, in_pipeline=in_pipeline, slower=slower)
        has_news = timing.seconds or slower
        self.summary = Summary(timing, self._lines, self._grown if slower else None) if has_news else None
        return is_held_back

    def _renew_shares(self, on_gpu: bool) -> None:
        blocks, start = self._history.blocks(slowdown.SCALES[0].block_seconds)
        self._shares = shares.summary(blocks, on_gpu) if blocks else StepTiming()
        if blocks:
            self._renew_lines(start, on_gpu)

    def _renew_lines(self, start: int, on_gpu: bool) -> None:
        """Works out the longest lines, going further back if the latest blocks have too few samples."""
        stretches = self._history.stretches
        samples = sum(stretch.lines.total() for stretch in stretches[start:])
        first = start
        while samples < 2 * ENOUGH_SAMPLES and first > max(0, start - MOST_STRETCHES_FOR_LINES):
            first -= 1
            samples += stretches[first].lines.total()
        self._lines = longest_lines(Stretch.joined(stretches[first:], with_lines=True), on_gpu)

    def _with_line(self, comparison: slowdown.Comparison, is_look_over: bool) -> Slowdown | None:
        """Returns the slow-down, once its line has been looked for."""
        slower = comparison.describe()
        if slower.part in ("compute", "batches") or not any(slower.proven):
            self._grown = None
            return slower
        past, recent = comparison.with_lines()
        if self._grown and part_of(self._grown.phase) != slower.part:
            self._grown = None
        if recent.lines.total() >= ENOUGH_SAMPLES:
            if line := grown_line(past, recent, slower.part, comparison.on_gpu):
                self._grown = line
                self._grown_share = min(1.0, (line.seconds - line.before) / comparison.growth(slower.part))
            if self._grown or is_look_over:
                self._has_lines_for = slower.part
        if self._has_lines_for != slower.part:
            return None
        if not self._grown:
            return slower
        # The samples may be older than the latest times, so the line keeps its share of the growth.
        self._grown = self._grown._replace(seconds=self._grown.before + self._grown_share * slower.growth)
        return replace(slower, phase=self._grown.phase)
