"""Sums up each node's condition in a word, with its faults."""

from collections import defaultdict
from dataclasses import dataclass

from elasticboard import events as ev
from elasticboard.reading.feed import Moment
from elasticboard.state import Job, NodeState, excluded_nodes, hardware_faults, kept_nodes, open_notices
from elasticboard.views.parts import SEVERITY_TONES, Tone, capital

SINGLED_OUT = 16  # nodes; a finding that names more is the job's trouble, and not theirs
NODE_TONES: dict[NodeState, Tone] = {
    "active": "good", "waiting": "meet", "parked": "idle", "spare": "start", "excluded": "fault",
    "exited": "idle", "dead": "fault", "lost": "idle",
}  # fmt: skip
_GROUNDS = {
    "hardware": "a hardware fault",
    "unreaped": "its workers could not be killed",
    "suspicion": "unexplained failures followed it",
    "command": "on request",
}


@dataclass(frozen=True, slots=True)
class Trouble:
    tone: Tone
    text: str


@dataclass(frozen=True, slots=True)
class NodeStatus:
    name: str
    state: NodeState  # "excluded" also if its agent is not running
    troubles: list[Trouble]  # the gravest first
    held_against: bool  # it is excluded, or would be if it could: there is something for Readmit to drop


def _why_excluded(event: ev.NodeExcluded) -> str:
    return event.detail.rstrip(".") or _GROUNDS[event.grounds]


def standing_faults(job: Job, node: str | None = None) -> list[ev.HardwareFault]:
    """Returns the hardware faults of one node, or of all, that no readmission has followed."""
    readmitted = {event.target: event.time for event in job.all(ev.NodeReadmitted)}
    return [fault for fault in hardware_faults(job, node) if fault.time > readmitted.get(fault.node, 0)]


def _troubles(moment: Moment) -> dict[str, list[Trouble]]:
    job = moment.job
    found: defaultdict[str, list[Trouble]] = defaultdict(list)
    for name, exclusion in excluded_nodes(job).items():
        found[name].append(Trouble("fault", f"Excluded: {_why_excluded(exclusion)}"))
    for name, kept in kept_nodes(job).items():
        found[name].append(Trouble("fault", kept.describe()))
    for fault in standing_faults(job):
        if not any(fault.text in trouble.text for trouble in found[fault.node]):
            found[fault.node].append(Trouble("fault", fault.text))
    for name, notices in open_notices(job).items():
        found[name] += [Trouble("wait", capital(notice.text)) for notice in notices]
    for finding in moment.findings:
        if finding.active and finding.severity != "info" and len(finding.nodes) <= SINGLED_OUT:
            for name in finding.nodes:
                found[name] = found[name] or [Trouble(SEVERITY_TONES[finding.severity], finding.summary)]
    return found


def _urgency(status: NodeStatus) -> tuple[bool, ...]:
    faulty = any(trouble.tone == "fault" for trouble in status.troubles)
    missing = status.state in ("dead", "lost")
    return not faulty, not missing, not status.troubles, status.state == "exited"


def node_statuses(moment: Moment) -> list[NodeStatus]:
    """Returns the status of every node: faulty ones first, then missing and troubled ones."""
    job = moment.job
    troubles, excluded, kept = _troubles(moment), excluded_nodes(job), kept_nodes(job)
    statuses = [
        NodeStatus(
            name,
            "excluded" if name in excluded else state,
            troubles.get(name, []),
            held_against=name in excluded or name in kept,
        )
        for name, state in job.node_states(moment.now).items()
    ]
    return sorted(statuses, key=_urgency)


def chosen_node(statuses: list[NodeStatus], name: str) -> NodeStatus | None:
    """Returns the node of that name or, without a name, the first."""
    return next((status for status in statuses if name in ("", status.name)), None)
