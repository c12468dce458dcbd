"""Decides which alerts are due for a job. It does no I/O and reads no clock."""

from collections.abc import Iterable
from dataclasses import dataclass

from elasticboard import events as ev
from elasticboard.events.kinds import traits_of
from elasticboard.events.text import format_duration, format_ranks
from elasticboard.reading.feed import Moment
from elasticboard.state import Round

# All in seconds.
WARNING_AFTER = 120.0  # a warning that passes sooner is not worth an alert
LOST_AFTER = 2.0  # one late reading of the log must not count as silence
EVIDENCE_IN = 1.0  # from the end of a round until every node's account of it has reached the log
CRASH_AT_LATEST = 10.0  # for a round to end after a worker's failure; another launcher may delay that
CALM = 5.0  # of training, before trouble counts as resolved
CALM_AFTER_REPEATS = 600.0  # the same, at least, for trouble that has come back before
FIRST_REMINDER = 60.0  # from an incident to the first alert on its repeats
MEMORY = 3_600.0  # within which trouble that comes back is a repeat
CROWDED_EVERY = 600.0  # between messages while there are too many

REMINDER_GROWTH = 3  # times the age of the incident at the last reminder: 1, 4, 16, 64 minutes
CROWDED_FROM = 8  # alerts on problems within MEMORY

JOB_LOST = "job_lost"  # the kind of the finding for a silent job. Diagnosis has only the state `lost`.


@dataclass(frozen=True)
class Notice:
    """One message that is due."""

    record: ev.AlertSent
    findings: tuple[ev.Finding, ...] = ()  # the main one comes first


@dataclass(frozen=True)
class _Mention:
    """One mention of a problem in a message that has been sent."""

    occasion: ev.Occasion
    at: float
    trouble: ev.Trouble


def subject_of(finding: ev.Finding) -> str:
    """Returns a name that stays the same when a problem recurs in another round, where ranks may differ."""
    traits, detail = traits_of(finding.kind), ""
    if traits.scope == "node":
        detail = ", ".join(finding.nodes[:8])
    elif traits.tied_to_rank:
        detail = format_ranks(finding.culprits)
    elif finding.locations and finding.severity == "error":
        detail = finding.locations[0].place
    return f"{finding.kind} {detail}".strip()


def _trouble(finding: ev.Finding) -> ev.Trouble:
    return ev.Trouble(subject_of(finding), finding.round, finding.severity, finding.summary)


def _notice(occasion: ev.Occasion, now: float, findings: list[ev.Finding]) -> Notice:
    return Notice(ev.AlertSent(occasion, now, tuple(map(_trouble, findings))), tuple(findings))


def _silence(moment: Moment) -> ev.Finding:
    job = moment.job
    return ev.Finding(
        kind=JOB_LOST,
        severity="warning",
        summary=f"No node has written for {format_duration(moment.now - job.heard)}, and none said why.",
        evidence=["The whole job was killed or suspended, or it cannot reach its log."],
        advice="Ask the scheduler what became of the job, and check the storage that holds the log.",
        round=job.round_number,
        nodes=list(job.round.placements if job.round else job.nodes),
        time=job.heard,
        blocking=True,
    )


def _first_failure(round: Round) -> float | None:
    failures = [*round.raised.values(), *(end for end in round.exits.values() if end.failed)]
    return min((event.time for event in failures), default=None)


def _is_final(error: ev.Finding, moment: Moment) -> bool:
    """Whether an error's evidence is complete. A crash's first report may name the wrong rank."""
    round = moment.job.round
    if not round or error.round != round.number:
        return True
    if any(
        (raised.finding.round, raised.finding.key) == (error.round, error.key)
        for raised in moment.job.all(ev.FindingRaised)
    ):
        return True
    if round.ending:
        return moment.now - round.ending.time >= EVIDENCE_IN
    failed = _first_failure(round)
    return error.blocking or failed is None or moment.now - failed >= CRASH_AT_LATEST


