"""Reads when a GPU passed the marks of a step, from CUDA events. It never waits for the GPU.

A host only queues a GPU's work, so its own clock says little about where the time goes. All calls come from
the thread that trains or from autograd's: on any other, CUDA might set up a context on the wrong device.
"""

import sys
from typing import Any


class GpuClock:
    def __init__(self, device: object) -> None:
        self._cuda = sys.modules["torch"].cuda
        self._device = device
        self._stream = self._cuda.current_stream(device)  # on which the script began a backward pass
        self._spare: list[Any] = []

    def is_on_own_stream(self) -> bool:
        """Whether the calling thread queues its work on that stream, and not on one that overlaps it."""
        return bool(self._cuda.current_stream(self._device) == self._stream)

    def record(self) -> object:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def read(self, events: list[Any]) -> list[float] | None:
        """Returns each event's seconds since the first, or None while the GPU has not passed the last."""
        if not events[-1].query():
            return None
        seconds = [events[0].elapsed_time(event) / 1000 for event in events]
        self._spare += events
        return seconds
