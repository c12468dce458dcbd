"""Observes CUDA graphs. A replay moves none of torch's counters, and reading them can break a capture."""

import contextlib
from _thread import RLock
from collections.abc import Iterator
from types import ModuleType

from .channel import Channel
from .history import History
from .shared_counts import REPLAYS
from .steps import Steps
from .wrapping import Finish, observe

LOCK_TIMEOUT = 5.0  # seconds that a capture waits for a reading to end; one takes about 50 ms


class Graphs:
    """Counts replays, and keeps captures and readings of the recorder apart."""

    def __init__(self, channel: Channel, steps: Steps) -> None:
        self._channel = channel
        self._steps = steps
        self._reading = RLock()
        self._open: set[int] = set()  # ids of the graphs that are being captured
        self.capturing: History[bool] = History(False)
        self.replays = 0

    def watch(self, graphs: ModuleType) -> None:
        observe(graphs.CUDAGraph, "replay", self._replaying, self._channel)
        observe(graphs.CUDAGraph, "capture_begin", self._capture_beginning, self._channel)
        observe(graphs.CUDAGraph, "capture_end", self._capture_ending, self._channel)

    @property
    def is_capturing(self) -> bool:
        return bool(self._open)

    @contextlib.contextmanager
    def captures_held_back(self) -> Iterator[bool]:
        """Keeps a capture from beginning within the block. Yields False if one is under way."""
        locked = self._reading.acquire(timeout=LOCK_TIMEOUT)
        try:
            yield locked and not self._open
        finally:
            if locked:
                self._reading.release()

    def _replaying(self, *_: object, **__: object) -> None:
        self.replays += 1
        self._steps.shared[REPLAYS] = self.replays
        self._steps.note_stack()

    def _capture_beginning(self, graph: object, *_: object, **__: object) -> Finish:
        was_open = id(graph) in self._open
        with self.captures_held_back():
            self._open.add(id(graph))
            self.capturing.set(True)

        def finish(_: object, error: BaseException | None) -> None:
            if error and not was_open:
                self._close(graph)

        return finish

    def _capture_ending(self, graph: object, *_: object, **__: object) -> Finish:
        return lambda *_: self._close(graph)

    def _close(self, graph: object) -> None:
        self._open.discard(id(graph))
        self.capturing.set(bool(self._open))
