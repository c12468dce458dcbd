"""Decides when this node sends the job's alerts, so that one node does at a time."""

import contextlib
import time
from collections.abc import Callable, Sequence

from agent_plugin.reporting.reporter import Reporter
from elasticboard import events as ev
from elasticboard.alerts.announcer import LAST_LOOK, Announcer
from elasticboard.alerts.receivers import Receiver
from elasticboard.log import LogError, Recorder
from elasticboard.reading.feed import Moment
from elasticboard.state import RUNNING

STAND_IN_AFTER = 100.0  # seconds outside any round, shortly before a warning would be due
STAND_IN_EVERY = 10.0  # seconds between its looks; many nodes may be waiting
WRITE_WITHIN = 2.0  # seconds for the log to take this node's records
READ_WITHIN = 2.5  # seconds for reading it, which a node that has never led does from the start
TURN_POLL = 0.1  # seconds between tries for the turn to speak


def _is_first_in_line(moment: Moment, writer: str) -> bool:
    """Whether this is the oldest running agent that has receivers."""
    job, states = moment.job, moment.job.node_states(moment.now)
    running = {agent.writer for name, agent in job.nodes.items() if states[name] in RUNNING}
    return writer == next((item.writer for item in job.all(ev.AlertsEnabled) if item.writer in running), None)


def _is_alone(moment: Moment, node: str) -> bool:
    """Whether this node holds every rank of the job."""
    placement = moment.job.round.placements.get(node) if moment.job.round else None
    return bool(placement and len(placement.ranks) == placement.world_size)


class NodeAlerts:
    """Sends alerts while `speaks` is true, as it is for the node that prints the verdicts.

    No node speaks before the first round, or if the one that did has died between two. A waiting node then
    stands in.
    """

    def __init__(
        self,
        recorder: Recorder,
        reporter: Reporter,
        receivers: Sequence[Receiver],
        board_url: str,
        speaks: Callable[[], bool],
    ) -> None:
        self._recorder = recorder
        self._reporter = reporter
        self._speaks = speaks
        self._stand_in_at = time.monotonic() + STAND_IN_AFTER
        self._overdue = False  # a message was due at the stand-in's last look too
        self._announcer = Announcer(recorder, receivers, lambda: board_url, self._look)
        self._announcer.start()

    def close(self, *, end_is_agreed: bool) -> None:
        """Sends what this node's exit has made due. Call it once the exit is logged.

        Where the nodes have not agreed on an end, as when all get SIGTERM, any may turn out to be the last.
        """
        self._announcer.close(self._tell_agreed_end if end_is_agreed else self._tell_if_last)

    def _look(self) -> None:
        reporter, now = self._reporter, time.monotonic()
        if self._speaks():
            # A leader's reporter keeps diagnosing the job, which need not be done twice.
            moment = reporter.latest if reporter.leads else reporter.moment()
            if moment and not self._is_replaced(moment):
                self._announcer.send(self._announcer.due(moment), moment)
        elif reporter.in_round:
            self._stand_in_at, self._overdue = now + STAND_IN_AFTER, False
        elif now >= self._stand_in_at:
            self._stand_in_at = now + STAND_IN_EVERY
            self._stand_in()

    def _is_replaced(self, moment: Moment) -> bool:
        """Whether the job goes on without this node, which may not have acted on that yet."""
        if not (round := moment.job.round):
            return False
        is_out = self._reporter.in_round and round.ending and self._recorder.node in round.ending.gone
        return bool(is_out) or round.number > self._recorder.round

    def _stand_in(self) -> None:
        """Sends what has been due for two looks, in which time a node that speaks would have logged it."""
        moment = self._read_whole_log()
        if not moment or not _is_first_in_line(moment, self._recorder.writer):
            return
        notices = self._announcer.due(moment)
        if self._overdue:
            self._announcer.send(notices, moment)
        self._overdue = bool(notices) and not self._overdue

    def _read_whole_log(self) -> Moment | None:
        """Returns the job, or None if the log fails or is slow. A node then seems to itself to be alone."""
        if not self._recorder.flush(WRITE_WITHIN):
            return None
        began = time.monotonic()
        moment = self._reporter.moment(patience=READ_WITHIN)
        return moment if time.monotonic() - began < READ_WITHIN else None

    def _tell_all(self, moment: Moment | None) -> None:
        if moment:
            self._announcer.send(self._announcer.due(moment, last_look=True), moment)

    def _tell_agreed_end(self) -> None:
        if self._speaks():
            self._tell_all(self._reporter.moment(self._recorder.round))

    def _tell_if_last(self) -> None:
        """Tells of the end if the job has one now. Nodes that leave together take turns, by a claim."""
        if not (moment := self._read_whole_log()):
            own = self._reporter.moment()
            self._tell_all(own if own and _is_alone(own, self._recorder.node) else None)
        deadline = time.monotonic() + LAST_LOOK
        while moment and moment.finished and time.monotonic() < deadline:
            told_by_another = moment.job.mode == "run" and moment.job.end and not self._speaks()
            if told_by_another or not self._announcer.due(moment, last_look=True):
                return
            if self._tell_in_turn(moment):
                return
            time.sleep(TURN_POLL)
            moment = self._read_whole_log()

    def _tell_in_turn(self, moment: Moment) -> bool:
        """Tells what is still due and returns True, unless another node has the turn."""
        log, writer, turn = self._recorder.log, self._recorder.writer, f"alert-{moment.job.id}"
        try:
            if log.claim(turn, writer) != writer:
                return False
        except FileNotFoundError:  # released this instant
            return False
        except (OSError, LogError):
            pass  # a message twice is better than none
        self._tell_all(self._read_whole_log() or moment)
        self._recorder.flush(WRITE_WITHIN)
        with contextlib.suppress(OSError):
            log.release(turn)
        return True
