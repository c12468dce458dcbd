"""Detectors see every value that this node's ranks measure, before any thinning.

To add one, write a class with a method `see` and add it to `DETECTORS`. It reports by returning events, of a
kind of its own, which a rule then reads with `job.all(...)`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from agent_plugin.monitor.measuring.samples import Sample
from agent_plugin.monitor.memory.gpu import GpuMemoryReadings
from agent_plugin.monitor.silent.loss_detector import LossDetector
from agent_plugin.monitor.worker import Worker
from elasticboard.events import Event


class Detector(Protocol):
    """Each round gets a new one, for all ranks of the node. Only one thread calls it at a time."""

    def see(self, worker: Worker, values: Mapping[str, Sequence[Sample]]) -> Iterable[Event]:
        """Takes one rank's new values by name, in their order, and returns the events to log.

        It is called about four times a second while there are any, and once more when the worker has ended.
        The values of `eb.log` are not among them.
        """


DETECTORS: tuple[Callable[[], Detector], ...] = (GpuMemoryReadings, LossDetector)
