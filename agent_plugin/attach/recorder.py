"""Keeps this host's records in memory too, so that a verdict is possible when the log cannot be written."""

import itertools
import threading

from msgspec.structs import replace

from elasticboard.events import Event, Pulse, Record
from elasticboard.log import Log, Recorder
from elasticboard.reading.feed import Moment
from elasticboard.state import Job


class RememberingRecorder(Recorder):
    """A recorder that also folds what it writes into a `Job` of its own."""

    def __init__(self, log: Log, node: str) -> None:
        super().__init__(log, node)
        self._local_job = Job("")
        self._numbers = itertools.count(1)
        self._remembering = threading.Lock()

    def emit(self, *events: Event) -> None:
        for event in events:
            self._remember(event)
        super().emit(*events)

    def pulse(self, pulse: Pulse) -> None:
        self._remember(replace(pulse, kept=False))
        super().pulse(pulse)

    def moment(self) -> Moment:
        """Returns the job as this host alone knows it."""
        return Moment(self._local_job, self.clock.local())

    def _remember(self, record: Record) -> None:
        with self._remembering:
            stamps = {
                "time": self.clock.local(),
                "seq": next(self._numbers),
                "round": record.round or self.round,
            }
            self._local_job = self._local_job.extended(
                [replace(record, node=self.node, writer=self.writer, **stamps)]
            )
