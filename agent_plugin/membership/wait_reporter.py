"""Says whom a node is waiting for: in the log at once, and on stderr when it takes a while."""

from elasticboard.events import RendezvousWaiting
from elasticboard.log import Recorder
from elasticboard.system.stderr import warn
from elasticboard.system.stopwatch import Stopwatch

PRINT_AFTER = 3.0  # seconds


class WaitReporter:
    """Times one wait at the rendezvous, and reports when what it waits for changes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stopwatch = Stopwatch()
        self._printed: RendezvousWaiting | None = None
        self.latest: RendezvousWaiting | None = None

    @property
    def waited(self) -> float:
        return self._stopwatch.elapsed

    def restart(self) -> None:
        self._stopwatch = Stopwatch()

    def _is_news(self, waiting: RendezvousWaiting) -> bool:
        if (latest := self.latest) and latest.awaiting == waiting.awaiting == "nodes" and latest != waiting:
            # In a large job the count changes with every poll, so only a rise by a tenth counts.
            return 10 * abs(latest.present - waiting.present) >= waiting.needed
        return waiting != latest

    def report(self, waiting: RendezvousWaiting) -> None:
        if self._is_news(waiting):
            self.latest = waiting
            self._recorder.emit(waiting)
        enough = waiting.awaiting == "nodes" and waiting.present >= waiting.needed
        if self.latest != self._printed and not enough and self.waited > PRINT_AFTER:
            self._printed = self.latest
            warn(f"{self._recorder.node}: {waiting.describe()}.")
