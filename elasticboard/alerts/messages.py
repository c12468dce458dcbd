"""Writes the text of an alert, for a person who is away from the terminal."""

import re
import shlex
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from elasticboard import events as ev
from elasticboard import state
from elasticboard.alerts.policy import JOB_LOST, Notice
from elasticboard.diagnosis import JobState
from elasticboard.events.text import format_duration, format_ranks, plural, printable
from elasticboard.reading.feed import Moment

MAX_LINE_LENGTH = 300  # characters; an exception's message can be long
# Characters between the title and the job's id; Discord refuses more than 2,000 in all.
MAX_BODY_LENGTH = 1_400
MAX_LISTED = 4  # nodes or findings

_NO_WIDTH = "\u200b"
# An @ inside a word, as in an address or a path, mentions nobody, except for Discord's two.
_MENTION = re.compile(r"(?<![^\W_])@(?=\S)|@(?=everyone|here)")
_TAG = re.compile(r"<(?=[^\s=])(?:([^<>]*)>)?")


@dataclass(frozen=True)
class Message:
    """What is sent. Nothing in `title` or `body` is taken for a mention, a tag or a disguised link."""

    event: ev.Occasion
    job: str | None
    state: JobState | None
    title: str
    body: str
    finding: ev.Finding | None = None

    def as_json(self) -> dict[str, object]:
        """Returns what a plain http(s) receiver gets."""
        text = f"{self.title}\n{self.body}"
        return {
            "event": self.event,
            "job": self.job,
            "state": self.state,
            "text": text,
            "finding": self.finding,
        }


@dataclass(frozen=True)
class Board:
    """Where a person can look at a job."""

    url: str  # empty if no server is known
    source: str  # the log

    def line(self, job: str) -> str:
        if not self.url:
            return f"Board: {shlex.join(['elasticboard', 'serve', self.source, '--job', job])}"
        # The query has the token, with which whoever reads the channel could stop the job.
        parts = urlsplit(self.url)
        parts = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=parts.path or "/", fragment="")
        return f"Board: {parts._replace(query=urlencode({'job': job})).geturl()}"


def as_plain_text(text: str) -> str:
    """Returns one line that chat services show as it is, with `@here`, `<!here>` and `[a](b)` made inert."""
    text = printable(" ".join(text.split()))
    text = _TAG.sub(lambda tag: "‹" if tag[1] is None else f"‹{tag[1]}›", text)
    return _MENTION.sub(f"@{_NO_WIDTH}", text).replace("](", f"]{_NO_WIDTH}(")


def _fitted(lines: list[str]) -> list[str]:
    """Returns the lines as plain text, with the longest ones cut until all fit into a message."""
    plain, width = [*map(as_plain_text, lines)], MAX_LINE_LENGTH
    while sum(min(len(line), width) for line in plain) > MAX_BODY_LENGTH:
        width -= 1
    return [line if len(line) <= width else f"{line[: width - 1]}…" for line in plain]


