"""Nodes cannot form a round: its host is not up, there are too few of them, or two have one number."""

from collections.abc import Iterator

from msgspec.structs import replace

from elasticboard.diagnosis import thresholds
from elasticboard.diagnosis.evidence.model import JobEvidence
from elasticboard.diagnosis.wording import node_names, sentence
from elasticboard.events import Finding, Kind, NodeExited, RendezvousWaiting, RoundStarted, Severity
from elasticboard.events.text import format_duration, format_ranks, plural
from elasticboard.state import Job, is_scheduled, queued_nodes


def _advice_on_waiting(job: Job, waiting: RendezvousWaiting) -> str:
    """Returns the advice.

    Under the embedded launcher, the user has neither torchrun's flags nor agents to start.
    """
    if waiting.awaiting == "store":
        if is_scheduled(job):
            return (
                "The job's supervisor hosts the rendezvous. It must run where the nodes can reach its port."
            )
        if job.launcher:
            return "The launcher hosts the rendezvous. If it does not come up, see the launcher's output."
        return "Start the node that hosts the rendezvous, or correct --rdzv-endpoint or --master-addr."
    if waiting.awaiting == "seat":
        return "Give each node a --node-rank of its own."
    if job.launcher and job.end:
        return "Launch the job again. With a lower --min-nodes, it goes on with fewer nodes."
    if queued := list(queued_nodes(job)):
        return f"The job goes on by itself when the scheduler starts {node_names(queued)}."
    if job.launcher:
        needed = job.launcher.min_nodes
        return (
            f"Bring the job back to its minimum of {plural(needed, 'node')}: `elasticboard scale {needed}`."
        )
    return "Start another node with the same --rdzv-id and endpoint, or lower the minimum in --nnodes."


def _waiting(
    job: Job, waiting: RendezvousWaiting, nodes: list[str], waited: float, severity: Severity, active: bool
) -> Finding:
    verb = "has waited" if len(nodes) == 1 else "have waited"
    who = f"{node_names(nodes)} {verb if active else 'waited'} {format_duration(waited)}"
    if waiting.awaiting == "store":
        kind, summary = Kind.MASTER_NOT_UP, f"{who} for the rendezvous host {waiting.endpoint}."
        evidence = [sentence(f"the last attempt said: {waiting.detail}")]
        if active and not job.launcher:
            evidence.append("Cannot tell a host that starts late from a wrong address, until it arrives.")
    elif waiting.awaiting == "seat":
        kind, summary = Kind.DUPLICATE_NODE_RANK, f"{who}: {waiting.detail}."
        evidence = ["That agent is alive."]
    else:
        kind = Kind.TOO_FEW_NODES
        summary = (
            f"The rendezvous has {waiting.present} of the {plural(waiting.needed, 'node')} that it needs; "
            f"{who}."
        )
        evidence = [sentence(f"missing: node {format_ranks(waiting.missing)}")] if waiting.missing else []
    return Finding(
        kind=kind,
        severity=severity,
        active=active,
        summary=summary,
        evidence=evidence,
        advice=_advice_on_waiting(job, waiting) if active else "",
        round=waiting.round,
        time=waiting.time,
        blocking=waiting.awaiting != "seat",
    )


def waiting_nodes(whole: JobEvidence) -> Iterator[Finding]:
    """Nodes are waiting now."""
    job, now = whole.job, whole.now
    states = job.node_states(now)
    agents = [agent for name, agent in job.nodes.items() if states[name] == "waiting" and not job.end]
    for awaiting in ("store", "seat", "nodes"):
        waiters = [agent for agent in agents if agent.waiting and agent.waiting.awaiting == awaiting]
        latest = max(
            (agent.waiting for agent in waiters if agent.waiting), key=lambda item: item.order, default=None
        )
        if not latest or (
            awaiting == "nodes" and (latest.present >= latest.needed or "active" in states.values())
        ):
            continue
        waited = max(agent.heard - agent.waiting_since for agent in waiters)
        coming = job.launcher and not job.round  # it has started them all
        coming = coming or (awaiting == "nodes" and latest.present + len(queued_nodes(job)) >= latest.needed)
        severity: Severity = "warning" if waited >= thresholds.RENDEZVOUS_AFTER and not coming else "info"
        finding = _waiting(job, latest, [agent.node for agent in waiters], waited, severity, active=True)
        if awaiting == "nodes" and "parked" in states.values():
            finding = replace(
                finding, advice=f"Bring parked nodes back: `elasticboard scale {latest.needed}`."
            )
        elif awaiting == "nodes" and (out := [name for name in states if states[name] == "excluded"]):
            way_out = f"{out[0]} is excluded. To train with it all the same: `elasticboard readmit {out[0]}`."
            finding = replace(finding, advice=f"{finding.advice} {way_out}")
        yield finding


def late_master(whole: JobEvidence) -> Iterator[Finding]:
    """The first round had to wait for the rendezvous host, which has since come up."""
    job = whole.job
    if not (rounds := job.rounds):
        return
    starts: dict[str, RoundStarted] = {item.writer: item for item in rounds[0].placements.values()}
    waiters = {
        item.writer: item
        for item in job.all(RendezvousWaiting)
        if item.awaiting == "store" and not item.round and item.writer in starts
    }
    if (
        waiters
        and (waited := max(starts[writer].duration for writer in waiters)) >= thresholds.RENDEZVOUS_AFTER
    ):
        yield _waiting(
            job,
            next(iter(waiters.values())),
            sorted(item.node for item in waiters.values()),
            waited,
            "warning",
            active=False,
        )


def failed_agents(whole: JobEvidence) -> Iterator[Finding]:
    """An agent gave up, most often on a world that did not form in time."""
    job, now = whole.job, whole.now
    failed = [event for event in job.all(NodeExited) if event.reason == "error"]
    if not failed:
        return
    last, waiting = failed[-1], job.writers[failed[-1].writer].waiting
    nodes = sorted({event.node for event in failed})
    yield Finding(
        kind=Kind.RENDEZVOUS_FAILED if waiting else Kind.AGENT_FAILED,
        severity="error",
        active=job.outcome(now) == "failed",
        summary=sentence(f"the agent of {node_names(nodes)} exited: {last.detail}"),
        advice=_advice_on_waiting(job, waiting) if waiting else "See that agent's own output.",
        round=last.round,
        nodes=nodes,
        time=last.time,
    )
