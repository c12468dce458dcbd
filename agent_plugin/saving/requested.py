"""Makes the saves after which training goes on: on a command, and before Slurm's time limit."""

import os
import queue
import time

from agent_plugin.membership import Cause, Session
from agent_plugin.saving.series import FILES_TIMEOUT, Occasion, Series
from agent_plugin.saving.votes import Vote, of_all

TIME_LIMIT_MARGIN = 30.0  # seconds, besides --save-timeout, by which a save comes before Slurm's time limit


def _time_limit() -> float:
    """Returns when Slurm ends this job, in seconds since the epoch. It tells that from version 23.02 on."""
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    return float(end) if end.isdecimal() and int(end) else float("inf")


class Requests:
    """Puts the requests of all nodes into one order through the store, and serves them."""

    def __init__(self, session: Session, series: Series) -> None:
        self._session = session
        self._series = series
        self._own: queue.SimpleQueue[Occasion] = queue.SimpleQueue()
        self._served = 0
        self._due = _time_limit() - series.settings.timeout - TIME_LIMIT_MARGIN

    def add(self, command: str) -> None:
        self._own.put(Occasion("command", command))

    def next(self) -> Occasion | None:
        """Returns the request that all nodes serve next, if there is one."""
        if self._session.rank == 0 and self._series.monitor.training and time.time() > self._due:
            self._due = float("inf")
            self._own.put(Occasion("time_limit"))
        key = f"save/request/{self._served}"
        if self._own.empty():
            return self._session.records.get(key, Occasion)
        own = self._own.get()
        if (first := self._session.records.propose(key, own)) != own:
            self._own.put(own)
        return first

    def serve(self, occasion: Occasion) -> None:
        """Has all ranks save and train on. Ends the round if one does not come back."""
        self._served += 1
        session, series = self._session, self._series
        attempt = series.attempt(str(self._served))
        try:
            with series.monitor.expecting_pause():
                result = attempt.together(lambda: "the round has ended" if session.cause else "", stops=False)
                series.conclude(attempt, result, occasion)
                if series.must_undo and not series.stuck:  # or a rank might save beside the undoing
                    series.voting.agree(f"{attempt.token}/undone", lambda _: Vote(), of_all, FILES_TIMEOUT)
                    series.must_undo = False
        finally:
            if not series.stuck:
                series.ranks.order("release")
        if series.stuck:
            session.end(Cause("command", f"a save could not finish: {result.vote.trouble}"))
