"""One node follows the whole job's log, logs its stalls, and tells the user what diagnosis finds."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol

from agent_plugin.fallback.job_view import PATIENCE, JobView
from agent_plugin.monitor.safety import harmless
from elasticboard import events as ev
from elasticboard.diagnosis import current_stall
from elasticboard.events.kinds import traits_of
from elasticboard.log import Recorder
from elasticboard.reading.feed import Moment
from elasticboard.state import kept_nodes
from elasticboard.system.stderr import warn

if TYPE_CHECKING:
    from agent_plugin.membership import Cause

ALERT_EVERY = 0.15  # seconds between looks while a rank here stands still
CALM_EVERY = 1.0
DUTY = 0.05  # the share of a core that following a large job may take while all is calm
LAST_LOOK = 2.5  # seconds that the end of a job waits for its verdict


class Monitor(Protocol):
    @property
    def troubled(self) -> bool: ...


@dataclass
class _Raised:
    finding: ev.Finding
    since: float


def _age(since: float) -> float:
    return round(time.monotonic() - since, 1)


def _has_new_blame(new: ev.Finding, old: ev.Finding) -> bool:
    """Whether it has come to light whose fault a finding is, as when a node's health joins it."""
    return old.blames == "unknown" != new.blames


def _takes_over(new: ev.Finding, old: ev.Finding) -> bool:
    """Whether a finding that is no longer listed lives on in another, and so has not passed."""
    if old.kind == ev.Kind.MEMORY_GROWING:
        return new.kind == ev.Kind.MEMORY_RUNNING_OUT
    if traits_of(old.kind).tied_to_node:
        return not traits_of(new.kind).tied_to_node and not set(old.nodes).isdisjoint(new.nodes)
    return old.blocking and new.blocking and new.severity != "info"


_say = partial(warn, fresh_line=True)


