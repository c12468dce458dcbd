"""Sends alerts on every job of some logs from outside the jobs, and so also when all nodes have died."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from elasticboard import events as ev
from elasticboard.alerts.delivery import Courier
from elasticboard.alerts.messages import Board, Message, compose
from elasticboard.alerts.policy import JOB_LOST, Policy
from elasticboard.alerts.receivers import Receiver
from elasticboard.listing import Listing
from elasticboard.listing.activity import IDLE_AFTER, activity
from elasticboard.log import LogError
from elasticboard.reading.feed import Feed, Moment
from elasticboard.state import Job
from elasticboard.system.stderr import warn

LOOK_EVERY = 0.4  # seconds, at least
LOOKING_SHARE = 0.5  # of a core, at most
DORMANT_CHECK_EVERY = 10.0  # seconds between checks that a silent job has not come back
HELD_FOR = 300.0  # seconds for which a message is kept in case the job's own nodes cannot deliver it
OWN_WORD_WITHIN = 20.0  # seconds for a job with the same receiver to log that it has sent an alert
AFTER_END = 30.0  # seconds for which an ended job is still read, for its sent or failed alerts


@dataclass(frozen=True)
class _Held:
    """A message that is held back, because the job itself should send a similar one to this receiver."""

    record: ev.AlertSent
    message: Message
    receiver: Receiver


@dataclass
class _Followed:
    """One job that may still be due a message."""

    feed: Feed | None = None  # None while it is dormant
    tick: bytes | None = None  # of its clock, when it became dormant
    policy: Policy | None = None  # None until it has been seen alive
    held: list[_Held] = field(default_factory=list)
    has_ended: bool = False


def _senders(job: Job, receiver: Receiver) -> set[str]:
    """Returns the job's writers that have this receiver, or none if one has given up on a message to it."""
    if any(event.receiver == receiver.fingerprint for event in job.all(ev.AlertFailed)):
        return set()
    return {event.writer for event in job.all(ev.AlertsEnabled) if receiver.fingerprint in event.receivers}


def _is_covered(record: ev.AlertSent, told: list[ev.AlertSent]) -> bool:
    """Whether the messages that a job has sent itself, `told`, already cover the subject of `record`.

    Once it has told of a trouble, the repeats and the resolution are its own to time.
    """
    if record.occasion == "ended":
        return any(item.occasion == "ended" for item in told)
    known = [trouble for item in told for trouble in item.troubles]
    return all(
        any(trouble.subject == other.subject or trouble.round == other.round for other in known)
        for trouble in record.troubles
    )


def _must_send(held: _Held, moment: Moment) -> bool:
    """Whether a held message must be sent from here, because the job cannot send it or has not in time."""
    senders = _senders(moment.job, held.receiver)
    if not senders or any(trouble.subject == JOB_LOST for trouble in held.record.troubles):
        return True
    told = [event for event in moment.job.all(ev.AlertSent) if event.writer in senders]
    return moment.now - held.record.at >= OWN_WORD_WITHIN and not _is_covered(held.record, told)


class LogAlerter:
    """Sends alerts on the jobs that are live or start later. It ignores what was over before it started."""

    def __init__(self, listing: Listing, receivers: Sequence[Receiver], board_url: str = "") -> None:
        self.board_url = board_url
        self._listing = listing
        self._receivers = receivers
        self._courier = Courier(receivers, lambda receiver, text, given_up: warn(text))
        self._started = time.monotonic()
        self._dormant_checked = self._started
        self._jobs: dict[str, _Followed | None] = {}  # None: it is done with
        self._problems: set[str] = set()
        self._closed = threading.Event()

    def run(self) -> None:
        """Looks at the jobs again and again, until `close`."""
        while not self._closed.is_set():
            began = time.thread_time()
            self.look()
            cost = time.thread_time() - began
            self._closed.wait(max(LOOK_EVERY, cost / LOOKING_SHARE - cost))

    def close(self) -> None:
        """Stops looking, and waits a few seconds for the messages that are on their way."""
        self._closed.set()
        self._courier.close()

    def look(self) -> None:
        """Reads each job once, and sends what is due. Each problem is printed when it begins."""
        problems, now = set(), time.monotonic()
        check_dormant = now - self._dormant_checked >= DORMANT_CHECK_EVERY
        if check_dormant:
            self._dormant_checked = now
        try:
            entries = self._listing.entries()
            problems.update(self._listing.problems)
        except LogError as error:
            entries = []
            problems.add(str(error))
        if not problems:  # a job that has been removed must not stay in memory
            self._jobs = {entry.id: self._jobs[entry.id] for entry in entries if entry.id in self._jobs}
        for entry in entries:
            try:
                self._look_at(entry.id, check_dormant)
            except LogError as error:
                problems.add(str(error))
            except Exception as error:  # one job must not silence the others
                problems.add(f"{entry.id}: {type(error).__name__}: {error}")
        for problem in problems - self._problems:
            warn(f"Alerts may be missing. {problem}")
        self._problems = problems

    def _look_at(self, job: str, check_dormant: bool) -> None:
        """Sends the alerts that are due for one job. Of a long silent job, only the clock is read."""
        log = self._listing.log_of(job)
        if job not in self._jobs:
            is_idle = activity(log, job).is_idle
            self._jobs[job] = _Followed(None if is_idle else self._listing.feed(job), log.read_clock(job))
        if not (followed := self._jobs[job]):
            return
        if not followed.feed and check_dormant and log.read_clock(job) != followed.tick:
            followed.feed = self._listing.feed(job)
        if not followed.feed:
            return
        moment = followed.feed.refresh()
        silent_for = moment.now - moment.job.heard
        if not followed.policy:
            running_for = time.monotonic() - self._started
            if moment.job.imported or (moment.finished and silent_for > running_for):
                self._jobs[job] = None
                return
            if moment.job.writers and silent_for < IDLE_AFTER:
                followed.policy = Policy(outside=True, since=moment.now - running_for)
        self._tell(followed, moment, Board(self.board_url, log.source))
        if followed.has_ended and (not followed.held or silent_for > AFTER_END):
            self._jobs[job] = None
        elif moment.job.writers and silent_for > 2 * IDLE_AFTER:
            followed.feed, followed.tick = None, log.read_clock(job)

    def _tell(self, followed: _Followed, moment: Moment, board: Board) -> None:
        """Sends what is due, except what the job's own processes send to the same receiver."""
        if not (policy := followed.policy):
            return
        for notice in policy.due(moment):
            policy.note(notice)
            message = compose(notice, moment, board)
            followed.has_ended |= message.event == "ended"
            followed.held += [_Held(notice.record, message, receiver) for receiver in self._receivers]
        waiting, followed.held = followed.held, []
        for held in waiting:
            if _must_send(held, moment):
                self._courier.send(held.message, [held.receiver])
            elif moment.now - held.record.at < HELD_FOR:
                followed.held.append(held)
