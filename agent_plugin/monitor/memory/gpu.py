"""Hands the probe's measurements of GPU memory to the thread that looks for growth."""

from collections.abc import Iterable, Mapping, Sequence

from agent_plugin.monitor.measuring.samples import Sample
from agent_plugin.monitor.worker import Worker
from elasticboard.events import Event


class GpuMemoryReadings:
    def see(self, worker: Worker, values: Mapping[str, Sequence[Sample]]) -> Iterable[Event]:
        if samples := values.get("gpu_memory"):
            worker.gpu_memory = samples[-1].step, int(samples[-1].value)
        return ()
