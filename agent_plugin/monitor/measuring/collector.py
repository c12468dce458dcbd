"""Collects the measurements of a node's workers, and passes them on."""

import math
import threading
import time
from collections.abc import Sequence

from msgspec.structs import replace

from agent_plugin.monitor.measuring.detectors import DETECTORS, Detector
from agent_plugin.monitor.measuring.node_curves import NodeCurves
from agent_plugin.monitor.measuring.samples import Name, Sample, SampleReader
from agent_plugin.monitor.safety import harmless
from agent_plugin.monitor.worker import Worker
from elasticboard import events as ev
from elasticboard.events.measurements import to_number
from elasticboard.log import Recorder

STEP_TIME, MEMORY = Name("step_time", "curve"), Name("memory", "curve")


class Collector:
    """Reads what the probes have measured, for the detectors, the pulse and the log. Any thread may call."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._lock = threading.Lock()
        self._round = 0
        self._curves: NodeCurves | None = None
        self._detectors: list[Detector] = []
        self._readers: dict[Worker, SampleReader] = {}
        self._not_finite: set[tuple[int, Name]] = set()  # of which the log has been told in this round
        self._began = self._written = -math.inf

    @property
    def is_detailed(self) -> bool:
        return bool(self._curves and self._curves.detailed)

    def collect(self, workers: Sequence[Worker]) -> None:
        """Takes in what is new of all the node's workers, and logs it if that is due."""
        with self._lock:
            for worker in workers:
                self._read(worker, workers)
            if self._curves:
                now = time.monotonic()
                if now - self._written >= self._curves.allowance.write_gap(now - self._began):
                    self._write()

    def finish(self, worker: Worker, workers: Sequence[Worker]) -> None:
        """Logs the last values of a worker that has ended. Those of a large job wait for the node's last."""
        with self._lock:
            self._read(worker, workers)
            if self._curves and worker.round == self._round:
                self._curves.end(worker.rank)
                if self._curves.detailed or all(other.exited for other in workers):
                    self._write()

    def flush(self) -> None:
        with self._lock:
            self._write()

    def recent(self, round: int) -> tuple[ev.Table, ...]:
        """Returns the tables for a pulse of this round."""
        with self._lock:
            return self._curves.recent(time.monotonic()) if self._curves and round == self._round else ()

    def _write(self) -> None:
        self._written = time.monotonic()
        for record in self._curves.take(self._written) if self._curves else ():
            self._recorder.measure(replace(record, round=self._round))

    def _read(self, worker: Worker, workers: Sequence[Worker]) -> None:
        if not worker.shared_values or not worker.round or worker.round < self._round:
            return
        reader = self._readers.get(worker)
        if not reader or reader.memory is not worker.shared_values:
            reader = self._readers[worker] = SampleReader(worker.shared_values)
        values = reader.read()
        self._recorder.dropped += reader.lost
        reader.lost = 0
        if not values:
            return
        if worker.round > self._round:
            self._begin_round(worker, workers)
        assert self._curves
        if STEP_TIME in values and worker.memory:  # it was sampled a moment ago
            resident = float(worker.memory[-1][1])
            values[MEMORY] = [Sample(step, at, resident) for step, at, _ in values[STEP_TIME]]
        for name, samples in values.items():
            self._tell_if_not_finite(worker, name, samples)
            self._curves.add(worker.rank, name, samples)
        ours = {name.text: samples for name, samples in values.items() if name.kind == "curve"}
        for detector in self._detectors if ours else ():
            with harmless(self._recorder, "judge the measurements"):
                self._recorder.emit(*detector.see(worker, ours))

    def _begin_round(self, first: Worker, workers: Sequence[Worker]) -> None:
        self._write()
        if not self._curves:
            self._began = time.monotonic()
        ranks = [worker.rank for worker in workers]
        world_size = max(first.joining.world_size if first.joining else 0, max(ranks) + 1)
        self._round, self._curves = first.round, NodeCurves(ranks, world_size, self._curves)
        self._readers = {worker: own for worker, own in self._readers.items() if worker.round == first.round}
        self._detectors = [create() for create in DETECTORS]
        self._not_finite.clear()

    def _tell_if_not_finite(self, worker: Worker, name: Name, samples: list[Sample]) -> None:
        if (worker.rank, name) in self._not_finite:
            return
        if first := next((sample for sample in samples if not math.isfinite(sample.value)), None):
            self._not_finite.add((worker.rank, name))
            value, ago = to_number(first.value), round(time.monotonic() - first.time, 3)
            own_step = name.kind == "script_step"
            self._recorder.emit(
                ev.NonFiniteValue(
                    worker.rank, name.text, first.step, value, own_step, ago, round=worker.round
                )
            )