class Reporter:
    def __init__(
        self, recorder: Recorder, monitor: Monitor, on_hang: ev.OnHang, say: Callable[[str], None] = _say
    ) -> None:
        self._say = say
        self._recorder = recorder
        self._monitor = monitor
        self._on_hang = on_hang
        self._view = JobView(recorder)
        self.peers = self._view.peers
        self._round = 0
        self._end_round: Callable[[Cause], None] | None = None  # set while this node leads a round
        self._ended: list[int] = []  # rounds whose end is ours to tell
        self._raised: dict[str, _Raised] = {}
        self._told_kept: set[str] = set()  # the bad nodes of which it has said that they stay
        self._stall: tuple[ev.StallBegan, float] | None = None
        self._wake = threading.Event()
        self._lock = threading.RLock()
        self.speaks = False  # it leads this round, or was the one to tell of the last one's end
        self.in_round = False
        self.latest: Moment | None = None  # at its last look as the leader of this round
        self.verdict: ev.Finding | None = None  # what ended the job, if it has not been printed
        threading.Thread(target=self._run, name="elasticboard-reporter", daemon=True).start()

    @property
    def leads(self) -> bool:
        return self._end_round is not None

    def moment(self, ended_round: int | None = None, patience: float = PATIENCE) -> Moment | None:
        """Returns the job as this node knows it, also while the log fails, or None before it has an id.

        A large job takes long to read, so this is not for the agent's own thread.
        """
        return self._view.moment(ended_round, patience) if self._recorder.job else None

    def begin_round(self, round: int, end_round: "Callable[[Cause], None] | None") -> None:
        self.speaks, self.in_round, self.latest = end_round is not None, True, None
        self._round, self._end_round = round, end_round

    def end_round(self, speak: bool) -> None:
        self._end_round, self.speaks, self.in_round = None, speak, False
        if speak:
            self._ended.append(self._round)
        self._wake.set()

    def end_job(self, speak: bool, failed: bool) -> str:
        """The summary of what ended a failed job, from the node that speaks."""
        self._end_round, self.speaks, self.in_round = None, speak, False
        found: list[ev.Finding] = []
        thread = threading.Thread(target=self._last_look, args=(speak, failed, found), daemon=True)
        thread.start()
        thread.join(LAST_LOOK if speak else 0.2)
        return found[0].summary if found else ""

    def _last_look(self, speak: bool, failed: bool, found: list[ev.Finding]) -> None:
        with harmless(self._recorder, "diagnose the job"), self._lock:
            self._track_stall(None, resumed=not failed)
            if speak and (moment := self.moment(self._round)):
                findings = [item for item in moment.findings if item.round == self._round]
                errors = [item for item in findings if failed and item.active and item.severity == "error"]
                found += errors[:1]
                if found and self._is_news(found[0], moment):
                    self.verdict = found[0]
                    self._recorder.emit(ev.FindingRaised(found[0]))
                elif not failed:  # what only the last evidence shows, such as a swallowed exception
                    self._announce([item for item in findings if self._is_news(item, moment)], moment)
                if failed:
                    self._tell_kept(moment)

    def _run(self) -> None:
        pause = CALM_EVERY
        while True:
            looked = time.monotonic()
            while not self._wake.wait(ALERT_EVERY):
                with harmless(self._recorder, "check the log's storage"):
                    self._view.check_storage()
                if self._monitor.troubled or self._raised or time.monotonic() - looked > pause:
                    break
            self._wake.clear()
            began = time.process_time()  # the log is read on another thread
            with harmless(self._recorder, "diagnose the job"), self._lock:
                self._look()
            cost = time.process_time() - began
            pause = max(CALM_EVERY, cost / DUTY)
            self._wake.wait(3 * cost)

    def _look(self) -> None:
        while self._ended:
            round = self._ended.pop(0)
            if moment := self.moment(round):
                self._tell_restart(round, moment)
        end_round, round = self._end_round, self._round
        if self._stall and (not end_round or self._stall[0].round != round):
            self._track_stall(None, resumed=False)
        self._raised = {
            key: item for key, item in self._raised.items() if end_round and item.finding.round == round
        }
        if not end_round or not (moment := self.moment()) or not (current := moment.job.round):
            return
        crashing = current.raised or any(end.failed for end in current.exits.values())
        active = [item for item in moment.findings if item.active and item.round == round]
        self.latest = moment
        # A foreign launcher may sit on a crash for minutes, so there it is told as soon as it is diagnosed.
        ripe = any(
            item.blocking or (moment.job.mode != "run" and item.severity == "error") for item in active
        )
        if current.number != round or current.ending or (crashing and not ripe):
            return  # a crash is told once, when every node's evidence is in
        with harmless(self._recorder, "log a stall"):
            self._track_stall(current_stall(moment.job), resumed=True)
        self._announce(active, moment)
        self._tell_kept(moment)
        for key in self._raised.keys() - {item.key for item in active}:
            raised = self._raised.pop(key)
            if not any(_takes_over(item, raised.finding) for item in active):
                self._recorder.emit(ev.FindingCleared(key, _age(raised.since)))
        hang = next((item for item in active if item.blocking and item.severity == "error"), None)
        if hang and self._on_hang != "report":
            from agent_plugin.membership import Cause  # it imports torch, which `watch` and `attach` do not

            suspects = () if hang.blames == "code" else tuple(hang.nodes)
            end_round(Cause("hang", hang.summary, self._on_hang, suspects))

    def _announce(self, findings: list[ev.Finding], moment: Moment) -> None:
        for finding in (item for item in findings if item.severity != "info"):
            raised = self._raised.get(finding.key)
            if (
                raised
                and raised.finding.culprits == finding.culprits
                and not _has_new_blame(finding, raised.finding)
            ):
                continue
            # Diagnosis makes info of a wait that is like a harmless one, so any other is worth telling.
            worth_telling = self._is_news(finding, moment) or (
                finding.blocking and finding.severity != "error"
            )
            since = raised.since if raised else time.monotonic() - max(0.0, moment.now - finding.time)
            self._raised[finding.key] = _Raised(finding, since)
            self._recorder.emit(ev.FindingRaised(finding, round=finding.round))
            if worth_telling and finding.kind != ev.Kind.BAD_NODE_KEPT:
                self._say(f"{finding.severity.upper()} {finding}")

    def _tell_kept(self, moment: Moment) -> None:
        """Says once of each bad node that it stays and what is needed, in whichever round that began."""
        for finding in moment.findings:
            is_kept = finding.kind == ev.Kind.BAD_NODE_KEPT and finding.nodes[0] in kept_nodes(moment.job)
            if is_kept and finding.nodes[0] not in self._told_kept:
                self._told_kept.add(finding.nodes[0])
                self._say(f"WARNING {finding}")

    def _is_news(self, finding: ev.Finding, moment: Moment) -> bool:
        """An error is told once a round. A warning that comes again is told once in all."""
        told = [event.finding for event in moment.job.all(ev.FindingRaised)]
        return not any(
            other.key == finding.key
            and not _has_new_blame(finding, other)
            and (finding.severity != "error" or other.round == finding.round)
            for other in told
        )

    def _tell_restart(self, number: int, moment: Moment) -> None:
        round = next((item for item in moment.job.rounds if item.number == number), None)
        finding = next(
            (item for item in moment.findings if item.round == number and item.severity == "error"), None
        )
        if finding and self._is_news(finding, moment):
            self._say(f"ERROR {finding}" if finding.count == 1 else f"ERROR Again: {finding.summary}")
            self._recorder.emit(ev.FindingRaised(finding, round=number))
        if moment.job.mode != "run":
            self._say(f"The launcher has started new workers: round {number + 1}.")
        elif round and (ending := round.ending):
            budget = moment.job.config.max_restarts if moment.job.config else 0
            cost = f"restart {ending.restarts} of {budget}" if ending.spent else "no restart is spent"
            without = f" without {', '.join(ending.excluded)}" if ending.excluded else ""
            self._say(
                f"Restarting the workers{without} ({cost})" + ("." if finding else f": {ending.detail}.")
            )

    def _track_stall(self, stall: ev.StallBegan | None, resumed: bool) -> None:
        if self._stall:
            known, since = self._stall
            if stall and (stall.group, stall.op, stall.position) == (known.group, known.op, known.position):
                return
            lasted = _age(since)
            self._recorder.emit(
                ev.StallEnded(known.group, known.op, known.position, lasted, resumed, round=known.round)
            )
        self._stall = (stall, time.monotonic() - stall.waited) if stall else None
        if stall:
            self._recorder.emit(stall)
