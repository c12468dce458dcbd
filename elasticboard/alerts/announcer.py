"""Sends a job's alerts from one of its own processes, and logs them for whoever does so next."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from elasticboard import events as ev
from elasticboard.alerts.delivery import Courier
from elasticboard.alerts.messages import Board, compose
from elasticboard.alerts.policy import Notice, Policy
from elasticboard.alerts.receivers import Receiver
from elasticboard.log import LogError, Recorder
from elasticboard.reading.feed import Moment
from elasticboard.system.stderr import warn

LOOK_EVERY = 0.3  # seconds, at least
LOOKING_SHARE = 0.2  # of a core, at most
LAST_LOOK = 5.0  # seconds by which reading the log may hold up an exit


class Announcer:
    """Calls `look`, which passes the messages that are `due` to `send`, on a thread until `close`."""

    def __init__(
        self,
        recorder: Recorder,
        receivers: Sequence[Receiver],
        board_url: Callable[[], str],
        look: Callable[[], None],
    ) -> None:
        self._recorder = recorder
        self._receivers = receivers
        self._board_url = board_url
        self._look = look
        self._policy = Policy()
        self._courier = Courier(receivers, self._report)
        self._closed = threading.Event()
        self._looking = threading.Lock()
        self._has_failed = False

    def start(self) -> None:
        self._recorder.emit(ev.AlertsEnabled(tuple(receiver.fingerprint for receiver in self._receivers)))
        threading.Thread(target=self._run, name="elasticboard-announcer", daemon=True).start()

    def due(self, moment: Moment, *, last_look: bool = False) -> list[Notice]:
        return self._policy.due(moment, last_look=last_look)

    def send(self, notices: list[Notice], moment: Moment) -> None:
        for notice in notices:
            self._policy.note(notice)
            self._courier.send(compose(notice, moment, Board(self._board_url(), self._recorder.log.source)))
            self._recorder.emit(notice.record)

    def close(self, last_look: Callable[[], None]) -> None:
        """Checks the job once more and sends what is left. Returns within seconds, whatever the log does."""
        self._closed.set()

        def look() -> None:
            with self._guarded():
                last_look()

        thread = threading.Thread(target=look, name="elasticboard-announcer", daemon=True)
        thread.start()
        thread.join(LAST_LOOK)
        if thread.is_alive():
            warn("The log was not read in time, so an alert on the job's end may be missing.")
        self._courier.close()

    def _run(self) -> None:
        cost = 0.0
        while not self._closed.wait(max(LOOK_EVERY, cost / LOOKING_SHARE)):
            began = time.thread_time()
            with self._guarded():
                self._look()
            cost = time.thread_time() - began

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._looking, contextlib.suppress(LogError):  # the recorder says what is wrong with the log
                yield
        except Exception as error:  # watching must not harm training
            self._recorder.dropped += 1
            if not self._has_failed:
                self._has_failed = True
                warn(f"Could not work out the alerts: {type(error).__name__}: {error}. Training goes on.")

    def _report(self, receiver: Receiver, text: str, given_up: bool) -> None:
        warn(text, fresh_line=True)
        if given_up:
            self._recorder.emit(ev.AlertFailed(receiver.fingerprint, text))
