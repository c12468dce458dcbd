"""Logs the probes' messages, and passes each on to the part of the monitor that it concerns."""

from collections.abc import Callable

from msgspec.structs import replace

from agent_plugin.health.watch import HealthWatch
from agent_plugin.monitor import evidence, messages
from agent_plugin.monitor.awake import AwakeClock
from agent_plugin.monitor.devices import memory_report
from agent_plugin.monitor.measuring.collector import Collector
from agent_plugin.monitor.profiles import Profiles
from agent_plugin.monitor.safety import harmless
from agent_plugin.monitor.setup import node_setup
from agent_plugin.monitor.silent.earlier_saves import EarlierSaves
from agent_plugin.monitor.worker import Worker
from elasticboard import events as ev
from elasticboard.log import Recorder


def _tells_of_an_end(message: messages.Message) -> bool:
    if isinstance(message, messages.Evidence):
        return message.reason != "request"
    return isinstance(message, messages.Report) and isinstance(message.event, ev.WorkerRaised)


class MessageLog:
    """Runs on the monitor's thread for events."""

    def __init__(
        self,
        recorder: Recorder,
        clock: AwakeClock,
        folder: str,
        workers: Callable[[], list[Worker]],
        measurements: Collector,
        health: HealthWatch,
        profiles: Profiles,
    ) -> None:
        self._recorder = recorder
        self._clock = clock
        self._folder = folder
        self._workers = workers
        self._measurements = measurements
        self._health = health
        self._profiles = profiles
        self._earlier_saves = EarlierSaves(recorder)
        self._setup: ev.NodeSetup | None = None  # as last logged

    def record(self, worker: Worker, message: messages.Message) -> None:
        """Logs a message, or holds it back while its worker has no rank or its end is in doubt."""
        if not worker.round:
            worker.held.append(message)
        elif worker.is_in_doubt and _tells_of_an_end(message) and not worker.exited:
            worker.last_words.append(message)
        else:
            self.log(worker, message)

    def log(self, worker: Worker, message: messages.Message) -> None:
        if _tells_of_an_end(message) and worker.dismissed():
            return
        if isinstance(message, messages.Report):
            if not worker.rank and isinstance(message.event, ev.CheckpointBegan):
                with harmless(self._recorder, "read the measurements"):  # a save tells of the loss before it
                    self._measurements.collect(self._workers())
            events = evidence.reported(worker, message, self._clock.now())
            with harmless(self._recorder, "read the node's health"):
                self._note_health(worker, message.event)
            self._recorder.emit(*events)
            self._earlier_saves.note(replace(message.event, rank=worker.rank, round=worker.round))
            self._recorder.dropped += worker.throttle.dropped
            worker.throttle.dropped = 0
        elif isinstance(message, messages.Described):
            self._recorder.emit(evidence.described(worker, message.model))
        elif isinstance(message, messages.SavePlan):  # other nodes' own disks may never get a whole model
            self._health.expect_checkpoint(message.folder, 0 if worker.rank else message.size)
        elif isinstance(message, messages.Setup):
            self._note_setup(worker, message)
        elif isinstance(message, messages.Profiling):
            self._profiles.note(worker, message)
        elif isinstance(message, messages.Evidence):
            self._recorder.emit(self.snapshot(worker, message.reason, message.snapshot))

    def _note_setup(self, worker: Worker, message: messages.Setup) -> None:
        if all(worker.rank <= other.rank for other in self._workers()):
            before, self._setup = self._setup, node_setup(worker, message, self._health.memory)
            if self._setup != before:
                self._recorder.emit(self._setup)

    def _note_health(self, worker: Worker, event: messages.ProbeEvent) -> None:
        if not isinstance(event, ev.WorkerRaised):
            self._health.note_checkpoint(replace(event, rank=worker.rank))
        elif report := memory_report(worker, event.error, self._health):
            self._recorder.emit(report)

    def snapshot(
        self, worker: Worker, reason: evidence.Reason, answer: messages.Answer | None
    ) -> ev.Snapshot:
        if held := worker.throttle.release(self._clock.now()):  # a save explains what the snapshot shows
            self._recorder.emit(*held)
        return evidence.snapshot(worker, reason, answer, self._folder, self._clock.now())
