"""Notices that a rank goes on issuing collectives but makes no step, and finds the loop that it stays in."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from agent_plugin.monitor.loops import Loop, is_without_gradients, loops_around
from agent_plugin.monitor.tick import Tick
from agent_plugin.probe.frames import Place

STEPLESS_AFTER = 10.0  # seconds without a step
BURST_GAP = 1.0  # seconds; collectives that are closer together count as one burst
MIN_BURSTS = 3  # fewer are the barriers around a save or another pause
QUIET_AFTER = 3.0  # seconds without a collective, at least, after which the rank has stalled instead
RECENT_STACKS = 40  # about the last 10 s
LOOP_SHARE = 0.7  # of the recent stacks; an epoch's end or a log line may be outside the loop
MAX_REMEMBERED = 256  # stacks from ordinary steps

UserStack = tuple[Place, ...]  # the user's frames, innermost first


class SteplessPeriod(NamedTuple):
    """A long period with collectives but no step. The log calls it a drought; see `events.StepDrought`."""

    began: float  # when the last step was seen
    usual: float  # the most seconds between two steps before
    collectives: int  # issued since the last step
    where: Place | None  # the user's line at which the rank was seen most often
    loop: Loop | None  # the loop that it stays in
    evaluating: bool  # a model is in eval mode, or the loop runs without gradients


def _loops(stack: UserStack) -> list[Loop]:
    """Returns the loops that a stack is in, outermost first."""
    found, without_gradients = [], False
    for file, line, _ in reversed(stack):
        for loop in loops_around(file, line):
            found.append(loop._replace(without_gradients=without_gradients or loop.without_gradients))
        without_gradients = without_gradients or is_without_gradients(file, line)
    return list(dict.fromkeys(found))


def _first_lines(stacks: Iterable[UserStack]) -> set[tuple[str, int]]:
    return {(loop.file, loop.line) for stack in stacks for loop in _loops(stack)}


class SteplessDetector:
    """Follows one rank's ticks for a `SteplessPeriod`."""

    def __init__(self) -> None:
        self._tick = Tick()
        self._stepped = 0.0  # when its latest step or replay was seen
        self._longest_gap = 0.0
        self._collectives = 0  # since then
        self._bursts: deque[float] = deque(maxlen=MIN_BURSTS)  # when the latest ones began
        self._stacks: deque[UserStack] = deque(maxlen=RECENT_STACKS)  # since the latest step
        self._step_stacks: set[UserStack] = set()  # from which steps were made
        self._ordinary_stacks: set[UserStack] = set()  # seen in steps of the usual length

    def add(self, tick: Tick, collectives: int, now: float) -> None:
        """Takes a tick, and how many collectives were issued since the one before."""
        last, self._tick = self._tick, tick
        if (tick.step, tick.replays) != (last.step, last.replays):
            self._note_step(last, now)
        elif collectives:
            self._collectives += collectives
            if now - (self._bursts[-1] if self._bursts else self._stepped) >= BURST_GAP:
                self._bursts.append(now)
        if tick.step_frames and len(self._step_stacks) < MAX_REMEMBERED:
            self._step_stacks.add(tick.step_frames)
        self._stacks.append(tick.user_frames)

    def _note_step(self, last: Tick, now: float) -> None:
        if self._stepped:
            self._longest_gap = max(self._longest_gap, now - self._stepped)
            if not last.paused and len(self._ordinary_stacks) < MAX_REMEMBERED:
                self._ordinary_stacks.update(self._stacks)
        self._stepped, self._collectives = now, 0
        self._bursts.clear()
        self._stacks.clear()

    def began(self, now: float) -> float | None:
        """Returns when the current period began, if there is one. Unlike `describe`, it reads no source."""
        stepped, bursts = self._stepped, list(self._bursts)
        if not stepped or len(bursts) < MIN_BURSTS or bursts[-1] - stepped < STEPLESS_AFTER:
            return None
        usual_gap = min(bursts[-1] - bursts[-2], bursts[-2] - bursts[-3])
        return stepped if now - bursts[-1] <= max(QUIET_AFTER, 2 * usual_gap) else None

    def describe(self, now: float) -> SteplessPeriod | None:
        """Returns the period without steps that is going on now, if any."""
        if (began := self.began(now)) is None:
            return None
        stacks = list(self._stacks)
        places = Counter(stack[0] for stack in stacks if stack)
        where = places.most_common(1)[0][0] if places else None
        loop = self._loop(stacks)
        if loop:
            without_gradients = loop.without_gradients
        else:  # the loop may be a library's, below the user's `no_grad`
            without_gradients = bool(stacks) and all(map(_calls_without_gradients, stacks))
        evaluating = self._tick.evaluating or without_gradients
        return SteplessPeriod(began, self._longest_gap, self._collectives, where, loop, evaluating)

    def _loop(self, stacks: list[UserStack]) -> Loop | None:
        """Returns the outermost loop that most stacks are in, and that no step was made in."""
        training = _first_lines(list(self._step_stacks))
        seen = Counter(loop for stack in stacks for loop in _loops(stack))  # keeps the order of nesting
        loops = [
            loop
            for loop, count in seen.items()
            if count >= LOOP_SHARE * len(stacks) and (loop.file, loop.line) not in training
        ]
        # A `for` loop that every step runs through, such as one over micro-batches, is not what holds it.
        ordinary = _first_lines(list(self._ordinary_stacks))
        unusual = [loop for loop in loops if loop.kind == "open" or (loop.file, loop.line) not in ordinary]
        return next(iter(unusual or loops), None)


def _calls_without_gradients(stack: UserStack) -> bool:
    return any(is_without_gradients(file, line) for file, line, _ in stack)
