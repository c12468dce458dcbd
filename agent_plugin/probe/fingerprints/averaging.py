"""Notices local SGD: weights that change between an optimizer's step and the next backward pass."""

from collections import deque
from collections.abc import Callable
from math import isfinite
from typing import Any
from weakref import ref

from ..measuring.meter import Meter
from .tensors import HostCopy, can_sample, sample

ELEMENTS = 8
KEPT = 256  # differences that wait for the next fingerprint


class Averaging:
    """Compares a few elements of one parameter after each step and before the next backward pass."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.seen = False
        self._parameter: Callable[[], Any] = lambda: None
        self._optimizer_id = 0
        self._after_step: Any = None
        self._changes: deque[Any] = deque(maxlen=KEPT)

    def watch(self, parameter: Any, optimizer_id: int) -> None:
        """Watches this parameter, or with None nothing.

        A step of any optimizer but the given one counts as averaging, as the outer one of DiLoCo is.
        """
        self._optimizer_id = optimizer_id
        if parameter is not self._parameter():
            self._parameter = (lambda: None) if parameter is None else ref(parameter)
            self._after_step = None
            self._changes.clear()

    def stepped(self, optimizer: object) -> None:
        if self._optimizer_id not in (0, id(optimizer)):
            return
        parameter = None if self.seen else self._parameter()
        if parameter is not None and can_sample(parameter):
            self._after_step = sample(parameter, ELEMENTS).clone()

    def backward_begins(self) -> None:
        before, self._after_step = self._after_step, None
        if before is not None and (parameter := self._parameter()) is not None and can_sample(parameter):
            now = sample(parameter, ELEMENTS)
            if (now.shape, now.device) == (before.shape, before.device):
                self._changes.append(now - before)

    def collect(self) -> HostCopy | None:
        """Begins to copy the changes since the last call."""
        changes = [self._changes.popleft() for _ in range(len(self._changes))]
        return HostCopy(self._meter, changes) if changes else None

    def read(self, changes: HostCopy | None) -> bool:
        """Returns whether the weights have ever been changed between steps."""
        if changes and not self.seen:
            self.seen = any(change != 0 and isfinite(change) for change in changes.values)
        return self.seen
