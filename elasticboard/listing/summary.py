"""Summarises a job in one line, and sorts and filters such lines."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from elasticboard.diagnosis import JobState
from elasticboard.events import Severity
from elasticboard.log import JobEntry
from elasticboard.reading.feed import Moment
from elasticboard.state import current_step, goodput

Only = Literal["all", "live", "trouble"]

# Seconds for which a job that has failed or fallen silent is listed above healthy ones.
RECENT_FAILURE_FOR = 86_400.0
MAX_TROUBLE = 500  # characters
SILENT = "No node has written for a while, and none said why."
_OVER = ("succeeded", "failed", "stopped", "lost", "unreadable")


class Summary(Struct, frozen=True, kw_only=True):
    """One job of a list. The fields are the keys of `elasticboard jobs --json`."""

    job: str
    state: JobState | Literal["unreadable"]
    round: int = 0
    world_size: int = 0
    name: str = ""
    started: float  # seconds since the epoch
    heard: float = 0.0  # the time of its newest record
    seconds: float = 0.0  # from its first record to that one
    restarts: int = 0
    step: int = 0
    goodput: float | None = None  # a share, from 0 to 1
    severity: Severity | None = None  # of its trouble
    kind: str | None = None  # of the finding that the trouble is
    trouble: str | None = None
    source: str
    live: bool = False  # it has not ended, and is writing

    def urgency(self, now: float) -> int:
        """Returns a sort key: live errors, live warnings, fresh failures, live jobs, old failures, others."""
        if self.live:
            return {"error": 0, "warning": 1}.get(self.severity or "", 3)
        if not self.trouble:
            return 5
        return 2 if self.state != "stopped" and now - self.heard < RECENT_FAILURE_FOR else 4


def _trouble(moment: Moment) -> tuple[Severity | None, str | None, str | None]:
    """Returns the severity, kind and text of what needs the user most."""
    job = moment.job
    is_silent = moment.state == "lost" and not (job.imported or job.detached)
    shown = ("error",) if is_silent else ("error", "warning")  # a warning would pass for the present state
    for finding in moment.findings:
        if finding.active and finding.severity in shown:
            return finding.severity, finding.kind, finding.summary[:MAX_TROUBLE]
    if moment.state == "failed":
        return "error", None, (job.end.cause[:MAX_TROUBLE] if job.end else "") or "The job has failed."
    if is_silent:
        return "warning", None, SILENT
    return None, None, None


def summarise(moment: Moment, entry: JobEntry, source: str) -> Summary:
    """Returns the line for a job of the log at `source`."""
    job = moment.job
    severity, kind, trouble = _trouble(moment)
    return Summary(
        job=entry.id,
        state=moment.state,
        round=job.round_number,
        world_size=job.world_size,
        name=job.name,
        started=entry.created,
        heard=job.heard,
        seconds=round(job.heard - job.started, 3),
        restarts=job.restarts,
        step=current_step(job),
        goodput=goodput(job),
        severity=severity,
        kind=kind,
        trouble=trouble,
        source=source,
        live=moment.state not in _OVER and not (job.imported or job.is_silent(moment.now)),
    )


def matching(summaries: Iterable[Summary], words: str = "", only: Only = "all") -> list[Summary]:
    """Returns the jobs that have every word in their id, name, state or trouble, in any case."""
    wanted, found = words.casefold().split(), []
    for item in summaries:
        if (only == "live" and not item.live) or (only == "trouble" and not item.trouble):
            continue
        fields = (item.job, item.name, item.state, item.severity, item.kind, item.trouble)
        text = " ".join(filter(None, fields)).casefold()
        if all(word in text for word in wanted):
            found.append(item)
    return found
