"""Turns calls to the log that keep failing into one pair of events for each outage."""

import threading
import time

from elasticboard import events as ev
from elasticboard.log import Recorder
from elasticboard.log.failure import Failure
from elasticboard.system.stderr import warn

FAILED_AFTER = 1.2  # seconds; below the 2 s of the quickest verdict, which is to mention it
RESTORED_AFTER = 3.0  # seconds without a failure; by then the other nodes have written their backlog too
TELL_HUNG_AFTER = 5.0  # seconds; a busy file server pauses for less
LONGEST_STEP = 0.5  # seconds that one gap between checks counts at most; the node may have frozen


class Outages:
    """Logs when this node loses the log and when it has it back."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._lock = threading.Lock()
        self._checked = time.monotonic()
        self._seen: Failure | None = None
        self._lasted = 0.0  # seconds for which `_seen` has been what it is
        self._logged: Failure | None = None
        self._last_failed = 0.0
        self._told_restored = False

    def check(self, failure: Failure | None, urgent: bool = False) -> None:
        """Takes in the log's present failure. Call it several times a second.

        With `urgent` a verdict is due now, so an error is logged however new it is.
        """
        with self._lock:
            now = time.monotonic()
            step, self._checked = min(LONGEST_STEP, now - self._checked), now
            self._lasted = self._lasted + step if failure == self._seen else 0.0
            self._seen = failure
            if failure and (self._lasted >= FAILED_AFTER or (urgent and failure.problem != "hung")):
                self._fail(failure, now)
            elif self._logged and now - self._last_failed >= RESTORED_AFTER:
                self._restore(self._logged)

    def _fail(self, failure: Failure, now: float) -> None:
        source, self._last_failed = self._recorder.log.source, now
        if not self._logged or self._logged.problem != failure.problem:
            self._logged = failure
            began_ago = round(now - failure.since, 1)
            self._recorder.emit(ev.LogFailed(failure.problem, source, failure.detail, began_ago))
        # The recorder tells of errors itself, but cannot while it is caught in a call.
        if failure.problem == "hung" and self._lasted >= TELL_HUNG_AFTER:
            self._recorder.tell_outage(f"its storage has not answered for {self._lasted:.0f} s")

    def _restore(self, failure: Failure) -> None:
        self._logged = None
        self._recorder.emit(restored := ev.LogRestored(round(self._last_failed - failure.since, 1)))
        if self._recorder.told_outage and not self._told_restored:
            self._told_restored = True
            warn(f"{restored.describe()}.")
