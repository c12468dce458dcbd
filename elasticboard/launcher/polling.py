"""Asks a scheduler about its nodes: often while things change, seldom while they do not."""

import threading
import time
from dataclasses import dataclass, field

from elasticboard.launcher.scheduler import NodeStatus, Refused, Scheduler, Unreachable

SLOWING = 1.5  # the factor by which the pause grows after each poll that brought no news


@dataclass(frozen=True)
class Poll:
    """The outcome of one poll."""

    began: float  # on the monotonic clock
    nodes: list[NodeStatus] = field(default_factory=list)
    error: str = ""  # why the scheduler did not answer


def next_pause(pause: float, limits: tuple[float, float], eventful: bool) -> float:
    """Returns the seconds until the next poll, given the last pause and whether anything is happening."""
    shortest, longest = limits
    return shortest if eventful else min(longest, SLOWING * pause)


class Poller:
    """Polls in a thread, so that a slow scheduler holds nothing up. This machine is polled on the spot."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._results: list[Poll] = []
        self._hurry = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="elasticboard-poller", daemon=True)
        if scheduler.name != "local":
            self._thread.start()

    def take(self) -> list[Poll]:
        """Returns the polls that have finished since the last call."""
        if self._scheduler.name == "local":
            return [self._poll()]
        return [self._results.pop(0) for _ in range(len(self._results))]

    def hurry(self) -> None:
        """Says that a change is to be expected. The shortest pause between two polls still holds."""
        self._hurry.set()

    def close(self) -> None:
        self._closed = True
        self._hurry.set()

    def _poll(self) -> Poll:
        began = time.monotonic()
        try:
            return Poll(began, self._scheduler.poll())
        except (Unreachable, Refused) as error:
            return Poll(began, error=str(error) or "no answer")

    def _run(self) -> None:
        limits = self._scheduler.poll_every
        shortest = limits[0]
        pause, last = shortest, Poll(0.0)
        while not self._closed:
            hurried = self._hurry.is_set()
            self._hurry.clear()
            try:
                poll = self._poll()
            except Exception as error:  # it is logged; without this thread no node would ever be requeued
                poll = Poll(time.monotonic(), error=f"{type(error).__name__}: {error}")
            self._results.append(poll)
            eventful = not poll.error and (hurried or poll.nodes != last.nodes)
            pause = next_pause(pause, limits, eventful)
            last = poll
            time.sleep(shortest)
            self._hurry.wait(pause - shortest)
