"""Remembers a value's recent changes, so that a recorder entry can be matched to it by its time."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from time import time_ns
from typing import Generic, TypeVar

T = TypeVar("T")

CHANGES_KEPT = 2_048  # as many as the recorder has entries by default


class History(Generic[T]):
    """The latest changes of one value, on the recorder's clock."""

    def __init__(self, initial: T) -> None:
        self.latest = initial
        self._changes: deque[tuple[int, T]] = deque([(0, initial)], maxlen=CHANGES_KEPT)

    def set(self, value: T) -> None:
        if value != self.latest:
            self.latest = value
            self._changes.append((time_ns(), value))

    def reader(self) -> Callable[[int], T | None]:
        """Returns a function from a time in nanoseconds to the value then, or None if that is forgotten."""
        changes = self._changes.copy()
        times, values = [time for time, _ in changes], [None, *(value for _, value in changes)]
        return lambda time: values[bisect_right(times, time)]