def _trains(moment: Moment) -> bool:
    round = moment.job.round
    return moment.state == "running" and bool(round and not round.ending and _first_failure(round) is None)


class _Past:
    """The messages that a job has had."""

    def __init__(self, records: Iterable[ev.AlertSent], now: float) -> None:
        unique = {(record.at, record.occasion, record.troubles): record for record in records}
        ordered = sorted(unique.values(), key=lambda record: (record.at, record.occasion == "resolved"))
        self.ended = any(record.occasion == "ended" for record in ordered)
        alarms = [record.at for record in ordered if record.occasion in ("incident", "repeated")]
        self.last_alarm = max(alarms, default=0.0)
        self.crowded = sum(now - at < MEMORY for at in alarms) >= CROWDED_FROM
        self.tellings: dict[str, list[_Mention]] = {}  # by subject, oldest first
        for record in ordered:
            for trouble in record.troubles:
                telling = _Mention(record.occasion, record.at, trouble)
                self.tellings.setdefault(trouble.subject, []).append(telling)
        self.last = {subject: own[-1].trouble for subject, own in self.tellings.items()}
        self.open = [subject for subject, own in self.tellings.items() if own[-1].occasion != "resolved"]

    def has_told(self, finding: ev.Finding, present: set[tuple[str, int]]) -> bool:
        """Whether this incident has had an alert. `present` has the subject and round of every finding."""
        subject = subject_of(finding)
        for told in self.last.values():
            # Diagnosis gives a round one cause, so one that has vanished has turned into this one.
            reworded = told.round == finding.round and (told.subject, told.round) not in present
            same = told.subject == subject and told.round >= finding.round
            if not same and (not reworded or JOB_LOST in (subject, told.subject)):
                continue
            is_graver = finding.severity == "error" and told.severity != "error"
            if not is_graver and (told.subject in self.open or not finding.active):
                return True
        return False

    def reminder_at(self, subject: str) -> float:
        """Returns when the repeats of an open incident may next be told."""
        own = self.tellings[subject]
        opened = max((item.at for item in own if item.occasion == "incident"), default=own[0].at)
        return own[-1].at + max(FIRST_REMINDER, REMINDER_GROWTH * (own[-1].at - opened))

    def calm_needed(self, subject: str, latest_round: int) -> float:
        """Returns the seconds of training that resolve an open incident, last seen in `latest_round`."""
        own = self.tellings[subject]
        for earlier, later in zip(own[-2::-1], own[::-1], strict=False):
            if earlier.occasion == "resolved" and later.at - earlier.at < MEMORY:
                return max(CALM_AFTER_REPEATS, 2 * (later.at - earlier.at))
            if earlier.occasion == "resolved":
                break
        repeated = own[-1].occasion == "repeated" or latest_round > own[-1].trouble.round
        return CALM_AFTER_REPEATS if repeated or self.crowded else CALM


