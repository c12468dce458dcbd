"""Collects the proven faults of this node's GPUs, and passes them on to the agent."""

import threading
from collections.abc import Callable

from elasticboard.events import HardwareFault

FRESH_WITHIN = 0.3  # seconds for a new reading; a driver that works needs a few milliseconds


class ProvenFaults:
    """The proven faults of the GPUs that this node's ranks use. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._faults: list[HardwareFault] = []
        self._callbacks: list[Callable[[HardwareFault], object]] = []
        self.refresh: Callable[[float], object] | None = None  # takes a new reading within so many seconds

    def subscribe(self, callback: Callable[[HardwareFault], object]) -> None:
        """Has `callback` called with each fault, also with earlier ones. It must not block."""
        with self._lock:
            self._callbacks.append(callback)
            earlier = list(self._faults)
        for fault in earlier:
            callback(fault)

    def first(self, fresh: bool = False) -> HardwareFault | None:
        """Returns the earliest fault.

        Ask with `fresh` when a worker has just failed: its GPU's fault may not have been read yet. That
        takes up to FRESH_WITHIN, and no time on a machine without GPUs.
        """
        if fresh and self.refresh and not self._faults:
            self.refresh(FRESH_WITHIN)
        with self._lock:
            return self._faults[0] if self._faults else None

    def is_news(self, fault: HardwareFault) -> bool:
        """Whether a fault is the first of its GPU, or the first that has an Xid."""
        with self._lock:
            return not any(known.gpu == fault.gpu and (known.xid or not fault.xid) for known in self._faults)

    def add(self, fault: HardwareFault) -> None:
        with self._lock:
            self._faults.append(fault)
            callbacks = list(self._callbacks)
        for callback in callbacks:
            callback(fault)

    def forget(self) -> None:
        """Drops the faults so far, for a node that is readmitted. Only new evidence makes another."""
        with self._lock:
            self._faults = []
