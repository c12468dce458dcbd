"""Follows one rank's progress from its ticks: its step time, its pauses, and when a pause is a stall.

All times are by this node's monotonic clock, without the time for which it was suspended.
"""

from collections import deque
from itertools import combinations, pairwise
from typing import NamedTuple

from agent_plugin.monitor.gpu_share import GpuShare
from agent_plugin.monitor.stepless import SteplessDetector
from agent_plugin.monitor.threads import ThreadState
from agent_plugin.monitor.tick import Tick
from agent_plugin.monitor.timing.watch import StepWatch
from agent_plugin.monitor.traffic import Traffic
from agent_plugin.monitor.waiting_share import Share, WaitSamples, host_work

STALL_AFTER = 1.0  # seconds without progress before evidence is taken, for a job with quick steps
STALL_AFTER_MOST = 6.0  # recurring pauses raise that, but no further unless the steps themselves are slow
IMPORT_PATIENCE = 10.0  # seconds; importing torch is no stall
PAUSE_MEMORY = 600.0  # seconds for which a pause counts towards "recurring"
ROUTINE_APART = 20.0  # seconds; pauses that are closer together are part of the steps
ROUTINE_SLACK = 1.5  # times its usual length that a scheduled pause may take
SET_UP_TIMEOUT = 10.0  # seconds after the last import before a script with no steps counts as running
STEP_TIME_WINDOW = 3.0  # seconds of steps that `step_time` averages, and at least four gaps between them


class Pause(NamedTuple):
    began: float  # on the monitor's clock
    step: int
    length: float  # seconds


class Pace:
    def __init__(self, now: float) -> None:
        self.tick = Tick()
        self.heard = now  # when the latest tick came
        self.moved = now  # when a counter last changed
        self.stack_changed = now
        self.first_step = 0.0
        self.set_up = now  # when it was last seen in an import or in init_process_group
        self.stepless = SteplessDetector()
        self.gpu_share = GpuShare()
        self.timing = StepWatch()
        self._waits = WaitSamples()
        self._traffic = Traffic()
        self._running_since = 0.0
        self._steps: deque[tuple[float, int]] = deque(maxlen=16)  # when each new count was first seen
        self._pauses: deque[Pause] = deque(maxlen=16)
        self._stalls: deque[Pause] = deque(maxlen=16)  # apart, since a slow step is a pause too

    def add(self, tick: Tick, now: float, state: ThreadState = "") -> None:
        """Takes a tick, and what the kernel says of the training thread if it was asked."""
        last, self.tick, self.heard = self.tick, tick, now
        if tick.stack != last.stack:
            self.stack_changed = now
        if last.importing or last.joining:
            self.set_up = now
        if _has_moved(last, tick):
            self._end_pause(last.step, now)
        self.stepless.add(tick, self._traffic.add(last, tick), now)
        if tick.step != last.step:
            self._steps.append((now, tick.step))
            self.first_step = self.first_step or now
            if tick.gpu_timed:
                self.gpu_share.note_step(tick.step, tick.last_step)
        if tick.step:
            self._waits.add(tick, state, now)

    def _end_pause(self, step: int, now: float) -> None:
        if step and now - self.moved > STALL_AFTER / 2:
            pause = Pause(self.moved, step, now - self.moved)
            if pause.length >= self.stall_after(now):
                self._stalls.append(pause)
            self._pauses.append(pause)
        self.moved = now

    def uncounted_for(self, now: float) -> float:
        """Returns the seconds for which the script has run with no step to count; 0 until they are many."""
        setting_up = self.tick.time and (self.tick.importing or self.tick.joining)
        if not self._running_since and now - self.set_up > SET_UP_TIMEOUT and not setting_up:
            self._running_since = self.set_up
        return now - self._running_since if self._running_since and not self.tick.step else 0.0

    @property
    def unsynced(self) -> int:
        """The steps since the last gradient sync; 0 where that cannot be known."""
        return max(0, self.tick.step - self._traffic.synced_step)

    @property
    def step_time(self) -> float:
        """The recent mean, without the longest gap, which may be a save or a stall."""
        seen = list(self._steps)
        seen = [mark for mark in seen[:-5] if seen[-1][0] - mark[0] < STEP_TIME_WINDOW] + seen[-5:]
        gaps = sorted((later[0] - sooner[0], later[1] - sooner[1]) for sooner, later in pairwise(seen))
        gaps = gaps[:-1] or gaps
        steps = sum(count for _, count in gaps)
        return sum(seconds for seconds, _ in gaps) / steps if steps > 0 else 0.0

    def stall_after(self, now: float) -> float:
        """Returns the seconds without progress after which a pause is a stall."""
        if self.tick.exiting:
            return STALL_AFTER
        if self.tick.importing:
            return IMPORT_PATIENCE
        pauses = sorted(
            length for began, _, length in list(self._pauses) if now - began - length < PAUSE_MEMORY
        )
        usual = 1.5 * pauses[-3] if len(pauses) >= 3 else 0.0
        return max(STALL_AFTER, min(usual, max(STALL_AFTER_MOST, 3 * self.step_time)))

    def in_routine(self, now: float) -> bool:
        """Whether this pause is like two earlier ones, in length and in its interval of steps or seconds."""
        if self.tick.exiting:
            return False
        idle, slack = now - self.moved, 1 + self.step_time
        return any(
            second.began - first.began >= ROUTINE_APART
            and idle < ROUTINE_SLACK * min(first.length, second.length)
            and (
                0 < second.step - first.step == self.tick.step - second.step
                or abs(self.moved - 2 * second.began + first.began) < slack
            )
            for first, second in combinations(list(self._stalls), 2)
        )

    def share_waiting(self, now: float) -> Share | None:
        """Returns how much of its time the rank waits for others, or None while that is unknown."""
        tick = self.tick
        if tick.asynchronous and tick.blocking_wait:
            return None
        if not (tick.asynchronous and tick.gpu_timed) or self.gpu_share.unavailable:
            return self._waits.share(self.step_time, tick.asynchronous, now)
        if not (figure := self.gpu_share.figure):
            return None
        place, host_busy = host_work(self._waits.recent(self.step_time, tick.time - figure.since, now))
        return Share(figure.waiting, figure.steps, place, "gpu", host_busy)


def _has_moved(last: Tick, tick: Tick) -> bool:
    """Whether a rank has made progress between two ticks. The end of its imports or of its script counts."""
    imported = last.importing and not tick.importing and not tick.step
    ended = tick.exiting and not last.exiting
    counted = (tick.issued, tick.completed) != (last.issued, last.completed)
    return counted or imported or ended
