"""The scheduler holds nodes in its queue, has ended one, or does not answer; or the supervisor has gone."""

from collections import defaultdict
from collections.abc import Iterator

from elasticboard import events as ev
from elasticboard.diagnosis.evidence.model import JobEvidence
from elasticboard.diagnosis.rules.cluster.node_lost import ends_in_lost_rounds
from elasticboard.diagnosis.rules.text.node_ends import advice_on_end, blame_for_end, facts_of_end
from elasticboard.diagnosis.wording import node_names
from elasticboard.events import Finding, Kind, Severity
from elasticboard.state import (
    Job,
    has_supervisor,
    is_scheduled,
    queued_nodes,
    scheduled_nodes,
    scheduler_outage,
)


def _queued(job: Job) -> Iterator[Finding]:
    """Yields a finding for each reason for which nodes are queued."""
    by_reason: defaultdict[str, list[ev.NodeQueued]] = defaultdict(list)
    for event in queued_nodes(job).values():
        by_reason[event.reason].append(event)
    for reason, events in by_reason.items():
        names = [event.target for event in events]
        ids = ", ".join(event.id for event in events[:8]) + (", …" if len(events) > 8 else "")
        queued = f"{node_names(names)} {'is' if len(names) == 1 else 'are'} queued"
        yield Finding(
            kind=Kind.NODE_QUEUED,
            severity="info",
            summary=f"{queued}: {reason.rstrip('.')}." if reason else f"{queued}.",
            evidence=[f"The scheduler lists {'it' if len(names) == 1 else 'them'} as {ids}."],
            advice="A node joins the job by itself once the scheduler starts it.",
            round=job.round_number,
            nodes=names,
            time=min(event.time for event in events),
        )


def _severity(job: Job, event: ev.NodeEnded, stands: bool) -> Severity:
    if event.requeued:
        return "info" if event.cause == "time_limit" else "warning"
    return "error" if stands and job.end and job.end.outcome == "failed" else "warning"


def _ended(job: Job) -> Iterator[Finding]:
    """Yields a finding for each way in which nodes have ended, unless another finding tells of that."""
    told = ends_in_lost_rounds(job)
    # An agent that has logged its exit has its own account of why.
    with_account = {event.node for event in job.all(ev.NodeExited) if event.reason != "left"}
    latest = scheduled_nodes(job)
    alike: defaultdict[tuple[str, bool, bool], list[ev.NodeEnded]] = defaultdict(list)
    for event in job.all(ev.NodeEnded):
        is_own_exit = event.cause == "exited" and event.target in with_account
        is_late = bool(job.end and job.end.time < event.time)
        if event.failed and not (is_own_exit or is_late or event in told):
            word = latest[event.target]
            stands = word is event or (isinstance(word, ev.NodeQueued) and word.round == event.round)
            alike[event.how, event.requeued, stands].append(event)
    for (how, _, stands), events in alike.items():
        last, names = events[-1], list(dict.fromkeys(event.target for event in events))
        yield Finding(
            kind=Kind.NODE_ENDED,
            severity=_severity(job, last, stands),
            active=stands,
            summary=f"{names[0]} {how}." if len(names) == 1 else f"Each of {node_names(names)} {how}.",
            evidence=facts_of_end(last),
            advice=advice_on_end(job, last),
            round=last.round,
            nodes=names,
            time=last.time,
            count=max(sum(event.target == name for event in events) for name in names),
            blames=blame_for_end(last),
        )


def _outage(event: ev.SchedulerUnreachable) -> Finding:
    return Finding(
        kind=Kind.SCHEDULER_SILENT,
        severity="info",
        summary="The scheduler does not answer.",
        evidence=[event.detail],
        advice="Running nodes train on. Nodes are started and ended once it answers again.",
        round=event.round,
        time=event.time,
    )


def _no_supervisor(job: Job) -> Finding:
    last = job.all(ev.LauncherStarted)[-1]
    advice = f"If it is not just queued, `eb.SlurmCluster.from_job({job.id!r})` starts a new one."
    if last.scheduler == "kubernetes":
        advice = "Its Job starts a new one. If that takes long, `kubectl describe job` says why."
    return Finding(
        kind=Kind.SUPERVISOR_SILENT,
        severity="warning",
        summary=f"The job's supervisor on {last.host} has stopped writing to the log.",
        evidence=["Without it, no node is added, ended or requeued."],
        advice=advice,
        round=job.round_number,
        time=max(state.heard for state in job.writers.values() if not state.node),
    )


def check(whole: JobEvidence) -> Iterator[Finding]:
    job = whole.job
    if not is_scheduled(job):
        return
    yield from _ended(job)
    if job.end:
        return
    if not has_supervisor(job, whole.now):
        yield _no_supervisor(job)
    elif outage := scheduler_outage(job):
        yield _outage(outage)
    yield from _queued(job)
