"""Puts a node's view of the job together from the log, its own memory and the other nodes."""

from agent_plugin.fallback.log_reader import LogReader
from agent_plugin.fallback.outages import Outages
from agent_plugin.fallback.peers import Peers
from elasticboard.events import Record
from elasticboard.log import Recorder
from elasticboard.reading.feed import Moment
from elasticboard.state import Job

PATIENCE = 0.4  # seconds; a read that storage holds up for longer is not waited for
OWN_WRITES_WITHIN = 0.2  # seconds for which a final verdict waits to see whether the log takes its evidence


def _lacks(logged: Job, record: Record) -> bool:
    """Whether a record is missing from the log, judged by its writer's last sequence number there."""
    state = logged.writers.get(record.writer)
    return not state or record.seq > state.seq


class JobView:
    """Completes the log with the records that have not reached it. No call waits for storage that hangs."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._reader = LogReader(recorder)
        self._outages = Outages(recorder)
        self.peers = Peers(recorder.clock)

    def check_storage(self, urgent: bool = False) -> None:
        """Logs the beginning or the end of an outage. Call it several times a second."""
        failures = [item for item in (self._recorder.calls.failure, self._reader.failure) if item]
        # An error says more than a call that is under way, and one in writing more than one in reading.
        errors = [item for item in failures if item.problem != "hung"]
        oldest = min(failures, key=lambda item: item.since, default=None)
        self._outages.check(errors[0] if errors else oldest, urgent and self._recorder.calls.has_error)

    def moment(self, ended_round: int | None = None, patience: float = PATIENCE) -> Moment:
        """Returns the job now. With `ended_round`, the last evidence of that round is looked for too.

        `patience` is the seconds for which storage may hold the reading up.
        """
        if ended_round:
            self._recorder.flush(OWN_WRITES_WITHIN)
        read_at, logged = self._recorder.clock.now(), self._reader.read(patience)
        self.check_storage(urgent=bool(ended_round))
        self.peers.ask(logged, read_at, ended_round)
        records = [*self._recorder.recent(), *self.peers.records()]
        job = logged.extended(item for item in records if _lacks(logged, item))
        return Moment(job, self._recorder.clock.now())
