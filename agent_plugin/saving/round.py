"""Runs a round's saves for the agent."""

import contextlib
import threading
import time
from collections.abc import Callable

from agent_plugin.membership import Decision, Membership, Session
from agent_plugin.membership.interruptible import try_within
from agent_plugin.membership.records import STORE_ERRORS
from agent_plugin.monitor import NodeMonitor
from agent_plugin.monitor.safety import harmless
from agent_plugin.reporting.reporter import Reporter
from agent_plugin.saving.attempt import UNNUMBERED
from agent_plugin.saving.final import FinalSave
from agent_plugin.saving.ranks import Ranks
from agent_plugin.saving.requested import Requests
from agent_plugin.saving.series import FILES_TIMEOUT, Occasion, SaveSettings, Series
from agent_plugin.saving.votes import Vote, of_all
from agent_plugin.saving.voting import LATE, Abandoned, Voting
from agent_plugin.supervision.workers import SAVE_GRACE
from elasticboard.events import SaveRegistered
from elasticboard.log import Recorder
from elasticboard.system.stderr import warn
from elasticboard.system.stopwatch import Stopwatch

SPREAD = 0.3  # seconds to wait for the cause, before a failure that is only its effect ends the round
END_TIMEOUT = 0.5  # seconds for the probes to restore the default handler of SIGTERM