def _some(items: list[str]) -> str:
    more = len(items) - MAX_LISTED
    return ", ".join(items[:MAX_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def _node(job: state.Job, name: str) -> str:
    started = job.nodes[name].started if name in job.nodes else None
    return f"{name} (host {started.host})" if started and started.host not in ("", name) else name


def _cause(finding: ev.Finding, job: state.Job) -> list[str]:
    """Returns the lines on what happened, to which ranks, on which nodes and at which line."""
    lines = [finding.summary]
    if finding.culprits:
        lines.append(f"Culprit: {format_ranks(finding.culprits)}")
    if finding.nodes:
        lines.append(f"Node: {_some([_node(job, name) for name in finding.nodes])}")
    for at in finding.locations[:2]:
        whose = ", ".join(filter(None, (format_ranks(at.ranks) if at.ranks else "", at.note)))
        source = f": {at.source}" if at.source else ""
        lines.append(f"Line: {at.place}" + (f" ({whose})" if whose else "") + source)
    if finding.count > 1:
        lines.append(f"It has happened {finding.count:,} times.")
    return lines


def _at_risk(job: state.Job) -> str:
    work, saved = state.unsaved_work(job) or "nothing", state.last_good_checkpoint(job)
    since = f"the last good checkpoint is of step {saved[1]:,}" if saved else "no checkpoint has been seen"
    return f"At risk: {work}; {since}."


def _risk_or_loss(finding: ev.Finding, job: state.Job) -> str:
    """Returns the line on the work at risk, or on what was lost if the job has resumed already."""
    lost = next((item.steps_lost for item in state.incidents(job) if item.round == finding.round), None)
    return _at_risk(job) if finding.active or lost is None else f"Lost: {plural(lost, 'step')}."


def _progress(job: state.Job) -> str:
    goodput, budget = state.goodput(job), job.config.max_restarts if job.config else 0
    parts = [f"Step {state.current_step(job):,} after {format_duration(job.heard - job.started)}"]
    if goodput is not None:
        parts.append(f"goodput {goodput:.0%}")
    if job.restarts:
        parts.append(f"{job.restarts} of {budget} restarts spent")
    return ", ".join(parts) + "."


def _what_happened(finding: ev.Finding, moment: Moment) -> str:
    """Returns the title's words after the job's name."""
    if finding.kind == JOB_LOST:
        return "has fallen silent"
    ending = next((round.ending for round in moment.job.rounds if round.number == finding.round), None)
    if finding.severity == "error" and ending and ending.action == "restart":
        return "has an error and restarts"
    if finding.blocking and moment.state in ("hung", "stalled"):
        return "hangs" if finding.severity == "error" else "is stalled"
    return "has an error" if finding.severity == "error" else "has a warning"


def _alarm(notice: Notice, moment: Moment) -> tuple[str, list[str]]:
    finding, *others = notice.findings
    lines = [*_cause(finding, moment.job), _risk_or_loss(finding, moment.job)]
    if finding.advice:
        lines.append(f"Next: {finding.advice}")
    if notice.record.occasion == "incident":
        return _what_happened(finding, moment), lines
    if others:
        lines.append(f"Also since the last message: {_some([other.kind for other in others])}.")
    return "is in trouble again", [*lines, _progress(moment.job), "Further repeats are told less often."]


def _resolution(notice: Notice, moment: Moment) -> tuple[str, list[str]]:
    lines = [f"Resolved: {trouble.summary}" for trouble in notice.record.troubles[:MAX_LISTED]]
    rounds = {item.round for item in notice.record.troubles if item.severity == "error"}
    for incident in [item for item in state.incidents(moment.job) if item.round in rounds][-1:]:
        if incident.downtime is not None and incident.steps_lost is not None:
            down, lost = format_duration(incident.downtime), plural(incident.steps_lost, "step")
            lines.append(f"The job was down for {down} and lost {lost}.")
    return "has recovered", [*lines, _progress(moment.job)]


def _ending(notice: Notice, moment: Moment) -> tuple[str, list[str]]:
    job = moment.job
    lines = _cause(notice.findings[0], job) if notice.findings else []
    if moment.state == "stopped" or (moment.state == "failed" and not lines):
        exits = (event.detail for event in reversed(job.all(ev.NodeExited)))
        cause = job.end.cause if job.end else next(filter(None, exits), "")
        if cause:
            lines.insert(0, f"Reason: {cause}")
    lines.append(_progress(job))
    if moment.state != "succeeded":
        lines.append(_at_risk(job))
    return "was stopped" if moment.state == "stopped" else f"has {moment.state}", lines


def compose(notice: Notice, moment: Moment, board: Board) -> Message:
    """Returns the message for a notice."""
    occasion, job = notice.record.occasion, moment.job
    wording = {"resolved": _resolution, "ended": _ending}.get(occasion, _alarm)
    what, lines = wording(notice, moment)
    title = as_plain_text(f"{job.name[:100]} {what}")
    body = "\n".join([*_fitted(lines), as_plain_text(f"Job: {job.id}"), as_plain_text(board.line(job.id))])
    return Message(occasion, job.id, moment.state, title, body, next(iter(notice.findings), None))


def trial(host: str) -> Message:
    """Returns the message of `alerts --test`."""
    body = as_plain_text(f"It was sent from {host}. Messages about jobs will arrive in the same way.")
    return Message("test", None, None, "This is a test of elasticboard's alerts", body)
