"""Reads the log on a thread of its own, so that nobody else is caught in a call that never returns."""

import threading
import time

from agent_plugin.monitor.safety import harmless
from elasticboard.log import LogError, Recorder
from elasticboard.log.failure import CallTracker, Failure
from elasticboard.reading.following import Follower
from elasticboard.state import Job

STEP = 0.1  # seconds between checks that a read is making progress
RETRY_AFTER = 1.0  # seconds


class LogReader:
    """Follows the job that a recorder writes to, whenever it is asked."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._calls = CallTracker("unreadable")
        self._job = Job("")
        self._follower: Follower | None = None
        self._asked = self._answered = 0
        self._cpu_time = 0.0
        self._progressed = 0.0
        self._idle_steps = 0
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="elasticboard-reader", daemon=True)
        self._thread.start()

    def read(self, patience: float) -> Job:
        """Returns the job as the log has it now, or as it last had it if the log fails.

        It does not wait for a read that has made no progress for `patience` seconds.
        """
        with self._changed:
            wanted = self._asked = self._asked + 1
            self._changed.notify_all()
            while self._answered < wanted:
                if self._is_making_progress():
                    self._idle_steps = 0
                if self._idle_steps * STEP >= patience:
                    break
                if not self._changed.wait(STEP):
                    self._idle_steps += 1
            job_id = self._recorder.job or ""
            return self._job if self._job.id == job_id else Job(job_id)

    @property
    def failure(self) -> Failure | None:
        """The failure of the latest read, if any. A read that is only slow, as in a large job, is none."""
        failure = self._calls.failure
        if failure and failure.problem == "hung":
            self._is_making_progress()
            return Failure("hung", "", max(failure.since, self._progressed))
        return failure

    def _is_making_progress(self) -> bool:
        """Whether the thread has used the CPU since the last call. One blocked on storage uses none."""
        if not hasattr(time, "pthread_getcpuclockid"):  # it is not Linux
            return False
        before = self._cpu_time
        self._cpu_time = time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident or 0))
        if self._cpu_time > before:
            self._progressed = time.monotonic()
        return self._cpu_time > before

    def _advance(self, job_id: str) -> None:
        self._calls.begin()
        try:
            if not self._follower or self._job.id != job_id:
                self._follower = Follower(self._recorder.log, job_id, "overview", replays=False)
            self._job = self._follower.advance()
        except Exception as error:
            self._calls.fail(error)
            if not isinstance(error, LogError | OSError):
                raise
        else:
            self._calls.succeed()

    def _run(self) -> None:
        while True:
            with self._changed:
                retry = RETRY_AFTER if self._calls.has_error else None
                self._changed.wait_for(lambda: self._asked > self._answered, retry)
                asked = self._asked
            if job_id := self._recorder.job:
                with harmless(self._recorder, "read the log"):
                    self._advance(job_id)
            with self._changed:
                self._answered, self._idle_steps = asked, 0
                self._changed.notify_all()