class RoundSaves:
    """Runs one thread for the saves that are asked for, and one for the last before the workers stop.

    The agent calls `save_last`, `meet_for_signal`, `before_signal` and `after_stop` as it stops the workers.
    All are bounded, also if the store hangs, and may be called again after a signal has interrupted them.
    """

    def __init__(
        self,
        session: Session,
        membership: Membership,
        settings: SaveSettings,
        monitor: NodeMonitor,
        recorder: Recorder,
        reporter: Reporter,
    ) -> None:
        assert session.roster
        self.session = session
        self._membership = membership
        self._recorder = recorder
        self._reporter = reporter
        self._ranks = Ranks(monitor)
        self._voting = Voting(session, membership.timing.poll, self._gone)
        self._series = Series(
            session.roster, self._voting, self._ranks, monitor, recorder, settings, settings.last
        )
        self._requests = Requests(session, self._series)
        self._symptom_since: Stopwatch | None = None
        self._members: list[int] | None = None  # the nodes that stop their workers together, by group rank
        self._in_attempt = threading.Lock()
        self._ending = threading.Event()
        self._ready = threading.Event()  # the last save is over
        self._met = False
        self.is_over = False  # the workers are being stopped
        self._start(self._serve_requests)

    @property
    def registered(self) -> bool:
        """Whether a worker here has a save function."""
        return self._ranks.registered

    @property
    def stuck(self) -> bool:
        """Whether a rank of the job has not come back from that function, so that it must be killed."""
        return self._series.stuck

    @property
    def _has_failed(self) -> bool:
        return bool(self.session.decision and self.session.decision.reason == "worker_failed")

    @property
    def awaits_failure(self) -> bool:
        """Whether a worker was kept alive for a save, and its exit will tell why the round has failed."""
        job_fails = bool(self.session.decision and self.session.decision.action == "fail")
        was_terminated = self._has_failed and bool(self._ranks.that_said("terminated"))
        return was_terminated or (job_fails and bool(self._ranks.that_said("exiting")))

    def request(self, command: str) -> None:
        """Has all ranks save after their next step, and train on. Any thread may call it."""
        self._requests.add(command)

    def failure(self) -> str:
        """Returns why a worker would have died by now if it were not kept for a save, or nothing."""
        terminated, exiting = self._ranks.that_said("terminated"), self._ranks.that_said("exiting")
        if not (terminated or exiting):
            return ""
        self._symptom_since = self._symptom_since or Stopwatch()
        if self._symptom_since.elapsed < SPREAD:
            return ""
        what = "received SIGTERM" if terminated else "lost its connection to another rank"
        return f"rank {(terminated or exiting)[0].rank} on {self.session.node} {what}"

    def save_last(self, decision: Decision, planned: bool) -> None:
        """Waits for the round's last save."""
        if not self._ending.is_set():
            self._members = _members_of(decision, len(self.session.assignment.ids), planned)
            self._ending.set()
            self._voting.due = max(self._voting.due, time.monotonic() + LATE)
            occasion = Occasion("stop" if planned else "fault")
            last = FinalSave(
                self._series, self._reporter, decision, self.session.rank, self._members, occasion
            )
            if self.registered and decision.action != "succeed":
                self._start(lambda: self._make_last(last))
            else:
                self._ready.set()
        while not self._ready.wait(0.1) and time.monotonic() < self._voting.due:
            continue
        self._voting.abandoned |= not self._ready.is_set()

    def meet_for_signal(self) -> None:
        """Waits until all nodes are about to signal their workers, so that those get it at the same time."""
        if not self._met and not self._voting.abandoned:
            self._meet("signal", SAVE_GRACE)
            self._met = True

    def before_signal(self) -> None:
        """Gives up any save that is still under way, and lets SIGTERM end the workers again."""
        self._voting.abandoned |= not self._ready.is_set()
        self._ending.set()
        was_over, self.is_over = self.is_over, True
        if was_over or not self.registered:
            return
        waited = Stopwatch()
        self._ranks.order("fail" if self._has_failed else "end")
        while None in self._ranks.votes("end", "", lambda _: None) and waited.elapsed < END_TIMEOUT:
            time.sleep(0.002)

    def after_stop(self, replaced: bool) -> None:
        """Undoes a save that was cut short, now that its workers are dead.

        A node that was `replaced` leaves the files alone, since the job may have written newer ones.
        """
        if replaced or not self.registered:
            return
        try_within(self._ranks.undo_files, FILES_TIMEOUT)
        try_within(self._ranks.keep_files, FILES_TIMEOUT)
        self._series.announce()
        if self._series.must_undo:
            self._series.must_undo = False
            self._meet("undone", FILES_TIMEOUT)

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            with harmless(self._recorder, "save just in time"), contextlib.suppress(Abandoned, *STORE_ERRORS):
                work()

        threading.Thread(target=run, name="elasticboard-saves", daemon=True).start()

    def _serve_requests(self) -> None:
        series, told = self._series, None
        series.tell_earlier(self.session.job_records)
        while not self._ending.wait(self._membership.timing.idle_poll):
            if not self.registered or self.session.cause:
                continue
            if not told:  # by now the other nodes have started their workers too
                series.learn_earlier(self.session.job_records)
            state = self._ranks.survivor_saves, self._ranks.lack_step(series.earlier)
            if state != told:
                told = state
                self._announce(*state)
            if occasion := self._requests.next():  # it holds no lock, since a frozen store never answers
                with self._in_attempt:
                    if not self._ending.is_set():
                        self._requests.serve(occasion)
                self._ranks.keep_files()

    def _announce(self, survivor_saves: bool, lacks_step: bool) -> None:
        self._recorder.emit(SaveRegistered(self._series.settings.timeout, survivor_saves, lacks_step))
        if lacks_step and self.session.rank == 0:  # now, and not only when the work is lost
            warn(f"This run cannot be saved just in time: {UNNUMBERED}.")

    def _make_last(self, last: FinalSave) -> None:
        try:
            with self._in_attempt:
                if not self.stuck:
                    last.make()
                    if not self._voting.alone:  # at a time limit, no agent stays that could tell of it
                        self._series.tell_earlier(self.session.job_records)
        finally:
            self._ready.set()
        self._ranks.keep_files()  # while the workers end

    def _gone(self) -> set[int]:
        if self._members is None:
            return set()
        others = set(range(len(self.session.assignment.ids))) - set(self._members)
        return others | self._membership.dead_among(self.session, self._members)

    def _meet(self, name: str, seconds: float) -> None:
        """Waits for the other members to get here too."""
        decision, members = self.session.decision, self._members or []
        if decision and not decision.alone and self.session.rank in members and len(members) > 1:
            voting = Voting(self.session, self._membership.timing.poll, self._gone)
            voting.members = members
            try_within(lambda: voting.agree(name, lambda _: Vote(), of_all, seconds), seconds + 2 * LATE)


def _members_of(decision: Decision, nodes: int, planned: bool) -> list[int]:
    """Returns the nodes that stop their workers together. One that is excluded for a fault does not wait."""
    if decision.alone:
        return [rank for rank in range(nodes) if rank not in decision.gone]
    return [rank for rank in decision.stopping if planned or rank not in decision.excluded]