class Policy:
    """Follows one job's moments, and says which messages are due.

    One that is `outside` the job also notices its silence, and does not count what the job's own processes
    have told. Trouble that began before `since` and is over is not told.
    """

    def __init__(self, *, outside: bool = False, since: float = 0.0) -> None:
        self._outside = outside
        self._since = since
        self._told: list[ev.AlertSent] = []
        self._active_since: dict[str, float] = {}  # by subject
        self._calm_since: dict[tuple[str, int], float] = {}  # by subject and the round that trains

    def note(self, notice: Notice) -> None:
        """Remembers that a message has been sent."""
        self._told.append(notice.record)

    def due(self, moment: Moment, *, last_look: bool = False) -> list[Notice]:
        """Returns the messages to send, in order. A `last_look` waits for no more evidence."""
        job, now = moment.job, moment.now
        logged = [] if self._outside else job.all(ev.AlertSent)
        past = _Past([*logged, *self._told], now)
        if past.ended or not job.writers or job.imported or job.detached:
            return []
        findings = [finding for finding in moment.findings if finding.severity != "info"]
        if moment.state == "lost":
            findings = [_silence(moment)] if self._outside else []
        active = {subject_of(finding) for finding in findings if finding.active}
        self._active_since = {subject: self._active_since.get(subject, now) for subject in active}

        over = moment.finished and (
            last_look or now - (job.end.time if job.end else job.heard) >= EVIDENCE_IN
        )
        notices = self._alarms(moment, findings, past, hurried=last_look or over)
        past = _Past([*logged, *self._told, *(notice.record for notice in notices)], now)
        if resolved := self._resolved(moment, findings, past, over):
            notices.append(resolved)
        if over:
            causes = [item for item in findings if item.active and item.severity == "error"]
            notices.append(Notice(ev.AlertSent("ended", now), tuple(causes[:1])))
        return notices

    def _is_ripe(self, finding: ev.Finding, moment: Moment, hurried: bool) -> bool:
        if finding.severity == "error":
            return (finding.active or finding.time >= self._since) and (hurried or _is_final(finding, moment))
        if not finding.active or moment.finished:
            return False
        seen_for = moment.now - self._active_since[subject_of(finding)]
        if finding.kind == JOB_LOST:
            return seen_for >= LOST_AFTER
        # Only a wait knows when it began. Other findings are dated by their round.
        return max(seen_for, moment.now - finding.time if finding.blocking else 0.0) >= WARNING_AFTER

    def _alarms(self, moment: Moment, findings: list[ev.Finding], past: _Past, hurried: bool) -> list[Notice]:
        """Returns a message for each new incident, and one for all the repeats that are due."""
        now = moment.now
        present = {(subject_of(finding), finding.round) for finding in findings}
        by_round = sorted(findings, key=lambda finding: (finding.round, finding.active))
        untold = {
            subject_of(finding): finding
            for finding in by_round
            if self._is_ripe(finding, moment, hurried) and not past.has_told(finding, present)
        }
        if past.crowded and JOB_LOST not in untold:
            due = untold and not moment.finished and now - past.last_alarm >= CROWDED_EVERY
            return [_notice("repeated", now, [*reversed(untold.values())])] if due else []
        notices, repeats = [], []
        for subject, finding in untold.items():
            if subject not in past.open or past.last[subject].round >= finding.round:
                notices.append(_notice("incident", now, [finding]))
            elif not moment.finished and now >= past.reminder_at(subject):
                repeats.append(finding)
        if repeats:
            notices.append(_notice("repeated", now, repeats[::-1]))
        return notices

    def _resolved(self, moment: Moment, findings: list[ev.Finding], past: _Past, over: bool) -> Notice | None:
        """Returns one message for all the open incidents from which the job has recovered."""
        now, round, trains = moment.now, moment.job.round_number, _trains(moment)
        latest = {subject_of(item): item for item in sorted(findings, key=lambda item: item.round)}
        gone = [subject for subject in past.open if subject not in self._active_since]
        self._calm_since = {
            (subject, round): self._calm_since.get((subject, round), now)
            for subject in gone
            if trains or (subject, round) in self._calm_since
        }
        troubles = []
        for subject in gone:
            told = past.last[subject]
            last_seen = max(told.round, latest[subject].round if subject in latest else 0)
            calm_for = now - self._calm_since.get((subject, round), now)
            if over and moment.state == "succeeded":
                # Success makes every finding inactive, also one that never passed.
                last = latest.get(subject)
                lasting = last and last.severity == "error" and last.round == round and not last.blocking
                passed = not (lasting or (last and last.held_to_end))
            else:
                passed = trains and calm_for >= past.calm_needed(subject, last_seen)
            if passed:
                troubles.append(ev.Trouble(subject, last_seen, told.severity, told.summary))
        if not troubles:
            return None
        known = (latest[trouble.subject] for trouble in troubles if trouble.subject in latest)
        return Notice(ev.AlertSent("resolved", now, tuple(troubles)), tuple(known))
