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
        shortest, longest = self._scheduler.poll_every
        pause, last = shortest, Poll(0.0)
        while not self._closed:
            hurried = self._hurry.is_set()
            self._hurry.clear()
            self._results.append(poll := self._poll())
            if not poll.error and (hurried or poll.nodes != last.nodes):
                pause = shortest
            else:
                pause = min(longest, SLOWING * pause)
            last = poll
            time.sleep(shortest)
            self._hurry.wait(pause - shortest)
